"""The one place where tokens are emitted and the end of a text is decided."""

from collections.abc import Callable, Set
from typing import Any

from forerun._backends.protocol import RawLogprob
from forerun._engine.clock import Clock
from forerun._results import Chunk, FinishReason, Logprob, merge_deltas
from forerun._settings.generation import GenerationSettings
from forerun._text.shaping import Shape
from forerun._text.streaming import TextStream
from forerun._text.vocabulary import Vocabulary


class OutputProcessor:
    """Takes a request's tokens one at a time, and delivers them in chunks."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        end_tokens: Set[int],
        settings: GenerationSettings,
        shape: Shape,
        seed: int,
        clock: Clock,
        deliver: Callable[[Any], None],
    ) -> None:
        self.clock, self.deliver, self.grammar = clock, deliver, shape.guide
        self.missing = 1  # tokens until the next chunk: the first comes at once
        self._vocabulary, self._end_tokens, self._settings = vocabulary, end_tokens, settings
        self._group, self._seed = settings.accumulate_tokens or 1, seed
        self._splitter, self._call_reader = shape.reasoning, shape.calls
        self._stream = TextStream(settings.stop)
        self._start_chunk()

    def prefilled(self, tokens: int) -> None:
        """Called before each chunk of the prompt, with how many of its tokens are done."""

    def add(self, token: int, logprob: RawLogprob | None, guessed: bool, full: bool) -> bool:
        """Returns whether the text has ended. `full` says that there is no room for more."""
        self.clock.count_token(guessed)
        self._tokens.append(token)
        self._guessed.append(guessed)
        if logprob is not None:
            self._logprobs.append(Logprob(token, *logprob))

        is_end = token in self._end_tokens
        ends = is_end and not self._settings.ignore_eos
        if self.grammar and self.grammar.advance(token):
            ends = True
        data = b"" if is_end else self._vocabulary.token_bytes(token)
        text = self._stream.push(data, last=ends or full)
        reason: FinishReason | None = None
        if ends or self._stream.stopped:
            reason = "stop"
        elif full:
            reason = "length"
        self._sort(text, last=reason is not None)
        if reason == "stop" and self._call_reader and self._call_reader.has_called:
            reason = "tool_calls"

        self.missing -= 1
        if reason or not self.missing:
            self._flush(reason)
        return reason is not None

    def _sort(self, text: str, last: bool) -> None:
        """Shares the text out among reasoning, calls and the answer."""
        reasoning, text = self._splitter.push(text, last)
        if self._call_reader:
            text, deltas = self._call_reader.push(text, last)
            self._calls += deltas
        self._reasoning += reasoning
        self._text += text

    def _start_chunk(self) -> None:
        self._text = self._reasoning = ""
        self._calls: list[dict[str, Any]] = []
        self._tokens: list[int] = []
        self._guessed: list[bool] = []
        self._logprobs: list[Logprob] = []

    def _flush(self, reason: FinishReason | None) -> None:
        chunk = Chunk(
            text=self._text,
            tokens=self._tokens,
            guessed=self._guessed,
            logprobs=None if self._settings.logprobs is None else self._logprobs,
            reasoning=self._reasoning,
            tool_calls=merge_deltas(self._calls) if self._calls else [],
            finish_reason=reason,
            seed=self._seed if reason else None,
            stats=self.clock.stats() if reason else None,
        )
        self._start_chunk()
        self.missing = self._group
        self.deliver(chunk)
