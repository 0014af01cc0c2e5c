"""What a drafter is, and what a draft is worth."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from forerun._backends.protocol import Draft, Outcome, Span
from forerun._speculate.costs import PassCosts


@dataclass(slots=True)
class Budget:
    """The pass that a draft would join."""

    depth: int  # guesses deeper than this could never be kept; at least 1
    reach: int  # positions left in the context
    costs: PassCosts
    rows: int  # rows that the pass has already
    expected: float  # tokens that those rows should yield
    room: float = math.inf  # a draft with more rows is dropped; at least `depth`
    left: float = math.inf  # the most tokens that the answer may still get
    span: Span | None = None  # the one that the draft would hang from

    def rate(self, rows: int, tokens: float, overhead: float = 0.0) -> float:
        """The pass's tokens per unit of time, with these rows and expected tokens added."""
        return (self.expected + tokens) / (self.costs.relative(self.rows + rows) + overhead)

    def next_row_cost(self, rows: int) -> float:
        """What a row adds to the cost, after these. Costs come in steps, so a mean of two."""
        relative = self.costs.relative
        return (relative(self.rows + rows + 2) - relative(self.rows + rows)) / 2

    def best_length(self, chances: Sequence[float], least: int) -> int:
        """How much of a chain to check, given each guess's chance of being reached and right."""
        best, best_rate, expected = 0, 0.0 if least else self.rate(0, 0.0), 0.0
        for length, chance in enumerate(chances, 1):
            expected += chance
            if (rate := self.rate(length, expected)) > best_rate:
                best, best_rate = length, rate
        return best


@dataclass(slots=True)
class Proposal:
    draft: Draft
    expected: float  # the expected number of accepted guesses
    masks: bytes = b""  # under a constraint: the tokens allowed after each guess

    @classmethod
    def chain(cls, tokens: list[int], chances: Sequence[float], length: int) -> "Proposal | None":
        if not length:
            return None
        return cls(Draft(tokens[:length], list(range(-1, length - 1))), sum(chances[:length]))


# Not yet a proposal: ask again once the draft model or head has run, for all sequences at once.
ASK_AGAIN = Proposal(Draft([], []), 0.0)


class Drafter(Protocol):
    """Serves one sequence."""

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        """Guesses what follows `tokens`, the prompt and output. That list only ever grows."""

    def observe(self, outcome: Outcome) -> None:
        """Learns how the last proposal fared. Not called if that proposal was not run."""

    def close(self) -> None: ...
