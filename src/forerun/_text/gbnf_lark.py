"""Writes a GBNF grammar in llguidance's Lark."""

import bisect
import itertools
import json
import math

from forerun._text.gbnf_lexemes import choose_lexemes
from forerun._text.gbnf_nodes import (
    LAST,
    Node,
    Ranges,
    flatten_choices,
    loop_tail_recursion,
    outside,
    postorder,
)

# The characters at which UTF-8 changes its pattern of bytes, and its first byte.
_FORMS = {0x80, 0x800, 0x1000, 0xD000, 0xE000, 0x10000, 0x40000, 0x100000}
_FIRST_BYTES = sorted(
    _FORMS.union(range(0x80, 0x800, 0x40), range(0x1000, 0x10000, 0x1000), (0x80000, 0xC0000))
)


def write_lark(root: Node) -> str:
    loop_tail_recursion(root)
    flatten_choices(root)
    lexemes = choose_lexemes(root)
    nodes = postorder([root], lambda node: () if node in lexemes else node.parts)
    # A node that the parser follows in one place may be inside a lexeme in another.
    names: dict[Node, str] = {}
    terminals = _define(postorder(filter(lexemes.__contains__, nodes)), "T", names)
    names = {node: names[node] for node in nodes if node in lexemes}
    names |= _tokens([node for node in nodes if node.kind == "token"])
    rules = _define([node for node in nodes if node not in names], "r", names)
    return "\n".join([f"start: {names[root]}", *rules, *terminals])


def _define(nodes: list[Node], prefix: str, names: dict[Node, str]) -> list[str]:
    """Adds the nodes to `names`. Each gets a line of its own, as llguidance allows few brackets."""
    defined: list[Node] = []
    for node in nodes:
        if node.kind == "character" and len(_branches(node.ranges)) <= 1:
            names[node] = json.dumps(_only(node)) if _only(node) else _class(node.ranges)
        elif node.kind == "sequence" and prefix == "T" and all(map(_only, node.parts)):
            names[node] = json.dumps("".join(map(_only, node.parts)))
        elif node.kind == "choice" and len(node.parts) == 1 and node.parts[0] in names:
            names[node] = names[node.parts[0]]
        else:
            names[node] = f"{prefix}{len(defined)}"
            defined.append(node)
    lines = []
    for node in defined:
        parts = [names[part] for part in node.parts]
        if node.kind == "character":
            parts = list(map(_class, _branches(node.ranges)))
        is_choice = node.kind in ("choice", "character")
        if is_choice and prefix == "T":
            # llguidance panics at one text cut in two ways, unless "" makes it join the pieces.
            parts = [f'{part} ""' for part in parts]
        body = (" | " if is_choice else " ").join(parts)
        if node.kind == "repeat":
            body += f"{{{node.least},{'' if node.most == math.inf else node.most}}}"
        lines.append(f"{names[node]}: {body or json.dumps('')}")
    return lines


def _only(node: Node) -> str:
    """The node's character, if it is just one."""
    is_one = node.kind == "character" and len(node.ranges) == 1
    return chr(node.ranges[0][0]) if is_one and node.ranges[0][0] == node.ranges[0][1] else ""


def _branches(ranges: Ranges) -> list[Ranges]:
    """Cuts a class as llguidance would, by first bytes, so that each branch can get its own ""."""
    branches: dict[int, list[tuple[int, int]]] = {}
    for low, high in ranges:
        inner = [cut for cut in _FIRST_BYTES if low < cut <= high]
        cuts = {low, high + 1, *inner[:1], *inner[-1:], *_FORMS.intersection(inner)}
        for start, stop in itertools.pairwise(sorted(cuts)):
            branches.setdefault(bisect.bisect(_FIRST_BYTES, start), []).append((start, stop - 1))
    return list(map(tuple, branches.values()))


def _class(ranges: Ranges) -> str:
    inside = "".join(f"\\U{low:08x}-\\U{high:08x}" for low, high in ranges)
    return f"/[{inside}]/" if inside else r"/[^\s\S]/"


def _tokens(nodes: list[Node]) -> dict[Node, str]:
    """llguidance gives a token to just one set that has it, so sets are cut to be disjoint."""
    sets = list({node.ranges: None for node in nodes})
    cuts = sorted({cut for ranges in sets for low, high in ranges for cut in (low, high + 1)})
    pieces: dict[frozenset[Ranges], list[tuple[int, int]]] = {}
    for start, stop in itertools.pairwise(cuts):
        owners = frozenset(s for s in sets if any(low <= start <= high for low, high in s))
        pieces.setdefault(owners, []).append((start, stop - 1))
    written: dict[Ranges, list[str]] = {ranges: [] for ranges in sets}
    for owners, piece in pieces.items():
        sign, ids = ("^", outside(piece)) if piece[-1][1] == LAST else ("", tuple(piece))
        listed = ",".join(f"{low}-{high}" for low, high in ids)
        for owner in owners:
            written[owner].append(f"<[{sign}{listed}]>" if ids else "<[*]>")
    return {node: f"({' | '.join(written[node.ranges])})" for node in nodes}
