"""Reads a schema's regular expression: ECMAScript's syntax, and what Python and Rust add to it."""

import re
from dataclasses import dataclass
from functools import lru_cache

from forerun._text.schemas.classes import SHORT_CLASSES, in_any_case, named_class
from forerun._text.schemas.languages import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY_TEXT,
    NO_TEXT,
    UNICODE,
    Character,
    Language,
    Not,
    Ranges,
    Repeat,
    both,
    chain,
    either,
    matches,
    merged,
    outside,
    ranges_of,
    within,
)

MOST_REPEATS = 10**9  # llguidance counts in 32 bits, and no model writes this much
_DEEPEST = 40  # groups, and also assertions in a row: llguidance compiles them by recursion
_CONTROLS = {"a": "\a", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "0": "\0"}
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class PatternError(Exception):
    """A pattern is malformed, or is no regular language."""


@dataclass(frozen=True)
class _Assertion:
    kind: str  # ^, $, = or !
    ahead: "_Branches | None" = None


@dataclass(frozen=True)
class _Branches:
    """A group with assertions, whose meaning depends on what is around it."""

    branches: list[list["Language | _Assertion | _Branches"]]


@lru_cache(1024)
def searched(pattern: str) -> Language:
    """The texts in which the pattern finds a match."""
    reader = _Reader(pattern)
    branches = reader.branches("", 0)
    if reader.at < len(pattern):
        raise PatternError("a group is closed but not opened")
    first, later = _followed(branches, ANY_TEXT, ANY_TEXT, 0)[:2]
    if first is later:
        return chain(ANY_TEXT, later)
    return either(first, chain(ANY_CHARACTER, ANY_TEXT, later))


def whole(pattern: str) -> Language:
    return searched(f"^(?:{pattern})$")


def _followed(
    group: _Branches, first: Language, later: Language, depth: int
) -> tuple[Language, Language, int]:
    """The group and then the rest of the text: at the text's start, and anywhere later.

    `first` and `later` are that rest. With it in hand, a look-ahead is an intersection.
    """
    results = []
    for branch in group.branches:
        a, b, level = first, later, depth
        for item in reversed(branch):
            same, level = a is b, level + 1
            if level > 2 * _DEEPEST:
                raise PatternError("it has too many assertions")
            if isinstance(item, _Branches):
                a, b, level = _followed(item, a, b, level)
                continue
            if not isinstance(item, _Assertion):
                b = chain(item, b)
                a = either(a, b) if not same and matches(item, "") else b
                continue
            if item.ahead:
                x, y, _ = _followed(item.ahead, ANY_TEXT, ANY_TEXT, level)
                same = same and x is y
                a, b = (both(z, w if item.kind == "=" else Not(w)) for z, w in ((a, x), (b, y)))
            elif item.kind == "$":
                a, b = (EMPTY_TEXT if matches(z, "") else NO_TEXT for z in (a, b))
            else:
                b, same = NO_TEXT, False
            a = b if same else a
        results.append((a, b, level))
    later = either(*(b for _, b, _ in results))
    first = later if all(a is b for a, b, _ in results) else either(*(a for a, _, _ in results))
    return first, later, max(level for _, _, level in results)


