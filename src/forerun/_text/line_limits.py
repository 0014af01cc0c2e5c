"""Ends a piece of code at the start of a line, as editors ask of llama.cpp."""

import time
from collections.abc import Sequence

from forerun._text.stop_strings import StopStrings


class LineLimits(StopStrings):
    """Also ends at a line with less than `indent`, and at the first new line after `seconds`.

    `found` is then the empty string. The time counts from the first token.
    """

    def __init__(self, stops: Sequence[str], *, indent: int, seconds: float) -> None:
        super().__init__(stops)
        self._indent, self._seconds = indent, seconds
        self._began: float | None = None
        self._missing = 0  # of this line's indent; the first line has begun in the prompt

    def push(self, text: str, *, last: bool = False) -> str:
        now = time.monotonic()
        self._began = self._began or now
        text = super().push(text, last=last)
        for at, character in enumerate(text):
            if self._missing and character in " \t":
                self._missing -= 1
            elif self._missing:
                self.found = ""
                return text[:at]
            elif character == "\n":
                if now - self._began > self._seconds:
                    self.found = ""
                    return text[: at + 1]
                self._missing = self._indent
        return text
