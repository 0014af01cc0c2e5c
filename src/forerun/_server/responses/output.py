"""Folds a generation's events into output items, and tells of each step as a stream does."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping

from forerun._events import End, Event, Text, Thought, Token, ToolArguments, ToolCall
from forerun._results import Logprob
from forerun._server.fields import Object
from forerun._server.responses.custom_input import CustomInput
from forerun._server.responses.logprobs import TextLogprobs
from forerun._server.responses.tools import Callee
from forerun._server.thoughts import packed_thought

Step = tuple[str, Object]  # a stream's event: its type without "response.", and its fields


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


class _Item(ABC):
    """An output item that grows by pieces of one text."""

    def __init__(self, prefix: str, channel: str, text_field: str) -> None:
        self.id, self.status = new_id(prefix), "in_progress"
        self.channel = channel  # its events are CHANNEL.delta and CHANNEL.done
        self.text_field = text_field  # in the second of those
        self.pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @abstractmethod
    def fields(self) -> Object:
        """The item so far, but for its id, its status and its part."""

    def part(self) -> Object | None:
        """The only part of its content, if it has content."""
        return None

    def rendered(self, *, with_part: bool = True) -> Object:
        item = {"id": self.id, "status": self.status, **self.fields()}
        if part := self.part():
            item["content"] = [part] if with_part else []
        return item


class _Reasoning(_Item):
    def __init__(self, is_packed: bool) -> None:
        super().__init__("rs", "reasoning_text", "text")
        self._is_packed = is_packed

    def fields(self) -> Object:
        fields: Object = {"type": "reasoning", "summary": []}
        if self._is_packed and self.pieces:
            fields["encrypted_content"] = packed_thought(self.text)
        return fields

    def part(self) -> Object:
        return {"type": "reasoning_text", "text": self.text}


class _Message(_Item):
    def __init__(self, source: TextLogprobs) -> None:
        super().__init__("msg", "output_text", "text")
        self._source = source
        self.logprobs: list[Logprob] = []

    def fields(self) -> Object:
        return {"type": "message", "role": "assistant"}

    def part(self) -> Object:
        logprobs = self._source.rendered(self.logprobs, with_bytes=True)
        return {"type": "output_text", "text": self.text, "annotations": [], "logprobs": logprobs}


class _Call(_Item):
    def __init__(self, call_id: str, callee: Callee) -> None:
        if callee.is_custom:
            super().__init__("ctc", "custom_tool_call_input", "input")
        else:
            super().__init__("fc", "function_call_arguments", "arguments")
        self._call_id, self._callee = call_id, callee
        self.custom = CustomInput() if callee.is_custom else None

    def fields(self) -> Object:
        kind = "custom_tool_call" if self.custom else "function_call"
        fields = {"type": kind, "call_id": self._call_id, "name": self._callee.name}
        if self._callee.namespace:
            fields["namespace"] = self._callee.namespace
        return fields | {self.text_field: self.text}


class Output:
    """Items come in the order in which the model wrote them, and only the last is open."""

    def __init__(
        self, callees: Mapping[str, Callee], logprobs: TextLogprobs, packs_thoughts: bool
    ) -> None:
        self._callees, self._logprobs, self._packs_thoughts = callees, logprobs, packs_thoughts
        self._items: list[_Item] = []
        self.end: End | None = None

    def items(self) -> list[Object]:
        """If the output has failed, its last item is incomplete."""
        items = [item.rendered() for item in self._items]
        return (
            [*items[:-1], items[-1] | {"status": "incomplete"}] if items and not self.end else items
        )

    def read(self, events: Iterable[Event]) -> Iterator[Step]:
        for event in events:
            last = self._items[-1] if self._items else None
            if isinstance(event, Token):
                self._logprobs.add(event.logprob)
            elif isinstance(event, Text) and event.text:
                if not isinstance(last, _Message):
                    yield from self._open(last := _Message(self._logprobs))
                entries = self._logprobs.take(None if last.pieces else event.text)
                last.logprobs += entries
                yield self._delta(event.text, entries)
            elif isinstance(event, Thought) and event.text:
                if not isinstance(last, _Reasoning):
                    yield from self._open(_Reasoning(self._packs_thoughts))
                yield self._delta(event.text, [])
            elif isinstance(event, ToolCall):
                callee = self._callees.get(event.name, Callee(event.name))  # or a preset's tool
                yield from self._open(_Call(event.id, callee))
            elif isinstance(event, ToolArguments):
                assert isinstance(last, _Call)
                if text := last.custom.read(event.text) if last.custom else event.text:
                    yield self._delta(text, [])
            elif isinstance(event, End):
                self.end, is_cut = event, event.finish_reason == "length"
                # Clients look for a message, and the next turn needs one, even if it is empty.
                if not is_cut and all(isinstance(item, _Reasoning) for item in self._items):
                    yield from self._open(_Message(self._logprobs))
                is_cut |= isinstance(last, _Call) and event.cause == "stop_string"
                yield from self._close("incomplete" if is_cut else "completed")

    def _open(self, item: _Item) -> Iterator[Step]:
        yield from self._close("completed")
        self._items.append(item)
        index = len(self._items) - 1
        yield "output_item.added", {"output_index": index, "item": item.rendered(with_part=False)}
        if part := item.part():
            yield "content_part.added", self._place() | {"part": part}

    def _delta(self, text: str, entries: list[Logprob]) -> Step:
        item = self._items[-1]
        item.pieces.append(text)
        return f"{item.channel}.delta", self._place() | {"delta": text} | self._scored(entries)

    def _close(self, status: str) -> Iterator[Step]:
        if not self._items:
            return
        item = self._items[-1]
        item.status = status
        custom = item.custom if isinstance(item, _Call) and status == "completed" else None
        if custom and (rest := custom.rest()):
            yield self._delta(rest, [])
        scored = self._scored(item.logprobs) if isinstance(item, _Message) else {}
        yield f"{item.channel}.done", self._place() | {item.text_field: item.text} | scored
        if part := item.part():
            yield "content_part.done", self._place() | {"part": part}
        yield "output_item.done", {"output_index": len(self._items) - 1, "item": item.rendered()}

    def _place(self) -> Object:
        item = self._items[-1]
        place = {"item_id": item.id, "output_index": len(self._items) - 1}
        return place if isinstance(item, _Call) else place | {"content_index": 0}

    def _scored(self, entries: list[Logprob]) -> Object:
        if not isinstance(self._items[-1], _Message):
            return {}
        return {"logprobs": self._logprobs.rendered(entries, with_bytes=False)}
