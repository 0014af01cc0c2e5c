"""The generation settings, as /set reads and shows them."""

import argparse
import contextlib
import dataclasses
import difflib
import json
from collections.abc import Mapping
from typing import Any

from forerun import SettingError
from forerun._cli.adapters import CHOICE
from forerun._cli.flags import parse_value
from forerun._settings.fields import Kind
from forerun._settings.generation import GenerationSettings

# A chat has nowhere to show log probabilities, and nobody to run a tool.
NOT_FOR_CHAT = ("logprobs", "tools", "tool_choice", "parallel_tool_calls")
SETTINGS = {
    field.name: field.metadata
    for field in dataclasses.fields(GenerationSettings)
    if field.name not in NOT_FOR_CHAT
}
_SWITCH_WORDS = {"on": True, "true": True, "yes": True, "off": False, "false": False, "no": False}


def setting_named(word: str) -> str:
    """Takes a flag's spelling too."""
    name = word.lower().lstrip("-").replace("-", "_")
    name = "lora" if name == CHOICE else name
    if name in NOT_FOR_CHAT:
        raise SettingError(f"a chat has no use for {name}; `forerun generate --json` takes it")
    if name not in SETTINGS:
        close = difflib.get_close_matches(name, SETTINGS, 1)
        hint = f"did you mean {close[0]}?" if close else "/set lists them"
        raise SettingError(f"there is no setting {word}; {hint}")
    return name


def parse_setting(name: str, text: str) -> Any:
    kind: Kind = SETTINGS[name]["kind"]
    if kind.parse is None:
        if text.lower() not in _SWITCH_WORDS:
            raise SettingError(f"{name} must be on or off, not {text!r}")
        return _SWITCH_WORDS[text.lower()]
    if kind.repeated and text.startswith(("[", '"')):
        # JSON is the way to give several strings, or one with a newline or an outer space.
        with contextlib.suppress(json.JSONDecodeError, RecursionError):
            return kind.check(name, json.loads(text))
    try:
        return kind.check(name, parse_value(kind, text))
    except argparse.ArgumentTypeError as error:
        raise SettingError(f"{name} {error}") from None


def describe_setting(name: str, given: Mapping[str, Any]) -> str:
    value = given.get(name)
    if value is None or isinstance(value, str):
        return f"{name} = {'(default)' if value is None else value}"
    if isinstance(value, bool):
        return f"{name} = {'on' if value else 'off'}"
    if isinstance(value, tuple) and not SETTINGS[name]["kind"].repeated:
        return f"{name} = {','.join(map(str, value))}"
    return f"{name} = {json.dumps(value, ensure_ascii=False, default=str)}"
