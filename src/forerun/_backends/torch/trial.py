"""Trial passes, which show whether a GPU runs a model rightly before any request depends on it."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from forerun._backends.native.reference import reference_logits
from forerun._backends.protocol import Draft, HeadRow, Logits, Outcome, Sample, Sampling, Span
from forerun._backends.torch.backend import TorchBackend
from forerun._cache.recurrence import NO_STATE
from forerun._errors import ModelError
from forerun._models.network import Network

_TOKENS = 40  # more than a page
_STEPS = 5  # of those are decoded one by one. CUDA captures the first, and replays the others
LONG_TOKENS = 264  # more rows than any packed kernel is given
_TOP_K = 4
_SAMPLING = Sampling(1.0, _TOP_K, 0.9, 0.01, 1.0, 0.0, 0.0, [], 0)
# Of a typical row's logits, relative to their spread. Rounding gives a few hundredths, and a faulty
# kernel about 1.
_TOLERANCE = 0.25
_FLOAT16_LIMIT = torch.finfo(torch.float16).max / 2  # other texts need some room above the trial's


class NotFinite(ModelError):
    """A trial's values overflowed, or nearly."""


class Trial(NamedTuple):
    prefill: NDArray[np.float32]  # the logits of all but the last few tokens
    steps: list[Outcome]  # of those few


def check_excerpt(backend: TorchBackend, network: Network) -> None:
    """Holds a small network's logits against the native backend's, in prefill and in decoding."""
    size = network.config.vocab_size
    text = _fitted([(37 * i + 11) % size for i in range(LONG_TOKENS)], backend, network)
    tokens = text[:_TOKENS]
    expected = reference_logits(network, tokens, backend.capabilities.threads)
    trial = _run(backend, tokens, size)
    decoded = np.full((len(trial.steps), size), -np.inf, np.float32)
    for row, step in zip(decoded, trial.steps, strict=True):
        for token, logprob in step.logprobs[0][1]:
            row[token] = logprob
    # A long prompt's matrices and a later chunk's attention take other kernels. The CPU would be
    # slow to read so much, so the long prompt's start vouches for its end.
    first, later = len(trial.prefill), max(1, len(text) - _TOKENS)
    whole = _logits(backend, 0, text)
    _step(backend, 0, text[:later], None)
    chunk = _logits(backend, later, text[later:])
    for stage, ours, theirs in (
        ("reading a prompt", trial.prefill, expected[:first]),
        ("decoding", decoded, expected[first:]),
        ("reading a long prompt", whole[: len(tokens)], expected),
        ("going on with a prompt", chunk, whole[later:]),
    ):
        error = _typical_error(ours, theirs)
        if not error <= _TOLERANCE:
            raise _wrong(f"in {stage}, its logits differ from the right ones by {error:.0%}")


def check_whole(backend: TorchBackend, network: Network, text: list[int], headroom: bool) -> None:
    """Runs every layer and the draft head. With `headroom`, float16 must have range to spare."""
    known = [token for token in text if token < network.config.vocab_size] or [0]
    tokens = _fitted((known * _TOKENS)[:_TOKENS], backend, network)
    _run(backend, tokens, min(_TOP_K, network.config.vocab_size), headroom)


def _fitted(tokens: list[int], backend: TorchBackend, network: Network) -> list[int]:
    """As many as the cache and the positions hold, with one guess after them."""
    cache = backend.capabilities.cache
    slots = cache.page_tokens * min(group.pages for group in cache.groups)
    return tokens[: max(2, min(slots - 2, network.config.contexts[1] - 2))]


def _tables(backend: TorchBackend, tokens: int) -> list[list[int]]:
    """Nobody holds a page yet. The last ones have the largest indexes, which might overflow."""
    cache = backend.capabilities.cache
    pages = range(cache.pages_for(tokens))
    return [[group.pages - 1 - page for page in pages] for group in cache.groups]


def _step(
    backend: TorchBackend, start: int, chain: list[int], want: Sample | Logits | None
) -> Outcome:
    tables = _tables(backend, start + len(chain) + 1)  # with room for a guess
    state = 0 if backend.capabilities.cache.states else NO_STATE
    outcome = backend.read([backend.submit([Span(tables, start, chain, want, state=state)])])[0][0]
    if outcome.broken or (outcome.logits is not None and not np.isfinite(outcome.logits).all()):
        raise NotFinite("a trial pass gave logits that are not finite")
    return outcome


def _logits(backend: TorchBackend, start: int, chain: list[int]) -> NDArray[np.float32]:
    logits = _step(backend, start, chain, Logits(len(chain))).logits
    assert logits is not None
    return logits


def _run(backend: TorchBackend, tokens: list[int], top: int, headroom: bool = False) -> Trial:
    first, sampler = max(1, len(tokens) - _STEPS), backend.new_sampler(_SAMPLING, [])
    peaks = _Peaks()
    with peaks if headroom else contextlib.nullcontext():
        prefill = _logits(backend, 0, tokens[:first])
    if peaks.largest > _FLOAT16_LIMIT:
        raise NotFinite(f"a trial pass reached {peaks.largest:g}")
    steps = [
        _step(backend, slot, [tokens[slot]], Sample(sampler, top_logprobs=top))
        for slot in range(first, len(tokens))
    ]
    for outcome in steps:
        own, likeliest = outcome.logprobs[0]
        if not likeliest or not own >= likeliest[:_TOP_K][-1][1]:
            raise _wrong("it drew a token that top_k rules out")
    if backend.capabilities.draft_head:
        tables = _tables(backend, len(tokens) + 2)
        backend.guess([HeadRow(sampler, tables, len(tokens), tokens[0], tokens[-1], -1, [])], 2)
    _step(backend, len(tokens), tokens[:1], Sample(sampler, Draft(tokens[:2], [-1, -1])))
    return Trial(prefill, steps)


def _typical_error(ours: NDArray[np.float32], theirs: NDArray[np.float32]) -> float:
    """The median over rows, since rounding may send a few of them to another expert."""
    with np.errstate(all="ignore"):
        spreads = np.maximum(theirs.std(1, np.float64), 1e-3)
        return float(np.median((ours - theirs).std(1, np.float64) / spreads))


def _wrong(how: str) -> ModelError:
    return ModelError(f"a trial pass went wrong: {how}; update PyTorch and the GPU's driver")


class _Peaks(TorchFunctionMode):
    """Watches what enters norms and projections: the residual stream and the MLPs' products."""

    def __init__(self) -> None:
        super().__init__()
        self._peaks: list[Tensor] = []

    @property
    def largest(self) -> float:
        return max(map(float, self._peaks), default=0.0)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        watched = functional.rms_norm, functional.layer_norm, functional.linear
        if func in watched and args[0].dtype == torch.float16 and args[0].numel():
            self._peaks.append(args[0].abs().amax())
        return func(*args, **kwargs or {})
