"""Separates tool calls from an answer's text, as the text comes."""

import hashlib
import re
from collections.abc import Callable

from forerun._events import Event, Text, ToolArguments, ToolCall
from forerun._settings.structure import ToolUse
from forerun._text.arguments import ArgumentReader, argument_reader, first_character
from forerun._text.call_formats import CallFormat
from forerun._text.patterns import TAG, Mark, mark, name_in

# Reads from the start of a text, and returns what is left. It returns None to wait for more.
_Step = Callable[[str, list[Event]], str | None]


class CallReader:
    """The grammar keeps calls well formed. Whatever is no call is returned as text.

    With `is_constrained`, the answer follows a constraint, and only its start can be a call.
    """

    def __init__(
        self, format: CallFormat, use: ToolUse, id_key: bytes, *, is_constrained: bool = False
    ) -> None:
        self._format, self._id_key = format, id_key
        self._is_required, self._is_constrained = use.required, is_constrained
        self._parameters = {f["name"]: f.get("parameters") or {} for f in use.functions}
        self._step: _Step = self._at_start
        self._held = ""
        self._space = ""  # from before a call; it is text only if more text follows
        self._count = 0
        self._has_text = False
        self._arguments: ArgumentReader | None = None
        self._unnamed: str | None = None  # the arguments of a call whose name comes last

        heads = (*format.heads, *(format.name_last or ())[:1])
        tagged = [
            f" {tag} {format.lead}{head}"
            for tag in (format.tag, *format.other_tags)
            for head in heads
        ]
        anywhere = tagged + [f" {head}" for head in heads if format.sure_start]
        self._first = self._heads(anywhere + [f" {h}" for h in heads if format.untagged_at_start])
        self._anywhere = self._heads(anywhere)
        tags = ("", format.tag) if format.untagged_at_start else ("",)
        self._next = self._heads(
            [f" {s}{tag}{head}" for s in format.separators for tag in tags for head in heads]
        )

    @property
    def has_called(self) -> bool:
        """Whether there is at least one call, and the last one is complete."""
        return self._count > 0 and self._arguments is None

    def push(self, text: str, last: bool, events: list[Event]) -> None:
        """Appends the text and the parts of calls that this releases, in their order."""
        text = self._held + text
        while text and (rest := self._step(text, events)) is not None:
            text = rest
        self._held = text
        # What is held at the end is a mark that was cut short, or text that only looked like one.
        is_outside = last and self._step in (self._at_start, self._in_text)
        if is_outside and not re.search(TAG, text) and (text.strip() or not self._count):
            self._say(text, events)

    def _heads(self, layouts: list[str]) -> Mark:
        spaced = (f"{layout} " for layout in layouts)
        return mark(*spaced, before=first_character(self._format.notation))

    def _at_start(self, text: str, events: list[Event]) -> str | None:
        if (head := self._first.whole.match(text)) and self._begin(head, events):
            return text[head.end() :]
        if not head and self._first.begun.match(text):
            return None
        self._step = self._in_answer if self._is_constrained else self._in_text
        return text

    def _in_answer(self, text: str, events: list[Event]) -> str:
        self._say(text, events)
        return ""

    def _in_text(self, text: str, events: list[Event]) -> str | None:
        before, head, rest = self._anywhere.search(text)
        self._say(before, events)
        if head is None:
            return rest if before else None
        if not self._begin(head, events):
            self._say(head[0], events)
        return rest

    def _in_arguments(self, text: str, events: list[Event]) -> str:
        assert self._arguments
        piece, rest = self._arguments.push(text)
        if self._unnamed is not None:
            self._unnamed += piece
        elif piece:
            events.append(ToolArguments(self._count - 1, piece))
        if rest is not None:
            self._arguments, self._step = None, self._at_tail
        return rest or ""

    def _at_tail(self, text: str, events: list[Event]) -> str | None:
        format, arguments = self._format, self._unnamed
        tails = format.name_last[1:] if format.name_last and arguments else format.tails
        if any(tails):
            tail = mark(*(f" {tail}" for tail in tails))
            if found := tail.whole.match(text):
                text = text[found.end() :]
                if arguments and (name := name_in(found)):
                    self._announce(name, events)
                    events.append(ToolArguments(self._count - 1, arguments))
            elif tail.begun.match(text):
                return None
        self._step = self._after_call
        return text

    def _after_call(self, text: str, events: list[Event]) -> str | None:
        if (head := self._next.whole.match(text)) and self._begin(head, events):
            return text[head.end() :]
        if not head and self._next.begun.match(text):
            return None
        if self._format.closing:
            closing = mark(f" {self._format.closing}")
            if found := closing.whole.match(text):
                text = text[len(found[0].rstrip()) :]
            elif closing.begun.match(text):
                return None
        self._step = self._in_text
        return text

    def _begin(self, head: re.Match[str], events: list[Event]) -> bool:
        """Returns False, and begins nothing, if there is no such tool."""
        name = name_in(head)
        if name and name not in self._parameters:
            return False
        if name:
            self._announce(name, events)
        if self._has_text and not self._space:
            self._space = head[0][: -len(head[0].lstrip())]
        self._arguments = argument_reader(self._format.notation, self._parameters.get(name, {}))
        self._step, self._unnamed = self._in_arguments, None if name else ""
        return True

    def _announce(self, name: str, events: list[Event]) -> None:
        index, self._count = self._count, self._count + 1
        digest = hashlib.blake2b(b"%d" % index, key=self._id_key, digest_size=12).hexdigest()
        events.append(ToolCall(index, f"call_{digest}", name))

    def _say(self, text: str, events: list[Event]) -> None:
        if text and not self._is_required:
            is_layout = "\n" in self._space and text[0].isspace()  # the call had its own line
            events.append(Text(text if is_layout else self._space + text))
            self._space, self._has_text = "", True
