"""Sets of texts, whatever their spelling: regular expressions with intersection and complement.

They compare by identity, since parts are shared and a walk of the whole could take very long.
"""

from collections.abc import Iterable
from dataclasses import dataclass

Ranges = tuple[tuple[int, int], ...]  # of code points: sorted, apart, and with both ends included

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))  # UTF-8 has no surrogates


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def within(ranges: Ranges, others: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in ranges for c, d in others)
    return tuple((low, high) for low, high in pairs if low <= high)


def outside(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), 0x10FFFF]
    return within(tuple(zip(starts, ends, strict=True)), UNICODE)


def ranges_of(characters: Iterable[str]) -> Ranges:
    return merged((ord(c), ord(c)) for c in characters)


@dataclass(frozen=True, eq=False)
class Character:
    ranges: Ranges


@dataclass(frozen=True, eq=False)
class Words:
    words: frozenset[str]


@dataclass(frozen=True, eq=False)
class Chain:
    parts: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Either:
    parts: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Both:
    parts: tuple["Language", ...]


@dataclass(frozen=True, eq=False)
class Not:
    part: "Language"


@dataclass(frozen=True, eq=False)
class Repeat:
    part: "Language"
    least: int
    most: int | None


Language = Character | Words | Chain | Either | Both | Not | Repeat

ANY_CHARACTER = Character(UNICODE)
ANY_TEXT = Repeat(ANY_CHARACTER, 0, None)
EMPTY_TEXT = Chain(())
NO_TEXT = Either(())


def words(*texts: str) -> Words:
    return Words(frozenset(texts))


def chain(*parts: Language) -> Language:
    kept = tuple(part for part in parts if part is not EMPTY_TEXT)
    if NO_TEXT in kept:
        return NO_TEXT
    return Chain(kept) if len(kept) > 1 else kept[0] if kept else EMPTY_TEXT


def either(*parts: Language) -> Language:
    kept = tuple(dict.fromkeys(part for part in parts if part is not NO_TEXT))
    if ANY_TEXT in kept:
        return ANY_TEXT
    return Either(kept) if len(kept) > 1 else kept[0] if kept else NO_TEXT


def both(*parts: Language) -> Language:
    kept = tuple(dict.fromkeys(part for part in parts if part is not ANY_TEXT))
    if NO_TEXT in kept:
        return NO_TEXT
    return Both(kept) if len(kept) > 1 else kept[0] if kept else ANY_TEXT


def without(part: Language) -> Language:
    """The texts that do not hold `part` anywhere."""
    return Not(chain(ANY_TEXT, part, ANY_TEXT))


def matches(language: Language, text: str) -> bool:
    known: dict[tuple[Language, int], set[int]] = {}

    def after(part: Language, starts: set[int]) -> set[int]:
        for start in starts:
            if (part, start) not in known:
                known[part, start] = ends(part, start)
        return set().union(*(known[part, start] for start in starts))

    def ends(language: Language, start: int) -> set[int]:
        places = {start}
        if language is ANY_TEXT:
            return set(range(start, len(text) + 1))
        match language:
            case Character(ranges):
                point = ord(text[start]) if start < len(text) else -1
                return {start + 1} if any(a <= point <= b for a, b in ranges) else set()
            case Words(choices):
                return {start + len(word) for word in choices if text.startswith(word, start)}
            case Chain(parts):
                for part in parts:
                    places = after(part, places)
                return places
            case Either(parts):
                return set().union(*(after(part, places) for part in parts))
            case Both(parts):
                return set.intersection(*(after(part, places) for part in parts))
            case Not(part):
                return ends(ANY_TEXT, start) - after(part, places)
            case Repeat(part, least, most):
                for _ in range(min(least, len(text) + 1)):  # any more could only be empty
                    places = after(part, places)
                found, count = set(places), least
                while places and count != most:
                    places, count = after(part, places) - found, count + 1
                    found |= places
                return found

    return language is ANY_TEXT or len(text) in ends(language, 0)
