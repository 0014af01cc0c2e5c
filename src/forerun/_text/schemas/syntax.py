"""The terminals of one notation: its punctuation, strings, names and words."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from forerun._text.notations import Literals
from forerun._text.schemas import numbers
from forerun._text.schemas.keywords import is_number
from forerun._text.schemas.languages import (
    ANY_CHARACTER,
    ANY_TEXT,
    Language,
    Repeat,
    Words,
    both,
    either,
    matches,
    without,
    words,
)
from forerun._text.schemas.lark import Lark, literal, repeated
from forerun._text.schemas.regexes import whole
from forerun._text.schemas.spellings import Speller

# Compact, spaced or indented, but never endless.
GAP = r"(?:[ \t]{1,4}|[ \t]?(?:\r?\n){1,2}[ \t]{0,64})?"
_BARE_LETTER = r"""[^\s\x00-\x1f:=,()\[\]{}<>"']"""
_BARE = whole(f"{_BARE_LETTER}+( +{_BARE_LETTER}+)*")


@dataclass(frozen=True)
class AnswerSpacing:
    """llguidance's patterns. Each sign is a terminal, as in the calls that may stand instead."""

    comma: str
    colon: str
    skipped: str | None  # may come once between any two terminals


class Syntax:
    """With no `spacing`, it is a call's. No string's text may match `never`."""

    def __init__(
        self, literals: Literals, spacing: AnswerSpacing | None = None, never: str = ""
    ) -> None:
        self.lark, self.literals, self.spacing, self.never = Lark(), literals, spacing, never
        self.raw = Speller(self.lark)
        self._spellers = {
            quote: Speller(self.lark, literals.escapes, quote) for quote in literals.quotes
        }
        self._plain = Speller(self.lark, literals.escapes, '"', plain_words=True)

    def afresh(self) -> "Syntax":
        return Syntax(self.literals, self.spacing, self.never)

    def sign(self, sign: str) -> str:
        if self.spacing:
            pattern = {",": self.spacing.comma, ":": self.spacing.colon}.get(sign)
            return literal(sign) if pattern is None else self.lark.terminal(f"/{pattern}/")
        gap = self.lark.terminal(f"/{GAP}/")
        before, after = "" if sign in "([{" else gap, "" if sign in ")]}" else gap
        return self.lark.terminal(f"{before} {literal(sign)} {after}".strip())

    def is_writable(self, text: str) -> bool:
        if any("\ud800" <= c <= "\udfff" for c in ("" if text.isascii() else text)):
            return False
        return bool(self.literals.escapes) or all(q not in text for q in self.literals.quotes)

    def strings(self, language: Language) -> str:
        options = []
        for quote, spell in self._spellers.items():
            inside = language
            if self.spacing and isinstance(language, Words):
                spell = self._plain
            if not self.literals.escapes and not isinstance(language, Words):
                inside = both(language, without(words(quote)))
            body = spell(inside)
            if self.literals.escapes == "python" and language is ANY_TEXT:
                # Python keeps the backslash of an escape that it does not know, as in '\d'.
                body = self.lark.terminal(rf"({spell(ANY_TEXT.part)} | /\\[^xuUN\x00]/)*")
            if self.never:
                ended = self.lark.starting(f"/(?s:.*){self.never}/")
                body = self.lark.terminal(f"{body} & ~{ended}")
            options.append(f"{literal(quote)} {body} {literal(quote)}")
        return self.lark.terminal(" | ".join(options))

    def shortcuts(self, language: Language) -> list[str]:
        """Terminals that add no strings, but whose form lets llguidance allow most tokens at once.

        A raw string cannot hold its closing quote if it never holds two signs from within it.
        """
        if self.literals.escapes or not isinstance(language, Repeat):
            return []
        options = []
        for quote in self.literals.quotes:
            if '"' in quote[:-1] and language.part is ANY_CHARACTER:
                after = f"\\x{ord(quote[quote.index(chr(34)) + 1]):02x}"
                body = f'/(?:[^"]|"+[^"{after}])*/'
                if language is not ANY_TEXT:
                    body = repeated('/[^"]/', language.least, language.most)
                options.append(self.lark.terminal(f"{literal(quote)} {body} {literal(quote)}"))
        return options

    def names(self, language: Language, bare: bool) -> str:
        """The keys of an object. With `bare`, a plain name needs no quotes; Python's has none."""
        if not bare:
            return self.strings(language)
        if not isinstance(language, Words):
            unquoted = self.raw(both(language, _BARE))
            return self.lark.terminal(f"{unquoted} | {self.strings(language)}")
        plain = {name for name in language.words if name.isidentifier() or matches(_BARE, name)}
        quoted = language.words if self.literals.bare_keys else language.words - plain
        options = [self.raw(words(*plain))] if plain else []
        options += [self.strings(words(*quoted))] if quoted else []
        return self.lark.terminal(" | ".join(options))

    def unquoted(self, values: Iterable[Any]) -> Language:
        """The spellings of those values that are not strings."""
        spelled, floats = [], []
        for value in values:
            if isinstance(value, float):
                floats.append(numbers.equal_to(value))
            elif is_number(value):
                spelled.append(json.dumps(value))
            else:
                spelled += [w for w, meaning in self.literals.words.items() if meaning is value]
        return either(*floats, *([words(*spelled)] if spelled else []))
