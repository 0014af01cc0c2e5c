"""Grows a small tree from the draft head's guesses and the n-gram's, the likeliest node first."""

import bisect
import dataclasses
from dataclasses import dataclass, field

from forerun._backends.protocol import Draft, Guesses, HeadRow, Outcome, Span
from forerun._speculate.acceptance import AcceptanceRates
from forerun._speculate.head_runner import HeadRunner
from forerun._speculate.ngram import NEGLIGIBLE, Match, NgramDrafter
from forerun._speculate.protocol import ASK_AGAIN, Budget, Proposal

_MOST_HEAD_ROWS = 8  # for one draft
_MOST_NODES = 23  # in a draft
_RECENT_TOKENS = 512  # of the prompt, in which to look for tokens that the short list lacks
_MOST_EXTRA = 48  # such tokens that are scored too
_RETRY = 64  # tokens after which a head that did not pay is tried again

# A guess is classed by whether it is a first one, what the n-gram says, and the head's chance.
_CHANCES = (0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9)
_MIDDLES = (0.03, 0.07, 0.14, 0.24, 0.36, 0.51, 0.66, 0.81, 0.95)
_SILENT, _AGAINST, _WEAKLY_FOR, _FOR, _STRONGLY_FOR = range(5)
_ODDS = (0.85, 0.3, 1.8, 4.0, 15.0)  # the prior: what each of those does to the head's odds
_CLASSES = len(_ODDS) * len(_MIDDLES)
_RESCUE = 2 * _CLASSES  # how often the head is right where the n-gram is not; first, then deeper
HEAD_RATES = (
    *[odds * chance / (odds * chance + 1 - chance) for odds in _ODDS for chance in _MIDDLES] * 2,
    *(0.4, 0.33),
)


@dataclass(slots=True, eq=False)
class _Node:
    token: int
    parent: "_Node | None"
    depth: int
    chance: float  # of being reached and right
    kind: int = 0  # if the head's pass gave it
    match: Match | None = None  # the n-gram's view after it, once it has been asked
    row: int = -1  # its number, once the head has guessed after it
    children: "list[_Node]" = field(default_factory=list)


