"""Runs the draft head for all sequences together."""

import time
from typing import Protocol

from forerun._backends.protocol import Guesses, HeadBackend, HeadRow
from forerun._speculate.costs import PassCosts

_GUESSES = 4  # after each row
_FIRST_COST = 0.04  # of a head's pass, in passes of the model, until both are measured


class Guesser(Protocol):
    def row(self) -> HeadRow:
        """The row to guess after next."""

    def take(self, guesses: Guesses, number: int) -> bool:
        """Gets what came of that row, and the row's number. Returns whether to guess on."""

    def fail(self, error: Exception) -> None: ...


class HeadRunner:
    def __init__(self, backend: HeadBackend, short_list: frozenset[int]) -> None:
        self._backend, self.short_list = backend, short_list
        self._costs = PassCosts()
        self._together = 1
        self.guessers: list[Guesser] = []  # those that wait for `guess`
        self.reads = 0

    def row_cost(self, model_costs: PassCosts) -> float:
        """One row's part of a pass of the head, in passes of the model."""
        ours, theirs = self._costs.unit_seconds, model_costs.unit_seconds
        alone = ours / theirs if ours and theirs else _FIRST_COST
        return alone * self._costs.relative(self._together) / self._together

    def guess(self) -> None:
        """Grows the waiting drafts in shared passes, a row of each at a time."""
        guessers, self.guessers, number = self.guessers, [], 0
        self._together = len(guessers) or self._together
        while guessers:
            began, going_on = time.perf_counter(), []
            self.reads += 1
            try:
                results = self._backend.guess([guesser.row() for guesser in guessers], _GUESSES)
            except Exception as error:
                for guesser in guessers:
                    guesser.fail(error)
                return
            for guesser, guesses in zip(guessers, results, strict=True):
                if guesser.take(guesses, number):
                    going_on.append(guesser)
                number += 1
            self._costs.record(len(guessers), time.perf_counter() - began)
            guessers = going_on
