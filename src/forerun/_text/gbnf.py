"""Reads GBNF, llama.cpp's notation for grammars."""

import math
import re

from forerun._errors import SettingError, setting_error
from forerun._text.gbnf_lark import write_lark
from forerun._text.gbnf_nodes import LAST, Node, Ranges, choice, outside, repeat, sequence
from forerun._text.vocabulary import Vocabulary

_SPACE = r"(?:[ \t]|#[^\r\n]*+)*+"
_LINES = r"(?:[ \t\r\n]|#[^\r\n]*+)*+"
_NAME = r"[\w-]++"
_COUNTS = rf"\{{{_LINES}([0-9]{{1,20}}){_LINES}(?:(,){_LINES}([0-9]{{1,20}})?{_LINES})?\}}"
_IDS = r"[0-9]{1,10}(?:-[0-9]{1,10})?"
_CHARACTER = r'(?s)([^\\])|\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})|\\([-trn\\"\[\]])'
_REPEATS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_NOT_IN_UTF8 = (0xD800, 0xDFFF), (0x110000, LAST)

_DEEPEST = 256  # as in llama.cpp
_HIGHEST_BOUND = 2000  # llama.cpp reads a higher upper bound as none
_HIGHEST_COUNT = 100_000


def lark_of(text: str, vocabulary: Vocabulary) -> str:
    """The `grammar` setting in llguidance's Lark, be it written in that or in GBNF."""
    text = text.removeprefix("\ufeff")
    if not re.match(rf"{_LINES}{_NAME}{_SPACE}::=", text):
        if re.search(r"(?m)^[ \t]*(%llguidance\b|[?!]?start\s*(:(?!:=)|\[))", text):
            return text
        if "::=" not in text:
            raise setting_error(
                "grammar",
                "grammar is neither Lark, with a rule named start, nor GBNF, with one named root; "
                "mend it",
            )
    return write_lark(_Parser(text, vocabulary).root())


