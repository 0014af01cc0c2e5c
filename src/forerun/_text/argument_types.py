"""Finds in a tool's schema what type a raw argument has."""

from collections.abc import Mapping
from typing import Any

TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ALL_TYPES = frozenset(TYPE_NAMES.values())


def types_of(parameters: Mapping[str, Any], name: str) -> frozenset[str]:
    """The types that an argument may have. What cannot be understood rules out none."""
    waiting, seen, found = [parameters], set(), []
    while waiting:  # the property may be declared behind a reference or in a branch
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            if isinstance(properties := schema.get("properties"), dict) and name in properties:
                found.append(properties[name])
            waiting += _parts(schema, parameters)
    waiting, seen, types = found or [parameters.get("additionalProperties")], set(), set()
    while waiting:
        schema = waiting.pop()
        if not isinstance(schema, dict):
            return _ALL_TYPES
        if id(schema) in seen:
            continue
        seen.add(id(schema))
        declared = schema.get("type")
        values = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(values, list) and values:
            types |= {TYPE_NAMES[type(value)] for value in values}
        elif isinstance(declared, str | list):
            types |= set(map(str, [declared] if isinstance(declared, str) else declared))
        else:
            waiting += _parts(schema, parameters) or [None]
        if schema.get("nullable") is True:
            types.add("null")
    return frozenset(types) if types and types <= _ALL_TYPES else _ALL_TYPES


def _parts(schema: Mapping[str, Any], root: Mapping[str, Any]) -> list[Any]:
    """The schemas that this one refers to or is made of."""
    lists = [schema.get(keyword) for keyword in ("anyOf", "oneOf", "allOf")]
    parts = [part for given in lists if isinstance(given, list) for part in given]
    if isinstance(reference := schema.get("$ref"), str):
        parts.append(referred_to(reference, root))
    return parts


def referred_to(reference: str, root: Any) -> Any:
    """What a pointer such as "#/$defs/Address" leads to, or None."""
    for step in reference.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root
