"""Keeps pictures in their places among a chat's text, while all else treats that as text."""

import functools
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from forerun._errors import SettingError
from forerun._formats.pictures import MOST_PICTURES

Part = Mapping[str, Any]


class PictureMarks:
    """One chat's picture parts, still unread. A mark stands for each in its message's content."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.names: list[str] = []  # for errors

    def add(self, part: Part, message: int) -> str:
        if (number := len(self.parts)) == MOST_PICTURES:
            raise SettingError(f"the chat has more than {MOST_PICTURES} pictures; send fewer")
        self.parts.append(part)
        self.names.append(f"picture {number + 1} (in message {message})")
        return self.mark(number)

    def mark(self, number: int) -> str:
        return f"{self._nonce}p{number}X"

    def numbers(self, text: str) -> list[int]:
        return [int(number) for number in self._split(text)[1::2]]

    def replaced(self, text: str, change: Callable[[int], str]) -> str:
        pieces = self._split(text)
        pieces[1::2] = [change(int(number)) for number in pieces[1::2]]
        return "".join(pieces)

    def as_parts(self, text: str, part_of: Callable[[int], Part]) -> list[Part]:
        return [
            part_of(int(piece)) if at % 2 else {"type": "text", "text": piece}
            for at, piece in enumerate(self._split(text))
            if piece
        ]

    def _split(self, text: str) -> list[str]:
        """Texts, with a picture's number between each two."""
        first, *others = text.split(f"{self._nonce}p") if self.parts else [text]
        return [first, *(piece for other in others for piece in other.split("X", 1))]

    @functools.cached_property
    def _nonce(self) -> str:
        """No input will contain it. Having only letters and digits, it survives JSON."""
        return "X" + secrets.token_hex(12)
