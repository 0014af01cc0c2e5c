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
from forerun._text.grammars import output_grammar
from forerun._text.notations import JSON, Notation
from forerun._text.schemas import (
    Part,
    Unsupported,
    arguments_part,
    arguments_schema,
    llguidance_part,
    schema_part,
)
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
        answer, setting = None, settings.constraint
        if setting:
            source = GrammarSource(setting, setting)
            answer = self._answer(settings, source)
            if tools is None and thinking == "no":
                return self._compiler.matchers([answer], source, count)
            # Compile it alone first: beside a thought or a call, an impossible one would pass.
            self._compiler.matchers([answer], source, 1)
        setting = setting if setting and not tools else "tools"
        source = GrammarSource(setting, setting)
        functions = tools[0].functions if tools else []
        notation = tools[1].notation if tools else JSON
        arguments = [self._arguments(function, notation) for function in functions]
        shown_only = arguments_part({"parameters": {}}, notation) if tools else {}
        is_users = settings.grammar is not None or settings.regex is not None
        token_of = self._vocabulary.tokenizer.token_to_id if is_users else None
        while True:
            calls = (*tools, arguments) if tools else None
            parts = output_grammar(answer, calls, thoughts, thinking, token_of)
            try:
                return self._compiler.matchers(parts, source, count)
            except SettingError:
                if not (unenforced := self._at_fault(functions, arguments, shown_only)):
                    raise
                for index in unenforced:
                    arguments[index] = shown_only

    def _answer(self, settings: GenerationSettings, source: GrammarSource) -> Part:
        source.check_size(settings.regex or settings.grammar or "")
        if settings.regex is not None:
            return {"lark_grammar": f"start: /{regex_to_lark(settings.regex, 'd')}/"}
        if settings.grammar is not None:
            return {"lark_grammar": lark_of(settings.grammar, self._vocabulary)}
        schema = settings.json_schema or {}
        has_free_keys = schema.get("type") == "object" and not schema.get("properties")
        # With tools, an answer needs the same terminals as a call that has no tag.
        roomy = has_free_keys and not settings.tools
        try:
            part = schema_part(schema, roomy=roomy)
        except Unsupported as error:
            return self._instead(error, llguidance_part(schema, roomy=roomy), source)
        except SettingError as error:
            raise source.fault(str(error)) from None
        source.check_size(json.dumps(part.get("json_schema")))
        return part

    def _arguments(self, function: dict[str, Any], notation: Notation) -> Part:
        try:
            return arguments_part(function, notation)
        except SettingError as error:
            if isinstance(error, Unsupported) and notation is JSON:
                part = llguidance_part(arguments_schema(function["parameters"]), roomy=False)
                return self._instead(error, part, _source(function))
            raise _source(function).fault(str(error)) from None

    def _instead(self, error: Unsupported, part: Part, source: GrammarSource) -> Part:
        """llguidance's own compiler knows more of Rust's patterns, and takes longer enums."""
        try:
            source.check_size(json.dumps(part))
            self._compiler.matchers([part], source, 1)
        except SettingError:
            raise source.fault(str(error)) from None
        return part

    def _at_fault(
        self, functions: list[dict[str, Any]], arguments: list[Part], shown_only: Part
    ) -> list[int]:
        """Tools that are not strict and fail alone, or else the larger half of those not strict."""
        failing, fine = [], []
        for index, (function, part) in enumerate(zip(functions, arguments, strict=True)):
            try:
                if part is not shown_only:
                    self._compiler.matchers([part], _source(function), 1)
                    fine += [] if function.get("strict") else [index]
            except SettingError:
                if function.get("strict"):
                    raise
                failing.append(index)
        fine.sort(key=lambda index: len(arguments[index]["lark_grammar"]))
        return failing or fine[len(fine) // 2 :]


def _source(function: dict[str, Any]) -> GrammarSource:
    return GrammarSource(f"in tools, the schema of {function['name']!r}")
