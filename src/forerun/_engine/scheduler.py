"""Decides whose rows go into each step. It handles integers only."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun._paging import Pages

_ROWS_BESIDE_DECODING = 64  # of prefill in a step that others are waiting on for their next token
_MOST_READ_ROWS = 64  # in a step: each needs a row of logits


@dataclass(eq=False, slots=True)
class Sequence:
    """Its work is always the tokens that it has, less those whose keys and values it has."""

    tokens: list[int]  # the prompt, and the output that the host has read
    limit: int  # the most tokens that it may come to
    salt: bytes = b""  # it shares prefixes with the sequences that have the same salt
    read_from: int | None = None  # if set, it samples nothing; rows from here on are read
    pending: int = 0  # samples taken but not read
    answering: bool = False  # it has been sampled
    computed: int = 0  # positions submitted
    reused: int | None = None  # positions that came from the cache when it first started
    pages: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.tokens) + self.pending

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
    """First come, first served. Without room, the newest sequence steps back and is recomputed."""

    def __init__(self, pages: Pages, prefill_chunk: int, most_running: int) -> None:
        self.pages, self._chunk, self._most_running = pages, prefill_chunk, most_running
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.share(sequence)
            self.pages.release(sequence.pages)
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)

    def share(self, sequence: Sequence) -> None:
        """Offers what it has computed to the sequences that start later."""
        self.pages.keep(sequence.salt, sequence.pages, sequence.tokens[: sequence.computed])

    def schedule(self, *, settled: bool) -> list[Work]:
        """The next step. Unless every step so far has been read, it may be empty instead."""
        for sequence in list(self.running):
            while sequence.pages and sequence.todo:
                if self.pages.extend(sequence.pages, sequence.length):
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
                rows = count  # and nothing after it, which bounds the logits
            works.append(self._advance(sequence, count))
            rows -= count
        return works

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
        prefix = sequence.tokens[: -1 if sequence.read_from is None else sequence.read_from]
        known = self.pages.known(sequence.salt, prefix)
        # Waiting for another that starts alike saves a page of work, or all of it.
        ahead = prefix[: known + self.pages.size]
        if sequence.length - known > most_new or any(
            len(ahead) > known
            and other.salt == sequence.salt
            and other.tokens[: len(ahead)] == ahead
            for other in prefilling
        ):
            return None
        # A page to spare for each that is running, or it would soon have to step back again.
        claimed = self.pages.claim(sequence.salt, prefix, sequence.length, len(self.running))
        if claimed is None:
            return None
        sequence.pages, sequence.computed = claimed
        if sequence.reused is None:
            sequence.reused = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence
