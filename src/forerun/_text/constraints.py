"""Turns a request's constraint and tools into grammars, and says which one is at fault."""

import json
from collections.abc import Set
from typing import Any

from llguidance import regex_to_lark

from forerun._errors import SettingError
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import ToolUse
from forerun._text.call_formats import CallFormat
from forerun._text.gbnf import lark_of
from forerun._text.grammar_matcher import GrammarCompiler, GrammarMatcher, GrammarSource
from forerun._text.grammars import Part, output_grammar
from forerun._text.schemas import arguments_part, schema_part
from forerun._text.thought_formats import Thinking, ThoughtFormat
from forerun._text.vocabulary import Vocabulary


class Constraints:
    """Each model keeps one."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_tokens: Set[int]) -> None:
        self._vocabulary = vocabulary
        self._compiler = GrammarCompiler(vocabulary, vocab_size, end_tokens)

    def matchers(
        self,
        settings: GenerationSettings,
        tools: tuple[ToolUse, CallFormat] | None,
        thoughts: ThoughtFormat,
        thinking: Thinking,
        count: int,
    ) -> list[GrammarMatcher]:
        compiler, answer, setting = self._compiler, None, settings.constraint
        if setting:
            source = GrammarSource(setting, setting)
            answer = self._answer_part(settings, source)
            if tools is None and thinking == "no":
                return compiler.matchers([answer], source, count)
            # Compile it alone first: beside a thought or a call, an impossible one would pass.
            compiler.matchers([answer], source, 1)
        calls, functions = None, tools[0].functions if tools else []
        if tools:
            calls = *tools, [_arguments_part(function, tools[1]) for function in functions]
        setting = setting if setting and not tools else "tools"
        parts = output_grammar(answer, calls, thoughts, thinking)
        try:
            return compiler.matchers(parts, GrammarSource(setting, setting), count)
        except SettingError:  # find the tool at fault, if it is a single one
            for function, part in zip(functions, calls[2] if calls else (), strict=True):
                compiler.matchers([part], _source(function), 1)
            raise

    def _answer_part(self, settings: GenerationSettings, source: GrammarSource) -> Part:
        source.check_size(settings.regex or settings.grammar or "")
        if settings.regex is not None:
            return {"lark_grammar": f"start: /{regex_to_lark(settings.regex, 'd')}/"}
        if settings.grammar is not None:
            return {"lark_grammar": lark_of(settings.grammar, self._vocabulary)}
        schema = settings.json_schema or {}
        has_free_keys = schema.get("type") == "object" and not schema.get("properties")
        try:
            # With tools, an answer needs the same terminals as a call that has no tag.
            part = schema_part(schema, roomy=has_free_keys and not settings.tools)
        except SettingError as error:
            raise source.fault(str(error)) from None
        source.check_size(json.dumps(part.get("json_schema")))
        return part


def _arguments_part(function: dict[str, Any], format: CallFormat) -> Part:
    try:
        return arguments_part(function, format.notation)
    except SettingError as error:
        raise _source(function).fault(str(error)) from None


def _source(function: dict[str, Any]) -> GrammarSource:
    return GrammarSource(f"in tools, the schema of {function['name']!r}")
