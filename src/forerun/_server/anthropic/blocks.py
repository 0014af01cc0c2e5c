"""Sorts an output's events into content blocks, and into the stream events that describe them."""

import contextlib
import hashlib
import json
import math
from collections.abc import Iterable, Iterator

from pydantic_core import from_json

from forerun._events import End, Event, Text, Thought, ToolArguments, ToolCall
from forerun._server.fields import Object
from forerun._server.thoughts import packed_thought


class BlockWriter:
    def __init__(self, *, hides_thoughts: bool) -> None:
        self.blocks: list[Object] = []  # those that are complete
        self._hides_thoughts = hides_thoughts
        self._open: Object | None = None  # as it was announced
        self._pieces: list[str] = []  # of its text, thought or arguments

    def push(self, events: Iterable[Event]) -> list[Object]:
        """The stream events for these, in which neighbouring pieces share one delta."""
        frames: list[Object] = []
        sent = len(self._pieces)
        for event in events:
            if (start := self._start_for(event)) or isinstance(event, End):
                frames += [*self._delta(sent), *self._close()]
                self._open, self._pieces, sent = start, [], 0
                if start:
                    frames.append(self._frame("start", content_block=start))
            if isinstance(event, Text | Thought | ToolArguments):
                self._pieces.append(event.text)
        return [*frames, *self._delta(sent)]

    def _start_for(self, event: Event) -> Object | None:
        kind = self._open and self._open["type"]
        if isinstance(event, Text) and kind != "text":
            return {"type": "text", "text": ""}
        if isinstance(event, Thought) and kind != "thinking":
            return {"type": "thinking", "thinking": "", "signature": ""}
        if isinstance(event, ToolCall):
            return {"type": "tool_use", "id": event.id, "name": event.name, "input": {}}
        return None

    def _delta(self, sent: int) -> Iterator[Object]:
        if not self._open or not (text := "".join(self._pieces[sent:])):
            return
        if self._open["type"] == "text":
            yield self._frame("delta", delta={"type": "text_delta", "text": text})
        elif self._open["type"] == "tool_use":
            yield self._frame("delta", delta={"type": "input_json_delta", "partial_json": text})
        elif not self._hides_thoughts:
            yield self._frame("delta", delta={"type": "thinking_delta", "thinking": text})

    def _close(self) -> Iterator[Object]:
        if not (block := self._open):
            return
        text, rest = "".join(self._pieces), Object()
        if block["type"] == "text":
            rest["text"] = text
        elif block["type"] == "tool_use":
            rest["input"] = _input(text)
        else:
            signature = packed_thought(text) if self._hides_thoughts else _signature(text)
            rest = {"thinking": "" if self._hides_thoughts else text, "signature": signature}
            yield self._frame("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._frame("stop")
        self.blocks.append(block | rest)

    def _frame(self, kind: str, **fields: object) -> Object:
        return {"type": f"content_block_{kind}", "index": len(self.blocks), **fields}


def _signature(thought: str) -> str:
    """It proves nothing, but clients drop a thinking block that has none."""
    return hashlib.sha256(thought.encode()).hexdigest()


def _input(arguments: str) -> object:
    """A call that was cut short keeps its complete values, as in the client's own streams."""
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(arguments, parse_float=_finite)
    with contextlib.suppress(ValueError):
        start = from_json(arguments, allow_partial=True)
        json.dumps(start, allow_nan=False)
        return start
    return {}


def _finite(number: str) -> float | str:
    """JSON can spell a number that no float holds, and could not be written again."""
    return float(number) if math.isfinite(float(number)) else number
