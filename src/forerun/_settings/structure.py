"""The values of the settings that constrain an answer: schemas, grammars and tools."""

import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from forerun._errors import SettingError, setting_error
from forerun._settings import sizes
from forerun._settings.fields import Kind, need

CONSTRAINTS = ("json_schema", "regex", "grammar")  # a request takes at most one of these settings
_MODES = ("auto", "none", "required")
_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")  # needs no escape in JSON


def without_lone_surrogates(text: str) -> str:
    """Half an emoji, as a client leaves when it cuts a text in UTF-16, becomes U+FFFD."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def _json_text(value: Any, *, allow_nan: bool = False) -> str:
    need(isinstance(value, Mapping))
    return json.dumps(value, allow_nan=allow_nan, ensure_ascii=False, default=_as_dict)


def _json_object(value: Any) -> dict[str, Any]:
    """A copy, made only of what JSON can hold."""
    return dict(json.loads(_json_text(value).encode()))


def _schema(value: Any) -> dict[str, Any]:
    need(isinstance(value, Mapping))
    sizes.require_few_values("json_schema", value)
    text = _json_text(value)
    sizes.require_at_most("json_schema", len(text), sizes.CHARACTERS, "characters")
    return dict(json.loads(text.encode()))


def _as_dict(value: Any) -> dict[Any, Any]:
    need(isinstance(value, Mapping))
    return dict(value)


def _pattern(setting: str, value: Any) -> str:
    need(isinstance(value, str))
    sizes.require_at_most(setting, len(value), sizes.CHARACTERS, "characters")
    need(value.encode())
    return str(value)


def _function(value: Any) -> dict[str, Any]:
    """What is inside {"type": "function", "function": {"name": ...}}."""
    need(isinstance(value, Mapping) and value.get("type", "function") == "function")
    function = value.get("function")
    need(isinstance(function, Mapping) and isinstance(function.get("name"), str))
    return dict(function)


def _tools(value: Any) -> list[dict[str, Any]]:
    need(isinstance(value, list | tuple))
    sizes.require_at_most("tools", len(value), sizes.TOOL_COUNT, "tools")
    sizes.require_few_values("tools", value)
    texts = (_json_text(tool, allow_nan=True) for tool in value)  # a bound may be infinite
    tools, names = [json.loads(without_lone_surrogates(text)) for text in texts], set()
    for function in map(_function, tools):
        name, parameters = function["name"], function.get("parameters")
        if not _TOOL_NAME.fullmatch(name):
            raise setting_error(
                "tools",
                f"tools has the name {name[:140]!r}; use 1 to 128 ASCII letters, digits and _.:/-",
            )
        if name in names:
            raise setting_error("tools", f"tools has two named {name!r}; give each its own name")
        if parameters is not None and (
            not isinstance(parameters, dict)
            or (function.get("strict") and parameters.get("type", "object") != "object")
        ):
            raise SettingError(f"in tools, the parameters of {name!r} must be an object's schema")
        names.add(name)
    return tools


def _read_choice(value: Any) -> tuple[str, list[str] | None]:
    """Returns the mode ("named" for one named tool), and the allowed names or None for all."""
    match value:
        case str() if value in _MODES:
            return value, None
        case {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools]}}:
            need(mode in ("auto", "required") and tools)
            return mode, [_function(tool)["name"] for tool in tools]
    return "named", [_function(value)["name"]]


def _tool_choice(value: Any) -> str | dict[str, Any]:
    sizes.require_few_values("tool_choice", value)
    _read_choice(value)
    return value if isinstance(value, str) else _json_object(value)


def _parse_choice(text: str) -> Any:
    if text.lstrip().startswith("{"):
        return json.loads(text)
    return text if text in _MODES else {"type": "function", "function": {"name": text}}


SCHEMA = Kind("a JSON schema, as a mapping", _schema, json.loads, "JSON|FILE", in_file=True)
REGEX = Kind("a non-empty regular expression", functools.partial(_pattern, "regex"), str, "REGEX")
GRAMMAR = Kind(
    "a grammar in Lark or GBNF",
    functools.partial(_pattern, "grammar"),
    str,
    "TEXT|FILE",
    in_file=True,
)
TOOLS = Kind(
    'a list of tools like {"type": "function", "function": {"name": ..., "parameters": ...}}',
    _tools,
    json.loads,
    "JSON|FILE",
    in_file=True,
)
TOOL_CHOICE = Kind(
    '"auto", "none", "required" or like {"type": "function", "function": {"name": ...}}',
    _tool_choice,
    _parse_choice,
    "auto|none|required|NAME",
)


@dataclass(frozen=True)
class ToolUse:
    """The calls that an answer may make."""

    functions: list[dict[str, Any]]
    required: bool
    parallel: bool


def tool_use(
    tools: Sequence[Mapping[str, Any]] | None, choice: object, parallel: bool
) -> ToolUse | None:
    """Takes settings that have been checked. Returns None if no call can be made."""
    mode, names = _read_choice(choice)
    functions = {tool["function"]["name"]: tool["function"] for tool in tools or ()}
    if not functions and (names or mode == "required"):
        raise setting_error(
            "tool_choice", "tool_choice asks for a tool, but there are none; give tools too"
        )
    for name in names or ():
        if name not in functions:
            raise setting_error(
                "tool_choice",
                f"tool_choice names {name[:140]!r}, but the tools are {', '.join(functions)}",
            )
    if not functions or mode == "none":
        return None
    named = set(names or functions)
    allowed = [function for name, function in functions.items() if name in named]
    return ToolUse(allowed, required=mode != "auto", parallel=parallel and mode != "named")
