"""N-gram drafting: guesses the tokens that followed an earlier occurrence of the text's suffix."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from forerun._backends.protocol import Outcome
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.prompt_index import OVERLAP, Block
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


class _Place(NamedTuple):
    """Where the text's suffix occurs in one index."""

    suffixes: SuffixIndex
    first: int  # the position in the text of the index's first token
    state: int
    length: int


class NgramDrafter:
    """Looks in the prompt's blocks that are ready, and in an index of its own for the rest."""

    def __init__(
        self,
        rates: AcceptanceRates,
        blocks: Sequence[tuple[int, Block]] = (),
        first: int = 0,
        *,
        always: bool,
    ) -> None:
        """Its own index has the text from position `first` on.

        With `always`, any match gives at least one guess, whether or not it pays.
        """
        self._rates, self._least = rates, int(always)
        self._own, self._first = SuffixIndex(), first
        self._blocks = blocks  # held, so that other samples find them
        self._unready = blocks
        self._places: list[_Place] = []  # in each block that is ready
        self._best: list[_Place] = []  # those with the longest match, the latest last

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        self._catch_up(tokens)
        if not (places := self._best):
            return None
        source, length, chance = self._source(), places[0].length, 1.0
        states = [(place.suffixes.follow, place.state) for place in places]
        guesses: list[int] = []
        chances: list[float] = []
        while len(guesses) < min(budget.depth, _LONGEST_DRAFT):
            # A match may run into its own continuation, as in a loop.
            guess = tokens[source] if source < len(tokens) else guesses[source - len(tokens)]
            chance *= self._rates[_kind([follow[state] for follow, state in states], guess, length)]
            if guesses and chance < _NEGLIGIBLE:
                break
            guesses.append(guess)
            chances.append(chance)
            states = [(f, f[state][guess]) for f, state in states if guess in f[state]]
            source, length = source + 1, length + 1
        return Proposal.chain(guesses, chances, budget.best_length(chances, self._least))

    def observe(self, outcome: Outcome) -> None:
        """Nothing to do: every new token shows whether it would have been guessed."""

    def close(self) -> None:
        pass

    def _catch_up(self, tokens: list[int]) -> None:
        own = self._own
        is_output = own.size > 0
        for token in tokens[self._first + own.size :]:
            if self._best:
                guess, length = tokens[self._source()], self._best[0].length
                followers = [place.suffixes.follow[place.state] for place in self._best]
                self._rates.learn(_kind(followers, guess, length), guess == token)
            own.append(token)
            self._places = [
                _Place(index, first, *index.step(state, length, token))
                for index, first, state, length in self._places
            ]
            if is_output:
                self._choose()
        if self._unready or not is_output:
            self._enter_ready_blocks(tokens[-OVERLAP:])
            self._choose()

    def _enter_ready_blocks(self, ending: list[int]) -> None:
        for first, block in self._unready:
            if block.failure:
                raise block.failure
            if block.ready:
                state = length = 0
                for token in ending:
                    state, length = block.index.step(state, length, token)
                self._places.append(_Place(block.index, first, state, length))
        self._places.sort(key=lambda place: place.first)
        self._unready = [(first, block) for first, block in self._unready if not block.ready]

    def _choose(self) -> None:
        places = [*self._places, _Place(self._own, self._first, *self._own.match())]
        longest = max(1, *(place.length for place in places))
        self._best = [place for place in places if place.length == longest]

    def _source(self) -> int:
        """The position of the token that followed the best match."""
        index, first, state, _ = self._best[-1]
        return first + index.end[state]


def _kind(followers: list[dict[int, int]], guess: int, length: int) -> int:
    unanimous = all(len(tokens) == (guess in tokens) for tokens in followers)
    return unanimous * len(_LENGTHS) + bisect.bisect_right(_LENGTHS, length) - 1
