"""What the engine is asked to do. A job makes its span of a step, and takes the outcome."""

import hashlib
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from forerun._backends.protocol import (
    LAST_SAMPLE,
    Backend,
    HiddenStates,
    Logits,
    Outcome,
    Sample,
    Sampler,
    Sampling,
    Scores,
    Span,
)
from forerun._cache.prompt import SharedPrompt
from forerun._engine.output import OutputProcessor
from forerun._engine.pictures import PromptPictures
from forerun._engine.task import Task
from forerun._errors import ModelError
from forerun._scheduler import Sequence, Work
from forerun._settings.generation import GenerationSettings
from forerun._speculate.constrained import ConstrainedDrafter
from forerun._speculate.protocol import ASK_AGAIN, Budget, Drafter, Proposal
from forerun._speculate.speculator import Speculator


class Job(Task, ABC):
    """One sequence's work."""

    def __init__(
        self, prompt: SharedPrompt, sequence: Sequence, deliver: Callable[[Any], None]
    ) -> None:
        super().__init__(deliver)
        self.sequence, self.sharing, self.placed = sequence, prompt.sharing, prompt.pictures
        self.prompt_length = len(sequence.tokens)
        self.pictures: PromptPictures | None = None  # the loop sets it, if there are any
        self.vision_seconds = 0.0  # for which it has waited for them
        # As the model reads them. The sequence has keys in place of a picture's tokens.
        self._tokens = prompt.tokens[:] if prompt.pictures else sequence.tokens

    @abstractmethod
    def span(self, work: Work, backend: Backend) -> Span: ...

    @abstractmethod
    def wants_read(self, work: Work) -> bool:
        """Whether the step just submitted has to be read before another is."""

    @abstractmethod
    def record(self, work: Work, span: Span, outcome: Outcome, read_number: int) -> bool:
        """Takes an outcome, and returns whether the job is done."""

    def begin(self, speculator: Speculator) -> None:
        """Called before each of its spans is made."""

    def propose(self, speculator: Speculator, budget: Budget) -> Proposal | None:
        return None

    def undo(self, work: Work) -> None:
        """Takes back work that was scheduled but not run."""
        self.sequence.computed = work.start
        self.sequence.pending -= work.samples
        self.sequence.cache.lose_state()

    def _span(self, start: int, tokens: list[int], sample: Sample | None = None) -> Span:
        own = self.sequence.cache
        span = Span(own.tables, start, tokens, sample, state=own.state.slot)
        span.adapter = self.sharing.adapter
        if self.pictures:
            self.pictures.fill(span)
        return span

    def close(self) -> None:
        """Releases the job's resources."""
        if self.pictures:
            self.pictures.close()


class ReadingJob(Job):
    """Reads a text, and takes what its rows from `first_row` on give, a chunk at a time."""

    def __init__(self, text: SharedPrompt, first_row: int, deliver: Callable[[Any], None]) -> None:
        super().__init__(text, Sequence.of(text, len(text.tokens), read_from=first_row), deliver)

    @abstractmethod
    def _want(self, start: int, stop: int) -> Scores | Logits | HiddenStates: ...

    @abstractmethod
    def _take(self, outcome: Outcome, is_last: bool) -> None: ...

    def span(self, work: Work, backend: Backend) -> Span:
        span = self._span(work.start, self._tokens[work.start : work.stop])
        if (start := max(work.start, self.sequence.read_from or 0)) < work.stop:
            span.want = self._want(start, work.stop)
        return span

    def wants_read(self, work: Work) -> bool:
        return True

    def record(self, work: Work, span: Span, outcome: Outcome, read_number: int) -> bool:
        if outcome.broken:
            raise ModelError(outcome.why_broken)
        is_last = work.stop == len(self.sequence.tokens)
        if span.want:
            self.sequence.read_from = work.stop  # so a recomputed row is not taken twice
            self._take(outcome, is_last)
        return is_last


class Scoring(ReadingJob):
    """Delivers outcomes for a text's rows from `first_row` on.

    They hold the targets' logprobs or, if there are no targets, the logits.
    """

    def __init__(
        self,
        text: SharedPrompt,
        first_row: int,
        targets: list[int],
        top_logprobs: int,
        deliver: Callable[[Any], None],
    ) -> None:
        super().__init__(text, first_row, deliver)
        self._targets, self._top_logprobs = targets, top_logprobs
        self._first = first_row

    def _want(self, start: int, stop: int) -> Scores | Logits:
        targets = self._targets[start - self._first : stop - self._first]
        return Scores(targets, self._top_logprobs) if targets else Logits(stop - start)

    def _take(self, outcome: Outcome, is_last: bool) -> None:
        self.deliver(outcome)


