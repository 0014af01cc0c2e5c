"""Declaring a field once, for the Python API and the command line alike."""

import dataclasses
import math
import numbers
import os
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from forerun._errors import SettingError, setting_error

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Kind:
    """The values that a field takes."""

    expected: str  # completes "must be ..."
    convert: Callable[[Any], Any]  # raises TypeError or ValueError for any other value
    parse: Callable[[str], Any] | None = str  # from a flag's text; None for a switch
    metavar: str = "TEXT"
    repeated: bool = False  # the flag may be given several times, making a list
    in_file: bool = False  # the flag may name a file that holds its text

    def check(self, name: str, value: object) -> Any:
        try:
            return self.convert(value)
        except SettingError:  # convert has given a more exact message
            raise
        except (TypeError, ValueError, OverflowError, RecursionError):
            shown = reprlib.repr(value)
            raise setting_error(name, f"{name} must be {self.expected}, not {shown}") from None


def declare(default: T, kind: Kind, description: str) -> T:
    return dataclasses.field(default=default, metadata={"kind": kind, "help": description})


def checked(table: type[Any], given: Mapping[str, object], noun: str) -> dict[str, Any]:
    """The given values in their proper types. None stands for a value left out."""
    kinds = {field.name: field.metadata["kind"] for field in dataclasses.fields(table)}
    for name in given:
        if name not in kinds:
            import difflib

            name = str(name)[:100]
            close = difflib.get_close_matches(name, kinds, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"there are {', '.join(kinds)}"
            raise SettingError(f"unknown {noun} {name!r}; {hint}")
    return {
        name: kinds[name].check(name, value) for name, value in given.items() if value is not None
    }


def need(holds: object) -> None:
    if not holds:
        raise ValueError


def whole(lowest: int, highest: int | None = None) -> Kind:
    def convert(value: Any) -> int:
        need(isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool))
        need(value >= lowest and (highest is None or value <= highest))
        return int(value)

    limits = f"of at least {lowest}" if highest is None else f"from {lowest} to {highest}"
    return Kind(f"a whole number {limits}", convert, int, "N")


def number(lowest: float, highest: float) -> Kind:
    def convert(value: Any) -> float:
        need(isinstance(value, (float, int, numbers.Real)) and not isinstance(value, bool))
        need(math.isfinite(value) and lowest <= value <= highest)
        return float(value)

    return Kind(f"a number from {lowest:g} to {highest:g}", convert, float, "X")


def one_of(*choices: str) -> Kind:
    def convert(value: Any) -> str:
        need(isinstance(value, str) and value in choices)
        return str(value)

    return Kind(f"one of {', '.join(map(repr, choices))}", convert, str, "|".join(choices))


def _switch(value: Any) -> bool:
    need(isinstance(value, bool))
    return bool(value)


def _source(value: Any) -> str:
    text = os.fsdecode(value)
    need(text.strip() and "\0" not in text)
    return text


SWITCH = Kind("True or False", _switch, None)
SOURCE = Kind("a Hugging Face name or a path", _source, str, "SOURCE")
