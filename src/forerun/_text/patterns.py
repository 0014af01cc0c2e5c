"""Regular expressions for the marks in an output, which mean the same to Python and llguidance.

A layout is a mark as its family writes it, such as `<tool_call>\\n{"name": ` or `[THINK]`. Where it
has white space, and next to JSON's punctuation, a model may write other white space or none.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

NAME, ID = "\0", "\1"  # in a layout, these stand for a tool's name and a call's id
SPACE = r"[ \t\r\n]{0,32}"  # bounded, so that little text is ever held back for it
TAG = r'<[|/]?[a-z_"]+\|?>|\[/?[A-Z_]+\]'  # what a vocabulary may have as one token

_PUNCTUATION = set("{}[],:;")
_WORD = re.compile(rf"(\s*)({TAG}|[{{}}\[\],:;]|(?:(?!{TAG})[^\s{{}}\[\],:;])+)")
_ANY_NAME, _ANY_ID = "[A-Za-z0-9_.:/-]{1,128}", "[A-Za-z0-9_-]{1,64}"

Spell = Callable[[str], str]


def exactly(text: str) -> str:
    """Matches this ASCII text."""
    return "".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in text)


def as_far_as_it_goes(text: str) -> str:
    """Like `exactly`, but also matches if the input ends part of the way. For Python only."""
    return "".join(f"(?:{exactly(c)}|\\Z)" for c in text)


def words(layout: str, space: str = SPACE, spell: Spell = exactly) -> list[str]:
    """A pattern for each word of a layout, with the white space that may go with it.

    Space goes with the punctuation before it, or else with the word after it. NAME is left in.
    """
    some_id = _ANY_ID if spell is exactly else f"(?:{_ANY_ID}|\\Z)"
    patterns, previous = [], ""
    for gap, word in _WORD.findall(layout):
        pattern = "".join({NAME: NAME, ID: some_id}.get(c) or spell(c) for c in word)
        if gap and re.fullmatch(r"[\w\0]\w", previous[-1:] + word[0]):
            pattern = spell(" ") + pattern  # or the two words would run together
        elif previous not in _PUNCTUATION and (gap or (previous and word in _PUNCTUATION)):
            pattern = space + pattern
        patterns.append(pattern + space * (word in _PUNCTUATION))
        previous = word
    if layout[-1:].isspace() and previous not in _PUNCTUATION:
        return [*patterns[:-1], "".join(patterns[-1:]) + space]
    return patterns


class Mark(NamedTuple):
    """Finds any of some layouts in text that comes piece by piece."""

    whole: re.Pattern[str]
    begun: re.Pattern[str]  # also matches what may still become one

    def search(self, text: str) -> tuple[str, re.Match[str] | None, str]:
        """The text before the first mark, the mark, and the text after it.

        With no whole mark, the last part is the text that may still become one.
        """
        if found := self.whole.search(text):
            return text[: found.start()], found, text[found.end() :]
        unsure = self.begun.search(text)
        safe = unsure.start() if unsure else len(text)
        return text[:safe], None, text[safe:]


@functools.cache
def mark(*layouts: str, before: str = "") -> Mark:
    """A mark counts only if the text `before` follows it. `name_in` reads a match's NAME."""

    def compiled(spell: Spell, name: str) -> re.Pattern[str]:
        choices = "|".join("".join(words(layout, spell=spell)) for layout in layouts)
        return re.compile(f"(?:{choices.replace(NAME, name) or '(?!)'})(?={spell(before)})")

    return Mark(
        compiled(exactly, f"({_ANY_NAME})"), compiled(as_far_as_it_goes, f"(?:{_ANY_NAME}|\\Z)")
    )


def name_in(found: re.Match[str]) -> str | None:
    return found[found.lastindex] if found.lastindex else None
