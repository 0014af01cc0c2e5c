"""The time and memory that one rendering of a chat template may take."""

import re
import string
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from forerun._errors import SettingError

_SECONDS = 5.0  # of its own thread's processor time; real templates take milliseconds
_LEAST_CHARACTERS = 1 << 22  # in any one value, and in the output
_GROWTH = 16  # characters added to that limit for each character of the input
# All values together may be this many times the limit, since templates build text by appending.
_TURNOVER = 64
_ITEM = 8  # characters that an item of a list counts as
_LONGEST_INTEGER = 1 << 14  # bits
_PLAIN = (str, bytes, range)

# Methods and filters whose result can be far larger than their subject: by a width that an argument
# gives, or by an argument that they repeat.
_PADS = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"}
_REPEATS = {"expandtabs", "translate", "urlize", "wordwrap"}
_PERCENT_FIELD = re.compile(r"%%|%(?:\([^%]*\))?([^%A-Za-z]*)")


class Exhausted(SettingError):
    """A rendering has used up its allowance."""


class Allowance:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        self._deadline = time.thread_time() + _SECONDS
        self._ticks = self._made = self._written = 0
        # Known weights by id. Each entry holds its value, so that the id cannot be reused. A
        # template cannot change a value, so a weight stays true.
        self._weights: dict[int, tuple[object, int]] = {}
        self.limit = _LEAST_CHARACTERS + _GROWTH * self.weight(variables)

    def tick(self) -> None:
        self._ticks += 1
        if self._ticks % 16 == 0 and time.thread_time() > self._deadline:
            raise _exceeded(f"ran for over {_SECONDS:g} seconds")

    def weight(self, value: Any) -> int:
        """Roughly len(str(value)). An item that appears several times counts each time."""
        if type(value) is str:
            return len(value)
        if isinstance(value, _PLAIN):
            return len(value) * (_ITEM if isinstance(value, range) else 1)
        if isinstance(value, int):
            return value.bit_length() // 3
        if not isinstance(value, Collection) or not value:
            return 0
        if id(value) not in self._weights:
            items = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._weights[id(value)] = value, sum(map(self.weight, items)) + _ITEM * len(items)
            self._made += _ITEM * (len(items) + 32)
        return self._weights[id(value)][1]

    def require(self, characters: int) -> None:
        self.tick()
        if characters > self.limit or self._made > _TURNOVER * self.limit:
            raise _exceeded(f"made over {self.limit:,} characters")

    def admit(self, value: Any) -> Any:
        """Counts a value that the template has just made, and returns it."""
        if isinstance(value, int):
            _require_short(value.bit_length())
        self._made += len(value) if isinstance(value, str | bytes) else 0
        self.require(self.weight(value))
        return value

    def write(self, value: Any) -> Any:
        """Counts output, including what a macro or a block collects and then discards."""
        self._written += self.weight(value) + _ITEM
        self.require(self._written)
        return value

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "%":
            self.before_call("%", left, right if isinstance(right, tuple) else [right])
        elif isinstance(left, int) and isinstance(right, int):
            if operator == "**" and abs(left) > 1:
                _require_short(left.bit_length() * right)
        elif operator == "*":
            times, what = (left, right) if isinstance(left, int) else (right, left)
            self.require(times * self.weight(what) if isinstance(times, int) else 0)

    def before_call(self, name: str, subject: Any, arguments: Sequence[Any]) -> None:
        """Refuses a method or filter whose result could be too large, before it is made.

        For "join", the subject is the items. The name "%" covers the operator and its filter.
        """
        size = self.weight(subject) + sum(map(self.weight, arguments))
        widest = max(map(self.extent, arguments), default=0)
        text = subject.decode("latin-1") if isinstance(subject, bytes) else subject
        if name in _PADS:
            size += widest * _ITEM
        elif name in _REPEATS:
            size += self.weight(subject) * widest
        elif name == "round":
            _require_short(widest)
        elif name == "indent":
            size += (len(str(text).splitlines()) + 1) * widest
        elif name == "replace" and len(arguments) > 1:
            old = (
                arguments[0].decode("latin-1") if isinstance(arguments[0], bytes) else arguments[0]
            )
            size += str(text).count(str(old)) * max(map(self.weight, arguments[1:]))
        elif name == "join" and isinstance(subject, Collection):
            size += len(subject) * widest
        elif name == "%" and isinstance(text, str):
            size += self._fields((field[1] for field in _PERCENT_FIELD.finditer(text)), arguments)
        elif name in ("format", "format_map") and isinstance(text, str):
            size += self._fields((field[2] for field in string.Formatter().parse(text)), arguments)
        self.require(size)

    def extent(self, value: Any) -> int:
        """The size of an argument used as a width or as padding: its value, or else its weight."""
        return abs(value) if isinstance(value, int) else self.weight(value)

    def _fields(self, specifications: Iterable[str | None], arguments: Sequence[Any]) -> int:
        size, heaviest = 0, max(map(self.weight, arguments), default=0)
        for specification in specifications:
            if specification is None:
                continue
            if "{" in specification or specification.endswith("*") or "*." in specification:
                raise _exceeded("takes the width of a formatted field from a variable")
            widths = (int(digits[:18]) for digits in re.findall(r"[1-9]\d*", specification))
            size += heaviest + sum(widths)
            self.require(size)
        return size


def _require_short(bits: int) -> None:
    if bits > _LONGEST_INTEGER:
        raise _exceeded(f"made a number of over {_LONGEST_INTEGER:,} bits")


def _exceeded(what: str) -> SettingError:
    return Exhausted(
        f"the model's chat template {what}; shorten the chat, or give a plain prompt (--raw)"
    )
