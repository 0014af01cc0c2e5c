"""Typed reading of a model's configuration, from config.json or GGUF metadata."""

import math
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun._errors import ModelError, SettingError


class Config:
    """A key that is null counts as absent. Without a default, an absent key is an error."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(self._prefix + key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, most: int = 1 << 24) -> int:
        value = self.get(key, default)
        if type(value) is not int or not 0 < value <= most:
            raise self.invalid(key, f"a whole number from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1e30 or math.isnan(value):
            raise self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.invalid(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, value)

    def token_ids(self, key: str) -> set[int]:
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if any(type(token) is not int for token in ids):
            raise self.invalid(key, "a token id or a list of them")
        return set(ids)

    def invalid(self, key: str, expected: str) -> ModelError:
        value = self.get(key)
        found = "is missing" if value is None else f"is {reprlib.repr(value)}"
        return ModelError(f"{self._prefix}{key} in {self.path} {found}; it must be {expected}")

    def unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.path} asks for {what}, which is not supported; use another model")


def choose_context(asked: int | None, own: int) -> int:
    if asked is not None and asked > own:
        raise SettingError(
            f"context is {asked}, but the model was made for {own} tokens; ask for at most that"
        )
    return asked or own
