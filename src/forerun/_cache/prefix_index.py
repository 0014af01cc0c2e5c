"""Finds the pages that were computed for the beginning of a text, and chooses which to drop."""

import bisect
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from forerun._cache.hashes import PageHashes
from forerun._cache.layout import NO_PAGE
from forerun._cache.pool import PagePool

# Entries of rank 0 save under two pages of work. A batch job leaves some for each request, and they
# are not worth filling the budget with.
_MOST_SCRAPS = 128
_NEIGHBOURS = 8  # siblings on each side that a match looks at, for one that has all its pages

_tokens_of = operator.attrgetter("tokens")


@dataclass(eq=False, slots=True)
class CachedPage:
    """One page of a text, in every group that still has it. Only a full one has children."""

    key: bytes
    parent: bytes
    tokens: tuple[int, ...]
    pages: list[int]  # by group; NO_PAGE where it has none
    # Those of the requests whose prompts ended just after this page.
    checkpoints: frozenset[int] = frozenset()
    rank: int = 0  # its worth is 2 ** rank
    used: int = 0  # the index's clock at its last use


class PrefixIndex:
    """Evicts the entry with the least worth for its age.

    No entry of a finished text has a higher rank or a later use than its parent, so texts are
    dropped from the end.
    """

    def __init__(self, pool: PagePool, page_tokens: int, dropped: Callable[[bytes], None]) -> None:
        """`dropped` is told the key of each page that is no longer known."""
        self._pool, self._size, self._dropped = pool, page_tokens, dropped
        self._entries: dict[bytes, CachedPage] = {}
        self._children: dict[bytes, list[CachedPage]] = {}  # by the parent's key; sorted by tokens
        # By rank, each from the least recently used.
        self._queues = defaultdict[int, OrderedDict[CachedPage, None]](OrderedDict)
        self._clock = 0  # entries ever added
        # Worth is a bet that the cheap entries will not be asked for again. For each that is, two
        # evictions go by age alone, so a stale long text cannot keep out chats that are in use.
        self._evicted: OrderedDict[bytes, None] = OrderedDict()  # their keys, oldest first
        self._by_age = 0  # evictions still to go so

    def known_pages(self, chain: Sequence[bytes], most: int) -> int:
        """How many of a text's first full pages have entries."""
        return bisect.bisect(chain, False, 1, most + 1, key=lambda k: k not in self._entries) - 1

    def match(
        self, hashes: PageHashes, tokens: Sequence[int], length: int
    ) -> tuple[list[CachedPage], int]:
        """The entries along the longest known part of `tokens[:length]`, and that part's length."""
        chain = hashes.chain(tokens, self._size)
        full = self.known_pages(chain, length // self._size)
        path, start = [self._entries[key] for key in chain[1 : full + 1]], full * self._size
        rest = tuple(tokens[start : min(length, start + self._size)])
        siblings = self._children.get(chain[full], [])
        place = bisect.bisect(siblings, rest, key=_tokens_of)
        best = max(
            siblings[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS],
            key=lambda entry: (common_length(entry.tokens, rest), NO_PAGE not in entry.pages),
            default=None,
        )
        if best and (common := common_length(best.tokens, rest)):
            return [*path, best], start + common
        return path, start

    def insert(
        self,
        hashes: PageHashes,
        tokens: Sequence[int],
        length: int,
        tables: list[list[int]],
        first: int,
    ) -> list[CachedPage]:
        """Records that these tables hold `tokens[:length]`. The pages before `first` are known.

        Returns the entries from there on, which have to be touched next.
        """
        path, parent = [], hashes.chain(tokens, self._size)[first]
        for number, key in enumerate(hashes.keys(tokens, first, length, self._size), first):
            if not (entry := self._entries.get(key)):
                own = tuple(tokens[number * self._size : min(length, (number + 1) * self._size)])
                entry = self._add(CachedPage(key, parent, own, [NO_PAGE] * len(tables)))
            for group, table in enumerate(tables):
                if entry.pages[group] == NO_PAGE != table[number]:
                    self._drop_shorter_siblings(entry)
                    entry.pages[group] = table[number]
                    self._pool.cache(group, table[number])
            path.append(entry)
            parent = key
        return path

    def branches(self, entry: CachedPage) -> int:
        """In how many ways the known texts go on after this page."""
        return len(self._children.get(entry.key, ()))

    def touch(self, path: list[CachedPage], reused: int, computed: int) -> None:
        """Records a use of a text: its first `reused` tokens were found, and `computed` added."""
        found, rank = reused // self._size, _rank(computed // self._size)
        for number in reversed(range(len(path))):
            entry = path[number]
            if number == found - 1:  # what was asked for twice is likely to be asked for again
                rank = max(rank, _rank(found) + 1)
            del self._queues[entry.rank][entry]
            entry.rank = rank = max(rank, entry.rank)
            entry.used = self._clock
            self._queues[rank][entry] = None
        while len(scraps := self._queues[0]) > _MOST_SCRAPS:
            self.drop(next(iter(scraps)))

    def evict(self) -> None:
        heads = [next(iter(queue)) for queue in self._queues.values() if queue]
        entry = oldest = min(heads, key=lambda entry: (entry.used, entry.rank))
        if self._by_age:
            self._by_age -= 1
        else:
            entry = min(heads, key=lambda entry: 2**entry.rank / (self._clock - entry.used + 1))
        if entry is not oldest:
            self._evicted[entry.key] = None
            while len(self._evicted) > len(self._entries):
                self._evicted.popitem(last=False)
        self.drop(entry)

    def drop(self, top: CachedPage) -> None:
        """Removes an entry and all that follow it. It may be gone already."""
        if self._entries.get(top.key) is not top:
            return
        siblings = self._children[top.parent]
        del siblings[bisect.bisect_left(siblings, top.tokens, key=_tokens_of)]
        if not siblings:
            del self._children[top.parent]
        waiting = [top]
        while waiting:
            entry = waiting.pop()
            waiting += self._children.pop(entry.key, ())
            del self._entries[entry.key], self._queues[entry.rank][entry]
            self._dropped(entry.key)
            for group in range(len(entry.pages)):
                self.drop_page(entry, group)

    def drop_page(self, entry: CachedPage, group: int) -> None:
        if entry.pages[group] != NO_PAGE:
            self._pool.uncache(group, entry.pages[group])
            entry.pages[group] = NO_PAGE

    def forget(self, salt: bytes) -> None:
        root = PageHashes(salt).root
        for entry in self._children.get(root, [])[::-1]:
            self.drop(entry)
        self._dropped(root)

    def _add(self, entry: CachedPage) -> CachedPage:
        self._drop_shorter_siblings(entry)
        bisect.insort(self._children.setdefault(entry.parent, []), entry, key=_tokens_of)
        self._entries[entry.key], self._queues[entry.rank][entry] = entry, None
        self._clock += 1
        if entry.key in self._evicted:
            del self._evicted[entry.key]
            self._by_age += 2
        return entry

    def _drop_shorter_siblings(self, entry: CachedPage) -> None:
        """A page that is only the beginning of this one adds nothing. It may be the very same."""
        siblings, start = self._children.get(entry.parent, []), entry.tokens[:-1]
        # Any beginning of it sorts before it, and is also a beginning of those in between.
        while start and (place := bisect.bisect(siblings, start, key=_tokens_of)):
            other = siblings[place - 1]
            start = start[: common_length(start, other.tokens)]
            if start == other.tokens:
                self.drop(other)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _rank(pages: int) -> int:
    """A text four times as long is worth twice as much a page.

    All pages take the same bytes, but attention makes the deep ones dearer to compute again, and
    somebody waits for all of them at once.
    """
    return pages.bit_length() // 2
