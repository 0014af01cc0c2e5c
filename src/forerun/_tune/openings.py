"""The prompts from which a model writes its own questions, and answers them."""

import random
import re
from collections import deque

from forerun._errors import ForerunError
from forerun._text.calibration_prompts import PASSAGES
from forerun._text.chat import chat_prompt, encode_chat
from forerun._text.splices import END
from forerun._text.vocabulary import Vocabulary

# Left to itself, a model asks mostly one kind of question. These are model-written.
_OPENERS = (
    *("", "What", "What is the", "What are some", "What should I", "What's the difference"),
    *("How", "How do I", "How does", "How can", "Why", "Why do", "Who", "When did", "Which"),
    *("Is it", "Can you", "Can you explain", "Could you help me", "Please", "Hi!", "My"),
    *("I", "I'm", "I have a", "I need", "I want to", "Explain", "Explain how", "Describe"),
    *("Tell me about", "Give me", "List", "Suggest", "Compare", "Summarize", "Plan", "Create a"),
    *("Write a", "Write a short story about", "Write an email", "Write a Python function"),
    *("Write a program", "In JavaScript, how", "Solve", "If a", "Translate", "Imagine"),
)
_REMEMBERED = 2000  # questions, with which a new one is compared
_LIKENESS = 0.7  # the share of their words that near-duplicates have in common
_WHOLE_SENTENCES = re.compile(r"(?s).{20,}[.?!\u3002\uff1f](?=\s|$)")


class Openings:
    """A text has two parts: a start, drawn freely, and then the answer to it.

    For a model without a working chat template, the answer simply goes on from the start.
    """

    def __init__(self, vocabulary: Vocabulary, room: int, rng: random.Random) -> None:
        """No prompt will have more than `room` tokens."""
        self._vocabulary, self._room, self._rng = vocabulary, room, rng
        self._asked: deque[frozenset[str]] = deque(maxlen=_REMEMBERED)
        self._efforts = ("none", "medium") if vocabulary.thought_format else (None,)
        turns = {
            (opener, effort): self._open_turn(opener, effort)
            for opener in _OPENERS
            for effort in self._efforts
        }
        self._starts = [(*key, ids) for key, ids in turns.items() if 0 < len(ids) <= room // 2]
        self.chats = bool(self._starts)
        if not self.chats:
            passages = (vocabulary.encode(passage, True)[: room // 2] for passage in PASSAGES)
            self._starts = [("", None, ids or [0]) for ids in passages]

    def start(self) -> tuple[int, list[int]]:
        """Its number, for `answer`, and its prompt."""
        number = self._rng.randrange(len(self._starts))
        return number, self._starts[number][2]

    def answer(self, number: int, written: list[int], ended: bool) -> list[int] | None:
        """The prompt after the model has `written` a start. None if that is not worth answering."""
        opener, effort, prompt = self._starts[number]
        question = (opener + self._text(written)).strip()
        if not ended and (whole := _WHOLE_SENTENCES.match(question)):
            question = whole[0]
        if not self._is_new(question):
            return None
        if not self.chats:
            return None if ended else (prompt + written)[: self._room]
        chat = [{"role": "user", "content": question}]
        try:
            ids = encode_chat(self._vocabulary, chat, None, {}, effort=effort)
        except ForerunError:
            return None
        return ids if len(ids) <= self._room else None

    def _open_turn(self, opener: str, effort: str | None) -> list[int]:
        """Empty if the template is missing or fails."""
        chat = [{"role": "user", "content": opener + END}]
        try:
            text = chat_prompt(self._vocabulary, chat, None, {}, effort=effort).text
        except ForerunError:
            return []
        before, found, _ = text.partition(END)
        return self._vocabulary.encode_rendered(before) if found else []

    def _text(self, tokens: list[int]) -> str:
        return b"".join(map(self._vocabulary.token_bytes, tokens)).decode(errors="ignore")

    def _is_new(self, question: str) -> bool:
        words = frozenset(re.findall(r"\w+", question.lower()))
        if not words or any(
            len(words & other) >= _LIKENESS * len(words | other) for other in self._asked
        ):
            return False
        self._asked.append(words)
        return True
