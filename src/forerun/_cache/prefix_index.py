"""Finds the pages that were computed for the beginning of a text."""

import array
import hashlib
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forerun._cache.layout import NO_PAGE
from forerun._cache.pool import PagePool

# The most entries that may follow one prefix. Matching a part of a page reads them all, and a
# batch job adds one for each request.
_MOST_SIBLINGS = 128


class PageHashes:
    """The keys of one sequence's pages. Its tokens may grow, but never change.

    A page's key is a hash of its tokens and of the previous page's key, so it stands for the whole
    text up to there. The chain starts from a salt: whatever else decides the pages' content, or
    who may share them.
    """

    def __init__(self, salt: bytes) -> None:
        self._chain = [_hash(salt)]  # the root's key, then that of each full page

    @property
    def root(self) -> bytes:
        return self._chain[0]

    def keys(self, tokens: Sequence[int], length: int, size: int) -> Iterator[bytes]:
        """For the first `length` tokens, in pages of `size`. The last page may be partly filled."""
        chain = self._chain
        for number, start in enumerate(range(0, length, size), 1):
            is_full = start + size <= length
            if is_full and number < len(chain):
                yield chain[number]
                continue
            own = array.array("i", tokens[start : min(length, start + size)])
            key = _hash(chain[number - 1] + own.tobytes())
            if is_full:
                chain.append(key)
            yield key


@dataclass(eq=False, slots=True)
class CachedPage:
    """One page of a text, in every group that still has it. Only a full one has children."""

    key: bytes
    parent: bytes
    tokens: tuple[int, ...]
    pages: list[int]  # by group; NO_PAGE where it has none
    # Those of the requests whose prompts ended just after this page.
    checkpoints: frozenset[int] = frozenset()


class PrefixIndex:
    def __init__(self, pool: PagePool, page_tokens: int) -> None:
        self._pool, self._size = pool, page_tokens
        # Both are ordered from the least recently used. An entry always comes before its parent.
        self._entries: OrderedDict[bytes, CachedPage] = OrderedDict()
        self._children: dict[bytes, dict[bytes, CachedPage]] = {}  # by the parent's key

    def match(
        self, hashes: PageHashes, tokens: Sequence[int], length: int
    ) -> tuple[list[CachedPage], int]:
        """The entries along the longest known part of `tokens[:length]`, and that part's length."""
        path: list[CachedPage] = []
        for key in hashes.keys(tokens, length - length % self._size, self._size):
            if key not in self._entries:
                break
            path.append(self._entries[key])
        start = len(path) * self._size
        rest = tokens[start : min(length, start + self._size)]
        best = max(
            self._children.get(path[-1].key if path else hashes.root, {}).values(),
            key=lambda entry: (common_length(entry.tokens, rest), NO_PAGE not in entry.pages),
            default=None,
        )
        if best and (common := common_length(best.tokens, rest)):
            return [*path, best], start + common
        return path, start

    def insert(
        self, hashes: PageHashes, tokens: Sequence[int], length: int, tables: list[list[int]]
    ) -> list[CachedPage]:
        """Records that these tables hold `tokens[:length]`. Returns the entries along that text."""
        path, parent = [], hashes.root
        for number, key in enumerate(hashes.keys(tokens, length, self._size)):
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
        self.touch(path)
        return path

    def branches(self, entry: CachedPage) -> int:
        """In how many ways the known texts go on after this page."""
        return len(self._children.get(entry.key, ()))

    def touch(self, path: list[CachedPage]) -> None:
        for entry in reversed(path):
            self._entries.move_to_end(entry.key)
            siblings = self._children[entry.parent]
            siblings[entry.key] = siblings.pop(entry.key)

    def evict(self) -> None:
        """Drops the entry that has gone unused for the longest."""
        self.drop(next(iter(self._entries.values())))

    def drop(self, top: CachedPage) -> None:
        """Removes an entry and all that follow it. It may be gone already."""
        if self._entries.get(top.key) is not top:
            return
        del self._children[top.parent][top.key]
        if not self._children[top.parent]:
            del self._children[top.parent]
        waiting = [top]
        while waiting:
            entry = waiting.pop()
            waiting += self._children.pop(entry.key, {}).values()
            del self._entries[entry.key]
            for group in range(len(entry.pages)):
                self.drop_page(entry, group)

    def drop_page(self, entry: CachedPage, group: int) -> None:
        if entry.pages[group] != NO_PAGE:
            self._pool.uncache(group, entry.pages[group])
            entry.pages[group] = NO_PAGE

    def forget(self, salt: bytes) -> None:
        for entry in list(self._children.get(PageHashes(salt).root, {}).values()):
            self.drop(entry)

    def _add(self, entry: CachedPage) -> CachedPage:
        self._drop_shorter_siblings(entry)
        if len(siblings := self._children.get(entry.parent, {})) >= _MOST_SIBLINGS:
            self.drop(next(iter(siblings.values())))
        self._children.setdefault(entry.parent, {})[entry.key] = self._entries[entry.key] = entry
        return entry

    def _drop_shorter_siblings(self, entry: CachedPage) -> None:
        """A page that is only the beginning of this one adds nothing. It may be the very same."""
        for other in list(self._children.get(entry.parent, {}).values()):
            if other is not entry and entry.tokens[: len(other.tokens)] == other.tokens:
                self.drop(other)


def common_length(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
