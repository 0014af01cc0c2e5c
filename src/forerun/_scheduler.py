"""Decides whose rows go into each step. It handles integers only."""

import bisect
import heapq
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

from forerun._cache.hashes import common_pages
from forerun._cache.manager import CacheManager, SequenceCache
from forerun._cache.prefix_index import common_length
from forerun._cache.prompt import SharedPrompt

if TYPE_CHECKING:
    from forerun._cache.disk.cache import DiskCache

SHORT_PREFILL = 64  # the most prefill rows in a step that a running answer waits for
_MOST_READ_ROWS = 64  # the most rows that a step scores, since each needs a row of logits
_OLDEST_CONSIDERED, _NEWEST_CONSIDERED = 224, 32  # of the waiting sequences, in each step
_SAVE_EVERY = 1024  # tokens of a prompt, so that the disk keeps up with a long one

_arrival = operator.attrgetter("arrival")


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler's view of a request. Its work is the tokens that are not yet computed."""

    tokens: list[int]  # the prompt's keys, and the output that the host has read
    limit: int  # the most tokens that it may come to
    salt: bytes = b""  # it shares prefixes with the sequences that have the same salt
    read_from: int | None = None  # if set, it samples nothing; rows from here on are read
    turn_starts: InitVar[Iterable[int]] = ()  # where edits of a chat would begin
    arrival: int = 0  # lower for an older one
    pending: int = 0  # samples taken but not read
    answering: bool = False  # it has been sampled
    computed: int = 0  # positions submitted
    reused: int | None = None  # positions that came from the cache when it first started
    shared: int = 0  # positions offered to other sequences
    prefill_end: int = 0  # its length when it last started
    has_pictures: bool = False
    held_up: bool = False  # it has its pages, but gets no rows until its pictures are encoded
    whole_runs: tuple[range, ...] = ()  # slots within which no step may end
    cache: SequenceCache = field(init=False)

    def __post_init__(self, turn_starts: Iterable[int]) -> None:
        self.cache = SequenceCache(self.salt, turn_starts)

    @classmethod
    def of(
        cls,
        prompt: SharedPrompt,
        limit: int,
        read_from: int | None = None,
        turn_starts: Iterable[int] = (),
    ) -> Self:
        sequence = cls(prompt.keys[:], limit, prompt.salt, read_from, turn_starts)
        sequence.cache.hashes, sequence.has_pictures = prompt.hashes(), bool(prompt.pictures)
        both_ways = (placed for placed in prompt.pictures if placed.bidirectional)
        sequence.whole_runs = tuple(run for placed in both_ways for run in placed.runs)
        return sequence

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def confirmed(self) -> int:
        """The computed positions whose tokens the host knows, and which will stay in the text."""
        return min(self.computed, len(self.tokens))

    @property
    def reusable(self) -> int:
        """Rows that give logits have to be run, even if their keys and values are known."""
        known = len(self.tokens)
        return known - 1 if self.read_from is None else min(known, self.read_from)

    @property
    def least_stop(self) -> int:
        """The earliest position at which its next step may end."""
        for run in self.whole_runs:
            if self.computed in run:
                return run.stop
        return self.computed + 1

    @property
    def todo(self) -> int:
        if self.read_from is None and self.length >= self.limit:
            return 0
        return self.length - self.computed


class Work(NamedTuple):
    sequence: Sequence
    start: int
    stop: int
    samples: bool


@dataclass(slots=True)
class _Lane:
    """Prompts that are read one after another, oldest first. The first of them is running."""

    sequences: list[Sequence]
    todo: int  # roughly, of them all


