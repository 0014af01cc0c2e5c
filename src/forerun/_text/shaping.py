"""From a request's settings to the shape of its output: what constrains it, and how it is read."""

import functools
import hashlib
from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun._errors import SettingError
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import ToolUse
from forerun._text.calls import HERMES, CallFormat, CallReader
from forerun._text.chat import chat_template
from forerun._text.grammars import Part, answer_part, arguments_part, output_grammar
from forerun._text.reasoning import OPEN, ReasoningSplitter, Thinking, thinking_after
from forerun._text.tool_prompts import tool_support
from forerun._text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forerun._text.guide import GrammarCompiler, Guide

_PROMPT_END = 16  # tokens: enough for a tag and the white space after it, byte by byte


@dataclass(frozen=True, slots=True)
class Shape:
    """For one output."""

    reasoning: ReasoningSplitter
    calls: CallReader | None = None
    guide: "Guide | None" = None


class Shaper:
    def __init__(self, vocabulary: Vocabulary, size: int, end_tokens: Set[int]) -> None:
        self._vocabulary, self._size, self._end_tokens = vocabulary, size, end_tokens

    def shapes(
        self,
        settings: GenerationSettings,
        use: ToolUse | None,
        chat: list[int] | None,
        noise_seeds: list[int],
    ) -> list[Shape]:
        """One for each stream of noise. `chat` is the prompt, if it was made from messages."""
        vocabulary, answer = self._vocabulary, answer_part(settings)
        thinking: Thinking = "no"
        if chat:
            thinking = thinking_after(b"".join(map(vocabulary.token_bytes, chat[-_PROMPT_END:])))
        if answer is None and use is None:
            return [Shape(ReasoningSplitter(thinking)) for _ in noise_seeds]

        if settings.ignore_eos:
            given = answer[0] if answer else "tools"
            raise SettingError(f"ignore_eos cannot be used with {given}; leave one of them out")
        # A constraint leaves room for a thought only if the model is one that thinks.
        if thinking == "maybe" and (answer or (use and use.required)) and not self._thinks:
            thinking = "no"
        format = tool_support(chat_template(vocabulary, with_tools=True)).format if use else HERMES
        guides = self._guides(answer, use, format, thinking, len(noise_seeds))
        readers = [
            _reader(use, format, chat, noise_seed) if use else None for noise_seed in noise_seeds
        ]
        return [
            Shape(ReasoningSplitter(thinking), reader, guide)
            for reader, guide in zip(readers, guides, strict=True)
        ]

    def _guides(
        self,
        answer: tuple[str, Part] | None,
        use: ToolUse | None,
        format: CallFormat,
        thinking: Thinking,
        count: int,
    ) -> list["Guide"]:
        compiler = self._compiler
        if answer:  # alone first, since a thought or a call would hide that nothing fits it
            guides = compiler.guides([answer[1]], answer[0], count)
            if use is None and thinking == "no":
                return guides
        parts = output_grammar(answer[1] if answer else None, use, format, thinking)
        try:
            return compiler.guides(parts, answer[0] if answer and not use else "tools", count)
        except SettingError:
            for function in use.functions if use else ():
                name = f"in tools, the schema of {function['name']!r}"
                compiler.guides([arguments_part(function)], name, 1)
            raise

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from forerun._text.guide import GrammarCompiler  # llguidance is slow to import

        return GrammarCompiler(self._vocabulary, self._size, self._end_tokens)

    @functools.cached_property
    def _thinks(self) -> bool:
        in_template = any(OPEN in source for source in self._vocabulary.templates.values())
        return in_template or self._vocabulary.tokenizer.token_to_id(OPEN) is not None


def _reader(
    use: ToolUse, format: CallFormat, prompt: list[int] | None, noise_seed: int
) -> CallReader:
    # With the prompt in the key, ids differ from turn to turn even under one seed.
    key = hashlib.blake2b(repr((noise_seed, prompt)).encode()).digest()
    return CallReader(format, [function["name"] for function in use.functions], key)
