"""For each pass, picks the drafter that promises the most tokens per unit of time, if any."""

from collections.abc import Sequence
from typing import Protocol

from forerun._backends.protocol import Outcome
from forerun._speculate.protocol import ASK_AGAIN, Budget, Drafter, Proposal

_MARGIN = 1.03  # a costly drafter has to promise this much more than the best alternative


class CostlyDrafter(Drafter, Protocol):
    def forecast(self, budget: Budget) -> float: ...


class AutoDrafter:
    """The cheap drafter is always asked. A costly one is asked only if its forecast is better."""

    def __init__(self, cheap: Drafter, costly: Sequence[CostlyDrafter]) -> None:
        self._cheap, self._costly = cheap, costly
        self._chosen = cheap
        self._waits_at = 0  # the text's length, if the chosen one answered ASK_AGAIN there

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        waits_at, self._waits_at = self._waits_at, 0
        if waits_at == len(tokens):
            if proposal := self._chosen.propose(tokens, budget):
                return proposal
            self._chosen = self._cheap
            return self._cheap.propose(tokens, budget)
        self._chosen, proposal = self._cheap, self._cheap.propose(tokens, budget)
        rows, expected = (len(proposal.draft.tokens), proposal.expected) if proposal else (0, 0.0)
        best, rival = budget.rate(rows, expected) * _MARGIN, None
        for drafter in self._costly:
            if (forecast := drafter.forecast(budget)) > best:
                best, rival = forecast, drafter
        if rival and (better := rival.propose(tokens, budget)):
            self._chosen, proposal = rival, better
            self._waits_at = len(tokens) if better is ASK_AGAIN else 0
        return proposal

    def observe(self, outcome: Outcome) -> None:
        self._chosen.observe(outcome)

    def close(self) -> None:
        for drafter in (self._cheap, *self._costly):
            drafter.close()