class _Parser:
    def __init__(self, text: str, vocabulary: Vocabulary) -> None:
        self._text, self._vocabulary = text, vocabulary
        self._at = 0
        self._rules: dict[str, Node] = {}
        self._characters: dict[tuple[tuple[int, int], ...], Node] = {}

    def root(self) -> Node:
        references: dict[str, list[re.Match[str]]] = {}
        while self._take(_LINES) and self._at < len(self._text):
            name = self._expect(_NAME, "a rule's name")[0]
            self._take(_SPACE)
            self._expect(f"::={_LINES}", f"::= after {name}")
            references[name] = []  # a later definition replaces an earlier one
            self._rule(name).parts = [self._body(references[name])]
        for found in references.values():
            for reference in found:
                if reference[0] not in references:
                    raise self._error(f"the rule {reference[0]} is not defined", reference.start())
        if "root" not in references:
            raise setting_error("grammar", "grammar is GBNF without a rule named root; add one")
        return self._rules["root"]

    def _rule(self, name: str) -> Node:
        return self._rules.setdefault(name, Node("choice"))

    def _body(self, references: list[re.Match[str]]) -> Node:
        alternatives: list[list[Node]] = [[]]
        groups: list[tuple[int, list[list[Node]]]] = []  # where each opened, and what is around it
        while True:
            self._take(_LINES if groups else _SPACE)
            start, items = self._at, alternatives[-1]
            if name := self._take(_NAME):
                references.append(name)
                items.append(self._rule(name[0]))
                continue
            sign = self._text[start : start + 1]
            self._at += len(sign)
            if sign == '"':
                items.append(self._string(start))
            elif sign == "[":
                items.append(self._class(start))
            elif sign == ".":
                items.append(self._one_of(((0, LAST),)))
            elif sign in ("<", "!"):
                self._at = start
                items.append(self._token())
            elif sign in ("*", "+", "?", "{"):
                if not items:
                    raise self._error(f"{sign} has nothing before it to repeat", start)
                items.append(repeat(items.pop(), *(_REPEATS.get(sign) or self._counts(start))))
            elif sign == "|":
                alternatives.append([])
                self._take(_LINES)
            elif sign == "(":
                if len(groups) == _DEEPEST:
                    raise self._error(f"groups are nested more than {_DEEPEST} deep", start)
                groups.append((start, alternatives))
                alternatives = [[]]
            elif sign == ")" and groups:
                group = choice([sequence(items) for items in alternatives])
                alternatives = groups.pop()[1]
                alternatives[-1].append(group)
            elif groups and (not sign or self._text.startswith("::=", start)):
                raise self._error("( is never closed", groups[-1][0])
            elif sign in ("", "\r", "\n"):
                return choice([sequence(items) for items in alternatives])
            elif self._text.startswith("::=", start):
                raise self._error('a rule begins inside another; write "" for no text', start)
            else:
                raise self._error(f"{sign!r} is out of place", start)

    def _string(self, start: int) -> Node:
        codes = []
        while not self._take('"'):
            codes.append(self._character(start))
        return sequence([self._one_of(((code, code),)) for code in codes])

    def _class(self, start: int) -> Node:
        is_negated, ranges = self._take(r"\^"), []
        while not self._take("]"):
            low = self._character(start)
            ranges.append((low, self._character(start) if self._take("-(?!])") else low))
        if not ranges:
            return sequence([])  # llama.cpp skips [] and [^]
        return self._one_of(outside(ranges) if is_negated else tuple(ranges))

    def _character(self, start: int) -> int:
        if self._at == len(self._text):
            raise self._error(f"{self._text[start]} is never closed", start)
        escapes = r"an escape (\xXX, \uXXXX, \UXXXXXXXX, \t, \r, \n, \\, \", \[, \] or \-)"
        plain, digits, letter = self._expect(_CHARACTER, escapes).groups()
        if digits:
            return int(digits[1:], 16)
        return ord(plain or {"t": "\t", "r": "\r", "n": "\n"}.get(letter, letter))

    def _one_of(self, ranges: Ranges) -> Node:
        if ranges not in self._characters:
            # llama.cpp never writes NUL, so only a grammar that asks for just that gets it.
            barred = _NOT_IN_UTF8 if ranges == ((0, 0),) else (*_NOT_IN_UTF8, (0, 0))
            self._characters[ranges] = Node("character", ranges=outside(outside(ranges) + barred))
        return self._characters[ranges]

    def _counts(self, start: int) -> tuple[int, float]:
        self._at = start
        low, comma, high = self._expect(_COUNTS, "{m}, {m,} or {m,n}").groups()
        least = int(low)
        most = int(high) if high else math.inf if comma else least
        if least <= _HIGHEST_BOUND < most:
            most = math.inf
        if most < least:
            raise self._error(f"{{{low},{high}}} has its bounds the wrong way round", start)
        if least > _HIGHEST_COUNT or _HIGHEST_COUNT < most < math.inf:
            raise self._error(f"a count is over {_HIGHEST_COUNT:,}", start)
        return least, most

    def _token(self) -> Node:
        found = self._expect(
            rf"(!?)(?:<\[({_IDS}(?:,{_IDS})*)\]>|(<(?!\[)[^>]*>))", "<name> or <[id]>"
        )
        is_negated, ids, name = found.groups()
        if name:
            tokens = self._vocabulary.encode(name, False)
            if len(tokens) != 1:
                problem = f"{name[:40]!r} is not one token of this model; put it in double quotes"
                raise self._error(problem, found.start())
            ranges = [(tokens[0], tokens[0])]
        else:
            bounds = [part.split("-") for part in ids.split(",")]
            ranges = [(int(both[0]), int(both[-1])) for both in bounds]
            if any(low > high for low, high in ranges):
                raise self._error(f"{found[0]} has its bounds the wrong way round", found.start())
        # As in llama.cpp, an end token comes only where root is complete.
        ends = tuple((token, token) for token in self._vocabulary.end_tokens)
        known = outside((*outside(ranges), (self._vocabulary.tokenizer.get_vocab_size(), LAST)))
        allowed = outside((known if is_negated else outside(known)) + ends)
        if not allowed:
            problem = f"{found[0]} is an end token, or no token of this model; leave it out"
            raise self._error(problem, found.start())
        return Node("token", ranges=allowed)

    def _take(self, pattern: str) -> re.Match[str] | None:
        if found := re.compile(pattern).match(self._text, self._at):
            self._at = found.end()
        return found

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        if found := self._take(pattern):
            return found
        rest = self._text[self._at : self._at + 12].partition("\n")[0]
        raise self._error(f"expected {what}, not {rest or 'the end of the line'}", self._at)

    def _error(self, problem: str, at: int) -> SettingError:
        line = self._text.count("\n", 0, at) + 1
        return setting_error("grammar", f"grammar has a fault in its GBNF, line {line}: {problem}")
