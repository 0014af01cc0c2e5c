"""Decides whose rows go into each step. It handles integers only."""

import itertools
import math
from collections import deque
from collections.abc import Iterable
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

from forerun._cache.manager import CacheManager, SequenceCache
from forerun._cache.prefix_index import common_length

_ROWS_BESIDE_DECODING = 64  # the most prefill rows in a step that also decodes
_MOST_READ_ROWS = 64  # the most rows that a step scores, since each needs a row of logits


@dataclass(eq=False, slots=True)
class Sequence:
    """The scheduler's view of a request. Its work is the tokens that are not yet computed."""

    tokens: list[int]  # the prompt, and the output that the host has read
    limit: int  # the most tokens that it may come to
    salt: bytes = b""  # it shares prefixes with the sequences that have the same salt
    read_from: int | None = None  # if set, it samples nothing; rows from here on are read
    turn_starts: InitVar[Iterable[int]] = ()  # where edits of a chat would begin
    pending: int = 0  # samples taken but not read
    answering: bool = False  # it has been sampled
    computed: int = 0  # positions submitted
    reused: int | None = None  # positions that came from the cache when it first started
    cache: SequenceCache = field(init=False)

    def __post_init__(self, turn_starts: Iterable[int]) -> None:
        self.cache = SequenceCache(self.salt, turn_starts)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def confirmed(self) -> int:
        """The computed positions whose tokens the host knows, and which will stay in the text."""
        return min(self.computed, len(self.tokens))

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


class Scheduler:
    """First come, first served. When pages run out, the newest sequence is preempted."""

    def __init__(self, cache: CacheManager, prefill_chunk: int, most_running: int) -> None:
        self.cache, self._chunk, self._most_running = cache, prefill_chunk, most_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        if len(self.waiting) <= self._most_running:
            self._checkpoint_partings(self.running, [sequence])

    def remove(self, sequence: Sequence) -> None:
        if sequence.cache.tables:
            self.share(sequence)
            self.cache.release(sequence.cache)
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)

    def share(self, sequence: Sequence) -> None:
        """Offers what it has computed to the sequences that start later."""
        self.cache.keep(sequence.cache, sequence.tokens, sequence.confirmed)

    def schedule(self, *, settled: bool) -> list[Work]:
        """The work of the next step.

        `settled` says that every earlier step has been read. Until then nobody can be preempted,
        so a step that would need that is empty.
        """
        for sequence in list(self.running):
            while sequence.cache.tables and sequence.todo:
                self.cache.advance(sequence.cache, sequence.confirmed)
                if self.cache.extend(sequence.cache, sequence.computed + 1):
                    break
                if not settled:
                    return []
                self._preempt(self.running[-1])

        decoding = [s for s in self.running if s.todo == 1 and s.answering]
        prefilling = [s for s in self.running if s.todo and s not in decoding]
        works = [self._advance(sequence, 1) for sequence in decoding]
        rows = min(self._chunk, _ROWS_BESIDE_DECODING) if decoding else self._chunk
        # A short prompt need not wait out a long one.
        if prefilling and (short := self._admit(prefilling, most_new=rows // 2)):
            prefilling.insert(0, short)
        for index in itertools.count():
            if rows and index == len(prefilling) and (newcomer := self._admit(prefilling)):
                prefilling.append(newcomer)
            if not rows or index == len(prefilling):
                break
            sequence = prefilling[index]
            count = min(rows, sequence.todo)
            if sequence.read_from is not None:
                count = min(count, max(0, sequence.read_from - sequence.computed) + _MOST_READ_ROWS)
                rows = count  # nothing else joins the step, which bounds its logits
            works.append(self._advance(sequence, self._reserve(sequence, count)))
            rows -= count
        return works

    def _reserve(self, sequence: Sequence, count: int) -> int:
        """Sliding-window groups get their pages chunk by chunk. With too few, the chunk shrinks."""
        stop = sequence.computed + count
        stop = min(stop, self.cache.reach(sequence.cache, stop, len(self.running) - 1))
        self.cache.extend(sequence.cache, stop)
        return stop - sequence.computed

    def _advance(self, sequence: Sequence, count: int) -> Work:
        start, sequence.computed = sequence.computed, sequence.computed + count
        samples = sequence.read_from is None and sequence.computed == sequence.length
        sequence.pending += samples
        sequence.answering |= samples
        return Work(sequence, start, sequence.computed, samples)

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        sequence.computed = 0
        self.waiting.appendleft(sequence)

    def _admit(self, prefilling: list[Sequence], most_new: float = math.inf) -> Sequence | None:
        if not self.waiting or len(self.running) >= self._most_running:
            return None
        sequence = self.waiting[0]
        # Rows that give logits have to be run, even if their keys and values are known.
        prefix = len(sequence.tokens) - 1 if sequence.read_from is None else sequence.read_from
        known = self.cache.known(sequence.cache, sequence.tokens, prefix)
        if sequence.length - known > most_new or self._waits(sequence, prefix, known, prefilling):
            return None
        # Leave a page for each running sequence, or this one would soon be preempted.
        spare = len(self.running)
        claimed = self.cache.claim(sequence.cache, sequence.tokens, prefix, sequence.length, spare)
        if claimed is None:
            return None
        sequence.computed = claimed
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        self._checkpoint_partings([sequence], itertools.islice(self.waiting, self._most_running))
        return sequence

    def _waits(self, sequence: Sequence, prefix: int, known: int, others: list[Sequence]) -> bool:
        """Whether another prefill is about to save it a page of work, or all of it."""
        ahead = sequence.tokens[: min(prefix, known + self.cache.layout.page_tokens)]
        return len(ahead) > known and any(
            other.salt == sequence.salt and other.tokens[: len(ahead)] == ahead for other in others
        )

    def _checkpoint_partings(self, running: list[Sequence], waiting: Iterable[Sequence]) -> None:
        """Has each prefill keep the window at which a waiting prompt parts from its own."""
        if not self.cache.needs_checkpoints:
            return
        for later, earlier in itertools.product(waiting, running):
            if not earlier.answering and earlier.salt == later.salt:
                earlier.cache.checkpoints.add(common_length(earlier.tokens, later.tokens))
