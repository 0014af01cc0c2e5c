"""Reads an output as a thought, an answer and tool calls, and sets up what constrains it."""

import functools
import hashlib
from collections.abc import Set
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun._errors import setting_error
from forerun._events import Event, Text, Thought
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import ToolUse
from forerun._text.calls import CallReader
from forerun._text.chat import ChatPrompt, call_format
from forerun._text.reasoning import ReasoningSplitter
from forerun._text.stop_strings import NewStops, StopStrings
from forerun._text.thought_formats import THINK
from forerun._text.thought_limit import ThoughtLimit
from forerun._text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forerun._text.constraints import Constraints
    from forerun._text.grammar_matcher import GrammarMatcher


@dataclass(frozen=True, slots=True)
class OutputParser:
    """Parses the text of one output. It relies on `grammar` to keep tool calls well formed."""

    reasoning: ReasoningSplitter
    stops: StopStrings
    calls: CallReader | None = None
    grammar: "GrammarMatcher | None" = None
    thought_limit: ThoughtLimit | None = None

    @property
    def constraint(self) -> "GrammarMatcher | ThoughtLimit | None":
        """What the next token is held to."""
        limit = self.thought_limit
        return limit if limit and limit.is_active else self.grammar

    @property
    def has_called(self) -> bool:
        return self.calls is not None and self.calls.has_called

    def push(self, text: str, last: bool, events: list[Event]) -> None:
        """Appends the events that one token's text releases. With `last`, nothing is held back."""
        thought, text = self.reasoning.push(text, last)
        if thought:
            events.append(Thought(thought))
        text = self.stops.push(text, last=last)
        if self.calls:
            self.calls.push(text, last or self.stops.found is not None, events)
        elif text:
            events.append(Text(text))


class OutputParserFactory:
    """Makes parsers from a request's settings. Each model keeps one."""

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, end_tokens: Set[int]) -> None:
        self._vocabulary, self._vocab_size, self.end_tokens = vocabulary, vocab_size, end_tokens

    def parsers(
        self,
        settings: GenerationSettings,
        use: ToolUse | None,
        chat: ChatPrompt | None,
        noise_seeds: list[int],
        new_stops: NewStops = StopStrings,
    ) -> list[OutputParser]:
        """A parser for each sample's seed. `chat` is the prompt, if it was made from messages."""
        vocabulary, is_constrained = self._vocabulary, settings.constraint is not None
        own_thoughts = vocabulary.thought_format if chat else None
        thoughts, thinking = own_thoughts or THINK, chat.thinking if chat else "no"
        limit = 0 if settings.reasoning_effort == "none" else settings.max_reasoning_tokens
        # A constraint leaves room for a thought only if the model is one that thinks, and may.
        has_no_use = own_thoughts is None or (limit == 0 and not thoughts.between_messages)
        if thinking == "maybe" and has_no_use and (is_constrained or (use and use.required)):
            thinking = "no"

        tools = (use, call_format(vocabulary)) if use else None
        grammars: list[GrammarMatcher | None] = [None] * len(noise_seeds)
        if is_constrained or tools:
            if settings.ignore_eos:
                given = settings.constraint or "tools"
                message = f"ignore_eos cannot be used with {given}; leave one of them out"
                raise setting_error("ignore_eos", message)
            count = len(noise_seeds)
            grammars[:] = self._constraints.matchers(settings, tools, thoughts, thinking, count)

        # With no grammar to forbid it, a message of thought could follow the one that is closed.
        then = thoughts.answer_openings[0] if thoughts.between_messages and not tools else ""
        call_start = tools[1].start_in_thought if tools else ""
        parsers = []
        for noise_seed, grammar in zip(noise_seeds, grammars, strict=True):
            splitter = ReasoningSplitter(
                thoughts, thinking, call_start=call_start, is_constrained=is_constrained
            )
            reader = limiter = None
            if tools and chat:
                # The prompt is in the key, so that ids differ between turns even with a fixed seed.
                key = hashlib.blake2b(repr((noise_seed, chat.ids)).encode()).digest()
                reader = CallReader(tools[1], tools[0], key, is_constrained=is_constrained)
            if limit is not None:
                limiter = ThoughtLimit(limit, splitter, grammar, vocabulary, self._vocab_size, then)
            stops = new_stops(settings.stop)
            parsers.append(OutputParser(splitter, stops, reader, grammar, limiter))
        return parsers

    @functools.cached_property
    def _constraints(self) -> "Constraints":
        from forerun._text.constraints import Constraints  # llguidance is slow to import

        return Constraints(self._vocabulary, self._vocab_size, self.end_tokens)
