"""Reads the arguments of a call in their own notation, and gives them as JSON while they come."""

import codecs
import json
import re
from collections.abc import Mapping
from typing import Any, Protocol

from forerun._text.argument_types import TYPE_NAMES, types_of
from forerun._text.notations import JSON, Listed, Literals, Notation, Tagged
from forerun._text.patterns import SPACE, Mark, Spell, as_far_as_it_goes, exactly

_BARE = re.compile(r"[^,:=(){}\[\]]+")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?")
_ESCAPE = re.compile(r"(?s)\\(x\w\w|u\w{4}|U\w{8}|[0-7]{1,3}|.)")
_ESCAPE_BEGUN = re.compile(r"\\(x\w?|u\w{0,3}|U\w{0,7}|[0-7]{1,2})?\Z")
_KNOWN_ESCAPE = re.compile(
    r"""\\([\n\\'"abfnrtv]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|U00(0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
)
_JSON_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|/)")


class ArgumentReader(Protocol):
    def push(self, text: str) -> tuple[str, str | None]:
        """The JSON that this text releases and, once the arguments have ended, the text after."""


def argument_reader(notation: Notation, parameters: Mapping[str, Any]) -> ArgumentReader:
    """It starts at the notation's opening, or at the first argument's tag."""
    if isinstance(notation, Tagged):
        return _TaggedReader(notation, parameters)
    return JsonReader() if notation is JSON else _LiteralReader(notation.literals, is_object=True)


def first_character(notation: Notation) -> str:
    return (notation.opening if isinstance(notation, Listed) else notation.before_name)[0]


class JsonReader:
    """Passes text on unchanged, up to the brace that closes its first object."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def push(self, text: str) -> tuple[str, str | None]:
        for at, character in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if not self._depth:
                    return text[: at + 1], text[at + 1 :]
        return text, None


class _LiteralReader:
    """Respells one bracketed value. With `is_object`, it is an object whatever its brackets."""

    def __init__(self, literals: Literals, *, is_object: bool) -> None:
        self._literals, self._is_object = literals, is_object
        self._closers: list[str] = []  # JSON's, for the brackets that are open
        self._quote = ""  # of the string that is open
        self._at_key = False
        self._comma = ""  # written only once an item follows
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None]:
        text, pieces = self._held + text, []
        while text := text if self._quote else text.lstrip():
            piece, used = self._in_string(text) if self._quote else self._token(text)
            if not used:
                break
            pieces.append(piece)
            text = text[used:]
            if not self._closers:
                return "".join(pieces), text
        self._held = text
        return "".join(pieces), None

    def _token(self, text: str) -> tuple[str, int]:
        """The JSON for the next token, and its length; 0 if it is not all there yet."""
        first, quotes = text[0], self._literals.quotes
        if first in ")]}":
            self._comma = ""
            return self._closers.pop(), 1
        if first in ",:=":
            self._at_key = first == "," and self._closers[-1] == "}"
            self._comma = ", " if first == "," else ""
            return "" if first == "," else ": ", 1
        if first in "([{":
            self._at_key = first == "{" or (self._is_object and not self._closers)
            self._closers.append("}" if self._at_key else "]")
            piece, used = "{" if self._at_key else "[", 1
        elif quote := next(filter(text.startswith, quotes), None):
            self._quote, piece, used = quote, '"', len(quote)
        elif (bare := _BARE.match(text)) and bare.end() < len(text):
            piece, used = self._bare(bare[0].rstrip()), bare.end()
        else:
            return "", 0
        comma, self._comma = self._comma, ""
        return comma + piece, used

    def _bare(self, word: str) -> str:
        if not self._at_key and _NUMBER.fullmatch(word):
            return word
        value = word if self._at_key else self._literals.words.get(word, word)
        return json.dumps(value, ensure_ascii=False)

    def _in_string(self, text: str) -> tuple[str, int]:
        quote, has_escapes = self._quote, self._literals.escapes is not None
        if text.startswith(quote):
            self._quote = ""
            return '"', len(quote)
        if has_escapes and (escape := _ESCAPE.match(text)) and not _ESCAPE_BEGUN.match(text):
            return _respelled(escape[0]), escape.end()
        end = re.search(as_far_as_it_goes(quote) + r"|\\" * has_escapes, text)
        assert end  # at the latest, the quote may begin where the text ends
        return _inside_quotes(text[: end.start()]), end.start()


