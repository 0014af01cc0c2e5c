"""Who holds which page of the KV cache, and which are kept for their prefix. Integers only."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

# Pages kept after one prefix. Matching reads them all, and a batch job adds one for each request.
_MOST_SIBLINGS = 128


@dataclass(eq=False, slots=True)
class _Node:
    """A page with `tokens`, right after its ancestors' tokens. Only full pages have children."""

    tokens: tuple[int, ...]
    page: int
    siblings: dict[tuple[int, ...], "_Node"]  # where it hangs, least recently used first
    children: dict[tuple[int, ...], "_Node"] = field(default_factory=dict)


class Pages:
    """Hands out pages, and keeps finished ones until their room is needed.

    A sequence only ever appends. Full pages are shared; a partly filled one is copied for whoever
    continues it, so its first holder can go on writing behind the part that is kept. Prefixes are
    shared within a scope.
    """

    def __init__(self, count: int, size: int, copy: Callable[[int, int], None]) -> None:
        self.count, self.size, self._copy = count, size, copy
        self._untouched = 0  # pages from here on have never taken memory
        self._free: list[int] = []
        self._holders: dict[int, int] = {}  # by page: how many sequences
        self._roots: dict[Hashable, dict[tuple[int, ...], _Node]] = {}
        # By page, least recently used first. A node always comes before its parent.
        self._kept: OrderedDict[int, _Node] = OrderedDict()

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    @property
    def unaccounted(self) -> int:
        """Pages that are neither free nor kept: zero whenever no sequence is running."""
        return self._untouched - len(self._free) - len(self._kept)

    def needed(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def known(self, salt: Hashable, tokens: Sequence[int]) -> int:
        """How many of these tokens' keys and values are kept."""
        return self._match(salt, tokens)[1]

    def claim(
        self, salt: Hashable, prefix: Sequence[int], length: int, spare: int = 0
    ) -> tuple[list[int], int] | None:
        """Pages for `length` tokens, and how much of `prefix` they hold already.

        None if that would leave fewer than `spare` pages.
        """
        path, known = self._match(salt, prefix)
        pages = [node.page for node in path[: known // self.size]]
        shared = sum(page in self._holders for page in pages)
        if self.needed(length) - shared + spare > self.available:
            return None
        self._touch(path)
        for page in pages:
            self._holders[page] = self._holders.get(page, 0) + 1
        if known % self.size:
            # Should the source itself be evicted to make room, it still has its content.
            pages.append(self._take())
            self._copy(path[-1].page, pages[-1])
        self.extend(pages, length)
        return pages, known

    def extend(self, pages: list[int], length: int) -> bool:
        """Adds pages until `length` tokens fit, or adds none and returns False."""
        missing = self.needed(length) - len(pages)
        if missing > self.available:
            return False
        for _ in range(missing):
            pages.append(self._take())
        return True

    def keep(self, salt: Hashable, pages: list[int], tokens: Sequence[int]) -> None:
        """Notes that these held pages have the keys and values of these tokens."""
        level, path = self._roots.setdefault(salt, {}), []
        for page, start in zip(pages, range(0, len(tokens), self.size), strict=False):
            key = tuple(tokens[start : start + self.size])
            node = level.get(key)
            if node is None:
                if page in self._kept:  # under fewer tokens, before its holder wrote more
                    self._drop(self._kept[page])
                if len(level) >= _MOST_SIBLINGS:
                    self._drop(next(iter(level.values())))
                node = level[key] = self._kept[page] = _Node(key, page, level)
            path.append(node)
            level = node.children
        self._touch(path)

    def release(self, pages: list[int]) -> None:
        while pages:
            page = pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page not in self._kept:
                    self._free.append(page)

    def forget(self, salt: Hashable) -> None:
        for node in list(self._roots.pop(salt, {}).values()):
            self._drop(node)

    def _match(self, salt: Hashable, tokens: Sequence[int]) -> tuple[list[_Node], int]:
        level, path = self._roots.get(salt, {}), []
        for start in range(0, len(tokens), self.size):
            key = tuple(tokens[start : start + self.size])
            if len(key) == self.size and key in level:
                path.append(level[key])
                level = level[key].children
                continue
            best = max(level.values(), key=lambda node: _common(node.tokens, key), default=None)
            if best and (common := _common(best.tokens, key)):
                return [*path, best], start + common
            break
        return path, len(path) * self.size

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._kept.move_to_end(node.page)
            node.siblings[node.tokens] = node.siblings.pop(node.tokens)

    def _take(self) -> int:
        while not self._free and self._untouched == self.count:
            self._drop(next(iter(self._kept.values())))
        if self._free:
            page = self._free.pop()
        else:
            page, self._untouched = self._untouched, self._untouched + 1
        self._holders[page] = 1
        return page

    def _drop(self, top: _Node) -> None:
        del top.siblings[top.tokens]
        nodes = [top]
        while nodes:
            node = nodes.pop()
            nodes += node.children.values()
            del self._kept[node.page]
            if node.page not in self._holders:
                self._free.append(node.page)


def _common(a: Sequence[int], b: Sequence[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
