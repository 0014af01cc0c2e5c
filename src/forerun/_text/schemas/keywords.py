"""Checks a schema's keywords, and spreads its references and combinations into plain choices."""

import math
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from forerun._errors import SettingError
from forerun._text.schemas.references import References
from forerun._text.schemas.regexes import MOST_REPEATS, PatternError, searched

Schema = dict[str, Any]
Choice = tuple[Schema, ...]  # checked schemas that all hold; their combinations are dealt with

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
MOST_SIZE = 50_000
_MOST_CHOICES = 5_000
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf")
_UNSUPPORTED = {
    *("if", "not", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
# A keyword that covers whatever others leave would cover too much without them.
_LEFT_TO = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_bound(value: Any) -> bool:
    return is_number(value) and abs(value) < 10**400


def _is_count(value: Any) -> bool:
    return is_number(value) and value >= 0 and value == int(value)


def _is_type(value: Any) -> bool:
    return all(name in TYPES for name in (value if isinstance(value, list) and value else [value]))


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_FORMS: dict[str, Callable[[Any], bool]] = {
    "type": _is_type,
    "const": lambda value: True,
    "required": lambda value: isinstance(value, list) and all(map(_is(str), value)),
    "multipleOf": lambda value: _is_bound(value) and value != 0,
    "items": _is(dict, bool, list),
    "uniqueItems": _is(bool),
    **dict.fromkeys(["$ref", "pattern", "format"], _is(str)),
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], _is(list)),
    **dict.fromkeys(["properties", "patternProperties"], _is(dict)),
    **dict.fromkeys(["additionalProperties", "additionalItems", "propertyNames"], _is(dict, bool)),
    **dict.fromkeys(["minimum", "maximum"], _is_bound),
    **dict.fromkeys(
        ["exclusiveMinimum", "exclusiveMaximum"], lambda v: _is_bound(v) or isinstance(v, bool)
    ),
    **dict.fromkeys(_COUNTS, _is_count),
}


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


class Unsupported(SettingError):
    """No grammar is made here for a schema, though one may exist."""


