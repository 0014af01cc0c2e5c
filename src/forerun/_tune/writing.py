"""Has the engine write many texts at once, and keeps each token's hidden state."""

import contextlib
import queue
import random
from collections.abc import Callable, Set
from typing import Any

import numpy as np

from forerun._api.runtime import Runtime
from forerun._backends.protocol import Backend, Outcome, Sample, Sampler, Sampling, Span
from forerun._cache.prompt import SharedPrompt
from forerun._engine.jobs import Job, sampling_for
from forerun._errors import ModelError
from forerun._scheduler import Sequence, Work
from forerun._settings.generation import GenerationSettings
from forerun._tune.corpus import LARGEST_HALF, TOP, Records, record_type
from forerun._tune.openings import Openings

_START = GenerationSettings(temperature=1.0, top_k=0, top_p=0.98)
_ANSWER = GenerationSettings(temperature=0.8, top_k=0, top_p=0.95)
_START_TOKENS = 40
_ANSWER_TOKENS = (128, 128, 160, 192, 384)  # many short texts teach more than a few long ones
_HELD_OUT = 20  # one text in so many


class _Writing(Job):
    """Delivers itself when it ends. Other threads may read the first `count` records meanwhile."""

    def __init__(
        self,
        prompt: SharedPrompt,
        records: Records,
        sampling: Sampling,
        end_tokens: Set[int],
        deliver: Callable[[Any], None],
    ) -> None:
        super().__init__(prompt, Sequence.of(prompt, len(prompt.tokens) + len(records)), deliver)
        self.records, self.count, self.ended = records, 0, False
        self._sampling, self._end_tokens = sampling, end_tokens
        self._sampler: Sampler | None = None

    def span(self, work: Work, backend: Backend) -> Span:
        tokens = self.sequence.tokens
        sample = None
        if work.samples:
            self._sampler = self._sampler or backend.new_sampler(self._sampling, tokens)
            sample = Sample(self._sampler, top_logprobs=TOP, hidden_states=True)
        return self._span(work.start, tokens[work.start : work.stop], sample)

    def wants_read(self, work: Work) -> bool:
        return True

    def record(self, work: Work, span: Span, outcome: Outcome, read_number: int) -> bool:
        if not work.samples:
            return False
        assert outcome.hidden_states is not None
        if outcome.broken:
            raise ModelError(
                "the model gave no finite logit; its weights may be damaged, so download or "
                "convert it again"
            )
        sequence, token, top = self.sequence, outcome.tokens[0], outcome.logprobs[0][1]
        record = self.records[self.count]
        record["token"], record["previous"] = token, sequence.tokens[-1]
        record["top"][: len(top)], record["logprobs"][: len(top)] = zip(*top, strict=True)
        record["state"] = outcome.hidden_states[0].clip(-LARGEST_HALF, LARGEST_HALF)
        self.count += 1
        sequence.pending -= 1
        sequence.tokens.append(token)
        self.ended = token in self._end_tokens
        if done := self.ended or self.count == len(self.records):
            self.deliver(self)
        return done

    def close(self) -> None:
        self._sampler = None


class Writer:
    """Keeps the engine's batch full from `collect` until `stop`. For one thread."""

    def __init__(self, runtime: Runtime, hidden_size: int, seed: int) -> None:
        self._runtime, self._type = runtime, record_type(hidden_size)
        self._rng = random.Random(seed)
        self._openings = Openings(runtime.vocabulary, runtime.room.tokens * 3 // 4, self._rng)
        self._inbox: queue.SimpleQueue[_Writing | Exception] = queue.SimpleQueue()
        self._jobs: dict[_Writing, int | None] = {}  # for a start, its number among the openings
        self._texts: list[Records] = []
        self._begun = 0  # texts
        self._finished = 0  # tokens

    @property
    def tokens(self) -> int:
        """All that it has written, in unfinished texts too."""
        return self._finished + sum(job.count for job in self._jobs)

    def collect(self, patience: float) -> None:
        """Waits at most so many seconds for a job to end."""
        while len(self._jobs) < self._runtime.options.most_sequences:
            number, prompt = self._openings.start()
            self._submit(prompt, _START_TOKENS, _START, self._begun % _HELD_OUT == 1, number)
            self._begun += 1
        with contextlib.suppress(queue.Empty):
            job = self._inbox.get(timeout=patience)
            if isinstance(job, Exception):
                raise job
            if job in self._jobs and (start := self._keep(job)) is not None:
                self._answer(job, start)

    def stop(self) -> None:
        """Unfinished texts are kept as far as they have come."""
        for job in list(self._jobs):
            self._runtime.engine.cancel(job)
            self._keep(job)

    def take(self) -> Records:
        """The texts that have ended since the last call."""
        texts, self._texts = self._texts, []
        return np.concatenate([np.empty(0, self._type), *texts], dtype=self._type)

    def _keep(self, job: _Writing) -> int | None:
        start, records = self._jobs.pop(job), job.records[: job.count].copy()
        records["continued"][:-1] = True
        self._texts.append(records)
        self._finished += len(records)
        return start

    def _answer(self, job: _Writing, start: int) -> None:
        written = job.records["token"][: job.count - job.ended].tolist()
        if prompt := self._openings.answer(start, written, job.ended):
            length = self._rng.choice(_ANSWER_TOKENS)
            self._submit(prompt, length, _ANSWER, job.records["held_out"][0], None)

    def _submit(
        self,
        prompt: list[int],
        length: int,
        settings: GenerationSettings,
        held_out: bool,
        start: int | None,
    ) -> None:
        runtime = self._runtime
        records = np.zeros(min(length, runtime.room.tokens - len(prompt)), self._type)
        records["held_out"], records["logprobs"] = held_out, -np.inf
        sampling = sampling_for(settings, self._rng.getrandbits(64), 0, runtime.info.vocabulary)
        sampling.logit_bias.extend((token, -100.0) for token in runtime.suppressed)
        shared = runtime.shared(runtime.prompt_ids(prompt))
        job = _Writing(shared, records, sampling, runtime.end_tokens, self._inbox.put)
        self._jobs[job] = start
        runtime.engine.submit([job])
