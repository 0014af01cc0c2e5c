"""A GBNF grammar as a graph. Chains of rules may be of any length, so nothing here recurses."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

Ranges = tuple[tuple[int, int], ...]  # inclusive, in order and apart

LAST = 0xFFFFFFFF  # no character or token id is higher


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """A rule or a part of one. A rule's node is a part of every node that refers to the rule."""

    kind: Literal["character", "token", "sequence", "choice", "repeat"]
    parts: list["Node"] = field(default_factory=list)
    ranges: Ranges = ()  # of a character or a token
    least: int = 1
    most: float = 1

    @property
    def is_negated_token(self) -> bool:
        return self.kind == "token" and self.ranges[-1][1] == LAST


def sequence(parts: Sequence[Node]) -> Node:
    parts = [part for part in parts if part.parts or part.kind != "sequence"]
    return parts[0] if len(parts) == 1 else Node("sequence", parts)


def choice(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else Node("choice", list(parts))


def repeat(part: Node, least: int, most: float) -> Node:
    if least == most == 1:
        return part
    return Node("repeat", [part], least=least, most=most) if most else sequence([])


def outside(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """All that is in none of these ranges, which may overlap, be backwards or be out of order."""
    gaps, start = [], 0
    for low, high in sorted(ranges):
        if low <= high:
            if low > start:
                gaps.append((start, low - 1))
            start = max(start, high + 1)
    return (*gaps, (start, LAST)) if start <= LAST else tuple(gaps)


def postorder(
    roots: Iterable[Node], parts: Callable[[Node], Iterable[Node]] = lambda node: node.parts
) -> list[Node]:
    """The nodes in reach, each after its parts, except where these lead back to it."""
    order: list[Node] = []
    path: list[Node] = []
    seen, waiting = set(), [iter(roots)]
    while waiting:
        node = next((node for node in waiting[-1] if node not in seen), None)
        if node is None:
            waiting.pop()
            if path:
                order.append(path.pop())
        else:
            seen.add(node)
            path.append(node)
            waiting.append(iter(parts(node)))
    return order


def flatten_choices(root: Node) -> None:
    """Lifts small choices into those that have them, and joins alternatives of one character."""
    for node in postorder([root]):
        if node.kind == "choice":
            parts: dict[Node, None] = {}
            for part in node.parts:
                is_small = part.kind == "choice" and len(part.parts) <= 64
                parts |= dict.fromkeys(part.parts if is_small else [part])
            characters = [part for part in parts if part.kind == "character"]
            node.parts = [part for part in parts if part.kind != "character"]
            if characters:
                ranges = outside(outside(both for part in characters for both in part.ranges))
                node.parts.append(Node("character", ranges=ranges))


def loop_tail_recursion(root: Node) -> None:
    """Rewrites `a ::= x a | y` as `a ::= x* y`, also where several rules make the cycle.

    llguidance's parser holds an item for each level of right recursion, and so would slow down
    and then give up in a long list.
    """
    order = postorder(postorder([root]), _tails)
    rank = {node: index for index, node in enumerate(order)}
    users: dict[Node, list[Node]] = {node: [] for node in order}
    for node in order:
        for tail in _tails(node):
            users[tail].append(node)
    left = set(order)
    for node in reversed(order):  # Kosaraju's search for strongly connected components
        if node in left:
            cycle = postorder([node], lambda node: filter(left.__contains__, users[node]))
            left.difference_update(cycle)
            if len(cycle) > 1:
                _solve(sorted(cycle, key=rank.__getitem__))


def _tails(node: Node) -> list[Node]:
    if node.kind == "sequence":
        return node.parts[-1:]
    return node.parts if node.most == 1 else []


def _solve(cycle: list[Node]) -> None:
    """Takes the nodes out of the cycle one by one, by Arden's rule."""
    # For each node, the texts that lead on to each other node, or to None, the way out.
    ways: dict[Node, dict[Node | None, list[Node]]] = {node: {} for node in cycle}
    users: dict[Node | None, dict[Node, None]] = {node: {} for node in [*cycle, None]}

    def add(node: Node, text: list[Node], to: Node | None) -> None:
        ways[node].setdefault(to, []).append(sequence(text))
        users[to][node] = None

    for node in cycle:
        for tail in _tails(node):
            if tail in ways:
                add(node, node.parts[:-1] if node.kind == "sequence" else [], tail)
            else:
                add(node, [tail], None)
        if node.least == 0:
            add(node, [], None)
    if not users[None]:
        return  # a text without end, which costs the parser nothing
    solved, room = {}, 2000 + 4 * len(cycle)
    for node in cycle:
        own = ways.pop(node)
        loop = [repeat(choice(own.pop(node)), 0, math.inf)] if node in own else []
        onward = {to: sequence([*loop, choice(texts)]) for to, texts in own.items()}
        solved[node] = [sequence([text, to]) if to else text for to, text in onward.items()]
        for user in [user for user in users[node] if user in ways]:
            before = choice(ways[user].pop(node))
            for to, text in onward.items():
                add(user, [before, text], to)
            room -= len(onward)
        if room < 0:
            return  # rules that all lead to one another would grow too much
    for node, parts in solved.items():
        node.kind, node.parts, node.least = "choice", parts, 1
