"""Chooses the parts of a GBNF grammar that llguidance's lexer may match in one piece.

GBNF has no lexer. llguidance's tries all the lexemes that may come next together, ends one only
at a byte that none of them can take, and never goes back. A text is therefore lost if one lexeme
has to end where it, or a rival, could run on. Lexemes of one character never run on, but they make
masks slow. So each regular part starts as one lexeme, and those that might run on are split.
"""

import bisect
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Set

from forerun._errors import setting_error
from forerun._text.gbnf_nodes import Node, choice, outside, postorder, repeat, sequence

_LARGEST = 200_000  # the nodes of a lexeme, with its rules written out
_MOST_STEPS = 2_000_000  # a second or two; past that, every character is a lexeme

States = frozenset[int]


class _TooMuchWork(Exception):
    pass


def choose_lexemes(root: Node) -> set[Node]:
    """The nodes that are lexemes wherever a rule has them. It may regroup a node's parts."""
    nodes = postorder([root])
    sizes: dict[Node, int] = {}
    for node in nodes:
        size = 1 + sum(sizes.get(part, _LARGEST) for part in node.parts)
        if size <= _LARGEST and node.kind != "token":
            sizes[node] = size
    lexemes = set(sizes)
    if root in lexemes:
        return lexemes
    for node in nodes:
        if node not in lexemes:
            _gather(node, lexemes, lexemes.__contains__)
    for node in postorder([root]):
        if node not in lexemes:
            _group(node, lexemes)
    lexer = _Lexer(nodes)
    try:
        while overrunning := _Places(root, lexemes, lexer).overrunning():
            for node in overrunning:
                _split(node, lexemes, lexer)
    except _TooMuchWork:
        return {node for node in postorder([root]) if node.kind == "character"}
    return lexemes


def _gather(loop: Node, lexemes: set[Node], is_text: Callable[[Node], bool]) -> None:
    """Rewrites `(text | other)*` as `text* (other text*)*`, so that no text follows text."""
    if not _is_loop(loop) or loop.parts[0].kind != "choice":
        return
    texts = list(filter(is_text, loop.parts[0].parts))
    others = list(itertools.filterfalse(is_text, loop.parts[0].parts))
    if not texts or not others:
        return
    text = choice([part.parts[0] if _is_loop(part) else part for part in texts])
    run, full_run = repeat(text, 0, math.inf), repeat(text, 1, math.inf)
    lexemes.update([text, run, full_run])
    least = min(part.least for part in [loop, *texts])
    rest = sequence([run, repeat(sequence([choice(others), run]), least, math.inf)])
    loop.kind, loop.least, loop.most = "choice", 1, 1
    loop.parts = [rest, full_run] if least else [rest]


def _is_loop(node: Node) -> bool:
    return node.least <= 1 and node.most == math.inf


def _group(node: Node, lexemes: set[Node]) -> None:
    """Joins neighbouring lexemes."""
    join, parts = sequence if node.kind == "sequence" else choice, []
    runs = [(key, list(run)) for key, run in itertools.groupby(node.parts, lexemes.__contains__)]
    if len(runs) > 1:
        for are_lexemes, run in runs:
            parts += [join(run)] if are_lexemes else run
            if are_lexemes:
                lexemes.add(parts[-1])
        node.parts = parts


def _split(node: Node, lexemes: set[Node], lexer: "_Lexer") -> None:
    while node.kind == "choice" and len(node.parts) == 1:  # a rule's name for its body
        lexemes.discard(node)
        node = node.parts[0]
    if node not in lexemes:
        return
    lexemes.remove(node)
    _gather(node, lexemes, lambda part: part.kind == "character" or _is_loop(part))
    if node.kind == "sequence":
        # Optional white space at either end is the usual cause, so the rest gets another chance.
        solid = [index for index, part in enumerate(node.parts) if not lexer.may_be_empty(part)]
        if solid and len(core := node.parts[solid[0] : solid[-1] + 1]) < len(node.parts):
            node.parts[solid[0] : solid[-1] + 1] = [joined := sequence(core)]
            if len(core) > 1:
                lexemes.add(joined)


