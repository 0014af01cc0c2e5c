"""The sizes of a backend's cache."""

import bisect
from typing import NamedTuple

NO_PAGE = -1  # in a page table: a page that a sliding window has left behind
MOST_PAGES = 1 << 24  # in a group
SLACK = 4  # tokens before a checkpoint, since another text may be tokenized differently there


class GroupLayout(NamedTuple):
    window: int | None  # how many positions a row sees, its own included; None: all of them
    page_bytes: int
    pages: int  # the most that it can ever use


class CacheLayout(NamedTuple):
    page_tokens: int
    groups: tuple[GroupLayout, ...]
    budget: int  # bytes for the states and all groups, which may be less than all their pages take
    state_bytes: int = 0  # of one sequence's recurrent state, if the model has one
    states: int = 0  # for running sequences and snapshots together

    @property
    def page_budget(self) -> int:
        return self.budget - self.states * self.state_bytes

    @property
    def running_states(self) -> int:
        """The rest are left to snapshots."""
        return self.states - self.states // 4

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def first_page(self, group: GroupLayout, position: int) -> int:
        """The earliest page that the row at this position reads."""
        return max(0, position + 1 - group.window) // self.page_tokens if group.window else 0

    def window_pages(self, group: GroupLayout) -> int:
        """The most pages that one row can read."""
        return self.pages_for(group.window - 1) + 1 if group.window else MOST_PAGES

    def holds(self, pages: int, rows: int = 1) -> bool:
        """Whether a sequence of this many pages fits alone, with `rows` of them in one step."""
        extra = self.pages_for(rows - 1)
        needs = [(group, min(pages, self.window_pages(group) + extra)) for group in self.groups]
        size = sum(count * group.page_bytes for group, count in needs)
        return size <= self.page_budget and all(count <= group.pages for group, count in needs)

    @property
    def tokens(self) -> int:
        """The length of the longest sequence that fits, if it has the cache to itself."""
        return self.longest(1)

    def longest(self, rows: int) -> int:
        """Like `tokens`, for a sequence that needs this many rows in one step."""
        counts = range(1, MOST_PAGES + 1)
        pages = bisect.bisect(counts, False, key=lambda n: not self.holds(n, rows))
        return self.page_tokens * pages
