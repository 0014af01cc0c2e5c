"""How models write tool calls, and reading those calls as they come."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from forerun._events import Event, Text, ToolArguments, ToolCall
from forerun._text.patterns import SPACE, Spell, as_far_as_it_goes, exactly


@dataclass(frozen=True)
class CallFormat:
    """A call is {"name": ..., key: {...}}, between two tags."""

    opening: str
    closing: str
    key: str
    separator: str  # between calls
    # In a tagged format, a call is recognised by its opening tag and may follow text. Otherwise the
    # tag is optional, and a call is recognised by its first words, only at the start of the answer.
    tagged: bool

    def write(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        call = f'{{"name": {json.dumps(name)}, "{self.key}": {arguments}}}'
        return f"{self.opening}\n{call}\n{self.closing}" if self.tagged else call

    def head(self, names: Sequence[str], spell: Spell = exactly) -> str:
        """A pattern for all that comes before the arguments, however the model spaces it."""

        def spaced(*words: str) -> str:
            return "".join(spell(word) + SPACE for word in words)

        opening = spaced(self.opening) if self.tagged else f"(?:{spaced(self.opening)})?"
        kind = spaced('"type"', ":", '"function"', ",")
        name = "|".join(spell(f'"{name}"') for name in names)
        key = "|".join(spell(f'"{key}"') for key in ("arguments", "parameters"))
        start = opening + spaced("{") + f"(?:{kind})?" + spaced('"name"', ":")
        return f"{SPACE}{start}({name}){SPACE}{spaced(',')}(?:{key}){SPACE}{spaced(':')}"


HERMES = CallFormat("<tool_call>", "</tool_call>", "arguments", "\n", tagged=True)
LLAMA3 = CallFormat("<|python_tag|>", "", "parameters", "; ", tagged=False)


class CallReader:
    """Separates tool calls from an answer's text. The grammar ensures that they are well formed."""

    def __init__(self, format: CallFormat, names: Sequence[str], id_key: bytes) -> None:
        self._format, self._id_key = format, id_key
        self._head, self._may_be_head = (
            re.compile(format.head(names, spell) + f"(?={spell('{')})")
            for spell in (exactly, as_far_as_it_goes)
        )
        self._held = ""
        self._count = 0
        self._may_call = True
        self._arguments: _ObjectScanner | None = None
        self._tail = ""  # the rest of the current call's ending, without white space

    @property
    def has_called(self) -> bool:
        """Whether there is at least one call, and the last one is complete."""
        return self._count > 0 and self._arguments is None

    def push(self, text: str, last: bool, events: list[Event]) -> None:
        """Appends the text and the parts of calls that this releases, in their order."""
        rest, self._held = self._held + text, ""
        while rest:
            if self._arguments:
                rest = self._read_arguments(self._arguments, rest, events)
            elif self._tail:
                rest = self._skip_tail(rest)
            else:
                before, call, rest = self._find_call(rest, last)
                if before:
                    events.append(Text(before))
                if call:
                    events.append(call)

    def _find_call(self, text: str, last: bool) -> tuple[str, ToolCall | None, str]:
        """The text before the next call, that call, and the text from its arguments on."""
        if not self._may_call:
            return text, None, ""
        tagged = self._format.tagged
        if self._count and not tagged:
            text = text.removeprefix(";")
        find = re.Pattern.search if tagged else re.Pattern.match
        if head := find(self._head, text):
            return text[: head.start()], self._begin(json.loads(head[1])), text[head.end() :]
        if last:
            return ("" if self._count and text.isspace() else text), None, ""
        unsure = find(self._may_be_head, text)
        self._may_call = unsure is not None
        safe = unsure.start() if unsure else len(text)
        self._held = text[safe:]
        return text[:safe], None, ""

    def _begin(self, name: str) -> ToolCall:
        index, self._count = self._count, self._count + 1
        self._arguments, self._tail = _ObjectScanner(), "}" + self._format.closing
        digest = hashlib.blake2b(b"%d" % index, key=self._id_key, digest_size=12).hexdigest()
        return ToolCall(index, f"call_{digest}", name)

    def _read_arguments(self, scanner: "_ObjectScanner", text: str, events: list[Event]) -> str:
        end = scanner.end_in(text)
        events.append(ToolArguments(self._count - 1, text[:end]))
        if end is None:
            return ""
        self._arguments = None
        return text[end:]

    def _skip_tail(self, text: str) -> str:
        while self._tail and (text := text.lstrip()):
            if text[0] != self._tail[0]:  # a constrained answer that only began like a call
                self._tail = ""
                break
            text, self._tail = text[1:], self._tail[1:]
        return text


class _ObjectScanner:
    """Finds the brace that closes a JSON object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def end_in(self, text: str) -> int | None:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return at + 1
        return None
