"""A stand-in for a backend's pages, in which each slot holds the text that led to it."""

from forerun._backends.budget import divided_layout
from forerun._cache.layout import CacheLayout, GroupLayout

SIZE = 4  # tokens in a page


def layout_of(windows, pages, divided=False):
    """The budget is this many pages in every group. A later group has larger pages."""
    sizes = [1 + 2 * number for number in range(len(windows))]
    budget = pages * sum(sizes)
    groups = [GroupLayout(w, size, budget // size) for w, size in zip(windows, sizes, strict=True)]
    layout = CacheLayout(SIZE, tuple(groups), budget)
    return divided_layout(layout, 60) if divided else layout


class Memory:
    def __init__(self, layout):
        self._groups, self._pages = layout.groups, {}

    @property
    def resident_bytes(self):
        return sum(self._groups[group].page_bytes for group, _ in self._pages)

    def copy_page(self, group, source, target):
        self._pages[group, target] = self._pages[group, source][:]

    def discard_page(self, group, page):
        self._pages.pop((group, page), None)

    def write(self, own, tokens, start, stop):
        for group, table in enumerate(own.tables):
            for at in range(start, stop):
                assert 0 <= table[at // SIZE] < self._groups[group].pages
                page = self._pages.setdefault((group, table[at // SIZE]), [None] * SIZE)
                page[at % SIZE] = tokens[: at + 1]

    def assert_readable(self, own, tokens, start, stop):
        for group, table in enumerate(own.tables):
            seen = range(max(0, start + 1 - (self._groups[group].window or stop)), stop)
            past = [self._pages[group, table[at // SIZE]][at % SIZE] for at in seen]
            assert past == [tokens[: at + 1] for at in seen]
