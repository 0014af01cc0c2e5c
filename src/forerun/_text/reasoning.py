"""Separates a model's reasoning from its answer, as the text comes."""

import re
from collections.abc import Callable

from forerun._text.arguments import JsonReader
from forerun._text.patterns import TAG, mark
from forerun._text.thought_formats import Thinking, ThoughtFormat


class ReasoningSplitter:
    """Takes the text of one token at a time, and drops the marks around thoughts and answers.

    Except in a format of messages, a thought counts only at the very start, and later tags are
    text. `call_start` is a layout that ends an open thought and belongs to the answer. A
    constrained answer runs to the end of the output.
    """

    def __init__(
        self,
        format: ThoughtFormat,
        thinking: Thinking,
        *,
        call_start: str = "",
        is_constrained: bool = False,
    ) -> None:
        self._format, self._call_start, self._is_constrained = format, call_start, is_constrained
        # Reads from the start of a text, and returns what is left. It returns None to wait.
        self._step: Callable[[str], str | None] | None = {
            "no": None,
            "maybe": self._at_start,
            "begun": self._in_thought,
        }[thinking]
        self._held = self._thought = self._answer = ""
        self._has_thought = self._is_new_thought = False
        self._call = JsonReader()
        self._gap_left = 0
        self._is_closing = False
        self._unsure: list[int] = []  # the length of each token that may be the closing tag's
        self._past_thought = 0  # characters that have come since the last of the thought
        self.tokens = 0  # between the thought's tags

    @property
    def is_thinking(self) -> bool:
        return self._step == self._in_thought

    @property
    def may_think(self) -> bool:
        return self._step in (self._at_start, self._in_thought)

    @property
    def tokens_at_most(self) -> int:
        return self.tokens + len(self._unsure)

    def push(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that this text releases."""
        if self._step is None:
            return "", text
        was_thinking, length, text = self.is_thinking, len(text), self._held + text
        while text and self._step is not None and (rest := self._step(text)) is not None:
            text = rest
        self._held = text
        if self._step is None or (last and not self._is_mark_cut_short(text)):
            self._release(text)
        thought, answer, self._thought, self._answer = self._thought, self._answer, "", ""
        if (was_thinking or thought) and not self._is_closing:
            self._unsure.append(length)
            while thought and sum(self._unsure) > self._past_thought:
                self.tokens, self._unsure = self.tokens + 1, self._unsure[1:]
        return thought, answer

    def closing(self) -> str:
        """The text that would close the open thought from here, up to where the answer starts."""
        format, begun = self._format, self._held.lstrip()
        whole = format.closing + format.gap
        if begun and whole.startswith(begun):
            return whole.removeprefix(begun)
        return "\n" * (format.gap.isspace() and not self._held) + whole

    def stop_counting(self) -> None:
        """Says that the tokens from here on are not the model's own thought."""
        self.tokens, self._unsure, self._is_closing = self.tokens_at_most, [], True

    def _is_mark_cut_short(self, held: str) -> bool:
        """Held text with no whole tag in it only looked like a mark."""
        return not self.is_thinking and re.search(TAG, held) is not None

    def _release(self, text: str, *, followed_by: int = 0) -> None:
        if not self.is_thinking:
            self._answer += text
        elif text:
            self._thought += "\n" * self._is_new_thought + text
            self._has_thought, self._is_new_thought, self._past_thought = True, False, followed_by

    def _at_start(self, text: str) -> str | None:
        format = self._format
        between = format.between_messages
        steps = [(mark(f" {format.opening}"), self._in_thought)]
        if between:
            steps += [
                (mark(*format.answer_openings), self._in_wrapper),
                (mark(*between), self._at_start),
            ]
        for opening, step in steps:
            if found := opening.whole.match(text):
                self._is_new_thought = self._has_thought
                self._step = None if self._is_constrained and step == self._in_wrapper else step
                return text[found.end() :]
        if any(opening.begun.match(text) for opening, _ in steps):
            return None
        self._step, self._call = self._in_call if between else None, JsonReader()
        return text

    def _in_thought(self, text: str) -> str | None:
        format = self._format
        if text[0].isspace() and (self._is_new_thought or not self._has_thought):
            return text.lstrip()
        ends = [f" {layout}" for layout in (format.closing, self._call_start) if layout]
        before, end, rest = mark(*ends).search(text)
        self._release(before, followed_by=len(text) - len(before))
        if end is None:
            return rest if before else None
        if not end[0].endswith(format.closing):
            self._step = None
            return end[0] + rest
        self._step = self._at_start if format.between_messages else self._in_gap
        self._gap_left = len(format.gap)
        return rest

    def _in_gap(self, text: str) -> str | None:
        if self._gap_left and text[0] == "\n":
            self._gap_left -= 1
            return text[1:]
        if any(openings := self._format.answer_openings):
            opening = mark(*(f" {layout}" for layout in openings if layout))
            if found := opening.whole.match(text):
                self._step = None if self._is_constrained else self._in_wrapper
                return text[found.end() :]
            if opening.begun.match(text):
                return None
        self._step = None
        return text

    def _in_wrapper(self, text: str) -> str | None:
        before, end, rest = mark(self._format.answer_closing).search(text)
        self._release(before)
        if end:
            self._step = self._at_start if self._format.between_messages else None
        return rest if end or before else None

    def _in_call(self, text: str) -> str:
        """A message that is neither thought nor answer is passed on, header and all."""
        passed, rest = self._call.push(text)
        self._release(passed)
        if rest is not None:
            self._step = self._at_start
        return rest or ""