class Generation(Job):
    """Delivers chunks of an answer."""

    def __init__(
        self,
        prompt: SharedPrompt,
        limit: int,
        turn_starts: list[int],
        settings: GenerationSettings,
        sampling: Sampling,
        output: OutputProcessor,
    ) -> None:
        sequence = Sequence.of(prompt, limit, turn_starts=turn_starts)
        super().__init__(prompt, sequence, output.deliver)
        self._prompt: SharedPrompt | None = prompt  # until the drafter is made
        self._settings, self._sampling, self._output = settings, sampling, output
        self._sampler: Sampler | None = None
        self._drafter: Drafter | None = None
        self._proposal: Proposal | None = None
        self._last_read = -1
        self._draft_reads: int | None = None

    def begin(self, speculator: Speculator) -> None:
        """The drafter is made at once, so that the prompt is indexed while it is read."""
        prompt, self._prompt = self._prompt, None
        if prompt and self.sequence.limit > self.prompt_length + 2:  # else nothing can be guessed
            self._drafter = speculator.drafter(self._settings, self._sampling, prompt)
            if self._drafter and (parser := self._output.parser).constraint:
                self._drafter = ConstrainedDrafter(self._drafter, lambda: parser.constraint)

    def span(self, work: Work, backend: Backend) -> Span:
        sequence, self._proposal = self.sequence, None
        waits = sequence.cache.disk_seconds, self.vision_seconds
        self._output.clock.start(sequence.reused or 0, *waits)
        if work.start < self.prompt_length == len(sequence.tokens):
            self._output.prefilled(work.start)
        tokens = self._tokens[work.start : work.stop] or [LAST_SAMPLE]
        if not work.samples:
            return self._span(work.start, tokens)
        if self._sampler is None:
            self._sampler = backend.new_sampler(self._sampling, self._tokens)
        sample = Sample(self._sampler, top_logprobs=self._settings.logprobs)
        if constraint := self._output.parser.constraint:
            began = time.perf_counter()
            sample.masks = constraint.mask()
            self._output.clock.sample_seconds += time.perf_counter() - began
        return self._span(work.start, tokens, sample)

    def propose(self, speculator: Speculator, budget: Budget) -> Proposal | None:
        sequence = self.sequence
        # Drafting needs the last token on the host. It should not delay the first token either.
        if sequence.pending > 1 or len(sequence.tokens) == self.prompt_length:
            return None
        if not self._drafter:
            return None
        if self._draft_reads is not None:
            self._output.clock.device_syncs += speculator.reads - self._draft_reads
        self._draft_reads = speculator.reads
        proposal = self._drafter.propose(self._tokens, budget)
        if proposal is ASK_AGAIN:
            return proposal
        if proposal and len(proposal.draft.tokens) <= budget.room:
            self._proposal = proposal
        return self._proposal

    def wants_read(self, work: Work) -> bool:
        sequence = self.sequence
        return work.samples and (
            self._proposal is not None
            or self._output.parser.constraint is not None  # the next mask depends on this token
            or self._settings.speculate not in ("auto", "off")
            or sequence.pending >= self._output.missing
            or sequence.length >= sequence.limit
        )

    def record(self, work: Work, span: Span, outcome: Outcome, read_number: int) -> bool:
        if not work.samples:
            return False
        if outcome.broken:
            raise ModelError(outcome.why_broken)
        sequence, clock = self.sequence, self._output.clock
        sequence.pending -= 1
        sequence.computed += len(outcome.tokens) - 1
        clock.count_pass(span.draft.guesses if span.draft else 0, outcome.sample_seconds)
        clock.device_syncs += read_number != self._last_read
        self._last_read = read_number
        if self._drafter and self._proposal:
            self._drafter.observe(outcome)
        for i, token in enumerate(outcome.tokens):
            sequence.tokens.append(token)
            if self.pictures:
                self._tokens.append(token)
            logprob = outcome.logprobs[i] if outcome.logprobs else None
            guessed, full = i < len(outcome.tokens) - 1, len(sequence.tokens) >= sequence.limit
            if self._output.add(token, logprob, guessed, full):
                return True
        return False

    def close(self) -> None:
        super().close()
        drafter, self._drafter, self._sampler = self._drafter, None, None
        if drafter:
            drafter.close()


def fresh_seed() -> int:
    return secrets.randbelow(2**53)  # exact even where JSON numbers are read as doubles


def sampling_for(settings: GenerationSettings, seed: int, sample: int, vocab_size: int) -> Sampling:
    key = (seed % 2**64).to_bytes(8, "little") + sample.to_bytes(8, "little")
    return Sampling(
        temperature=settings.temperature,
        top_k=min(settings.top_k, vocab_size),
        top_p=settings.top_p,
        min_p=settings.min_p,
        repetition_penalty=settings.repetition_penalty,
        frequency_penalty=settings.frequency_penalty,
        presence_penalty=settings.presence_penalty,
        logit_bias=list((settings.logit_bias or {}).items()),
        noise_seed=int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little"),
    )
