"""Recurrent states: the one that each sequence works on, and snapshots for later requests.

A state cannot go back to an earlier token, so a text can be resumed only where it has a snapshot.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from forerun._cache.layout import CacheLayout
from forerun._cache.pool import PageMemory


@dataclass(eq=False, slots=True)
class Snapshot:
    """The state after exactly `position` tokens: some full pages, and then `rest`."""

    parent: bytes  # the key of the last of those pages
    rest: tuple[int, ...]
    position: int
    slot: int
    used: int = 0  # the clock at its last use


class StateCache:
    """A slot is free, held by one sequence, or a snapshot. Any snapshot may be evicted."""

    def __init__(self, layout: CacheLayout, memory: PageMemory) -> None:
        self._memory, self._size = memory, layout.page_tokens
        self._slots, self._slot_bytes = layout.states, layout.state_bytes
        self._free: list[int] = []
        self._untouched = 0  # the slots from this one on take no memory yet
        self.held: set[int] = set()
        self._by_parent: dict[bytes, dict[tuple[int, ...], Snapshot]] = {}
        self._by_use: OrderedDict[Snapshot, None] = OrderedDict()  # from the least recently used
        self._clock = 0  # snapshots ever added

    @property
    def resident_bytes(self) -> int:
        return self._untouched * self._slot_bytes

    @property
    def lost_slots(self) -> int:
        """Anything but zero is a leak."""
        return self._untouched - len(self._free) - len(self.held) - len(self._by_use)

    @property
    def has_room(self) -> bool:
        return len(self.held) < self._slots

    def latest(self, chain: Sequence[bytes], tokens: Sequence[int], length: int) -> Snapshot | None:
        """The last snapshot within `tokens[:length]`. `chain` has the keys of their pages."""
        for page in reversed(range(length // self._size + 1)):
            if snapshots := self._by_parent.get(chain[page]):
                start = page * self._size
                rest = tuple(tokens[start : min(length, start + self._size - 1)])
                for count in reversed(range(len(rest) + 1)):
                    if snapshot := snapshots.get(rest[:count]):
                        return snapshot
        return None

    def touch(self, snapshot: Snapshot) -> None:
        snapshot.used = self._clock
        self._by_use.move_to_end(snapshot)

    def take(self, source: Snapshot | None = None) -> int:
        """Holds a slot, as a copy of the snapshot if there is one. There has to be room."""
        if not self._free and self._untouched < self._slots:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self.drop(self._least_worth(source))
        slot = self._free.pop()
        self.held.add(slot)
        if source and source.slot != slot:
            self._memory.copy_state(source.slot, slot)
        return slot

    def copy(self, source: int, target: int | None = None) -> int | None:
        """Copies a held slot to another, or to a new one. None if there is no room for that."""
        if target is None:
            if not self.has_room:
                return None
            target = self.take()
        self._memory.copy_state(source, target)
        return target

    def publish(
        self, slot: int, chain: Sequence[bytes], tokens: Sequence[int], position: int
    ) -> Snapshot:
        """Makes a held slot the snapshot of `tokens[:position]`, unless there is one already."""
        page = position // self._size
        rest = tuple(tokens[page * self._size : position])
        snapshots = self._by_parent.setdefault(chain[page], {})
        if rest in snapshots:
            self.release(slot)
        else:
            self.held.remove(slot)
            snapshots[rest] = Snapshot(chain[page], rest, position, slot)
            self._by_use[snapshots[rest]] = None
            self._clock += 1
        self.touch(snapshots[rest])
        return snapshots[rest]

    def release(self, slot: int) -> None:
        self.held.remove(slot)
        self._free.append(slot)

    def drop(self, snapshot: Snapshot) -> None:
        """It may be gone already."""
        if snapshot in self._by_use:
            siblings = self._by_parent[snapshot.parent]
            del self._by_use[snapshot], siblings[snapshot.rest]
            if not siblings:
                del self._by_parent[snapshot.parent]
            self._free.append(snapshot.slot)

    def drop_after(self, page: bytes) -> None:
        """Drops those that are of no use without this page's keys and values."""
        for snapshot in list(self._by_parent.get(page, {}).values()):
            self.drop(snapshot)

    def _least_worth(self, spared: Snapshot | None) -> Snapshot:
        """Of the older half, the one that saves the fewest tokens for its age."""
        others = (snapshot for snapshot in self._by_use if snapshot is not spared)
        older = islice(others, (len(self._by_use) + 1) // 2)
        least = min(older, key=lambda s: s.position / (self._clock - s.used + 1), default=spared)
        assert least
        return least
