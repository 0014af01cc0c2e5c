"""Runs the draft model for all sequences together: their prefill in chunks, and their guesses."""

import time
from typing import Protocol

from forerun._backends.protocol import Backend, Interrupted, Outcome, Span
from forerun._cache.manager import CacheManager
from forerun._scheduler import SHORT_PREFILL, Scheduler, Sequence
from forerun._speculate.costs import PassCosts


class Guesser(Protocol):
    sequence: Sequence

    def span(self) -> Span:
        """The rows that give its next guess."""

    def take(self, outcome: Outcome, together: int) -> bool:
        """Returns whether to guess on. `together` is how many shared the pass."""


class DraftModel:
    """What all requests share: the small model, its KV cache, and its measured costs."""

    def __init__(self, backend: Backend, vocab_size: int, context: int, prefill_chunk: int) -> None:
        capabilities = backend.capabilities
        self.backend, self.vocab_size = backend, vocab_size
        self.context = min(context, capabilities.cache.tokens)
        self.cache = CacheManager(capabilities.cache, backend)
        self._chunk = prefill_chunk
        self.scheduler = Scheduler(self.cache, self._chunk, capabilities.most_sequences)
        self.costs = PassCosts()
        self.reads = 0
        self.guessers: dict[Sequence, Guesser] = {}  # those that wait for `guess`
        self.failures: dict[Sequence, Exception] = {}  # for each one's drafter to raise

    def guess(self) -> None:
        """Makes the waiting drafts in shared passes, a token of each at a time."""
        guessers, self.guessers = list(self.guessers.values()), {}
        while guessers:
            began, spans = time.perf_counter(), [guesser.span() for guesser in guessers]
            if not (outcomes := self._run([guesser.sequence for guesser in guessers], spans)):
                return
            # After a draft that was all right there are two rows, and those may be the only passes.
            if max(rows := [len(span.tokens) for span in spans]) <= 2:
                self.costs.record(sum(rows), time.perf_counter() - began)
            pairs = zip(guessers, outcomes, strict=True)
            guessers = [guesser for guesser, outcome in pairs if guesser.take(outcome, len(spans))]

    def prefill(self, answers: int) -> None:
        """Reads a chunk of the texts that it is behind with.

        The chunk is short unless all the `answers` that are running wait for it anyway.
        """
        scheduler, rows = self.scheduler, 0
        while rows < SHORT_PREFILL and (behind := self._behind()):
            works = scheduler.schedule(settled=True, awaited=behind < answers)
            spans = [
                Span(s.cache.tables, at, s.tokens[at:stop], state=s.cache.state.slot)
                for s, at, stop, _ in works
            ]
            if not works or not self._run([work.sequence for work in works], spans):
                for work in works:
                    work.sequence.computed = work.start
                return
            rows += sum(len(span.tokens) for span in spans)
            if self._chunk >= SHORT_PREFILL:  # else more passes, or it would never catch up
                return

    def remove(self, sequence: Sequence) -> None:
        self.guessers.pop(sequence, None)
        self.failures.pop(sequence, None)
        self.scheduler.remove(sequence)

    def _behind(self) -> int:
        running = self.scheduler.running
        return len(self.scheduler.waiting) + sum(sequence.todo > 0 for sequence in running)

    def _run(self, sequences: list[Sequence], spans: list[Span]) -> list[Outcome] | None:
        """None if the pass failed, or was cut short since the step's requests are cancelled."""
        self.reads += 1
        try:
            return self.backend.read([self.backend.submit(spans)])[0]
        except Exception as error:
            if not isinstance(error, Interrupted):
                self.failures |= dict.fromkeys(sequences, error)
            for sequence in sequences:
                sequence.cache.lose_state()
            return None