class _Places:
    """Where lexemes and tokens stand in the rules, and which of those places may follow which.

    A set of places is an int's bits. A rule may return to any place that refers to it, which
    finds too many rivals but never too few.
    """

    def __init__(self, root: Node, lexemes: Set[Node], lexer: "_Lexer") -> None:
        self._lexer = lexer
        self._nodes: list[Node] = []
        # Each place gets a node of its own, since a lexeme has other followers in other places.
        parts: dict[Node, list[Node]] = {}
        places: list[Node] = []
        first: dict[Node, int] = defaultdict(int)
        empty: dict[Node, bool] = defaultdict(bool)
        for rule in postorder([root], lambda node: () if node in lexemes else node.parts):
            if rule in lexemes or rule.kind == "token":
                continue
            parts[rule] = list(rule.parts)
            for index, part in enumerate(rule.parts):
                if part in lexemes or part.kind == "token":
                    place = parts[rule][index] = Node("choice")
                    lexer.spend(1 + len(places) // 1000)
                    first[place] = 1 << len(places)
                    empty[place] = part in lexemes and lexer.may_be_empty(part)
                    places.append(place)
                    self._nodes.append(part)

        follow: dict[Node, int] = defaultdict(int)
        before = None
        while before != (now := (dict(first), dict(empty), dict(follow))):
            before = now
            lexer.spend(len(places) + len(parts))
            for rule, own in parts.items():
                is_sequence = rule.kind == "sequence"
                for part in own:
                    first[rule] |= first[part]
                    if is_sequence and not empty[part]:
                        break
                empty[rule] = not rule.least or (all if is_sequence else any)(empty[p] for p in own)
            for rule, own in reversed(parts.items()):
                after = follow[rule] | (first[rule] if rule.most > 1 else 0)
                for part in reversed(own):
                    follow[part] |= after
                    if rule.kind == "sequence":
                        after = first[part] | (after if empty[part] else 0)
        self._start, self._follow = first[root], [follow[place] for place in places]

    def overrunning(self) -> list[Node]:
        """The lexemes that might take a byte that belongs after themselves or after a rival."""
        nodes, follow, lexer = self._nodes, self._follow, self._lexer
        first_bytes = [lexer.first_bytes(node) for node in nodes]
        next_bytes = {row: _union(first_bytes[p] for p in self._each(row)) for row in set(follow)}
        found: dict[Node, None] = {}
        rivals = [0] * len(nodes)
        waiting = [(self._start, self._start)]  # sets of places that the same text may lead to
        seen = set(waiting)
        while waiting:
            ones, others = waiting.pop()
            for one in self._each(ones):
                for other in self._each(others & ~rivals[one]):
                    if not first_bytes[one] & first_bytes[other]:
                        continue
                    overlap, onward = lexer.compare(nodes[one], nodes[other])
                    if onward & next_bytes[follow[one]]:
                        found[nodes[other]] = None
                    if overlap and (pair := (follow[one], follow[other])) not in seen:
                        seen.add(pair)
                        waiting.append(pair)
                rivals[one] |= others
        return list(found)

    def _each(self, places: int) -> Iterator[int]:
        self._lexer.spend(places.bit_count())
        while places:
            place = places.bit_length() - 1
            places ^= 1 << place
            yield place


class _Lexer:
    """Automata for lexemes. A counted repeat is a plain loop here, which errs on the safe side."""

    _END = 0
    _TOKEN = 1 << 0xFF  # to llguidance, a token that is given by its id begins with this byte

    def __init__(self, nodes: list[Node]) -> None:
        ranges = [both for node in nodes if node.kind == "character" for both in node.ranges]
        # The characters from one cut to the next are all alike to the grammar.
        self._cuts = sorted({cut for low, high in ranges for cut in (low, high + 1)})
        self._numbers = itertools.count(self._END + 1)
        self._skips: dict[int, list[int]] = defaultdict(list)
        self._reads: dict[int, list[tuple[Node, int]]] = defaultdict(list)
        self._steps = 0
        for name in ("compare", "_start", "_closure", "_moves", "_next_bytes"):
            setattr(self, name, functools.cache(getattr(self, name)))

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise _TooMuchWork

    def may_be_empty(self, lexeme: Node) -> bool:
        return self._END in self._start(lexeme)

    def first_bytes(self, node: Node) -> int:
        if node.kind == "token":
            return -1 if node.is_negated_token else self._TOKEN
        return self._next_bytes(self._start(node))

    def compare(self, one: Node, other: Node) -> tuple[bool, int]:
        """Whether a text fits both, and the bytes with which `other` runs on after `one`."""
        if one.kind == other.kind == "token":
            return bool(outside(outside(one.ranges) + outside(other.ranges))), 0
        if "token" in (one.kind, other.kind):
            raise setting_error(
                "grammar",
                "grammar allows both text and a negated token (!<...>) at one place, which is not "
                "supported; put a token between them, or use a class such as [^<]",
            )
        overlap, onward = False, 0
        waiting = [(self._start(one), self._start(other))]
        seen: set[tuple[States, States]] = set()
        while waiting:
            ones, others = map(self._moves, waiting.pop())
            self.spend(1 + min(len(ones), len(others)) // 4)
            for pair in {(ones[c], others[c]) for c in ones.keys() & others.keys()} - seen:
                seen.add(pair)
                waiting.append(pair)
                if self._END in pair[0]:
                    overlap |= self._END in pair[1]
                    onward |= self._next_bytes(pair[1])
        return overlap, onward

    def _start(self, lexeme: Node) -> States:
        start = next(self._numbers)
        waiting = [(lexeme, start, self._END)]
        while waiting:
            self.spend(1)
            node, before, after = waiting.pop()
            if node.kind == "character":
                self._reads[before].append((node, after))
            elif node.kind == "choice":
                waiting += [(part, before, after) for part in node.parts]
            else:
                states = list(itertools.islice(self._numbers, len(node.parts) + 1))
                waiting += zip(node.parts, states, states[1:], strict=False)
                self._skips[before] += [states[0]] if node.least else [states[0], after]
                self._skips[states[-1]] += [after, states[0]] if node.most > 1 else [after]
        return self._closure(frozenset([start]))

    def _closure(self, states: States) -> States:
        found, waiting = set(states), list(states)
        while waiting:
            new = set(self._skips.get(waiting.pop(), ())) - found
            found |= new
            waiting += new
        self.spend(len(found))
        return frozenset(state for state in found if state in self._reads or state == self._END)

    def _moves(self, states: States) -> dict[int, States]:
        """Where each character leads, by the number of its cut."""
        moves = defaultdict(list)
        for low, high, after in self._ranges(states):
            cuts = range(bisect.bisect_left(self._cuts, low), bisect.bisect(self._cuts, high))
            self.spend(1 + len(cuts) // 4)
            for cut in cuts:
                moves[cut].append(after)
        return {cut: self._closure(frozenset(afters)) for cut, afters in moves.items()}

    def _next_bytes(self, states: States) -> int:
        """The lexer decides at a character's first byte, which other characters share."""
        return _union(
            (2 << chr(high).encode()[0]) - (1 << chr(low).encode()[0])
            for low, high, _ in self._ranges(states)
        )

    def _ranges(self, states: States) -> Iterator[tuple[int, int, int]]:
        for state in states:
            for node, after in self._reads.get(state, ()):
                for low, high in node.ranges:
                    yield low, high, after


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