class HeadDrafter:
    """Without an n-gram drafter it always guesses, whether or not that pays."""

    def __init__(
        self, runner: HeadRunner, rates: AcceptanceRates, ngram: NgramDrafter | None
    ) -> None:
        self._runner, self._rates, self._ngram = runner, rates, ngram
        self._tokens: list[int] = []
        self._extra: dict[int, None] = {}  # the latest last
        self._noted = 0  # tokens of the text that `_extra` has seen
        self._root: _Node | None = None  # of the last tree, until it has been learnt from
        self._length = 0  # of the text under that tree
        self._nodes: list[_Node] = []
        self._next: _Node | None = None  # the node that the head is to guess after
        self._head_rows = 0
        self._pass: tuple[Budget, Span] | None = None  # between ASK_AGAIN and the proposal
        self._error: Exception | None = None

    def forecast(self, budget: Budget) -> float:
        """The n-gram drafter has just been asked."""
        assert self._ngram
        self._learn()
        chances = self._ngram.chances
        rate = budget.rate(len(chances), sum(chances))
        row = rate * budget.next_row_cost(len(chances))
        gain = self._gain(1.0, self._ngram.first_rate, 0, row) * (1 + self._rates[_RESCUE + 1])
        if budget.span and budget.span.start >= self._length + _RETRY and not chances:
            gain = max(gain, (HEAD_RATES[_RESCUE] - row) / 2)
        return budget.rate(len(chances), sum(chances) + gain, self._runner.row_cost(budget.costs))

    def propose(self, tokens: list[int], budget: Budget) -> Proposal | None:
        if self._pass and len(tokens) == self._length:
            self._pass = None
            if self._error:
                raise self._error
            return self._proposal(budget)
        span = budget.span
        if span is None or span.start != len(tokens) - 1:  # the cache lacks earlier tokens
            return None
        self._learn()
        self._tokens, self._length = tokens, len(tokens)
        self._note_extra_tokens()
        match = self._ngram.match(tokens) if self._ngram else None
        self._root = self._next = _Node(tokens[-1], None, 0, 1.0, match=match)
        self._nodes, self._head_rows = [], 0
        self._pass = dataclasses.replace(budget), span
        self._runner.guessers.append(self)
        return ASK_AGAIN

    def row(self) -> HeadRow:
        assert self._next and self._pass
        node, span, extra = self._next, self._pass[1], list(self._extra)
        assert span.sample
        hint = node.match.token if node.match else None
        if hint is not None and hint not in self._runner.short_list and hint not in self._extra:
            extra.append(hint)
        before = (node.parent.token, node.parent.row) if node.parent else (self._tokens[-2], -1)
        shift = span.positions[0] - span.start if span.positions else 0
        place = span.sample.sampler, span.tables, span.start
        return HeadRow(*place, node.token, *before, extra, shift)

    def take(self, guesses: Guesses, number: int) -> bool:
        assert self._next and self._pass
        node, budget = self._next, self._pass[0]
        node.row = number
        self._head_rows += 1
        self._branch(node, guesses)
        leaves = [leaf for leaf in self._nodes if leaf.row < 0 and leaf.depth < budget.depth]
        if not leaves or self._head_rows >= _MOST_HEAD_ROWS:
            return False
        self._next = best = max(leaves, key=lambda leaf: leaf.chance)
        chances = sorted([each.chance for each in self._nodes], reverse=True)
        rows, step = budget.best_length(chances, 0), self._runner.row_cost(budget.costs)
        rate = budget.rate(rows, sum(chances[:rows]), self._head_rows * step)
        row = rate * budget.next_row_cost(rows)
        if best.chance <= row:
            return False
        match = self._match(best)
        return self._gain(best.chance, match.rate if match else 0.0, 1, row) > rate * step

    def fail(self, error: Exception) -> None:
        self._error = error

    def observe(self, outcome: Outcome) -> None:
        """Nothing to do: the text shows which guesses were right, checked or not."""

    def close(self) -> None:
        if self in self._runner.guessers:
            self._runner.guessers.remove(self)
        self._pass = None

    def _gain(self, reach: float, ngram_rate: float, deeper: int, row: float) -> float:
        """The tokens to expect from asking the head at a node, where a row costs `row` tokens."""
        more = reach * (1 - ngram_rate) * self._rates[_RESCUE + deeper]
        if reach * ngram_rate > row:  # there is a guess here anyway
            return more
        # Only a guess that is worth its row is checked. Take the chances to be spread evenly.
        most = min(reach, 2 * (reach * ngram_rate + more))
        return (most - row) ** 2 / (2 * most) if most > row else 0.0

    def _branch(self, node: _Node, guesses: Guesses) -> None:
        hint, rate = (node.match.token, node.match.rate) if node.match else (None, 0.0)
        if hint is not None and all(token != hint for token, _ in guesses):
            guesses = [*guesses, (hint, 0.0)]
        backed = _WEAKLY_FOR if rate < 0.35 else _FOR if rate < 0.65 else _STRONGLY_FOR
        others = _SILENT if rate < 0.5 else _AGAINST
        for token, chance in guesses:
            if any(child.token == token for child in node.children):
                continue  # an assistant's file may list a token twice
            kind = (backed if token == hint else others) * len(_MIDDLES)
            kind += bisect.bisect(_CHANCES, chance) + _CLASSES * (node.depth > 0)
            child = _Node(token, node, node.depth + 1, node.chance * self._rates[kind], kind)
            node.children.append(child)
            if child.chance >= NEGLIGIBLE or len(node.children) == 1:
                self._nodes.append(child)

    def _match(self, node: _Node) -> Match | None:
        if node.match is None and node.parent and node.parent.match:
            node.match = node.parent.match.after(node.token)
        return node.match

    def _proposal(self, budget: Budget) -> Proposal | None:
        depth = min(budget.depth, _MOST_NODES)
        nodes = [node for node in self._nodes if node.depth <= depth]
        for node in nodes:  # the n-gram goes on where the head stopped; the list grows meanwhile
            if node.row >= 0 or node.depth >= depth or node.chance < 3 * NEGLIGIBLE:
                continue
            if (match := self._match(node)) and match.token is not None:
                nodes.append(_Node(match.token, node, node.depth + 1, node.chance * match.rate))
        # A child is never likelier than its parent, so every start of this order is a tree.
        nodes.sort(key=lambda node: (-node.chance, node.depth))
        chances = [node.chance for node in nodes[: int(min(_MOST_NODES, budget.room))]]
        chosen = nodes[: budget.best_length(chances, least=0 if self._ngram else 1)]
        places = {node: place for place, node in enumerate(chosen)}
        parents = [places.get(node.parent, -1) if node.parent else -1 for node in chosen]
        return Proposal(
            Draft([node.token for node in chosen], parents), sum(chances[: len(chosen)])
        )

    def _learn(self) -> None:
        node, self._root = self._root, None
        for token in self._tokens[self._length : self._length + _MOST_HEAD_ROWS] if node else ():
            if node is None or not node.children:
                break
            if not node.match or node.match.token != token:
                self._rates.learn(_RESCUE + (node.depth > 0), node.children[0].token == token)
            for child in node.children:
                self._rates.learn(child.kind, child.token == token)
            node = next((child for child in node.children if child.token == token), None)

    def _note_extra_tokens(self) -> None:
        tokens, extra, short_list = self._tokens, self._extra, self._runner.short_list
        for token in tokens[max(self._noted, len(tokens) - _RECENT_TOKENS) :]:
            if token not in short_list:
                extra.pop(token, None)
                extra[token] = None
        self._noted = len(tokens)
        while len(extra) > _MOST_EXTRA:
            del extra[next(iter(extra))]
