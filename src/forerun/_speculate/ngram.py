"""N-gram drafting: guesses the tokens that followed an earlier occurrence of the text's suffix."""

import bisect

from forerun._backends.protocol import Outcome
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.protocol import Budget, Proposal
from forerun._speculate.suffixes import SuffixIndex

_LONGEST_DRAFT = 23
_NEGLIGIBLE = 0.04  # a guess less likely than this is not worth its row on any machine
_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32)  # a match's class is the largest of these within its length

# Prior acceptance rates for each class. The first row is for a match that has had several different
# continuations, and the second for a match that has had only one.
NGRAM_RATES = (
    *(0.12, 0.25, 0.35, 0.45, 0.5, 0.55, 0.6, 0.6),
    *(0.25, 0.45, 0.6, 0.7, 0.78, 0.85, 0.9, 0.95),
)


class NgramDrafter:
    def __init__(self, rates: AcceptanceRates, *, always: bool) -> None:
        """With `always`, any match gives at least one guess, whether or not it pays."""
        self._rates, self._least = rates, int(always)
        self._index = SuffixIndex()

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        self._catch_up(tokens)
        state, length = self._index.match()
        source, chance = self._index.end[state], 1.0
        guesses: list[int] = []
        chances: list[float] = []
        while length and len(guesses) < min(budget.depth, _LONGEST_DRAFT):
            chance *= self._rates[self._kind(state, length)]
            if guesses and chance < _NEGLIGIBLE:
                break
            # A match may run into its own continuation, as in a loop.
            guess = tokens[source] if source < len(tokens) else guesses[source - len(tokens)]
            guesses.append(guess)
            chances.append(chance)
            state = self._index.follow[state].get(guess, state)
            source, length = source + 1, length + 1
        return Proposal.chain(guesses, chances, budget.best_length(chances, self._least))

    def observe(self, outcome: Outcome) -> None:
        """Nothing to do: every new token shows whether it would have been guessed."""

    def close(self) -> None:
        pass

    def _catch_up(self, tokens: list[int]) -> None:
        index = self._index
        is_output = index.size > 0
        for token in tokens[index.size :]:
            if is_output:
                state, length = index.match()
                if length:
                    self._rates.learn(self._kind(state, length), tokens[index.end[state]] == token)
            index.append(token)

    def _kind(self, state: int, length: int) -> int:
        unanimous = len(self._index.follow[state]) <= 1
        return unanimous * len(_LENGTHS) + bisect.bisect_right(_LENGTHS, length) - 1
