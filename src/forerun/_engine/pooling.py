"""The job that embeds or reranks with a language model, whose prompts share the prefix cache."""

from collections.abc import Callable
from typing import Any

from forerun._backends.protocol import Backend, HiddenStates, Outcome, Span
from forerun._cache.prompt import SharedPrompt
from forerun._engine.jobs import Job
from forerun._errors import ModelError
from forerun._scheduler import Sequence, Work


class PoolingJob(Job):
    """Delivers what `finish` makes of a text's last hidden states, from `first_row` on."""

    def __init__(
        self,
        text: SharedPrompt,
        first_row: int,
        finish: Callable[[Any], Any],
        deliver: Callable[[Any], None],
    ) -> None:
        super().__init__(text, Sequence.of(text, len(text.tokens), read_from=first_row), deliver)
        self._finish = finish
        self._chunks: list[Any] = []

    def span(self, work: Work, backend: Backend) -> Span:
        span = self._span(work.start, self._tokens[work.start : work.stop])
        if (start := max(work.start, self.sequence.read_from or 0)) < work.stop:
            span.want = HiddenStates(work.stop - start)
        return span

    def wants_read(self, work: Work) -> bool:
        return True

    def record(self, work: Work, span: Span, outcome: Outcome, read_number: int) -> bool:
        import numpy as np

        if outcome.broken:
            raise ModelError(outcome.why_broken)
        if span.want:
            self.sequence.read_from = work.stop  # so a recomputed row is not taken twice
            self._chunks.append(outcome.hidden_states)
        if is_done := work.stop == len(self.sequence.tokens):
            self.deliver(self._finish(np.concatenate(self._chunks)))
        return is_done

    def close(self) -> None:
        super().close()
        self._chunks = []
