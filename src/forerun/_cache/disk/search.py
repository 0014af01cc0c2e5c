"""Finds how much of a prompt the disk and the memory have together."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from forerun._cache.layout import NO_PAGE, CacheLayout
from forerun._formats.prefix_files import STATE, Catalog, Place


class Text(NamedTuple):
    """A sequence's tokens and their pages' keys, which do not change while it waits."""

    tokens: Sequence[int]
    chain: Sequence[bytes]
    page_tokens: int

    def page(self, part: int, number: int, length: int) -> Place:
        """As far as it lies within the first `length` tokens."""
        start = number * self.page_tokens
        tokens = tuple(self.tokens[start : min(length, start + self.page_tokens)])
        return Place(part, number, self.chain[number], tokens)


class InMemory(NamedTuple):
    """What the prefix index has of a text."""

    pages: list[list[int]]  # along the text, each by group
    matched: int  # tokens

    def tokens_in(self, group: int, number: int, page_tokens: int) -> int:
        if number >= len(self.pages) or self.pages[number][group] == NO_PAGE:
            return 0
        return min(page_tokens, self.matched - number * page_tokens)


def search(
    catalog: Catalog, layout: CacheLayout, text: Text, memory: InMemory, known: int, most: int
) -> tuple[int, int]:
    """The longest length up to `most` from which the text can go on, and at least `known`.

    Also returns where it parts from the stored texts, which may be later.
    """
    size, groups = layout.page_tokens, list(enumerate(layout.groups))

    @functools.cache
    def end_of(group: int, number: int) -> int:
        """The position up to which this page is there."""
        start, count = number * size, memory.tokens_in(group, number, size)
        if count < min(size, most - start):
            count = max(count, catalog.page(text.page(group, number, most))[1])
        return start + count

    def first_gap(group: int, numbers: Sequence[int], length: int) -> int:
        ends = ((end_of(group, n), min(length, (n + 1) * size)) for n in numbers)
        return next((end for end, needed in ends if end < needed), length)

    def last_snapshot(length: int) -> int:
        for number in reversed(range(known // size, length // size + 1)):
            for _, count in catalog.beginnings(text.page(STATE, number, length)):
                return number * size + count
        return 0

    length = most
    for number, group in groups:
        if not group.window:
            length = first_gap(number, range(layout.pages_for(length)), length)
    parting = length
    while length > known:
        longest = length = last_snapshot(length) if layout.states else length
        for number, group in groups:
            if group.window:
                window = range(layout.first_page(group, length), layout.pages_for(length))
                length = first_gap(number, window[::-1], length)
        if length == longest:
            break
    return max(known, length), parting
