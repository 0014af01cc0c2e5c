"""The layout of arguments between tags, where a string is raw text.

Only what follows a raw value shows that it has ended, and the lexer never goes back. So a value's
terminal runs on through the tag that begins the next argument, or ends the call.
"""

from forerun._text.notations import Tagged
from forerun._text.patterns import SPACE, exactly
from forerun._text.schemas.languages import ANY_TEXT, NO_TEXT, Language, Words, both, either
from forerun._text.schemas.lark import Condition, all_of, literal, opposite
from forerun._text.schemas.objects import Next
from forerun._text.schemas.regexes import whole
from forerun._text.schemas.shapes import Node
from forerun._text.schemas.syntax import GAP, Syntax
from forerun._text.schemas.values import Values

_ANY = "(?s:.*)"
_FREE_NAME = whole(r"[^<>\s]+( +[^<>\s]+)*")
_NOT_BRACKETED = whole(r"(?s)(?!\s*[\[{]).*")


def value_end(notation: Tagged) -> str:
    """The pattern whose first match ends a value."""
    return f"{_gap(notation)}(?:{exactly(notation.before_name)}|{exactly(notation.closing)})"


def _gap(notation: Tagged) -> str:
    return rf"(?:{exactly(notation.after_value)}{SPACE}|\n)"


def raw_value(syntax: Syntax, notation: Tagged, texts: Language, tag: str, barred: str = "") -> str:
    """A terminal for one of `texts`, through the `tag` after it."""
    terminal, after = syntax.lark.terminal, exactly(notation.after_value)
    bar = f"|{exactly(barred)}" if barred else ""
    if texts is ANY_TEXT:
        too_soon = f"/{_ANY}(?:{value_end(notation)}(?s:.){bar}){_ANY}/"
        return terminal(f"/{_ANY}{_gap(notation)}/ {literal(tag)} & ~{too_soon}")
    # The tags stay outside the intersection, or llguidance would search for a way to them after
    # each character that a length counts.
    ended = syntax.lark.starting(f"/{_ANY}(?:{value_end(notation)}{bar})/")
    # The reader drops a new line from each end, so a text that has one needs both tags' own.
    exact = syntax.raw(texts)
    new_line = syntax.lark.starting(literal("\n"))
    trim = terminal(rf"{exact} & ~{new_line} & ~/{_ANY}(?:\n|{after}[ \t\r\n]*)/")
    full, short = terminal(rf'"\n" {exact} & ~{ended}'), terminal(rf'"\n"? {trim} & ~{ended}')
    body = terminal(rf"{full} /\n{after}{SPACE}/ | {short} /\n?{after}{SPACE}|\n/")
    return terminal(f"{body} {literal(tag)}")


class Tags:
    def __init__(self, values: Values, notation: Tagged) -> None:
        self._values, self._notation, self._lark = values, notation, values.lark

    def name(self, names: Language) -> str:
        names = names if isinstance(names, Words) else both(names, _FREE_NAME)
        after = literal(self._notation.after_name)
        return self._lark.terminal(f"{self._values.syntax.raw(names)} {after}")

    def value(self, node: Node, then: Next) -> str:
        values, notation = self._values, self._notation
        shapes = values.shapes.possible(node)
        strings, unquoted = values.scalars(shapes)
        texts = either(*strings, unquoted)
        compounds = [] if texts is ANY_TEXT else values.compounds(shapes)
        if compounds and strings:
            texts = both(texts, _NOT_BRACKETED)
        rest = f" {then.rule}" + ("::_" if then.parametric else "")
        options: list[tuple[str, Condition]] = []
        for tag, follows, may, other, other_may in (
            (notation.before_name, rest, then.more, notation.closing, then.end),
            (notation.closing, "", then.end, notation.before_name, then.more),
        ):
            if texts is not NO_TEXT:
                # A model that starts the tag that may not come would be left inside the value, with
                # most of that tag as text. So it is turned away where the two tags part.
                barred = f"\n{notation.after_value}\n{other[:2]}"
                for bar, condition in (("", other_may), (barred, opposite(other_may))):
                    value = raw_value(values.syntax, notation, texts, tag, bar)
                    options.append((value + follows, all_of(may, condition)))
            if compounds:
                space = self._lark.terminal(r"/[ \t\r\n]{1,32}/")
                end = self._lark.terminal(f"/{GAP}{_gap(notation)}/ {literal(tag)}")
                options.append((f"{space}? {self._lark.rule(compounds)} {end}{follows}", may))
        return self._lark.guarded(options, then.parametric)

    def start(self, then: Next) -> str:
        first = f"{literal(self._notation.before_name)} {then.rule}"
        first += "::_" if then.parametric else ""
        options = [(first, then.more), (literal(self._notation.closing), then.end)]
        return self._lark.guarded(options, then.parametric) + ("::0" if then.parametric else "")
