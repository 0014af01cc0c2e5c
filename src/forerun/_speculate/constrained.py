"""Drafting under a grammar: forced tokens are certain guesses, and forbidden ones are dropped."""

from collections.abc import Callable
from typing import Protocol

from forerun._backends.protocol import Draft, Outcome
from forerun._speculate.protocol import ASK_AGAIN, Budget, Drafter, Proposal

_LONGEST_FORCED = 63


class Constraint(Protocol):
    @property
    def can_look_ahead(self) -> bool: ...

    def forced(self) -> list[int]: ...

    def masks_after(self, draft: Draft) -> dict[int, bytes]:
        """The token mask after each guess worth checking, by index. Their parents are included."""


class ConstrainedDrafter:
    """`constraint` gives the one that holds for the next token, if any still does."""

    def __init__(self, drafter: Drafter, constraint: Callable[[], Constraint | None]) -> None:
        self._drafter, self._constraint = drafter, constraint
        self._was_forced = False

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        constraint, self._was_forced = self._constraint(), False
        if constraint is None:
            return self._drafter.propose(tokens, budget)
        if not constraint.can_look_ahead:
            return None
        forced = constraint.forced()[: min(budget.depth, _LONGEST_FORCED)]
        self._was_forced = bool(forced)
        proposal = Proposal.chain(forced, [1.0] * len(forced), len(forced))
        proposal = proposal or self._drafter.propose(tokens, budget)
        if proposal is None or proposal is ASK_AGAIN:
            return proposal
        return _pruned(proposal, constraint.masks_after(proposal.draft))

    def observe(self, outcome: Outcome) -> None:
        if not self._was_forced:
            self._drafter.observe(outcome)

    def close(self) -> None:
        self._drafter.close()


def _pruned(proposal: Proposal, masks: dict[int, bytes]) -> Proposal:
    """Keeps only the guesses that have a mask, and the lookahead window.

    Even an empty proposal is returned, since its drafter has to learn that it was wrong.
    """
    draft, guesses = proposal.draft, sorted(masks)
    # No row of the lookahead window has a guess as its parent, so all of them can stay.
    rows = [*guesses, *range(draft.guesses, len(draft.tokens))]
    moved = {-1: -1} | {old: new for new, old in enumerate(rows)}
    tokens, parents = [draft.tokens[i] for i in rows], [moved[draft.parents[i]] for i in rows]
    expected = min(proposal.expected, len(guesses))
    return Proposal(
        Draft(tokens, parents, draft.lookahead_rows),
        expected,
        b"".join(map(masks.__getitem__, guesses)),
    )
