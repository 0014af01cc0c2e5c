"""Turns what a job computes into events. This is the one place that decides where a text ends."""

import codecs
from collections.abc import Callable, Set

from forerun._backends.protocol import Outcome, RawLogprob
from forerun._engine.clock import Clock
from forerun._errors import ForerunError
from forerun._events import (
    End,
    EndCause,
    Event,
    Failure,
    LogitRows,
    PrefillProgress,
    ScoredTokens,
    Token,
)
from forerun._results import Logprob
from forerun._settings.generation import GenerationSettings
from forerun._text.output_parser import OutputParser
from forerun._text.vocabulary import Vocabulary

# Takes some events of one output, and whether they are its last. It must not block.
Post = Callable[[list[Event], bool], None]


class OutputProcessor:
    """Takes a generation's tokens one at a time, and posts their events in groups."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: Set[int],
        settings: GenerationSettings,
        parser: OutputParser,
        seed: int,
        clock: Clock,
        post: Post,
    ) -> None:
        self.clock, self.parser = clock, parser
        self.missing = 1  # tokens until the next post; the first token is posted at once
        self._vocabulary, self._end_tokens, self._settings = vocabulary, end_tokens, settings
        self._group, self._seed = settings.accumulate_tokens or 1, seed
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._events: list[Event] = []
        self._post = post

    def deliver(self, error: ForerunError) -> None:
        """Ends the output with an error."""
        self._post([Failure(error)], True)

    def prefilled(self, tokens: int) -> None:
        """Called before each chunk of the prompt, with how many of its tokens are done."""
        self._post([PrefillProgress(tokens, self.clock.prompt_tokens)], False)

    def add(self, token: int, logprob: RawLogprob | None, guessed: bool, full: bool) -> bool:
        """Returns whether the text has ended. `full` says that there is no room for more."""
        self.clock.count_token(guessed)
        events, parser = self._events, self.parser
        events.append(Token(token, guessed, None if logprob is None else Logprob(token, *logprob)))

        is_end = token in self._end_tokens
        finished = is_end and not self._settings.ignore_eos
        if (constraint := parser.constraint) and constraint.advance(token):
            finished = True
        data = b"" if is_end else self._vocabulary.token_bytes(token)
        parser.push(self._decoder.decode(data, finished or full), finished or full, events)
        finished = finished or parser.stops.found is not None
        last = finished or full
        if last:
            stats = self.clock.stats(parser.reasoning.tokens)
            events.append(End(self._cause(finished, is_end), parser.stops.found, self._seed, stats))

        self.missing -= 1
        if last or not self.missing:
            self._events, self.missing = [], self._group
            self._post(events, last)
        return last

    def _cause(self, finished: bool, is_end: bool) -> EndCause:
        """`finished` is false if the text was cut short."""
        if not finished:
            at_limit = self.clock.generated_tokens == self._settings.max_tokens
            return "max_tokens" if at_limit else "context_full"
        if self.parser.has_called:
            return "tool_calls"
        if self.parser.stops.found is not None:
            return "stop_string"
        return "end_token" if is_end else "grammar_complete"


class ScoreProcessor:
    """Posts the outcomes for `rows` rows of a given text: scores of `targets`, or else logits."""

    def __init__(self, targets: list[int], rows: int, post: Post) -> None:
        self._targets, self._rows, self._post = targets, rows, post
        self._done = 0

    def deliver(self, outcome: Outcome | ForerunError) -> None:
        if isinstance(outcome, ForerunError):
            self._post([Failure(outcome)], True)
            return
        event: Event
        if self._targets:
            entries = enumerate(outcome.logprobs, self._done)
            event = ScoredTokens([Logprob(self._targets[row], *entry) for row, entry in entries])
            self._done += len(outcome.logprobs)
        else:
            assert outcome.logits is not None
            event = LogitRows(outcome.logits)
            self._done += len(outcome.logits)
        self._post([event], self._done == self._rows)
