"""Guessing under a grammar: what it forces is a sure guess, and what it forbids is a wasted row."""

from typing import Protocol

from forerun._backends.protocol import Draft, Outcome
from forerun._speculate.protocol import Budget, Drafter, Proposal

_LONGEST_FORCED = 63


class Constraint(Protocol):
    can_look_ahead: bool

    def forced(self) -> list[int]: ...

    def masks_after(self, draft: Draft) -> dict[int, bytes]:
        """By index, for the guesses worth checking. Their parents are among them."""


class ConstrainedDrafter:
    def __init__(self, drafter: Drafter, constraint: Constraint) -> None:
        self._drafter, self._constraint = drafter, constraint
        self._was_forced = False

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        if not self._constraint.can_look_ahead:
            return None
        forced = self._constraint.forced()[: min(budget.depth, _LONGEST_FORCED)]
        self._was_forced = bool(forced)
        proposal = Proposal.chain(forced, [1.0] * len(forced), len(forced))
        proposal = proposal or self._drafter.propose(tokens, budget)
        return proposal and _pruned(proposal, self._constraint.masks_after(proposal.draft))

    def observe(self, outcome: Outcome) -> None:
        if not self._was_forced:
            self._drafter.observe(outcome)

    def close(self) -> None:
        self._drafter.close()


def _pruned(proposal: Proposal, masks: dict[int, bytes]) -> Proposal:
    """It may be left with no rows. Its drafter still has to learn that it was wrong."""
    draft, guesses = proposal.draft, sorted(masks)
    rows = [*guesses, *range(draft.guesses, len(draft.tokens))]  # no probe hangs from a guess
    moved = {-1: -1} | {old: new for new, old in enumerate(rows)}
    tokens, parents = [draft.tokens[i] for i in rows], [moved[draft.parents[i]] for i in rows]
    expected = min(proposal.expected, len(guesses))
    return Proposal(
        Draft(tokens, parents, draft.lookahead_rows),
        expected,
        b"".join(map(masks.__getitem__, guesses)),
    )
