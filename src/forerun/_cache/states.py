"""Recurrent states: the one that each sequence works on, and snapshots for later requests.

A state cannot go back to an earlier token, so a text can be resumed only where it has a snapshot.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from forerun._cache.layout import CacheLayout
from forerun._cache.pool import PageMemory

_SPARED = 8  # the latest snapshots, about those of one turn, are evicted last


@dataclass(eq=False, slots=True)
class Snapshot:
    """The state after exactly `position` tokens: some full pages, and then `rest`."""

    parent: bytes  # the key of the last of those pages
    rest: tuple[int, ...]
    position: int
    slot: int
    previous: "Snapshot | None"  # the nearest earlier one of the same text; it may be gone
    in_answer: bool
    used: int = 0  # the clock at its last use
    resumed: int = 0  # how many requests went on from it
    stale: bool = False  # its text has since gone on without it

    @property
    def is_shared(self) -> bool:
        return self.resumed >= 2


class StateCache:
    """A slot is free, held by one sequence, or a snapshot. Any snapshot may be evicted."""

    def __init__(self, layout: CacheLayout, memory: PageMemory) -> None:
        self._memory, self._size = memory, layout.page_tokens
        self.layout = layout
        self._free: list[int] = []
        self._untouched = 0  # the slots from this one on take no memory yet
        self.held: set[int] = set()
        self._by_parent: dict[bytes, dict[tuple[int, ...], Snapshot]] = {}
        self._by_use: OrderedDict[Snapshot, None] = OrderedDict()  # from the least recently used
        self._clock = 0  # snapshots ever added
        self.recall: Callable[[int], None] = lambda slot: None  # told before one is overwritten

    @property
    def resident_bytes(self) -> int:
        return self._untouched * self.layout.state_bytes

    @property
    def lost_slots(self) -> int:
        """Anything but zero is a leak."""
        return self._untouched - len(self._free) - len(self.held) - len(self._by_use)

    @property
    def has_room(self) -> bool:
        """For another sequence."""
        return len(self.held) < self.layout.running_states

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

    def along(
        self, chain: Sequence[bytes], tokens: Sequence[int], length: int
    ) -> Iterator[Snapshot]:
        """All the snapshots within `tokens[:length]`, from the last."""
        while length > 0 and (snapshot := self.latest(chain, tokens, length)):
            yield snapshot
            length = snapshot.position - 1

    def touch(self, snapshot: Snapshot) -> None:
        snapshot.used, snapshot.stale = self._clock, False
        self._by_use.move_to_end(snapshot)

    def resume(self, snapshot: Snapshot) -> None:
        """A text goes on from here. Those before it, and the answer that followed, get stale."""
        snapshot.resumed += 1
        passed = [s for s in self._by_use if s.in_answer and self._prompt_of(s) is snapshot]
        earlier: Snapshot | None = snapshot
        while earlier and (earlier := self._before(earlier)):
            passed.append(earlier)
        for other in passed:
            other.stale = not other.is_shared

    def take(self, source: Snapshot | None = None) -> int:
        """Holds a slot, as a copy of the snapshot if there is one. There has to be room."""
        if not self._free and self._untouched < self.layout.states:
            self._free.append(self._untouched)
            self._untouched += 1
        if not self._free:
            self.drop(self._least_worth(source))
        self.recall(slot := self._free.pop())
        self.held.add(slot)
        if source and source.slot != slot:
            self._memory.copy_state(source.slot, slot)
        return slot

    def copy(self, source: int, target: int | None = None, worth: int = 0) -> int | None:
        """Copies a held slot to another, or to a new one.

        None if there is no room, or only that of a shared or last snapshot that is worth more.
        """
        if target is None:
            if len(self.held) == self.layout.states:
                return None
            if not self._free and self._untouched == self.layout.states:
                victim = self._least_worth(None)
                if (victim.is_shared or len(self._by_use) == 1) and self._worth(victim) > worth:
                    return None
            target = self.take()
        self._memory.copy_state(source, target)
        return target

    def publish(
        self,
        slot: int,
        chain: Sequence[bytes],
        tokens: Sequence[int],
        position: int,
        in_answer: bool,
    ) -> Snapshot:
        """Makes a held slot the snapshot of `tokens[:position]`, unless there is one already."""
        page = position // self._size
        rest = tuple(tokens[page * self._size : position])
        previous = self.latest(chain, tokens, position - 1)
        snapshots = self._by_parent.setdefault(chain[page], {})
        if rest in snapshots:
            self.release(slot)
        else:
            self.held.remove(slot)
            snapshots[rest] = Snapshot(chain[page], rest, position, slot, previous, in_answer)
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

    def _before(self, snapshot: Snapshot) -> Snapshot | None:
        """The nearest earlier one of its text that is still there."""
        while snapshot.previous and snapshot.previous not in self._by_use:
            snapshot.previous = snapshot.previous.previous
        return snapshot.previous

    def _prompt_of(self, snapshot: Snapshot) -> Snapshot | None:
        """For the one that trails an answer or ends it: the one before that answer."""
        earlier = self._before(snapshot)
        return self._before(earlier) if earlier and earlier.in_answer else earlier

    def _worth(self, snapshot: Snapshot) -> float:
        """The tokens that would be read again without it, for its age."""
        earlier = self._before(snapshot)
        saved = snapshot.position - (earlier.position if earlier else 0)
        return saved / (self._clock - snapshot.used + 1)

    def _least_worth(self, source: Snapshot | None) -> Snapshot:
        """Stale ones go first. `source` goes only if it is the last."""
        others = [snapshot for snapshot in self._by_use if snapshot is not source]
        older = others[: len(others) - min(_SPARED, len(others) // 2)]
        least = min([s for s in others if s.stale] or older, key=self._worth, default=source)
        assert least
        return least
