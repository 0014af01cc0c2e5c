"""N-gram drafting: guesses the tokens that followed an earlier occurrence of the text's suffix."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from forerun._backends.protocol import Outcome
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.prompt_index import OVERLAP, Block
from forerun._speculate.protocol import Budget, Proposal
from forerun._speculate.suffixes import SuffixIndex

_LONGEST_DRAFT = 23
_LARGE_BATCH = 8  # rows
_LONGEST_PAUSE = 16  # tokens; the batch may shrink meanwhile
_FIRST_LOOK = 4  # tokens; most blocks have no longer match
NEGLIGIBLE = 0.04  # a guess less likely than this is not worth its row on any machine
_LENGTHS = (1, 2, 3, 4, 6, 9, 16, 32)  # a match's class is the largest of these within its length

# Prior acceptance rates for each class. The first row is for a match that has had several different
# continuations, and the second for a match that has had only one.
NGRAM_RATES = (
    *(0.12, 0.25, 0.35, 0.45, 0.5, 0.55, 0.6, 0.6),
    *(0.25, 0.45, 0.6, 0.7, 0.78, 0.85, 0.9, 0.95),
)


@dataclass(slots=True)
class _Place:
    """Where the text's suffix occurs in one index."""

    index: SuffixIndex
    first: int  # the position in the text of the index's first token
    state: int = 0
    length: int = 0


class Match:
    """The n-gram's guess after the text and some guesses of any kind."""

    __slots__ = ("_places", "_rates", "_tokens", "rate", "token")

    def __init__(self, tokens: list[int], places: list[_Place], rates: AcceptanceRates) -> None:
        self._tokens, self._places, self._rates = tokens, places, rates
        self.token: int | None = None
        self.rate = 0.0
        if best := _longest(places):
            self.token = tokens[_source(best)]
            followers = [place.index.follow[place.state] for place in best]
            self.rate = rates[_kind(followers, self.token, best[0].length)]

    def after(self, token: int) -> "Match":
        places = [
            _Place(place.index, place.first, *place.index.walk(place.state, place.length, [token]))
            for place in self._places
        ]
        return Match(self._tokens, places, self._rates)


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
        self._own = _Place(SuffixIndex(), first)
        self._blocks = blocks
        self._places: list[_Place] = []  # in each block that is ready
        self._best: list[_Place] = []  # those with the longest match, the latest last
        self._resumes_at: int | None = 0  # the text's length; None while it follows every token
        self.chances: list[float] = []  # of the last proposal's guesses
        self.first_rate = 0.0  # the chance of its first guess, even if that was not proposed

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        """In a large batch only long matches pay, and a match grows by one token at a time.

        So there it looks only when one could have become long enough.
        """
        self.chances, self.first_rate = [], 0.0
        if len(tokens) < (self._resumes_at or 0):
            return None
        if self._resumes_at is None:
            self._follow(tokens)
        if self._resumes_at is not None or self._has_new_block():
            self._look_afresh(tokens)
        self._resumes_at = None
        if budget.rows >= _LARGE_BATCH and not self._least:
            missing = self._paying_length(budget) - (self._best[0].length if self._best else 0)
            if missing > 1:
                self._resumes_at = len(tokens) + min(missing, _LONGEST_PAUSE)
                return None
        if not (places := self._best):
            return None
        source, length, chance = _source(places), places[0].length, 1.0
        states = [(place.index.follow, place.state) for place in places]
        guesses: list[int] = []
        chances: list[float] = []
        while len(guesses) < min(budget.depth, _LONGEST_DRAFT):
            # A match may run into its own continuation, as in a loop.
            guess = tokens[source] if source < len(tokens) else guesses[source - len(tokens)]
            chance *= self._rates[_kind([follow[state] for follow, state in states], guess, length)]
            if guesses and chance < NEGLIGIBLE:
                break
            guesses.append(guess)
            chances.append(chance)
            states = [(f, f[state][guess]) for f, state in states if guess in f[state]]
            source, length = source + 1, length + 1
        self.first_rate = chances[0]
        self.chances = chances[: budget.best_length(chances, self._least)]
        return Proposal.chain(guesses, chances, len(self.chances))

    def match(self, tokens: list[int]) -> Match | None:
        """Right after `propose`. None while it does not look."""
        if self._resumes_at is not None:
            return None
        return Match(tokens, [*self._places, self._own], self._rates)

    def observe(self, outcome: Outcome) -> None:
        """Nothing to do: every new token shows whether it would have been guessed."""

    def close(self) -> None:
        pass

    def _follow(self, tokens: list[int]) -> None:
        """Takes the new tokens one by one, and learns from each."""
        own = self._own
        for token in tokens[own.first + own.index.size :]:
            if self._best:
                guess, length = tokens[_source(self._best)], self._best[0].length
                followers = [place.index.follow[place.state] for place in self._best]
                self._rates.learn(_kind(followers, guess, length), guess == token)
            own.index.append(token)
            for place in self._places:
                place.state, place.length = place.index.walk(place.state, place.length, [token])
            self._choose()

    def _look_afresh(self, tokens: list[int]) -> None:
        """Finds the text's ending in every block that is ready."""
        own, self._places = self._own, []
        for token in tokens[own.first + own.index.size :]:
            own.index.append(token)
        for first, block in self._blocks:
            if block.failure:
                raise block.failure
            if block.ready:
                state, length = block.index.walk(0, 0, tokens[-_FIRST_LOOK:])
                if length >= _FIRST_LOOK:  # the match may start earlier
                    state, length = block.index.walk(0, 0, tokens[-OVERLAP:])
                self._places.append(_Place(block.index, first, state, length))
        self._choose()

    def _has_new_block(self) -> bool:
        entered, blocks = len(self._places), self._blocks
        return entered < len(blocks) and entered < sum(block.ready for _, block in blocks)

    def _choose(self) -> None:
        own = self._own
        own.state, own.length = own.index.match()
        self._best = _longest([*self._places, own])

    def _paying_length(self, budget: Budget) -> int:
        """The shortest match whose first guess could pay for its row."""
        plain = budget.rate(0, 0.0)
        for kind, length in enumerate(_LENGTHS):
            chance = max(self._rates[kind], self._rates[len(_LENGTHS) + kind])
            if budget.rate(1, chance) > plain:
                return length
        return _LENGTHS[-1]


def _longest(places: list[_Place]) -> list[_Place]:
    longest = max([place.length for place in places]) or 1
    return [place for place in places if place.length == longest]


def _source(best: list[_Place]) -> int:
    """The position of the token that followed the best match."""
    place = best[-1]
    return place.first + place.index.end[place.state]


def _kind(followers: list[dict[int, int]], guess: int, length: int) -> int:
    unanimous = all(len(tokens) == (guess in tokens) for tokens in followers)
    return unanimous * len(_LENGTHS) + bisect.bisect_right(_LENGTHS, length) - 1
