"""Runs each span as one or more passes of an exported program."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._backends.exported.program import Program, Rows
from forerun._backends.exported.samplers import Counts, SequenceSampler
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.protocol import (
    LAST_SAMPLE,
    Capabilities,
    Draft,
    HiddenStates,
    Interrupted,
    Outcome,
    Sample,
    Sampler,
    Sampling,
    Scores,
    Span,
)
from forerun._backends.sampling import BROKEN
from forerun._cache.layout import CacheLayout, GroupLayout
from forerun._errors import ModelError
from forerun._formats.handles import ModelFile


class ExportedBackend:
    """An exported program has one contiguous cache, which the engine treats as a single page.

    So it runs one sequence at a time, and can reuse only the previous sequence's prefix.
    Steps run inside `submit`, so a ticket is simply the step's outcomes.
    """

    def __init__(
        self, program: Program, notes: list[str], mapped: Sequence[ModelFile] = ()
    ) -> None:
        """`mapped` are the files that the runtime goes on reading while it runs."""
        self._mapped = mapped
        model_info = program.manifest.model_info
        self._program, self._vocab_size = program, model_info.vocab_size
        self._counts = Counts(model_info.vocab_size)
        self._chooser = _native.Chooser(choose_instruction_set())
        self._samples_itself = "logits" in program.lacks
        self._interrupted = False
        size = program.manifest.cache_bytes
        self.capabilities = Capabilities(
            name=program.runtime,
            device="cpu",
            instruction_set=None,
            threads=program.threads,
            reproducible=False,
            weight_formats=program.manifest.weight_formats,
            weight_bytes=program.file_bytes,
            notes=notes,
            cache=CacheLayout(model_info.context, (GroupLayout(None, size, 1),), size),
            most_sequences=1,
            accumulate_tokens=1,
            most_draft_rows=program.most_outputs - 1,
            lacks=program.lacks,
        )

    def new_sampler(self, sampling: Sampling, prompt: Sequence[int]) -> Sampler:
        return SequenceSampler(self._vocab_size, sampling, prompt)

    def copy_page(self, group: int, source: int, target: int) -> None:
        """With one page, there is never another to copy to."""

    def copy_state(self, source: int, target: int) -> None:
        """No exported model has a recurrent state."""

    def discard_page(self, group: int, page: int) -> None:
        """There is only one cache group, so no other group needs the page's memory."""

    def submit(self, spans: list[Span]) -> list[Outcome]:
        self._give_up_if_interrupted()
        self._require_intact()  # reading a mapped file that was cut short would crash the process
        try:
            outcomes = [self._run(span) for span in spans]
            self._require_intact()
            return outcomes
        except BaseException:
            self._counts.forget()
            raise

    def read(self, tickets: list[list[Outcome]]) -> list[list[Outcome]]:
        return tickets

    def set_interrupted(self, interrupted: bool) -> None:
        self._interrupted = interrupted
        self._program.set_interrupted(interrupted)

    def _require_intact(self) -> None:
        for file in self._mapped:
            if file.rewritten:
                raise ModelError(f"{file.path} was overwritten while in use; load it again")

    def _give_up_if_interrupted(self) -> None:
        if self._interrupted:
            raise Interrupted

    def _chain(self, start: int, tokens: list[int], wanted: int) -> list[NDArray[np.float32]]:
        """Runs known tokens, and returns the logits of the last `wanted` rows."""
        program, first, at = self._program, len(tokens) - wanted, 0
        logits: list[NDArray[np.float32]] = []
        while at < len(tokens):
            self._give_up_if_interrupted()
            stop = min(len(tokens), at + program.most_rows, max(at, first) + program.most_outputs)
            outputs = stop - max(at, first)
            rows = Rows(start + at, tokens[at:stop], _chained(stop - at), max(1, outputs))
            idle = self._counts.inputs(None, [0], None) if self._samples_itself else None
            results = program.run(rows, idle)
            logits += list(results) if outputs > 0 else []
            at = stop
        return logits

    def _run(self, span: Span) -> Outcome:
        if span.positions or span.bounds or isinstance(span.want, HiddenStates):
            raise ValueError("an exported program runs only plain text, as far as its logits")
        return self._sampled(span, span.sample) if span.sample else self._read(span)

    def _read(self, span: Span) -> Outcome:
        logits = self._chain(span.start, span.tokens, span.read_rows)
        outcome = Outcome()
        if isinstance(span.want, Scores):
            pairs, top = zip(logits, span.want.targets, strict=True), span.want.top_logprobs
            outcome.logprobs = [self._chooser.logprob(row, token, top) for row, token in pairs]
        elif logits:
            outcome.logits = np.stack(logits)
        return outcome

    def _sampled(self, span: Span, sample: Sample) -> Outcome:
        sampler, draft, program = sample.sampler, sample.draft or Draft([], []), self._program
        assert isinstance(sampler, SequenceSampler)
        chain = [sampler.output[-1] if token == LAST_SAMPLE else token for token in span.tokens]
        # The chain's last row and the draft have to share a pass.
        ahead = max(0, len(chain) + len(draft.tokens) - program.most_rows)
        self._chain(span.start, chain[:ahead], 0)
        start, chain = span.start + ahead, chain[ahead:]

        parents = _chained(len(chain)) + [len(chain) + parent for parent in draft.parents]
        rows = Rows(start, chain + draft.tokens, parents, 1 + len(draft.tokens))
        masks = None
        if sample.masks:
            masks = np.frombuffer(sample.masks, np.int32).reshape(1 + draft.guesses, -1)
        inputs = (
            self._counts.inputs(sampler, draft.depths(), masks) if self._samples_itself else None
        )
        results = program.run(rows, inputs)

        outcome, path = self._follow(sampler, draft, results, masks, sample.top_logprobs)
        if path != list(range(len(path))):
            end = start + len(chain)
            program.move([end + guess for guess in path], end)
        window = results[1 + draft.guesses :]
        tokens = window.clip(0) if self._samples_itself else window.argmax(-1)
        outcome.lookahead_tokens = tokens.tolist()
        return outcome

    def _follow(
        self,
        sampler: SequenceSampler,
        draft: Draft,
        results: NDArray[Any],
        masks: NDArray[np.int32] | None,
        top_logprobs: int | None,
    ) -> tuple[Outcome, list[int]]:
        """Samples until a token matches no guess. Also returns the accepted guesses' indexes."""
        branches = list(zip(draft.parents[: draft.guesses], draft.tokens, strict=False))
        outcome, path, node = Outcome(), list[int](), -1
        while True:
            began, result = time.perf_counter(), results[1 + node]
            token = self._choose(sampler, result, None if masks is None else masks[1 + node])
            outcome.broken, token = token == BROKEN, max(0, token)
            sampler.push(token)
            outcome.tokens.append(token)
            if top_logprobs is not None:
                outcome.logprobs.append(self._chooser.logprob(result, token, top_logprobs))
            if not self._samples_itself:
                outcome.sample_seconds += time.perf_counter() - began
            if outcome.broken or (node, token) not in branches:
                return outcome, path
            path.append(node := branches.index((node, token)))

    def _choose(
        self, sampler: SequenceSampler, result: NDArray[Any], mask: NDArray[np.int32] | None
    ) -> int:
        if self._samples_itself:
            return int(result)
        if self._program.sample:
            masks = None if mask is None else mask[None]
            return self._program.sample(result, self._counts.inputs(sampler, [0], masks))
        words = None if mask is None else mask.view(np.uint32)
        return self._chooser.choose(sampler.native, result, words)


def _chained(rows: int) -> list[int]:
    return list(range(-1, rows - 1))
