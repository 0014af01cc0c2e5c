"""The job that embeds or reranks with a language model, whose prompts share the prefix cache."""

from collections.abc import Callable
from typing import Any

from forerun._backends.protocol import HiddenStates, Outcome
from forerun._cache.prompt import SharedPrompt
from forerun._engine.jobs import ReadingJob


class PoolingJob(ReadingJob):
    """Delivers what `finish` makes of a text's last hidden states, from `first_row` on."""

    def __init__(
        self,
        text: SharedPrompt,
        first_row: int,
        finish: Callable[[Any], Any],
        deliver: Callable[[Any], None],
    ) -> None:
        super().__init__(text, first_row, deliver)
        self._finish = finish
        self._chunks: list[Any] = []

    def _want(self, start: int, stop: int) -> HiddenStates:
        return HiddenStates(stop - start)

    def _take(self, outcome: Outcome, is_last: bool) -> None:
        import numpy as np

        self._chunks.append(outcome.hidden_states)
        if is_last:
            self.deliver(self._finish(np.concatenate(self._chunks)))

    def close(self) -> None:
        super().close()
        self._chunks = []
