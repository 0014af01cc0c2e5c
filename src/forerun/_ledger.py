"""The process's one account of the memory that its loaded models take."""

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple, Protocol


class Cache(Protocol):
    @property
    def resident_bytes(self) -> int: ...


class LedgerEntry(NamedTuple):
    name: str  # the model's
    weight_bytes: int
    weights_key: Hashable  # entries with equal keys map the same file, which then counts once


class Ledger:
    """Counts main memory only; a GPU's driver keeps its own account.

    A model is listed for as long as its cache exists: until it is closed or collected.
    """

    def __init__(self) -> None:
        self._by_cache: weakref.WeakKeyDictionary[Cache, LedgerEntry] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def record(self, cache: Cache, entry: LedgerEntry) -> None:
        with self._lock:
            self._by_cache[cache] = entry

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(entry.name for _, entry in self._entries()))

    @property
    def used_bytes(self) -> int:
        """The weights, and the pages and recurrent states that have been used so far."""
        entries = self._entries()
        weights = {entry.weights_key: entry.weight_bytes for _, entry in entries}
        return sum(weights.values()) + sum(cache.resident_bytes for cache, _ in entries)

    def bytes_of(self, name: str) -> int:
        """The same for one model, or for the largest of those that have this name."""
        sizes = (e.weight_bytes + c.resident_bytes for c, e in self._entries() if e.name == name)
        return max(sizes, default=0)

    def _entries(self) -> list[tuple[Cache, LedgerEntry]]:
        with self._lock:
            return list(self._by_cache.items())


LEDGER = Ledger()