def _respelled(escape: str) -> str:
    if _JSON_ESCAPE.fullmatch(escape):
        return escape  # half of a surrogate pair could not be written as a character
    known = _KNOWN_ESCAPE.fullmatch(escape)
    return _inside_quotes(codecs.decode(escape, "unicode_escape") if known else escape)


def _inside_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


class _TaggedReader:
    """A value streams from the moment that its type is clear. Numbers and words come whole."""

    def __init__(self, notation: Tagged, parameters: Mapping[str, Any]) -> None:
        self._notation, self._parameters = notation, parameters
        self._name = re.compile(
            f"{exactly(notation.before_name)}(.*?){exactly(notation.after_name)}(?=(?s:.))\n?"
        )
        self._end = Mark(*(_value_end(notation, s) for s in (exactly, as_far_as_it_goes)))
        self._types: frozenset[str] | None = None  # of the value that is open
        self._value: str | None = ""  # its text so far, or None once it streams
        self._brackets: _LiteralReader | None = None  # for a value that streams and is no string
        self._skips = False  # whether its first character is the tag's new line
        self._before_name = "{"
        self._held = ""

    def push(self, text: str) -> tuple[str, str | None]:
        text, piece, closing = self._held + text, "", self._notation.closing
        while True:
            if self._types is not None:
                value, end, text = self._end.search(text)
                piece += self._add(value, self._types, is_all=end is not None)
                if not end:
                    break
                self._types = None
            elif text.startswith(closing):
                return piece + ("{}" if self._before_name == "{" else "}"), text[len(closing) :]
            elif name := self._name.match(text):
                piece += f"{self._before_name}{json.dumps(name[1], ensure_ascii=False)}: "
                self._types = types_of(self._parameters, name[1])
                self._before_name, self._value, self._brackets = ", ", "", None
                # The new line after the tag may also be the one that ends an empty value.
                self._skips = name[0].endswith("\n")
                text = text[name.end() - self._skips :]
            else:
                break
        self._held = text
        return piece, None

    def _add(self, text: str, types: frozenset[str], *, is_all: bool) -> str:
        if text and self._skips:
            text, self._skips = text[1:], False
        if self._brackets:
            return self._in_brackets(self._brackets, text)
        opening = ""
        if self._value is not None:
            text = self._value = self._value + text
            literals = self._notation.literals
            if (
                "string" not in types
                and {"[": "array", "{": "object"}.get(text.lstrip()[:1]) in types
            ):
                self._brackets = _LiteralReader(literals, is_object=False)
                return self._in_brackets(self._brackets, text)
            if not is_all and _may_be_literal(text, types, literals):
                return ""
            if is_all and (literal := _literal(text, types, literals)):
                return literal
            opening, self._value = '"', None
        return opening + _inside_quotes(text) + '"' * is_all

    def _in_brackets(self, reader: _LiteralReader, text: str) -> str:
        """A grammar lets only white space follow the closing bracket."""
        piece, rest = ("", text) if self._value is None else reader.push(text)
        if rest is not None:
            self._value = None
        return piece + (rest or "").strip()


def _value_end(notation: Tagged, spell: Spell) -> re.Pattern[str]:
    follows = f"(?={spell(notation.before_name)}|{spell(notation.closing)})"
    return re.compile(f"(?:\n?{spell(notation.after_value)}{SPACE}|\n){follows}")


def _may_be_literal(text: str, types: frozenset[str], literals: Literals) -> bool:
    """Whether a value that starts so may turn out to be something other than a string."""
    if types == {"string"}:
        return False
    text = text.strip()
    firsts = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}
    return any(text[:1] in firsts.get(name, "") for name in types) or any(
        word.startswith(text) for word in literals.words
    )


def _literal(text: str, types: frozenset[str], literals: Literals) -> str | None:
    """The text as JSON, if it is a value of one of the types other than string."""
    written, rest = _LiteralReader(literals, is_object=False).push(f"[{text}]")
    try:
        (value,) = json.loads(written)
    except (ValueError, RecursionError):
        return None
    kind = TYPE_NAMES[type(value)]
    fits = kind in types or (kind == "integer" and "number" in types)
    if isinstance(value, float) and value.is_integer():
        fits |= "integer" in types
    if "string" in types and kind in ("array", "object") and not _is_json(text):
        return None  # "[draft]" is a string, though its word would pass as an item
    return written[1:-1] if fits and kind != "string" and rest == "" else None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
