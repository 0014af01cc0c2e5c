"""Turns a set of texts into a terminal, with each character in all its spellings.

No spelling begins another, so intersections and complements carry over from texts to spellings,
and no pattern can let a quote through.
"""

import string
from functools import lru_cache
from itertools import groupby
from os.path import commonprefix

from forerun._text.schemas.languages import (
    ANY_TEXT,
    Both,
    Chain,
    Character,
    Either,
    Language,
    Not,
    Ranges,
    Repeat,
    Words,
    merged,
    outside,
    ranges_of,
    within,
)
from forerun._text.schemas.lark import NOTHING, Lark, literal, repeated

_SHORT = {'"': '"', "\\": "\\", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t"}
_SHORT_ESCAPES = {
    "json": _SHORT | {"/": "/"},
    "python": _SHORT | {"'": "'", "\a": "a", "\v": "v"},
}
_NEVER_RAW = {"json": "".join(map(chr, range(32))) + "\\", "python": "\0\\"}
_PLAIN = frozenset(string.ascii_letters + string.digits + " _-.")


class Speller:
    """Spells what is between two of `quote`. With no `escapes`, each character is only itself.

    With `plain_words`, the letters of fixed words are never escaped, which leaves them forced.
    """

    def __init__(
        self, lark: Lark, escapes: str | None = None, quote: str = "", plain_words: bool = False
    ) -> None:
        self._lark, self._escapes, self._quote = lark, escapes, quote
        self._plain = _PLAIN if plain_words else frozenset()
        self._known: dict[Language, str] = {}
        self._letters: dict[str, str] = {}

    def __call__(self, language: Language) -> str:
        if language not in self._known:
            self._known[language] = self._lark.terminal(self._body(language))
        return self._known[language]

    def _body(self, language: Language) -> str:
        match language:
            case Character(ranges):
                return _character(ranges, self._escapes, self._quote)
            case Words(words):
                return self._trie(sorted(words))
            case Chain(parts):
                return " ".join(map(self, parts)) or '""'
            case Either(parts):
                return " | ".join(map(self, parts)) or NOTHING
            case Both(parts):
                kept = [self(part) for part in parts if not isinstance(part, Not)]
                left_out = [self._other(part.part) for part in parts if isinstance(part, Not)]
                return " & ".join((kept or [self(ANY_TEXT)]) + left_out)
            case Not(part):
                return f"{self(ANY_TEXT)} & {self._other(part)}"
            case Repeat(part, least, most):
                return repeated(self(part), least, most)

    def _other(self, language: Language) -> str:
        if isinstance(language, Chain) and language.parts[-1:] == (ANY_TEXT,):
            return "~" + self._lark.starting(" ".join(map(self, language.parts[:-1])))
        return "~" + self(language)

    def _trie(self, words: list[str]) -> str:
        """Words share their beginnings, or each step of the lexer would go through them all."""
        options = []
        for _, group in groupby(words, lambda word: word[:1]):
            alike = list(group)
            start = commonprefix(alike)  # noqa: RUF071
            options.append(self._word(start))
            if len(alike) > 1:
                rest = self._trie([word[len(start) :] for word in alike])
                options[-1] += " " + self._lark.terminal(rest)
        return " | ".join(options) or NOTHING

    def _word(self, word: str) -> str:
        if not self._escapes or not word:
            return literal(word)
        return " ".join(
            literal("".join(run)) if is_plain else " ".join(map(self._letter, run))
            for is_plain, run in groupby(word, self._plain.__contains__)
        )

    def _letter(self, letter: str) -> str:
        if letter not in self._letters:
            self._letters[letter] = self(Character(ranges_of(letter)))
        return self._letters[letter]


@lru_cache(4096)
def _character(ranges: Ranges, escapes: str | None, quote: str) -> str:
    raw = within(ranges, outside(ranges_of(_NEVER_RAW[escapes] + quote if escapes else "")))
    options = [_class(raw)] if raw else []
    if escapes and ranges:
        short = _SHORT_ESCAPES[escapes].items()
        letters = ranges_of(letter for c, letter in short if within(ranges, ranges_of(c)))
        escaped = [_class(letters)] if letters else []
        forms = [("u", 4, 16)]
        forms += [("x", 2, 16), ("U", 8, 16), ("", 3, 8)] if escapes == "python" else []
        for letter, width, base in forms:
            if fitting := within(ranges, ((0, base**width - 1),)):
                escaped.append(letter + _digits(fitting, width, base))
        for highs, lows in _split(within(ranges, ((0x10000, 0x10FFFF),)), 0x400):
            if escapes == "json":  # a surrogate pair
                high, low = _moved(highs, 0xD800 - 0x40), _moved(lows, 0xDC00)
                escaped.append(rf"u{_digits(high, 4, 16)}\\u{_digits(low, 4, 16)}")
        options.append(rf"\\(?:{'|'.join(escaped)})")
    return f"/{'|'.join(options)}/" if options else NOTHING


def _class(ranges: Ranges) -> str:
    def one(point: int) -> str:
        return chr(point) if point < 128 and chr(point).isalnum() else rf"\x{{{point:x}}}"

    return "[" + "".join(one(a) + (f"-{one(b)}" if b > a else "") for a, b in ranges) + "]"


def _digits(ranges: Ranges, width: int, base: int) -> str:
    """Matches these numbers, written with so many digits."""
    if width == 0:
        return ""
    options = []
    for firsts, rest in _split(ranges, base ** (width - 1)):
        digits = "".join(f"{n:x}" for low, high in firsts for n in range(low, high + 1))
        options.append(_class(ranges_of(digits + digits.upper())) + _digits(rest, width - 1, base))
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


def _split(ranges: Ranges, unit: int) -> list[tuple[Ranges, Ranges]]:
    """Divides numbers by `unit`: quotients, grouped by the remainders that go with them."""
    remainders: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        for quotient in range(low // unit, high // unit + 1):
            start = quotient * unit
            part = (max(low - start, 0), min(high - start, unit - 1))
            remainders.setdefault(quotient, []).append(part)
    groups: dict[Ranges, list[tuple[int, int]]] = {}
    for quotient, rest in remainders.items():
        groups.setdefault(tuple(rest), []).append((quotient, quotient))
    return [(merged(quotients), rest) for rest, quotients in groups.items()]


def _moved(ranges: Ranges, by: int) -> Ranges:
    return tuple((low + by, high + by) for low, high in ranges)
