"""The loop: choose work, run it, record it. Everything here happens on one thread."""

import time
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple, cast

from forerun._backends.protocol import Backend, Interrupted, Outcome, Sample, Span
from forerun._cache.manager import CacheManager
from forerun._cache.pool import PageBytes
from forerun._engine.jobs import Job
from forerun._engine.pictures import PictureEncoder, PromptPictures
from forerun._engine.task import Announce, explained
from forerun._errors import SettingError
from forerun._scheduler import Scheduler, Sequence, Work
from forerun._speculate.protocol import ASK_AGAIN, Budget, Proposal
from forerun._speculate.speculator import Speculator

_MOST_IN_FLIGHT = 256  # steps
_MOST_UNREAD_PREFILL = 1024  # rows; a new request waits for all that a GPU has been given
_WAIT = 0.005  # seconds, for the disk or a picture; then the engine looks for new requests


class _Part(NamedTuple):
    job: Job
    work: Work
    span: Span


class Loop:
    def __init__(
        self,
        backend: Backend,
        speculator: Speculator,
        context: int,
        prefill_chunk: int,
        disk_cache_bytes: int = 0,
        pictures: PictureEncoder | None = None,
    ) -> None:
        capabilities = backend.capabilities
        self._backend, self._speculator, self._context = backend, speculator, context
        self._most_draft_rows = capabilities.most_draft_rows
        self.cache = CacheManager(capabilities.cache, backend)
        self.page_tokens, self._pictures = capabilities.cache.page_tokens, pictures
        self._held_up: dict[Job, float] = {}  # since when
        self.disk = None
        if disk_cache_bytes:
            from forerun._cache.disk.cache import DiskCache

            self.disk = DiskCache(self.cache, cast(PageBytes, backend), disk_cache_bytes)
        self.scheduler = Scheduler(
            self.cache, prefill_chunk, capabilities.most_sequences, self.disk
        )
        self.jobs: dict[Sequence, Job] = {}
        self._salts: Counter[bytes] = Counter()
        self._lasting_salts = {b""}  # whose pages outlast their jobs; an adapter has its own
        self._in_flight: list[tuple[Any, list[_Part]]] = []  # (ticket, parts) for each step
        self._unread_prefill = 0
        self._flight_began = 0.0
        self._reads = 0

    def add(self, job: Job) -> None:
        self.jobs[job.sequence] = job
        self._salts[job.sequence.salt] += 1
        if not job.sharing.private:
            self._lasting_salts.add(job.sequence.salt)
        self.scheduler.add(job.sequence)
        if job.placed:
            assert self._pictures
            job.pictures = PromptPictures(job.placed, self._pictures, not job.sharing.private)
            self._leave_room_for_runs(job)

    def _leave_room_for_runs(self, job: Job) -> None:
        """After preemption, a run has to fit in one step beside the pages of the answer so far."""
        sequence = job.sequence
        rows = max(map(len, sequence.whole_runs), default=1)
        sequence.limit = min(sequence.limit, self.cache.layout.longest(rows))
        if sequence.limit < job.prompt_length + (sequence.read_from is None):
            message = f"the KV cache has no room for a picture's {rows} tokens at once"
            self.retire(job, SettingError(f"{message}; raise cache_bytes (--cache-bytes)"))

    def retire(self, job: Job, error: BaseException | None = None) -> None:
        """Takes a job out, however it ended. Samples still in flight for it will be dropped."""
        if job.sequence not in self.jobs:
            return
        job.retired = True
        salt = job.sequence.salt
        del self.jobs[job.sequence]
        if error:
            job.sequence.cache.lose_state()
        self.scheduler.remove(job.sequence)
        self._held_up.pop(job, None)
        job.close()
        self._salts[salt] -= 1
        if not self._salts[salt]:
            del self._salts[salt]
            if job.sharing.private:  # nobody else has this salt, so its cached pages are of no use
                self.cache.forget(salt)
                self._speculator.forget(salt)
        if error:
            job.deliver(explained(error))

    @property
    def busy(self) -> bool:
        return bool(self.jobs or self._in_flight or (self.disk and self.disk.is_reading))

    @property
    def tasks(self) -> Collection[Job]:
        return self.jobs.values()

    def load(self) -> tuple[int, int]:
        return len(self.scheduler.running), len(self.scheduler.waiting)

    def close(self) -> None:
        for part in self.disk, self._pictures:
            if part:
                part.close()

    def step(self, announce: Announce) -> None:
        works = self.scheduler.schedule(settled=not self._in_flight)
        is_idle = not works and not self._in_flight
        if self._pictures and self._await_pictures():
            is_idle = False
        if is_idle and self._pictures and self._held_up:
            self._pictures.wait(_WAIT)
        elif is_idle and self.disk:
            self.disk.wait(_WAIT)
        jobs = [self.jobs[work.sequence] for work in works]
        announce(jobs)
        try:
            parts = self._prepare(jobs, works)
            if parts:
                if not self._in_flight:
                    self._flight_began = time.perf_counter()
                ticket = self._backend.submit([part.span for part in parts])
                self._in_flight.append((ticket, parts))
        except Interrupted:
            # Cancelled jobs are retired next. Any other job's work is scheduled again.
            for job, work in zip(jobs, works, strict=True):
                job.undo(work)
            return
        except Exception as error:
            for job, work in zip(jobs, works, strict=True):
                self._abandon(job, work, error)
            return
        prefill = sum(w.stop - w.start for job, w, _ in parts if w.start < job.prompt_length)
        self._unread_prefill += prefill
        if (
            not parts
            or self._unread_prefill >= _MOST_UNREAD_PREFILL
            or len(self._in_flight) >= _MOST_IN_FLIGHT
            or any(job.wants_read(work) for job, work, _ in parts)
        ):
            self._read()
        self._speculator.catch_up(len(self.scheduler.running), after_prefill=prefill > 0)

    def _await_pictures(self) -> bool:
        """Lets the jobs whose pictures are ready into the next step. Returns whether any were."""
        released = False
        for job in [self.jobs[s] for s in self.scheduler.running if s.held_up]:
            assert job.pictures
            began = self._held_up.setdefault(job, now := time.perf_counter())
            try:
                if job.pictures.are_ready(job.sequence.computed):
                    job.sequence.held_up, released = False, True
                    job.vision_seconds += now - began
                    del self._held_up[job]
            except Exception as error:
                self.retire(job, error)
        return released

    def _prepare(self, jobs: list[Job], works: list[Work]) -> list[_Part]:
        rows = sum(work.stop - work.start for work in works)
        # Each scheduled row, prefill too, counts as one token. Guesses must raise the pass's rate.
        budget = Budget(0, 0, self._speculator.costs, rows, rows)
        parts = []
        for job, work in zip(jobs, works, strict=True):
            try:
                job.begin(self._speculator)
                parts.append(_Part(job, work, job.span(work, self._backend)))
            except Exception as error:
                self._abandon(job, work, error)
        if waiting := self._add_drafts(parts, budget):
            self._speculator.guess()
            self._add_drafts(waiting, budget)
        return [part for part in parts if not part.job.retired]

    def _add_drafts(self, parts: list[_Part], budget: Budget) -> list[_Part]:
        """Returns the parts that wait for the draft model or head."""
        waiting = []
        for part in parts:
            try:
                sample, budget.span = part.span.sample, part.span
                if sample and self._add_draft(part.job, sample, budget) is ASK_AGAIN:
                    waiting.append(part)
            except Exception as error:
                self._abandon(part.job, part.work, error)
        return waiting

    def _add_draft(self, job: Job, sample: Sample, budget: Budget) -> Proposal | None:
        sequence, length = job.sequence, job.sequence.computed
        # Guesses take no page that another running sequence may need.
        others = len(self.scheduler.running) - 1
        room = self.cache.reach(sequence.cache, sequence.limit, others) - length
        if self._most_draft_rows is not None:
            budget.room = room = min(room, self._most_draft_rows)
        budget.depth = min(sequence.limit - length - 1, room)  # the last token is never a guess
        budget.left = sequence.limit - length
        budget.reach = self._context - length
        proposal = job.propose(self._speculator, budget) if budget.depth > 0 else None
        if not proposal or not proposal.draft.tokens:
            return proposal
        sample.draft = proposal.draft
        if sample.masks:
            sample.masks += proposal.masks
        self.cache.extend(sequence.cache, length + min(budget.depth, proposal.draft.guesses))
        budget.rows += len(proposal.draft.tokens)
        budget.expected += proposal.expected
        return proposal

    def _abandon(self, job: Job, work: Work, error: Exception) -> None:
        """Retires a job whose rows from this work on were never computed."""
        job.undo(work)
        self.retire(job, error)

    def _read(self) -> None:
        if not self._in_flight:
            return
        steps, self._in_flight, self._unread_prefill = self._in_flight, [], 0
        self._reads += 1
        try:
            results = self._backend.read([ticket for ticket, _ in steps])
        except Exception as error:
            # The pages of these steps have been shared already, so none can be trusted.
            failed = [self.jobs[sequence] for sequence in self.scheduler.running]
            for job in failed:
                self.retire(job, error)
            for salt in {*self._lasting_salts, *self._salts}:
                self.cache.forget(salt)
            return
        self._measure([parts for _, parts in steps], time.perf_counter() - self._flight_began)
        for (_, parts), outcomes in zip(steps, results, strict=True):
            for part, outcome in zip(parts, outcomes, strict=True):
                if not part.job.retired:
                    self._record(part, outcome)

    def _measure(self, steps: list[list[_Part]], seconds: float) -> None:
        """Learns the cost of decode-only passes. Steps that were read together give their mean."""
        if self._held_up:  # the picture encoder has had turns on the cores
            return
        sizes = set()
        for parts in steps:
            spans = [part.span for part in parts]
            if any(len(span.tokens) > 1 or not span.sample for span in spans):
                return
            sizes.add(sum(1 + len(span.draft.tokens) if span.draft else 1 for span in spans))
        if len(sizes) == 1:
            self._speculator.costs.record(sizes.pop(), seconds / len(steps))

    def _record(self, part: _Part, outcome: Outcome) -> None:
        job, work, span = part
        try:
            done = job.record(work, span, outcome, self._reads)
        except Exception as error:
            self.retire(job, error)
            return
        if done:
            self.retire(job)
