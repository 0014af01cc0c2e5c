"""Writes the one grammar of a whole output: a thought, then an answer or tool calls.

It is in llguidance's form: a list of grammars, of which the first, in Lark, refers to the others.
llguidance matches a terminal greedily and never backtracks, so alternatives that start with the
same text have to split it into the same terminals.
"""

import json
from dataclasses import dataclass
from typing import Any

from forerun._errors import SettingError, setting_error
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import CONSTRAINTS, ToolUse
from forerun._text.calls import CallFormat
from forerun._text.patterns import SPACE, exactly
from forerun._text.reasoning import CLOSE, GAP, OPEN, Thinking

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
_LOOSE = {"lenient": True, "coerce_one_of": True}
_ANY = "(?s:.*)"


@dataclass(frozen=True)
class GrammarSource:
    """Where a grammar came from, for the errors that it causes."""

    name: str  # as a message calls it
    setting: str | None = None

    def error(self, problem: str) -> SettingError:
        return setting_error(self.setting, f"{self.name} {problem}")


def answer_part(settings: GenerationSettings) -> tuple[str, Part] | None:
    """The setting that constrains the answer, and its grammar."""
    given = [name for name in CONSTRAINTS if getattr(settings, name) is not None]
    if len(given) > 1:
        message = f"{' and '.join(given)} cannot be used together; give one of them"
        raise setting_error(given[0], message)
    if (schema := settings.json_schema) is not None:
        has_free_keys = schema.get("type") == "object" and not schema.get("properties")
        # With tools, an answer needs the same terminals as a call, and so the same spacing.
        spacing = _ROOMY if has_free_keys and not settings.tools else {}
        return given[0], _schema_part(schema, spacing)
    if settings.regex is not None:
        from llguidance import regex_to_lark

        return given[0], {"lark_grammar": f"start: /{regex_to_lark(settings.regex, 'd')}/"}
    if settings.grammar is not None:
        from llguidance.gbnf_to_lark import any_to_lark

        try:
            return given[0], {"lark_grammar": any_to_lark(settings.grammar)}
        except Exception as error:  # the converter raises nothing more specific
            raise setting_error(
                "grammar",
                "grammar is neither Lark, with a rule named start, nor GBNF, with one named "
                f"root ({' '.join(str(error).split())[:200]}); mend it",
            ) from None
    return None


def arguments_part(function: dict[str, Any]) -> Part:
    schema = {"properties": {}} if function.get("parameters") is None else function["parameters"]
    if "properties" in schema and not _may_need_more(schema):
        schema = {"additionalProperties": False} | schema  # or models invent arguments
    return _schema_part(schema | {"type": "object"}, {} if function.get("strict") else _LOOSE)


def _may_need_more(schema: dict[str, Any]) -> bool:
    """Whether the schema may require arguments that are not among its properties."""
    listed, required = schema["properties"], schema.get("required", [])
    if not isinstance(listed, dict) or not isinstance(required, list):
        return True  # malformed; llguidance will say how
    others = {"$ref", "allOf", "anyOf", "oneOf", "minProperties"} & schema.keys()
    return bool(others) or any(str(name) not in listed for name in required)


def _schema_part(schema: dict[str, Any], options: dict[str, Any]) -> Part:
    own = schema.get("x-guidance", {})
    merged = _SPACING | options | own if isinstance(own, dict) else own
    return {"json_schema": schema | {"x-guidance": merged}}


def output_grammar(
    answer: Part | None, use: ToolUse | None, format: CallFormat, thinking: Thinking
) -> list[Part]:
    parts = [{"name": "answer", **answer}] if answer else []
    rules = ["body: @answer"]
    is_free = use is not None and not use.required and answer is None
    if use:
        parts += [{"name": f"f{i}", **arguments_part(f)} for i, f in enumerate(use.functions)]
        rules = (_tagged_rules if format.tagged else _bare_rules)(use, format, is_free)
        if not is_free:
            rules.append("body: calls" if use.required else "body: calls | @answer")

    opening = {"maybe": (SPACE if is_free else "") + exactly(OPEN), "begun": ""}.get(thinking)
    if opening is None:
        rules.append("start: body")
    else:
        gap = "" if is_free else json.dumps(GAP)
        rules.append(f"start: (thought {gap}){'?' if opening else ''} body")
        rules.append(f"thought[lazy]: /{opening}{_ANY}{exactly(CLOSE)}/")
    if is_free:
        rules.append(f"FREE: /{_ANY}/" + (f" & ~/{opening}{_ANY}/" if opening else ""))
    return [{"lark_grammar": "\n".join(rules)}, *parts]


def _call_rule(use: ToolUse, format: CallFormat) -> str:
    """It has the same terminals as a JSON answer, so that an opening brace can begin either."""
    names = [json.dumps(f'"{function["name"]}"') for function in use.functions]
    key = json.dumps(f'"{format.key}"')
    choices = " | ".join(f'{name} ", " {key} ": " @f{i}' for i, name in enumerate(names))
    return rf'call: "{{" "\"name\"" ": " ({choices}) "}}"'


def _tagged_rules(use: ToolUse, format: CallFormat, is_free: bool) -> list[str]:
    opening = json.dumps(format.opening)
    rules = [_call_rule(use, format), rf'rest: "\n"? call "\n"? {json.dumps(format.closing)}']
    if not is_free:
        more = rf' ("\n"? {opening} rest)* "\n"?' if use.parallel else ""
        return [*rules, f"calls: {opening} rest{more}"]
    return [
        *rules,
        "body: (opened rest)* FREE" if use.parallel else "body: opened rest | FREE",
        f"opened[lazy]: FREE & /{_ANY}{exactly(format.opening)}/",
    ]


def _bare_rules(use: ToolUse, format: CallFormat, is_free: bool) -> list[str]:
    tag = json.dumps(format.opening)
    more = rf'((";" (" " | "\n")? | "\n") {tag}? call)* "\n"?' if use.parallel else ""
    if not is_free:
        return [_call_rule(use, format), f"calls: {tag}? call {more}"]
    names = [function["name"] for function in use.functions]
    first = " | ".join(f"/{format.head([name])}/ @f{i}" for i, name in enumerate(names))
    call_like = f"(?:{SPACE}{exactly(format.opening)}|{format.head(names)})"
    return [
        _call_rule(use, format),
        f'body: ({first}) "}}" {more} | TEXT',
        f"TEXT: FREE & ~/{call_like}{_ANY}/",
    ]
