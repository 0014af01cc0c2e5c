"""Acceptance rates: how often guesses of each kind turn out right."""

from collections.abc import Sequence


class AcceptanceRates:
    """Running estimates. A request's prior is the model's rates; the model's prior is a table."""

    def __init__(
        self, prior: "AcceptanceRates | Sequence[float]", weight: float, memory: int
    ) -> None:
        """The prior counts as `weight` trials, and trials fade after about `memory` more."""
        self._prior, self._weight, self._fade = prior, weight, 1 - 1 / memory
        self._hits, self._trials = [0.0] * len(prior), [0.0] * len(prior)

    @classmethod
    def for_model(cls, table: Sequence[float]) -> "AcceptanceRates":
        return cls(table, weight=30, memory=500)

    def for_request(self) -> "AcceptanceRates":
        return AcceptanceRates(self, weight=6, memory=40)

    def __len__(self) -> int:
        return len(self._hits)

    def __getitem__(self, kind: int) -> float:
        prior = self._prior[kind]
        return (self._hits[kind] + self._weight * prior) / (self._trials[kind] + self._weight)

    def learn(self, kind: int, hits: float) -> None:
        self._hits[kind] = self._hits[kind] * self._fade + hits
        self._trials[kind] = self._trials[kind] * self._fade + 1
        if isinstance(self._prior, AcceptanceRates):
            self._prior.learn(kind, hits)