class _Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self.at = 0

    def _take(self, expected: str) -> re.Match[str] | None:
        if match := re.compile(expected, re.DOTALL | re.ASCII).match(self._pattern, self.at):
            self.at = match.end()
        return match

    def branches(self, flags: str, depth: int) -> _Branches:
        if depth > _DEEPEST:
            raise PatternError("its groups are nested too deeply")
        branches: list[list[Language | _Assertion | _Branches]] = []
        while not branches or self._take(r"\|"):
            branches.append([])
            plain: list[Language] = []
            while not self._take(r"(?=[|)]|\Z)"):
                if match := self._take(r"\(\?([isuU]*)(?:-([isuU]+))?\)"):
                    flags = _changed(flags, match)
                    continue
                item = self._repeated(self._atom(flags, depth))
                if isinstance(item, _Assertion | _Branches):
                    branches[-1] += [chain(*plain), item] if plain else [item]
                    plain = []
                else:
                    plain.append(item)
            branches[-1] += [chain(*plain)] if plain else []
        return _Branches(branches)

    def _repeated(
        self, item: Language | _Assertion | _Branches
    ) -> Language | _Assertion | _Branches:
        match = self._take(r"(?:([*+?])|\{(\d{1,30})(,?)(\d{0,30})\})\??")
        if not match:
            return item
        if match[1]:
            least, most = _SIGNS[match[1]]
        else:
            least = int(match[2])
            most = int(match[4]) if match[4] else None if match[3] else least
        if least > min(MOST_REPEATS, least if most is None else most):
            raise PatternError(f"{match[0]} is no possible count")
        if not isinstance(item, _Assertion | _Branches):
            return Repeat(item, least, None if most is None or most > MOST_REPEATS else most)
        if most != 1:
            raise PatternError("it repeats an anchor or a look-ahead")
        return item if least else _Branches([[item], []])

    def _atom(self, flags: str, depth: int) -> Language | _Assertion | _Branches:
        if match := self._take(r"(\^|\\A)|\$|\\[zZ]"):
            return _Assertion("^" if match[1] else "$")
        if match := self._take(r"\((?:\?(?:([isuU]*)(?:-([isuU]+))?:|P?<\w+>|([=!]))|(?!\?))"):
            group = self.branches(_changed(flags, match), depth + 1)
            if not self._take(r"\)"):
                raise PatternError("a group is not closed")
            if match[3]:
                return _Assertion(match[3], group)
            items = [item for branch in group.branches for item in branch or [EMPTY_TEXT]]
            plain = [item for item in items if not isinstance(item, _Assertion | _Branches)]
            return either(*plain) if len(plain) == len(items) else group
        if match := self._take(r"\(\?.{0,2}|[*+?]|\{\d*,\d*\}"):
            raise PatternError(f"{match[0]} is not supported there")
        if self._take(r"\."):
            return ANY_CHARACTER if "s" in flags else Character(outside(ranges_of("\n")))
        opening = self._take(r"\[(\^?)")
        ranges = self._class() if opening else self._character()
        ranges = in_any_case(ranges) if "i" in flags else ranges
        return Character(outside(ranges) if opening and opening[1] else within(ranges, UNICODE))

    def _class(self) -> Ranges:
        # To ECMAScript, [^] is any character. To the others, []a] has a bracket in it.
        found = list(ranges_of("]")) if self._take(r"\](?=[^\[\]\\]*\])") else []
        while not self._take(r"\]"):
            if self._take(r"&&\[|--\["):
                raise PatternError("operations on classes are not supported")
            if match := self._take(r"\[:(\^?)([a-z]+):\]"):
                found += _named(match[2], bool(match[1]), posix=True)
                continue
            low = ranges_of("\b") if self._take(r"\\b") else self._character()
            if _is_single(low) and self._take(r"-(?!\]|\\[dDsSwWpP])"):
                high = self._character()
                if high < low:
                    raise PatternError("a range runs backwards")
                low = ((low[0][0], high[0][0]),)
            found += low
        return merged(found)

    def _character(self) -> Ranges:
        if match := self._take(r"\\([dswDSW])"):
            ranges = SHORT_CLASSES[match[1].lower()]
            return outside(ranges) if match[1].isupper() else ranges
        if match := self._take(r"\\([pP])(?:\{(?:\w+=)?([\w ]+)\}|([A-Z]))"):
            return _named(match[2] or match[3], match[1] == "P")
        if match := self._take(r"(?i)\\u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})"):
            return ranges_of(bytes.fromhex(match[1] + match[2]).decode("utf-16-be"))
        digit = "[0-9a-fA-F]"
        if match := self._take(
            rf"\\(?:[xu]\{{({digit}{{1,6}})\}}|x({digit}{{2}})|u({digit}{{4}})|U({digit}{{8}}))"
        ):
            point = int("".join(match.groups("")), 16)
            return ((point, point),)
        if match := self._take(r"\\([afnrtv]|0(?!\d))"):
            return ranges_of(_CONTROLS[match[1]])
        if match := self._take(r"\\([^a-zA-Z0-9])|([^\\])"):
            return ranges_of(match[1] or match[2])
        rest = self._pattern[self.at : self.at + 2]
        raise PatternError(f"{rest} is not supported" if rest else "a class is not closed")


def _changed(flags: str, match: re.Match[str]) -> str:
    return "".join(flag for flag in flags + (match[1] or "") if flag not in (match[2] or ""))


def _is_single(ranges: Ranges) -> bool:
    return len(ranges) == 1 and ranges[0][0] == ranges[0][1]


def _named(name: str, negated: bool, posix: bool = False) -> Ranges:
    ranges = named_class(name)
    if not ranges:
        raise PatternError(f"there is no class named {name}")
    ranges = within(ranges, ((0, 127),)) if posix else ranges
    return outside(ranges) if negated else ranges
