"""Separates a model's reasoning from its answer, as the text comes."""

import re
from typing import Literal

from forerun._text.patterns import SPACE, as_far_as_it_goes, exactly

OPEN, CLOSE = "<think>", "</think>"
GAP = "\n\n"  # between the thought and the answer, and part of neither

# Whether an output starts with a thought: it cannot ("no"), it may ("maybe"), or the prompt has
# already opened one ("begun").
Thinking = Literal["no", "maybe", "begun"]

_OPENING = re.compile(SPACE + exactly(OPEN))
_MAY_OPEN = re.compile(SPACE + as_far_as_it_goes(OPEN))
_CLOSING = re.compile(SPACE + exactly(CLOSE))
_MAY_CLOSE = re.compile(SPACE + as_far_as_it_goes(CLOSE))


def thinking_after(prompt_end: bytes) -> Thinking:
    text = prompt_end.decode(errors="replace").rstrip()
    return "begun" if text.endswith(OPEN) else "no" if text.endswith(CLOSE) else "maybe"


class ReasoningSplitter:
    """A thought counts only at the very start. Later on, the tags are text like any other."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._held = ""
        self._has_thought = False
        self._gap_left = 0

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that this text releases."""
        if self._thinking == "no" and not self._gap_left:
            return "", text
        text, self._held, reasoning = self._held + text, "", ""
        if self._thinking == "maybe":
            if opening := _OPENING.match(text):
                self._thinking, text = "begun", text[opening.end() :]
            elif _MAY_OPEN.match(text) and not last:
                self._held, text = text, ""
            else:
                self._thinking = "no"
        if self._thinking == "begun":
            reasoning, text = self._think(text, last)
        while text and self._gap_left:
            if text[0] == "\n":
                text, self._gap_left = text[1:], self._gap_left - 1
            else:
                self._gap_left = 0
        return reasoning, text

    def _think(self, text: str, last: bool) -> tuple[str, str]:
        if not self._has_thought:
            text = text.lstrip()
        if closing := _CLOSING.search(text):
            self._thinking, self._gap_left = "no", len(GAP)
            return text[: closing.start()], text[closing.end() :]
        unsure = None if last else _MAY_CLOSE.search(text)
        safe = unsure.start() if unsure else len(text)
        self._held = text[safe:]
        self._has_thought |= safe > 0
        return text[:safe], ""