class Scheduler:
    """Every answer gets a row in each step. The prompts being read share the other rows.

    A prompt gives way to an older one that has less than twice as much left to read, since sharing
    would make both late. It joins that one's lane, and the lanes get equal shares. So a prompt
    waits only for prompts about as short as itself, and the oldest always moves.

    When pages run out, the newest sequence is preempted. So is one that lost its recurrent state.
    """

    def __init__(
        self,
        cache: CacheManager,
        prefill_chunk: int,
        most_running: int,
        disk: "DiskCache | None" = None,
    ) -> None:
        self.cache, self._chunk, self._most_running = cache, prefill_chunk, most_running
        self._page, self._disk = cache.layout.page_tokens, disk
        self._on_disk = 0  # sequences that keep their place in this step while they await the disk
        # Both are ordered from the oldest.
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._arrivals, self._steps = itertools.count(), itertools.count()

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)
        if len(self.waiting) <= self._most_running:
            self._checkpoint_partings(self.running, [sequence])

    def remove(self, sequence: Sequence) -> None:
        if sequence.cache.tables:
            self.cache.end_state(sequence.cache, sequence.tokens, sequence.computed)
            self._share(sequence)
            self.cache.release(sequence.cache)
            self.running.remove(sequence)
        else:
            self._stop_waiting(sequence)

    def schedule(self, *, settled: bool, awaited: bool = False) -> list[Work]:
        """The work of the next step. That of the last one has been submitted, or else undone.

        `settled` says that every earlier step has been read. Until then nobody can be preempted,
        so a step that would need that is empty. `awaited` says that another model's answers wait
        for this step.
        """
        if self._disk:
            self._disk.collect()
            self._on_disk = 0
        for sequence in [s for s in self.running if s.cache.state.lost]:
            if not settled:
                return []
            self._preempt(sequence)
        for sequence in self.running:
            self.cache.arrive(sequence.cache, sequence.tokens, sequence.computed)
            self.cache.advance(sequence.cache, sequence.confirmed)
            if sequence.shared < sequence.prefill_end:
                self._share_progress(sequence)
        for sequence in list(self.running):
            own = sequence.cache
            while own.tables and sequence.todo and not self.cache.extend(own, sequence.least_stop):
                if not settled:
                    return []
                self._preempt(self.running[-1])

        decoding = [s for s in self.running if s.todo == 1 and s.answering and not s.held_up]
        starts = {sequence: sequence.computed for sequence in decoding}
        prefilling = [s for s in self.running if s.todo and s not in starts and not s.held_up]
        for sequence in decoding:
            sequence.computed += 1
        if prefilling or (self.waiting and self._has_room):
            rows = min(self._chunk, SHORT_PREFILL) if decoding or awaited else self._chunk
            starts |= self._prefill(self._lanes(prefilling), rows)
        return [self._work(sequence, start) for sequence, start in starts.items()]

    @property
    def _has_room(self) -> bool:
        return len(self.running) + self._on_disk < self._most_running

    def _considered(self) -> list[Sequence]:
        """The newest too, so that one caller's large batch does not hide another's short prompt."""
        oldest = list(itertools.islice(self.waiting, _OLDEST_CONSIDERED))
        others = min(len(self.waiting) - len(oldest), _NEWEST_CONSIDERED)
        return oldest + list(itertools.islice(reversed(self.waiting), others))[::-1]

    def _lanes(self, prefilling: list[Sequence]) -> list[_Lane]:
        """From the longest to the shortest. A waiting prompt that opens a lane is admitted."""
        lanes: list[_Lane] = []
        waiting = self._considered() if self._has_room else []
        most = math.inf  # the most that a waiting prompt may have to read
        for sequence in heapq.merge(prefilling, waiting, key=_arrival):
            own, todo = sequence.cache, sequence.todo
            if not own.tables:
                if not self._has_room:
                    continue
                if (known := self._roughly_known(sequence)) is None:
                    self._on_disk += 1
                    continue
                todo -= known
                if todo > most:
                    continue
            if lane := next((lane for lane in lanes if lane.sequences[0].todo < 2 * todo), None):
                lane.sequences.append(sequence)
                lane.todo += todo
            elif not own.tables and self._waits(sequence, [lane.sequences[0] for lane in lanes]):
                continue
            elif own.tables or self._admit(sequence):
                if not sequence.held_up:
                    lanes.append(_Lane([sequence], sequence.todo))
            elif self._disk and self._disk.is_awaited(own):
                self._on_disk += 1
            else:
                # It lacks pages. Short ones may pass it while it has to wait for older ones anyway.
                behind_older = self.running and self.running[0].arrival < sequence.arrival
                most = todo // 2 if behind_older else 0
        return lanes

    def _roughly_known(self, sequence: Sequence) -> int | None:
        """None while it awaits the disk."""
        prompt = sequence.cache, sequence.tokens, sequence.reusable
        stored = self._disk.search(*prompt) if self._disk else 0
        return None if stored is None else max(stored, self.cache.roughly_known(*prompt))

    def _prefill(self, lanes: list[_Lane], rows: int) -> dict[Sequence, int]:
        """Hands out `rows`. Returns where each sequence that got some began."""
        if len(lanes) > 1:  # a short prompt's last step is not padded with a long one's rows
            rows = min(rows, max(SHORT_PREFILL, len(lanes) * lanes[-1].todo))
        starts: dict[Sequence, int] = {}
        reading, read_rows = [lane.sequences[0] for lane in lanes], _MOST_READ_ROWS
        step = next(self._steps)
        # Each lane takes its share, the shortest first. What is then left goes by age.
        turns = [*list(enumerate(lanes, 1))[::-1], *((1, lane) for lane in lanes)]
        for sharers, lane in turns:
            share = (rows + step % sharers) // sharers  # they take turns at a row that is over
            read_share = read_rows // sharers
            for sequence in lane.sequences:
                if share <= 0:
                    break
                if not sequence.cache.tables:
                    if self._waits(sequence, reading):
                        continue
                    if not self._admit(sequence):
                        break
                    reading.append(sequence)
                if sequence.held_up:
                    continue
                start = sequence.computed
                read_from = math.inf if sequence.read_from is None else sequence.read_from
                read_from = max(start, read_from)
                self._advance(sequence, int(min(share, read_from - start + read_share)))
                if count := sequence.computed - start:
                    starts.setdefault(sequence, start)
                    read = int(max(0, sequence.computed - read_from))
                    rows, share = rows - count, share - count
                    read_rows, read_share = read_rows - read, read_share - read
                if sequence.todo:
                    break
        return starts

    def _advance(self, sequence: Sequence, count: int) -> None:
        """Sliding-window groups get their pages chunk by chunk. With too few, the chunk shrinks."""
        stop = sequence.computed + min(count, sequence.todo)
        stop = min(stop, self.cache.next_stop(sequence.cache) or stop)
        stop = min(stop, self.cache.reach(sequence.cache, stop, len(self.running) - 1))
        for run in sequence.whole_runs:
            if max(run.start, sequence.computed) < stop < run.stop:
                stop = run.start if sequence.computed < run.start else run.stop
        if self.cache.extend(sequence.cache, stop):
            sequence.computed = stop

    def _work(self, sequence: Sequence, start: int) -> Work:
        samples = sequence.read_from is None and sequence.computed == sequence.length
        sequence.pending += samples
        sequence.answering |= samples
        return Work(sequence, start, sequence.computed, samples)

    def _share(self, sequence: Sequence) -> None:
        """Offers what it has computed to the sequences that start later."""
        sequence.shared = sequence.confirmed
        self.cache.keep(sequence.cache, sequence.tokens, sequence.shared)
        if self._disk:
            self._disk.save(sequence.cache, sequence.tokens, sequence.shared, windows=True)

    def _share_progress(self, sequence: Sequence) -> None:
        """Offers the full pages of a prompt that is being read, and all of it at its end."""
        full = sequence.confirmed - sequence.confirmed % self._page
        if sequence.confirmed >= sequence.prefill_end:
            self._share(sequence)
        elif full > sequence.shared:
            self.cache.keep_chunk(sequence.cache, sequence.tokens, sequence.shared, full)
            if self._disk and full // _SAVE_EVERY > sequence.shared // _SAVE_EVERY:
                self._disk.save(sequence.cache, sequence.tokens, full, windows=False)
            sequence.shared = full

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.computed = 0
        bisect.insort(self.waiting, sequence, key=_arrival)

    def _admit(self, sequence: Sequence) -> bool:
        if not self._has_room:
            return False
        # Leave a page for each running sequence, or this one would soon be preempted.
        own, spare = sequence.cache, len(self.running)
        if self._disk and not self._disk.restore(own, sequence.tokens, sequence.reusable, spare):
            return False
        claimed = self.cache.claim(own, sequence.tokens, sequence.reusable, sequence.length, spare)
        if claimed is None:
            return False
        sequence.computed = sequence.shared = claimed
        sequence.prefill_end, sequence.held_up = len(sequence.tokens), sequence.has_pictures
        if sequence.reused is None:
            sequence.reused = claimed
        self._stop_waiting(sequence)
        bisect.insort(self.running, sequence, key=_arrival)
        self._checkpoint_partings([sequence], itertools.islice(self.waiting, self._most_running))
        return True

    def _stop_waiting(self, sequence: Sequence) -> None:
        self.waiting.remove(sequence)
        if self._disk:
            self._disk.forget(sequence.cache)

    def _waits(self, sequence: Sequence, reading: list[Sequence]) -> bool:
        """Whether another prefill is about to save it a page of work, or all of it."""
        if sequence.has_pictures:  # plain text does not wait for another's pictures
            reading = reading + [other for other in self.running if other.held_up]
        commons = ((min(self._common(sequence, o), sequence.reusable), o) for o in reading)
        ahead = max((common for common, other in commons if common > other.shared), default=0)
        if ahead < min(sequence.reusable, self._page):
            return False
        known = self.cache.known(sequence.cache, sequence.tokens, sequence.reusable)
        return ahead - known >= self._page or known < ahead == sequence.reusable

    def _checkpoint_partings(self, running: list[Sequence], waiting: Iterable[Sequence]) -> None:
        """Has each prefill keep the window or state where a waiting prompt parts from its own."""
        if not self.cache.needs_checkpoints:
            return
        for later, earlier in itertools.product(waiting, running):
            if not earlier.answering and (common := self._common(earlier, later)):
                earlier.cache.checkpoints.add(common)

    def _common(self, a: Sequence, b: Sequence) -> int:
        """How many tokens at their start they could share."""
        if a.salt != b.salt:
            return 0
        chains = (s.cache.hashes.chain(s.tokens, self._page) for s in (a, b))
        start = self._page * common_pages(*chains)
        stop = start + self._page
        return start + common_length(a.tokens[start:stop], b.tokens[start:stop])
