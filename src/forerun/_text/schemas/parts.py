"""Makes the grammar of a call's arguments, or of an answer, from its schema."""

import json
import re
from functools import lru_cache
from typing import Any

from forerun._errors import SettingError
from forerun._text.notations import JSON_LITERALS, Notation, Tagged
from forerun._text.schemas.keywords import Keywords, Schema, Unsupported, shown
from forerun._text.schemas.languages import ANY_TEXT, Language
from forerun._text.schemas.shapes import Object, Shapes
from forerun._text.schemas.syntax import AnswerSpacing, Syntax
from forerun._text.schemas.tags import Tags, raw_value, value_end
from forerun._text.schemas.trials import Verdict, try_grammar
from forerun._text.schemas.values import Brackets, Values

Part = dict[str, Any]

# Fixed spacing stops a model from writing endless white space, and forces more text for drafts.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Where the model chooses the keys, it writes nonsense unless it may start a new line after a brace.
_ROOMY = {
    "whitespace_flexible": True,
    "whitespace_pattern": r"( |\n {0,16})",
    "item_separator": ",",
    "key_separator": ":",
}
_OPTIONS = {key: type(value) for key, value in _ROOMY.items()}
_OPTIONS |= {"lenient": bool, "coerce_one_of": bool}
_MAY_ADD_NAMES = {"$ref", "allOf", "anyOf", "oneOf", "minProperties", "if", "dependentSchemas"}
_TOO_DEEP = "it is nested too deeply"


def arguments_part(function: dict[str, Any], notation: Notation) -> Part:
    """The arguments of a call, from the notation's opening through its closing."""
    schema, strict = function.get("parameters"), bool(function.get("strict"))
    try:
        text = json.dumps({"properties": {}} if schema is None else schema)
        return {"lark_grammar": _arguments(text, notation, strict)}
    except RecursionError:
        if strict:
            raise Unsupported(_TOO_DEEP) from None
        return {"lark_grammar": _arguments("{}", notation, False)}


def schema_part(schema: Schema, *, roomy: bool) -> Part:
    """An answer in JSON."""
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise SettingError(f"x-guidance must be an object, not {shown(own)}")
    part = llguidance_part(schema, roomy=roomy)
    if any(type(value) is not _OPTIONS.get(key) for key, value in own.items()):
        return part  # only its compiler knows the other options
    try:
        return {"lark_grammar": _answer(json.dumps(part["json_schema"]))}
    except RecursionError:
        raise Unsupported(_TOO_DEEP) from None


def llguidance_part(schema: Schema, *, roomy: bool) -> Part:
    """JSON by llguidance's own compiler."""
    own = schema.get("x-guidance")
    options = {"json_allow_general_unicode_escapes": True} | _SPACING | (_ROOMY if roomy else {})
    return {
        "json_schema": schema | {"x-guidance": options | (own if isinstance(own, dict) else {})}
    }


def arguments_schema(parameters: Any) -> Schema:
    schema = parameters if isinstance(parameters, dict) else {}
    if _lists_every_name(schema):
        schema = {"additionalProperties": False} | schema  # or models invent arguments
    return schema | {"type": "object", "nullable": False}


@lru_cache(512)
def _arguments(text: str, notation: Notation, strict: bool) -> str:
    schema = arguments_schema(json.loads(text))
    tagged = notation if isinstance(notation, Tagged) else None
    syntax = Syntax(notation.literals, never=value_end(tagged) if tagged else "")
    values = _values(schema, strict, syntax, tagged)
    layout: Tags | Brackets
    if isinstance(notation, Tagged):
        layout = Tags(values, notation)
    else:
        signs = notation.opening, notation.assign, notation.closing
        layout = Brackets(values, *signs, notation.bare_names)
    shapes = values.shapes.possible(values.shapes.node([schema]))
    objects = [shape for shape in shapes if isinstance(shape, Object)]
    objects = objects or [Object(others=[(ANY_TEXT, values.shapes.node([]))])]
    start = " | ".join(values.object(shape, layout) for shape in objects)
    values.finish()
    values.shapes.check_exclusive()
    return syntax.lark.text(start)


def _lists_every_name(schema: Schema) -> bool:
    listed, required = schema.get("properties"), schema.get("required")
    if not isinstance(listed, dict) or _MAY_ADD_NAMES & schema.keys():
        return False
    return not isinstance(required, list) or all(str(name) in listed for name in required)


@lru_cache(64)
def _answer(text: str) -> str:
    from llguidance import regex_to_lark

    schema = json.loads(text)
    options = schema["x-guidance"]
    usual = r"[ \n\r\t]+" if options["whitespace_flexible"] else None
    skipped = options.get("whitespace_pattern", usual)
    comma, colon = (regex_to_lark(options[k], "") for k in ("item_separator", "key_separator"))
    syntax = Syntax(JSON_LITERALS, AnswerSpacing(comma or "(?:)", colon or "(?:)", skipped))
    values = _values(schema, not options.get("lenient"), syntax, None)
    root = values.shapes.node([schema])
    if root.is_forbidden:
        raise SettingError("no text fits it")
    grammar = values.rule(root)
    values.finish()
    if not options.get("coerce_one_of"):
        values.shapes.check_exclusive()
    grammar = syntax.lark.text(grammar)
    if skipped:
        grammar += '\n%llguidance {"ignore_once": true}'
        grammar += f"\n%ignore /{regex_to_lark(skipped, '')}/"
    return grammar


def _values(schema: Schema, strict: bool, syntax: Syntax, tagged: Tagged | None) -> Values:
    def try_strings(language: Language) -> Verdict:
        alone = syntax.afresh()
        starts = [alone.strings(language)]
        starts += [raw_value(alone, tagged, language, tagged.closing)] if tagged else []
        verdicts = (try_grammar(alone.lark.text(start)) for start in starts)
        return next((verdict for verdict in verdicts if verdict != "fine"), "fine")

    def is_writable(text: str) -> bool:
        return syntax.is_writable(text) and not (tagged and re.search(syntax.never, f"\n{text}\n"))

    shapes = Shapes(Keywords(schema, strict), try_strings, is_writable)
    root = shapes.node([schema])
    if strict and not shapes.is_possible(root):
        raise SettingError(f"no text fits it, because of {shapes.contradiction(root)}")
    return Values(shapes, syntax)
