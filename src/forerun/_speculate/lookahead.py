"""Lookahead decoding (Fu, Bailis, Stoica and Zhang, 2024).

A window of guesses is refined by Jacobi iteration in the same pass that checks n-grams from a pool,
and each refinement leaves new n-grams in that pool.
"""

from collections import OrderedDict

from forerun._backends.protocol import Draft, Outcome
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.protocol import Budget, Proposal

LOOKAHEAD_RATES = (0.3,)  # the prior for the number of guesses accepted in a pass
_POOL_TOKENS = 1 << 18
_POOLED_AT_ONCE = 512  # n-grams of the text; a long prompt's enter over several passes
_MOST_GUESSES = 256  # in a pass; each needs a row of logits


class NgramPool:
    """For each token, the suffixes most recently seen after it."""

    def __init__(self, length: int, per_key: int, most_tokens: int = _POOL_TOKENS) -> None:
        self._length, self._per_key = length, per_key
        self._most = max(1, most_tokens // length)
        self._suffixes: OrderedDict[int, dict[tuple[int, ...], None]] = OrderedDict()
        self.size = 0

    def add(self, key: int, suffix: tuple[int, ...]) -> None:
        if len(suffix) != self._length:
            raise ValueError(f"a suffix must have {self._length} tokens")
        suffixes = self._suffixes.setdefault(key, {})
        self._suffixes.move_to_end(key)
        self.size += suffix not in suffixes
        suffixes.pop(suffix, None)
        suffixes[suffix] = None
        if len(suffixes) > self._per_key:
            self._drop_oldest(key)
        if self.size > self._most:
            self._drop_oldest(next(iter(self._suffixes)))

    def after(self, key: int) -> list[tuple[int, ...]]:
        """The newest first."""
        return list(reversed(self._suffixes.get(key, {})))

    def _drop_oldest(self, key: int) -> None:
        suffixes = self._suffixes[key]
        del suffixes[next(iter(suffixes))]
        self.size -= 1
        if not suffixes:
            del self._suffixes[key]


class LookaheadDrafter:
    """The window has ngram - 1 levels. Cell (r, c) is r + c positions after the current token,
    which is cell (0, 0); it sees level 0 up to its column, and then its own column."""

    def __init__(self, shape: tuple[int, int, int], rates: AcceptanceRates) -> None:
        self._width, self._ngram, self._candidates = shape
        self._rates = rates
        self._pool = NgramPool(self._ngram - 1, self._candidates)
        self._pooled = 0  # n-grams of the text itself that are in the pool
        self._window: list[list[int]] = []
        self._window_ran = False

    def forecast(self, budget: Budget) -> float:
        """The rate to expect from a typical pass, before any work is done for it."""
        branches = min(self._candidates, 2)
        return budget.rate((self._width + branches) * (self._ngram - 1), self._rates[0])

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        stop = min(len(tokens) - self._ngram + 1, self._pooled + _POOLED_AT_ONCE)
        for start in range(self._pooled, stop):
            self._pool.add(tokens[start], tuple(tokens[start + 1 : start + self._ngram]))
            self._pooled = start + 1
        draft = branches(self._pool.after(tokens[-1]), budget.depth)
        self._window_ran = self._width > 0 and self._width + self._ngram - 3 <= budget.reach
        if self._window_ran:
            self._add_window(draft, tokens)
        return Proposal(draft, self._rates[0]) if draft.tokens or self._window_ran else None

    def observe(self, outcome: Outcome) -> None:
        self._rates.learn(0, len(outcome.tokens) - 1)
        if not self._window_ran:
            return
        # With a single level, cell (0, 0) is in the last level, and its successor is the sample.
        newest = [outcome.tokens[0], *outcome.lookahead_tokens][-self._width :]
        for key, *suffix in zip(*self._window, newest, strict=True):
            self._pool.add(key, tuple(suffix))
        self._window = [*self._window[1:], newest]

    def close(self) -> None:
        pass

    def _add_window(self, draft: Draft, tokens: list[int]) -> None:
        width = self._width
        if not self._window:  # any start will do; the text's own tokens are at least plausible
            self._window = [
                [
                    tokens[-(1 + level + column * self._ngram) % len(tokens)]
                    for column in range(width)
                ]
                for level in range(self._ngram - 1)
            ]
        self._window[0][0] = tokens[-1]
        # Cells are listed by level. Cell 0 is the chain's last row; cell i is row first + i.
        cells, first = [token for level in self._window for token in level], len(draft.tokens) - 1
        for cell in range(1, len(cells)):
            parent = cell - 1 if cell < width else cell - width
            draft.tokens.append(cells[cell])
            draft.parents.append(first + parent if parent else -1)
        draft.lookahead_rows = len(cells) - 1


def branches(suffixes: list[tuple[int, ...]], depth: int) -> Draft:
    """A tree with a path for each suffix, cut to `depth`. Common beginnings are shared."""
    draft = Draft([], [])
    nodes: dict[tuple[int, int], int] = {}
    for suffix in suffixes:
        parent = -1
        for token in suffix[:depth]:
            if (parent, token) not in nodes:
                if len(nodes) == _MOST_GUESSES:
                    return draft
                nodes[parent, token] = len(draft.tokens)
                draft.tokens.append(token)
                draft.parents.append(parent)
            parent = nodes[parent, token]
    return draft
