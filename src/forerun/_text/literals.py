"""Finds any of many fixed strings, and writes bytes as byte-level BPE does."""

import functools
import itertools
import os
import re


@functools.cache
def byte_of_symbol() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as characters from 256 on."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


@functools.lru_cache(maxsize=16)
def any_of(texts: frozenset[str]) -> re.Pattern[str]:
    """Matches the longest. As a trie, it does not try hundreds of markers at each "<"."""
    return re.compile(_trie(sorted(texts - {""})) or "(?!)")


def _trie(texts: list[str], depth: int = 0) -> str:
    shared = os.path.commonprefix(texts)  # noqa: RUF071 - these are not paths
    rests = [text[len(shared) :] for text in texts]
    if len(rests) < 2:
        return re.escape(shared)
    if depth == 32:  # `re` compiles groups by recursion
        branches = [re.escape(rest) for rest in rests]
    else:
        groups = itertools.groupby(rests, lambda rest: rest[:1])
        branches = [_trie(list(group), depth + 1) for _, group in groups]
    # Backwards, a text comes before any that it starts with.
    return f"{re.escape(shared)}(?:{'|'.join(reversed(branches))})"
