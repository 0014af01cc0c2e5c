"""The responses that a later request may go on from. They are kept only in memory."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

STORED_RESPONSES = 1024
STORED_BYTES = 2**27
_LARGE = 2**16  # such an item, as with a picture, counts once for all the responses that have it
_OVERHEAD = 64  # bytes for each item: its string's header, and the pointer to it


def size_of(item: str) -> int:
    return len(item) + _OVERHEAD


@dataclass(frozen=True)
class Stored:
    """All of it is JSON in ASCII, which is compact and cannot be changed by a reader.

    It holds its whole conversation, so it outlives the responses before it. Their strings are
    shared, but all except the large ones are counted for each.
    """

    response: str
    inputs: tuple[str, ...]
    outputs: Mapping[str, str]  # by id

    @cached_property
    def size(self) -> int:
        """Without the large inputs."""
        small = (item for item in self.inputs if len(item) < _LARGE)
        return sum(map(size_of, (self.response, *small, *self.outputs.values())))

    @cached_property
    def large(self) -> dict[int, int]:
        """The size of each, by its string's identity."""
        return {id(item): size_of(item) for item in self.inputs if len(item) >= _LARGE}


class Store:
    """For any thread. When it is full, the response that was used longest ago goes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._responses: OrderedDict[str, Stored] = OrderedDict()
        self._owners: dict[str, str] = {}  # the response of each output item
        self._holders: Counter[int] = Counter()  # of each large input
        self._size = 0

    def add(self, id: str, stored: Stored) -> bool:
        """Returns False if it is larger than the whole store."""
        if stored.size + sum(stored.large.values()) > STORED_BYTES:
            return False
        with self._lock:
            self._responses[id] = stored
            self._owners |= dict.fromkeys(stored.outputs, id)
            self._size += stored.size + self._unheld(stored)
            self._holders.update(stored.large.keys())
            while self._size > STORED_BYTES or len(self._responses) > STORED_RESPONSES:
                self._remove(next(iter(self._responses)))
        return True

    def get(self, id: str) -> Stored | None:
        with self._lock:
            if stored := self._responses.get(id):
                self._responses.move_to_end(id)
            return stored

    def item(self, id: str) -> str | None:
        stored = self.get(self._owners.get(id, ""))
        return stored.outputs[id] if stored else None

    def delete(self, id: str) -> bool:
        with self._lock:
            if found := id in self._responses:
                self._remove(id)
            return found

    def _remove(self, id: str) -> None:
        stored = self._responses.pop(id)
        self._holders -= Counter(stored.large.keys())
        self._size -= stored.size + self._unheld(stored)
        for item in stored.outputs:
            del self._owners[item]

    def _unheld(self, stored: Stored) -> int:
        return sum(size for item, size in stored.large.items() if item not in self._holders)


def not_stored(what: str, id: str) -> str:
    return (
        f"the {what} {id[:100]!r} is not stored: it was made with store false, was deleted, gave "
        "way to newer ones, or the server has restarted"
    )
