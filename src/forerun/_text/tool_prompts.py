"""Gets tools into a prompt, and holds all the words that Forerun ever adds to a chat."""

import itertools
import json
from typing import Any

from forerun._text.argument_types import referred_to
from forerun._text.call_formats import CallFormat
from forerun._text.messages import Message
from forerun._text.splices import Splices
from forerun._text.template_probe import TemplateProbe

Tool = dict[str, Any]

_DESCRIPTION = """\
You can call these tools:
<tools>
{tools}
</tools>

To call a tool, write:
{example}"""
RESULT_TAG = "<tool_response>"
_RESULT = RESULT_TAG + "\n{}\n</tool_response>"
_MOST_WRITTEN_OUT = 200  # references in one tool, each of which may lead to several more
_KEYWORDS = ("description", "nullable", "properties", "required", "type")


def describe_tools(tools: list[Tool], format: CallFormat) -> str:
    """For a template that cannot list them."""
    return _DESCRIPTION.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=format.write([("function_name", {"argument_name": "value"})]),
    )


def wrapped_results(results: list[Message]) -> Message:
    """For a template that has no place for them."""
    texts = (_RESULT.format(result["content"]) for result in results)
    return {"role": "user", "content": "\n".join(texts)}


def with_parameters_shown(tools: list[Tool], probe: TemplateProbe, splices: Splices) -> list[Tool]:
    """Disguises parameters that the template would take for keywords of the schema, and skip."""

    def disguised(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        changed = {key: disguised(schema[key]) for key in ("parameters", "items") if key in schema}
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {
                name + splices.here("") if name in _KEYWORDS else name: disguised(value)
                for name, value in properties.items()
            }
        return schema | changed

    if not probe.hides_keyword_parameters:
        return tools
    return [tool | {"function": disguised(tool["function"])} for tool in tools]


def with_references_shown(tools: list[Tool], probe: TemplateProbe) -> list[Tool]:
    if not probe.hides_references:
        return tools
    return [tool | {"function": _written_out(tool["function"])} for tool in tools]


def _written_out(function: dict[str, Any]) -> dict[str, Any]:
    """With each reference replaced by its target, and a choice of null by `nullable`."""
    root, count = function.get("parameters"), itertools.count()

    def plain(schema: Any, path: tuple[str, ...]) -> Any:
        if not isinstance(schema, dict):
            return schema
        rest = {key: value for key, value in schema.items() if key not in ("$ref", "anyOf")}
        match schema:
            case {"$ref": str(name)} if name not in path and next(count) < _MOST_WRITTEN_OUT:
                if isinstance(target := referred_to(name, root), dict):
                    return plain(target | rest, (*path, name))
            case {"anyOf": [dict(one), {"type": "null"}] | [{"type": "null"}, dict(one)]}:
                return plain(one | rest | {"nullable": True}, path)
        changed = {"items": plain(schema["items"], path)} if "items" in schema else {}
        if isinstance(properties := schema.get("properties"), dict):
            changed["properties"] = {name: plain(value, path) for name, value in properties.items()}
        return schema | changed

    return function | {"parameters": plain(root, ("#",))} if root else function


def repaired_tools(tools: list[Tool], probe: TemplateProbe) -> list[Tool] | None:
    """Each tool in the first form that the template can render; None if one has no such form."""
    repaired = []
    for tool in tools:
        function = _completed(tool["function"])
        plain = function | {"parameters": _plain(function["parameters"])}
        forms = (tool, tool | {"function": function}, tool | {"function": plain})
        if not (form := next((form for form in forms if probe.takes([form])), None)):
            return None
        repaired.append(form)
    return repaired


def _completed(function: dict[str, Any]) -> dict[str, Any]:
    """With an empty value for all that OpenAI lets a function leave out."""
    parameters = function.get("parameters") or {}
    empty = {"type": "object", "properties": {}, "required": []}
    return function | {
        "description": function.get("description") or "",
        "parameters": parameters | {k: v for k, v in empty.items() if parameters.get(k) is None},
    }


def _plain(schema: Any) -> dict[str, Any]:
    """With text wherever templates join a value to text: in `type`, `description` and `default`."""
    plain = dict(schema) if isinstance(schema, dict) else {}
    types = plain.get("type", "any")
    plain["type"] = " | ".join(map(str, types)) if isinstance(types, list) else types
    plain["description"] = plain.get("description") or ""
    if not isinstance(plain.get("default", ""), str):
        plain["default"] = json.dumps(plain["default"], ensure_ascii=False)
    if isinstance(properties := plain.get("properties"), dict):
        plain["properties"] = {name: _plain(value) for name, value in properties.items()}
    if "items" in plain:
        plain["items"] = _plain(plain["items"])
    return plain
