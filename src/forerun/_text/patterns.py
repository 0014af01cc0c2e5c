"""Pieces of regular expressions that mean the same to Python and to llguidance."""

from collections.abc import Callable

SPACE = r"[ \t\r\n]{0,32}"  # bounded, so that little text is ever held back for it

Spell = Callable[[str], str]


def exactly(text: str) -> str:
    """Matches this ASCII text."""
    return "".join(c if c.isalnum() else f"\\x{ord(c):02x}" for c in text)


def as_far_as_it_goes(text: str) -> str:
    """Like `exactly`, but also matches if the input ends part of the way. For Python only."""
    return "".join(f"(?:{exactly(c)}|\\Z)" for c in text)


NAME, ID = "\0", "\1"  # in a layout, these stand for a tool's name and a call's id
