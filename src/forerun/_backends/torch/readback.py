"""The results that the host needs from a pass. They are queued at once, and downloaded later."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun._backends.protocol import (
    Draft,
    HiddenStates,
    Logits,
    Outcome,
    RawLogprob,
    Sample,
    Scores,
    Span,
)
from forerun._backends.sampling import BROKEN
from forerun._backends.torch.device import Device
from forerun._backends.torch.runner import Results
from forerun._backends.torch.slots import sampler_of


class Readback:
    """All `tensors` have 4-byte elements, so that many steps can be downloaded as one array."""

    def __init__(self, device: Device, spans: Sequence[Span], results: Results) -> None:
        self._device, self._spans, self._began = device, spans, results.sampling_began
        self._samples = results.samples is not None
        self.tensors = [] if results.samples is None else [results.samples]
        for line, span in enumerate(spans):
            want, outputs = span.want, results.outputs[line]
            if isinstance(want, Sample) and results.samples is not None:
                self._add_sample(want, outputs, results.samples[line, 0])
            elif isinstance(want, Scores):
                targets = device.upload(np.array(want.targets, np.int64))
                self._add_logprobs(outputs, targets, want.top_logprobs)
            elif isinstance(want, HiddenStates) and want.pooled:
                self.tensors.append(outputs[: want.rows].mean(0, keepdim=True))
            elif want:
                self.tensors.append(outputs[: span.read_rows])
        self._ended = device.mark() if self._samples else None

    def outcomes(self, arrays: Iterator[NDArray[Any]]) -> Iterator[Outcome]:
        """Reads `tensors`, once downloaded, from `arrays`, and brings the samplers up to date."""
        samples, seconds = [], 0.0
        if self._samples:
            samples = next(arrays).tolist()
            sharing = sum(span.sample is not None for span in self._spans)
            seconds = self._device.seconds(self._began, self._ended) / sharing
        for line, span in enumerate(self._spans):
            outcome, want = Outcome(), span.want
            if isinstance(want, Sample) and (sampler := sampler_of(span)):
                tokens, kept = samples[line]
                path = [row for row, on_path in enumerate(kept) if on_path]
                outcome.tokens = [max(0, tokens[row]) for row in path]
                outcome.broken, outcome.sample_seconds = tokens[path[-1]] == BROKEN, seconds
                sampler.output += outcome.tokens
                sampler.unread -= 1
                if want.top_logprobs is not None:
                    outcome.logprobs = _logprobs(next(arrays)[path], next(arrays)[path])
                if want.draft and want.draft.lookahead_rows:
                    outcome.lookahead_tokens = next(arrays).tolist()
            elif isinstance(want, Scores):
                ids, logprobs = next(arrays), next(arrays)
                outcome.logprobs, outcome.broken = _logprobs(ids, logprobs), _overflowed(logprobs)
            elif isinstance(want, Logits):
                outcome.logits = next(arrays)
                outcome.broken = _overflowed(outcome.logits)
            elif want:
                outcome.hidden_states = next(arrays)
                outcome.broken = _overflowed(outcome.hidden_states)
            yield outcome

    def _add_sample(self, want: Sample, logits: Tensor, tokens: Tensor) -> None:
        draft = want.draft or Draft([], [])
        sampled = 1 + draft.guesses
        if want.top_logprobs is not None:
            self._add_logprobs(logits, tokens[:sampled].clamp(min=0).long(), want.top_logprobs)
        if draft.lookahead_rows:
            self.tensors.append(logits[sampled : sampled + draft.lookahead_rows].argmax(-1).int())

    def _add_logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> None:
        logprobs = logits[: len(tokens)].log_softmax(-1)
        ids = tokens[:, None]
        if top:
            ids = torch.cat([ids, logprobs.topk(top, -1).indices], 1)
        self.tensors += [ids.int(), logprobs.gather(1, ids)]


def download_together(device: Device, tensors: Sequence[Tensor]) -> Iterator[NDArray[Any]]:
    """One transfer, however many tensors."""
    if not tensors:
        return
    words = device.download(torch.cat([tensor.flatten().view(torch.int32) for tensor in tensors]))
    start = 0
    for tensor in tensors:
        part, start = words[start : start + tensor.numel()], start + tensor.numel()
        yield part.view(np.float32 if tensor.is_floating_point() else np.int32).reshape(
            tensor.shape
        )


def _overflowed(values: NDArray[np.float32]) -> bool:
    return not values.max(initial=0) < np.inf  # also true for NaN


def _logprobs(ids: NDArray[np.int32], values: NDArray[np.float32]) -> list[RawLogprob]:
    """Each row has its own token, then the likeliest tokens. Ties are ordered by id."""
    entries = []
    for row_ids, row in zip(ids.tolist(), values.tolist(), strict=True):
        top = [pair for pair in zip(row_ids[1:], row[1:], strict=True) if pair[1] > -np.inf]
        entries.append((row[0], sorted(top, key=lambda pair: (-pair[1], pair[0]))))
    return entries
