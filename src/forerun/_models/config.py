"""Typed reading of a model's configuration, from config.json or GGUF metadata."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from forerun._errors import ModelError


@dataclass(frozen=True)
class Config:
    """A key that is null counts as absent. Without a default, an absent key is an error."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # the prefix of every key in `values`
    within: str = ""  # for error messages: the path of the JSON object that holds `values`
    renamed: Mapping[str, str] = field(default_factory=dict)  # the usual key -> this file's key

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        return replace(self, values=values)

    def with_value(self, key: str, value: Any) -> "Config":
        return self.with_values({**self.values, self._spelling(key): value})

    def without(self, *keys: str) -> "Config":
        return self.with_values({**self.values, **dict.fromkeys(map(self._spelling, keys))})

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self._spelling(key))
        return default if value is None else value

    def count(
        self, key: str, default: int | None = None, most: int = 1 << 24, least: int = 1
    ) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return value

    def counts(
        self, key: str, length: int, default: int | None = None, least: int = 1
    ) -> list[int]:
        """The key holds a count for each of `length` layers, or one for them all."""
        values = self.get(key, default)
        values = values if isinstance(values, list) else [values] * length
        if len(values) != length or not all(
            type(n) is int and least <= n <= 1 << 24 for n in values
        ):
            raise self.invalid(key, f"a whole number from {least}, or a list of {length} such")
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not is_positive(value):
            raise self.invalid(key, "a positive number")
        return float(value)

    def optional_number(self, key: str, default: float | None = None) -> float | None:
        """None if the feature is off, which files show by a 0 or by leaving the key out."""
        value = self.get(key, default)
        off = value is None or (type(value) in (int, float) and value == 0)
        return None if off else self.number(key, default)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not _is_flag(value):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def numbers(self, key: str, length: int) -> tuple[float, ...]:
        values = self.get(key)
        if not (_is_list(values, length) and all(map(is_positive, values))):
            raise self.invalid(key, f"a list of {length} positive numbers")
        return tuple(map(float, values))

    def flags(self, key: str, length: int) -> list[bool]:
        values = self.get(key)
        if not (_is_list(values, length) and all(map(_is_flag, values))):
            raise self.invalid(key, f"a list of {length} zeros and ones")
        return list(map(bool, values))

    def items(self, key: str, of: type, length: int | None = None) -> list[Any]:
        values = self.get(key)
        if not (_is_list(values, length) and set(map(type, values)) <= {of}):
            noun = {str: "strings", int: "whole numbers", float: "numbers"}[of]
            raise self.invalid(key, f"a list of {f'{length:,} ' if length else ''}{noun}")
        return list(values)

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, value, within=f"{self.within}{self._spelling(key)}.")

    def token_ids(self, key: str) -> set[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(key, "a token id or a list of them")
        return set(ids)

    def invalid(self, key: str, expected: str) -> ModelError:
        value = self.get(key)
        found = "is missing" if value is None else f"is {reprlib.repr(value)}"
        name = self.within + self._spelling(key)
        return ModelError(f"{name} in {self.path} {found}; it must be {expected}")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.path} asks for {what}, which is not supported; use another model")

    def _spelling(self, key: str) -> str:
        return self.prefix + self.renamed.get(key, key)


def is_positive(value: Any) -> bool:
    """Within bounds that leave a value and its inverse finite as float32."""
    return type(value) in (int, float) and 1e-30 < value < 1e30


def _is_flag(value: Any) -> bool:
    return isinstance(value, int) and value in (0, 1)


def _is_list(value: Any, length: int | None) -> bool:
    return isinstance(value, list) and length in (None, len(value))
