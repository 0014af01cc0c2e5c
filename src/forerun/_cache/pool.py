"""Hands out the pages of every group, within one budget of bytes."""

from collections.abc import Callable, Sequence
from typing import Protocol

from forerun._cache.layout import CacheLayout, GroupLayout


class PageMemory(Protocol):
    """The backend, which owns what is in the pages and the recurrent states."""

    def copy_page(self, group: int, source: int, target: int) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def discard_page(self, group: int, page: int) -> None:
        """Gives the page's memory back to the system, so that another group can grow."""


class PageBytes(PageMemory, Protocol):
    """A backend whose pages and states lie in main memory, so that they can be kept on disk."""

    cache_identity: str  # whatever decides their bits, apart from the text

    def page_view(self, group: int, page: int) -> memoryview: ...

    def state_view(self, slot: int) -> memoryview: ...


class _Group:
    def __init__(self, layout: GroupLayout) -> None:
        self.page_bytes, self.pages = layout.page_bytes, layout.pages
        self.holders: dict[int, int] = {}  # for each page in use, how many sequences hold it
        self.cached: set[int] = set()  # the pages that the prefix index refers to
        self.free: list[int] = []  # these still take memory
        self.discarded: list[int] = []  # these take none
        self.untouched = 0  # nor do the pages from this one on


class PagePool:
    """A page is free once no sequence holds it and the prefix index has let go of it."""

    def __init__(self, layout: CacheLayout, memory: PageMemory) -> None:
        self._groups, self._budget = [_Group(group) for group in layout.groups], layout.page_budget
        self._memory = memory
        self.held_bytes = 0
        self.resident_bytes = 0  # of the pages that are held, cached or free
        # Told the group and number of a page whose content is about to be lost.
        self.recall: Callable[[int, int], None] = lambda group, page: None

    @property
    def lost_pages(self) -> int:
        """Pages that are not held, cached or free. Anything but zero is a leak."""
        return sum(
            g.untouched - len(g.holders.keys() | g.cached) - len(g.free) - len(g.discarded)
            for g in self._groups
        )

    def fits(self, counts: Sequence[int]) -> bool:
        """Whether each group could have this many more pages held, after evictions."""
        size = self.held_bytes
        for group, count in zip(self._groups, counts, strict=True):
            if len(group.holders) + count > group.pages:
                return False
            size += count * group.page_bytes
        return size <= self._budget

    def holders(self, group: int, page: int) -> int:
        return self._groups[group].holders.get(page, 0)

    def take(self, group: int) -> int | None:
        """Holds a free page and returns it. None means that something has to be evicted first."""
        own = self._groups[group]
        if own.free:
            self.recall(group, page := own.free.pop())
        elif (own.discarded or own.untouched < own.pages) and self._make_room(own.page_bytes):
            self.resident_bytes += own.page_bytes
            if own.discarded:
                page = own.discarded.pop()
            else:
                page, own.untouched = own.untouched, own.untouched + 1
        else:
            return None
        self.hold(group, page)
        return page

    def hold(self, group: int, page: int) -> None:
        own = self._groups[group]
        if page not in own.holders:
            self.held_bytes += own.page_bytes
        own.holders[page] = own.holders.get(page, 0) + 1

    def release(self, group: int, page: int) -> None:
        own = self._groups[group]
        own.holders[page] -= 1
        if not own.holders[page]:
            del own.holders[page]
            self.held_bytes -= own.page_bytes
            if page not in own.cached:
                own.free.append(page)

    def cache(self, group: int, page: int) -> None:
        self._groups[group].cached.add(page)

    def uncache(self, group: int, page: int) -> None:
        own = self._groups[group]
        own.cached.remove(page)
        if page not in own.holders:
            own.free.append(page)

    def _make_room(self, size: int) -> bool:
        """Discards other groups' free pages until `size` more bytes are within the budget."""
        for number, group in enumerate(self._groups):
            while group.free and self.resident_bytes + size > self._budget:
                self.recall(number, group.free[-1])
                self._memory.discard_page(number, group.free[-1])
                group.discarded.append(group.free.pop())
                self.resident_bytes -= group.page_bytes
        return self.resident_bytes + size <= self._budget