class Keywords:
    """Reads one schema. What cannot be enforced is refused if `strict`, and otherwise left out."""

    def __init__(self, root: Schema, strict: bool) -> None:
        self._root, self.strict = root, strict
        self._checked: dict[int, tuple[Any, Schema]] = {}  # holds each schema, to keep its id
        self._size = 0
        self.exclusive: list[Schema] = []  # those with a oneOf, which is read as an anyOf

    def give_up(self, what: str, why: str) -> None:
        if self.strict:
            raise Unsupported(f"{what} cannot be enforced: {why}")

    def afford(self, count: int, texts: Iterable[Any] = ()) -> bool:
        """Counts subschemas, names and values, and says whether there is room for them."""
        count += sum(1 + len(text) // 16 if isinstance(text, str) else 1 for text in texts)
        if self._size + count <= MOST_SIZE:
            self._size += count
            return True
        if self.strict:
            raise Unsupported(
                f"it is too large, with over {MOST_SIZE:,} subschemas, names and values"
            )
        return False

    @cached_property
    def _references(self) -> References:
        return References(self._root)

    def checked(self, schema: Any) -> Schema:
        """The keywords that constrain, in one draft's forms, with `$ref` holding its target."""
        if id(schema) not in self._checked:
            self._checked[id(schema)] = schema, self._keep(self._check(schema))
        return self._checked[id(schema)][1]

    def _check(self, schema: Any) -> Schema:
        if schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True)):
            return {"false": True}
        if not isinstance(schema, dict):
            if schema is not True:
                self.give_up(shown(schema), "a schema is an object, true or false")
            return {}
        kept, dropped = {}, []
        for key, value in schema.items():
            if problem := self._problem(schema, key, value):
                self.give_up(f"{key} {shown(value)}", problem)
                dropped.append(key)
            elif key in _FORMS:
                kept[key] = self._references.target(schema) if key == "$ref" else value
        for key in dropped:
            kept.pop(_LEFT_TO.get(key, key), None)
        _update_forms(kept)
        if "oneOf" in kept and self.strict:
            self.exclusive.append(kept)
            if tag := self._tag(schema):
                kept["allOf"] = [*kept.get("allOf", ()), {"required": [tag]}]
        if schema.get("nullable") is True and not self.strict:  # OpenAPI's
            return {"anyOf": [kept, {"type": "null"}]} if self._keep(kept) else {}
        return kept

    def _keep(self, checked: Schema) -> Schema:
        """Marks a schema as checked already."""
        self._checked[id(checked)] = checked, checked
        return checked

    def without(self, checked: Schema, *keys: str) -> Schema:
        return self._keep({key: value for key, value in checked.items() if key not in keys})

    def _problem(self, schema: Schema, key: str, value: Any) -> str:
        if key in _UNSUPPORTED:
            return "no grammar is made for that keyword"
        if key in _FORMS and not _FORMS[key](value):
            return "that is no valid value for it"
        if key == "$ref" and not isinstance(self._references.target(schema), dict | bool):
            return "it points to nothing in this schema"
        if key in _COUNTS and key.startswith("min") and value > 50_000:
            return "the most is 50,000"
        try:
            for pattern in {"pattern": [value], "patternProperties": value}.get(key, ()):
                searched(pattern)
        except PatternError as error:
            return str(error)
        return ""

    def _tag(self, schema: Schema) -> str | None:
        """The property that tells a union's members apart. A default does not make it needless."""
        discriminator = schema.get("discriminator")
        if isinstance(discriminator, dict):
            name = discriminator.get("propertyName")
            return name if isinstance(name, str) else None
        tags = []
        for member in schema["oneOf"]:
            if isinstance(member, dict) and isinstance(member.get("$ref"), str):
                member = self._references.target(member)
            listed = member.get("properties") if isinstance(member, dict) else None
            tags.append(
                {
                    name: "default" in value
                    for name, value in (listed.items() if isinstance(listed, dict) else ())
                    if isinstance(value, dict) and value.keys() & {"const", "enum"}
                }
            )
        shared = (name for name in (tags[0] if tags else ()) if all(name in t for t in tags))
        return next((name for name in shared if sum(t[name] for t in tags) > 1), None)

    def choices(self, schemas: Iterable[Any]) -> list[Choice]:
        """The ways to fit all of these schemas."""
        schemas = list(schemas)
        found = self._spread(schemas, True)
        if found is None:
            self.give_up("anyOf or oneOf", f"they combine in over {_MOST_CHOICES:,} ways")
        return (self._spread(schemas, False) if found is None else found) or []

    def _spread(self, schemas: list[Any], branching: bool) -> list[Choice] | None:
        found: list[Choice] = []
        # A task is a step and its subject. Tasks are taken from the end, without recursion.
        tasks: list[tuple[str, Any]] = [("enter", schema) for schema in reversed(schemas)]
        waiting: list[tuple[list[tuple[str, Any]], list[Schema], dict[int, bool]]]
        waiting, count = [(tasks, [], {})], 1
        while waiting:
            tasks, taken, is_open = waiting.pop()
            while tasks:
                step, subject = tasks.pop()
                if step == "take":
                    taken.append(subject)
                elif step == "leave":
                    is_open[id(subject)] = False
                elif step == "choose" and branching:
                    count += len(subject)
                    if count > _MOST_CHOICES:
                        return None
                    for option in reversed(subject):
                        waiting.append(([*tasks, ("enter", option)], [*taken], {**is_open}))
                    break
                elif step == "enter":
                    schema = self.checked(subject)
                    if "false" in schema or is_open.get(id(schema)):  # only itself would fit it
                        break
                    if id(schema) not in is_open:
                        is_open[id(schema)] = True
                        tasks += [("leave", schema), *reversed(_tasks(schema))]
            else:
                found.append(tuple(taken))
        return found


def _tasks(schema: Schema) -> list[tuple[str, Any]]:
    """In the schema's own order, which is the order of an answer's properties."""
    tasks: list[tuple[str, Any]] = []
    for key, value in schema.items():
        if key == "properties":
            tasks.append(("take", schema))
        elif key in ("$ref", "allOf"):
            tasks += [("enter", part) for part in (value if key == "allOf" else [value])]
        elif key in _COMBINING:
            tasks.append(("choose", value))
    return tasks if "properties" in schema else [*tasks, ("take", schema)]


def _update_forms(schema: Schema) -> None:
    """Leaves one form for each meaning."""
    for key in _COUNTS:
        if key in schema:
            schema[key] = int(schema[key])
            if schema[key] > MOST_REPEATS:
                del schema[key]
    for key, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        is_flag = isinstance(schema.get(exclusive), bool)
        if is_flag and schema.pop(exclusive) and key in schema:
            schema[exclusive] = schema.pop(key)
    rest = schema.pop("additionalItems", True)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], rest
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if "const" in schema:
        only = [schema.pop("const")]
        if "enum" in schema:
            schema["allOf"] = [*schema.get("allOf", ()), {"enum": only}]
        else:
            schema["enum"] = only
    if any(isinstance(value, dict | list) for value in schema.get("enum", ())):
        options = [_schema_of(value) for value in schema.pop("enum")]
        schema["allOf"] = [*schema.get("allOf", ()), {"anyOf": options}]


def _schema_of(value: Any) -> Schema:
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    if isinstance(value, dict):
        listed = {name: {"const": item} for name, item in value.items()}
        closed = {"required": list(value), "additionalProperties": False}
        return {"type": "object", "properties": listed, **closed}
    return {"const": value}
