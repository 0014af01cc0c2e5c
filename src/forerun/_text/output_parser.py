"""Reads an output as a thought, an answer and tool calls, and sets up the grammar it follows."""

import functools
import hashlib
from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun._errors import SettingError, setting_error
from forerun._events import Event, Text, Thought
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import ToolUse
from forerun._text.calls import HERMES, CallFormat, CallReader
from forerun._text.chat import chat_template
from forerun._text.grammars import GrammarSource, Part, answer_part, arguments_part, output_grammar
from forerun._text.reasoning import OPEN, ReasoningSplitter, Thinking, thinking_after
from forerun._text.tool_prompts import tool_support
from forerun._text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forerun._text.grammar_matcher import GrammarCompiler, GrammarMatcher

_PROMPT_END = 16  # tokens to look at: enough for a tag and white space, even at one byte each


@dataclass(frozen=True, slots=True)
class OutputParser:
    """Parses the text of one output. It relies on `grammar` to keep tool calls well formed."""

    reasoning: ReasoningSplitter
    calls: CallReader | None = None
    grammar: "GrammarMatcher | None" = None

    @property
    def has_called(self) -> bool:
        return self.calls is not None and self.calls.has_called

    def push(self, text: str, last: bool, events: list[Event]) -> None:
        """Appends the events that this text releases. With `last`, nothing is held back."""
        thought, text = self.reasoning.push(text, last)
        if thought:
            events.append(Thought(thought))
        if self.calls:
            self.calls.push(text, last, events)
        elif text:
            events.append(Text(text))


class OutputParserFactory:
    """Makes parsers from a request's settings. Each model keeps one."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_tokens: Set[int]) -> None:
        self._vocabulary, self._vocab_size, self._end_tokens = vocabulary, vocab_size, end_tokens

    def parsers(
        self,
        settings: GenerationSettings,
        use: ToolUse | None,
        chat: list[int] | None,
        noise_seeds: list[int],
    ) -> list[OutputParser]:
        """A parser for each sample's seed. `chat` is the prompt, if it was made from messages."""
        vocabulary, answer = self._vocabulary, answer_part(settings)
        thinking: Thinking = "no"
        if chat:
            thinking = thinking_after(b"".join(map(vocabulary.token_bytes, chat[-_PROMPT_END:])))
        if answer is None and use is None:
            return [OutputParser(ReasoningSplitter(thinking)) for _ in noise_seeds]

        if settings.ignore_eos:
            given = answer[0] if answer else "tools"
            message = f"ignore_eos cannot be used with {given}; leave one of them out"
            raise setting_error("ignore_eos", message)
        # A constraint leaves room for a thought only if the model is one that thinks.
        if thinking == "maybe" and (answer or (use and use.required)) and not self._thinks:
            thinking = "no"
        format = tool_support(chat_template(vocabulary, with_tools=True)).format if use else HERMES
        matchers = self._matchers(answer, use, format, thinking, len(noise_seeds))
        readers = [
            _reader(use, format, chat, noise_seed) if use else None for noise_seed in noise_seeds
        ]
        return [
            OutputParser(ReasoningSplitter(thinking), reader, matcher)
            for reader, matcher in zip(readers, matchers, strict=True)
        ]

    def _matchers(
        self,
        answer: tuple[str, Part] | None,
        use: ToolUse | None,
        format: CallFormat,
        thinking: Thinking,
        count: int,
    ) -> list["GrammarMatcher"]:
        compiler = self._compiler
        if answer:
            source = GrammarSource(answer[0], answer[0])
            if use is None and thinking == "no":
                return compiler.matchers([answer[1]], source, count)
            # Compile it alone first: beside a thought or a call, an impossible one would pass.
            compiler.matchers([answer[1]], source, 1)
        parts = output_grammar(answer[1] if answer else None, use, format, thinking)
        setting = answer[0] if answer and not use else "tools"
        try:
            return compiler.matchers(parts, GrammarSource(setting, setting), count)
        except SettingError:  # find the tool at fault, if it is a single one
            for function in use.functions if use else ():
                source = GrammarSource(f"in tools, the schema of {function['name']!r}")
                compiler.matchers([arguments_part(function)], source, 1)
            raise

    @functools.cached_property
    def _compiler(self) -> "GrammarCompiler":
        from forerun._text.grammar_matcher import GrammarCompiler  # llguidance is slow to import

        return GrammarCompiler(self._vocabulary, self._vocab_size, self._end_tokens)

    @functools.cached_property
    def _thinks(self) -> bool:
        in_template = any(OPEN in source for source in self._vocabulary.templates.values())
        return in_template or self._vocabulary.tokenizer.token_to_id(OPEN) is not None


def _reader(
    use: ToolUse, format: CallFormat, prompt: list[int] | None, noise_seed: int
) -> CallReader:
    # The prompt is part of the key, so that call ids differ between turns even with a fixed seed.
    key = hashlib.blake2b(repr((noise_seed, prompt)).encode()).digest()
    return CallReader(format, [function["name"] for function in use.functions], key)
