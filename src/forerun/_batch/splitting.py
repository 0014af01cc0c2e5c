"""Cuts text into requests without parsing them, so that a broken one harms no other."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

LONGEST = 1 << 24  # characters in a request: several times the longest context of any model
_BLOCK = 1 << 16
_BLANK = " \t\n\ufeff\x1a"  # joined files have BOMs in the middle; DOS ends a file with Ctrl-Z

_STRING = r'"(?:[^"\\\n]++|\\.)*+"?'  # an unclosed string ends with its line
_GAP = re.compile(rf"[{_BLANK},]*+")
_FILLING = re.compile(rf'(?:[^][{{}}"]++|{_STRING})*+')  # up to the next bracket
_SCALAR = re.compile(rf'(?s:{_STRING}|.)(?:[^][{{}}",\n]++|{_STRING})*+')


class Piece(NamedTuple):
    line: int  # where it starts, from 1
    text: str  # a request that is too long is truncated, but stays longer than LONGEST


class BrokenArray(Exception):
    """There is no telling where the next request starts."""


def split(file: TextIO) -> Iterator[Piece]:
    """From JSON Lines or a JSON array."""
    file.seek(0)
    head = file.read(_BLOCK).lstrip(_BLANK)
    file.seek(0)
    return _Array(file).pieces() if _opens_array(head) else _objects(file)


def plain_lines(file: TextIO) -> Iterator[Piece]:
    """Each line that is not blank, as a request with it as the prompt."""
    file.seek(0)
    for number, line in enumerate(_lines(file), 1):
        if line.strip(_BLANK):
            prompt = line.removesuffix("\n").lstrip("\ufeff")
            yield Piece(number, json.dumps({"prompt": prompt}, ensure_ascii=False))


def looks_like_json(file: TextIO) -> bool:
    file.seek(0)
    head = file.read(_BLOCK).lstrip(_BLANK)
    return bool(re.match(r'\[\s*(?:[]{"]|$)', head) or re.search(r"(?m)^[ \t]*\{", head))


def _opens_array(head: str) -> bool:
    """Whether this is a JSON array, rather than JSON Lines whose bad first line starts with "["."""
    first, _, rest = head.partition("\n")
    stands_alone = not first.rstrip(_BLANK).endswith(("[", ",", "{", "}"))
    return first.startswith("[") and not (stands_alone and "\n{" in f"\n{rest}")


def _objects(file: TextIO) -> Iterator[Piece]:
    """Objects on one line each, or pretty-printed as by jq: "{" alone, indented lines, then "}"."""
    spread: list[str] = []
    start = size = 0
    for number, line in enumerate(_lines(file), 1):
        text = line if len(line) > LONGEST else line.strip(_BLANK).removesuffix(",")
        if spread:
            closes = line.startswith("}")
            belongs = closes or line.startswith((" ", "\t", "\n"))
            if belongs and size <= LONGEST:
                spread.append(text if closes else line)
                size += len(spread[-1])
            if closes or not belongs:
                yield Piece(start, "".join(spread))
                spread = []
            if belongs:
                continue
        if text == "{":
            spread, start, size = ["{\n"], number, 2
        elif text:
            yield Piece(number, text)
    if spread:
        yield Piece(start, "".join(spread))


def _lines(file: TextIO) -> Iterator[str]:
    while line := file.readline(LONGEST + 1):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = file.readline(_BLOCK)
        yield line


class _Array:
    """Holds one block of the text, or one element if that is longer."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._text, self._at, self._line = "", 0, 1

    def pieces(self) -> Iterator[Piece]:
        inside, last = False, 1
        while character := self._skip_gap():
            if character == ("]" if inside else "["):
                inside = not inside
                self._take(1)
            elif inside:
                last = self._line
                yield Piece(last, self._take(self._element_length()))
            else:
                raise BrokenArray(f"line {self._line} goes on after the end of the JSON array")
        if inside:
            raise BrokenArray(f"the JSON array is not closed; see from line {last} on")

    def _skip_gap(self) -> str:
        """Returns the next character, or nothing at the end."""
        while True:
            self._take(self._end_of(_GAP, self._at) - self._at)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _element_length(self) -> int:
        while (end := self._element_end()) is None:
            if len(self._text) - self._at > LONGEST or not self._read_more():
                raise BrokenArray(
                    f"the request that starts on line {self._line} is not closed, or has over "
                    f"{LONGEST:,} characters"
                )
        return end - self._at

    def _element_end(self) -> int | None:
        """None if the element may go on beyond the text that has been read."""
        text, at, depth = self._text, self._at, 0
        if text[at] not in "[{":
            end = self._end_of(_SCALAR, at)
            return end if end < len(text) else None
        while at < len(text):
            depth += 1 if text[at] in "[{" else -1
            if not depth:
                return at + 1
            at = self._end_of(_FILLING, at + 1)
        return None

    def _end_of(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.match(self._text, start)
        assert match
        return match.end()

    def _take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += length
        self._line += taken.count("\n")
        return taken

    def _read_more(self) -> bool:
        """At least doubles the unconsumed text, so a long element is not rescanned often."""
        more = self._file.read(max(_BLOCK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
