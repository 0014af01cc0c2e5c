"""Collects the rules and terminals of one grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

# The condition of a parametric rule's alternative. True and False are known beforehand.
Condition = str | bool

NOTHING = r"/[^\s\S]/"


def all_of(*conditions: Condition) -> Condition:
    return _joined("and", conditions, True)


def any_of(*conditions: Condition) -> Condition:
    return _joined("or", conditions, False)


def opposite(condition: Condition) -> Condition:
    return not condition if isinstance(condition, bool) else f"not({condition})"


def _joined(word: str, conditions: Iterable[Condition], neutral: bool) -> Condition:
    result: Condition = neutral
    for condition in conditions:
        if condition is (not neutral):
            return condition
        if condition is not neutral:
            result = condition if result is neutral else f"{word}({result}, {condition})"
    return result


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def repeated(symbol: str, least: int, most: int | None) -> str:
    if most == 0:
        return '""'
    return symbol + ("*" if (least, most) == (0, None) else f"{{{least},{most or ''}}}")


class Lark:
    """Equal definitions share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0

    def new_name(self) -> str:
        """For a rule that is used before it is defined."""
        self._count += 1
        return f"r{self._count}"

    def terminal(self, body: str) -> str:
        if ("T", body) not in self._names:
            name = self._names["T", body] = self.new_name().upper()
            self._lines.append(f"{name}: {body}")
        return self._names["T", body]

    def starting(self, body: str) -> str:
        """A terminal for all bytes that start so, to be negated.

        With `.*` for the rest, llguidance would have to search to learn that nothing is left.
        """
        return self.terminal(f"({body}) {self.terminal(f'~{NOTHING}')}")

    def rule(self, options: Iterable[str], name: str = "") -> str:
        return self.guarded([(option, True) for option in options], False, name)

    def guarded(
        self, options: Iterable[tuple[str, Condition]], parametric: bool, name: str = ""
    ) -> str:
        """A rule whose alternatives have conditions. A parametric one is used as name::value."""
        always = " %if ge(_, 0)" if parametric else ""  # llguidance wants the parameter used
        body = " | ".join(
            option + (always if condition is True else f" %if {condition}")
            for option, condition in dict.fromkeys(options)
            if condition
        )
        if name or ("r", body) not in self._names:
            name = name or self._names.setdefault(("r", body), self.new_name())
            self._lines.append(f"{name}{'::_' if parametric else ''}: {body}")
        return name or self._names["r", body]

    def given(self, rule: str, value: str) -> str:
        """Uses a parametric rule by way of a new one, as llguidance panics if it is recursing."""
        return f"{self.guarded([(f'{rule}::_', True)], True, self.new_name())}::{value}"

    def text(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])
