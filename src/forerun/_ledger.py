"""The process's one account of the memory that its loaded models take."""

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple, Protocol


class Cache(Protocol):
    resident_bytes: int


class Holding(NamedTuple):
    name: str  # the model's
    weight_bytes: int
    weights_key: Hashable  # holdings with equal keys map the same file, which then counts once


class Ledger:
    """Counts main memory only; a GPU's driver keeps its own account.

    A model is listed for as long as its cache exists: until it is closed or collected.
    """

    def __init__(self) -> None:
        self._holdings: weakref.WeakKeyDictionary[Cache, Holding] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def record(self, cache: Cache, holding: Holding) -> None:
        with self._lock:
            self._holdings[cache] = holding

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(holding.name for _, holding in self._entries()))

    @property
    def used_bytes(self) -> int:
        """The weights, and the pages of the KV caches that have been used so far."""
        entries = self._entries()
        weights = {holding.weights_key: holding.weight_bytes for _, holding in entries}
        return sum(weights.values()) + sum(cache.resident_bytes for cache, _ in entries)

    def _entries(self) -> list[tuple[Cache, Holding]]:
        with self._lock:
            return list(self._holdings.items())


LEDGER = Ledger()
