"""4-bit weights fitted to text that the model itself writes.

The 8-bit model continues some prompts, and then reads its own text in one long step. That step is
run one operation at a time, so that only one projection's inputs are held at once.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from forerun import _native
from forerun._backends.native.packing import is_exact, not_finite
from forerun._backends.native.plans import new_caches, page_bytes, record_forward
from forerun._backends.native.recorder import Recorder
from forerun._backends.native.steps import Value
from forerun._backends.native.weights import (
    PackedWeights,
    choose_formats,
    is_fitted,
    packed_size,
    weight_bytes,
)
from forerun._backends.protocol import Sample, Sampling, Span
from forerun._errors import ModelError
from forerun._formats.tensors import stored_bytes
from forerun._machine import release_freed_memory
from forerun._models.caches import CacheGroup
from forerun._models.forward import forward
from forerun._models.network import Network
from forerun._models.ops import Activation, AttentionParams, Linear, Norm
from forerun._models.weight import Weight
from forerun._progress import progress_bar

# Returns the calibration prompts as token ids. It is called only if they are needed.
CalibrationPrompts = Callable[[], list[list[int]]]

_BLOCKS = ("attention", "mlp")
_METHOD = 2  # the method's version: raise it whenever the result would change
_TEXTS = 32
_TEXT_TOKENS = 288
_PIECE_WEIGHTS = 1 << 22  # the most weights rounded in one call, so that Ctrl-C is noticed


class CalibrationMemory(NamedTuple):
    held: int  # bytes that have to stay in memory
    total: int  # with the 8-bit weights, which are read again and again if they do not fit


def calibration_memory(network: Network) -> CalibrationMemory | None:
    """An estimate of the most that calibrating takes at once; None if no weight needs it."""
    formats = choose_formats(network, "q4")
    fitted = [weight for weight, format in formats.items() if is_fitted(weight, format)]
    if not fitted:
        return None
    pages, groups = _TEXTS * -(-_TEXT_TOKENS // _native.PAGE_TOKENS), network.cache_groups
    writing = pages * sum(page_bytes(groups))
    widest = max(weight.shape[1] for weight in fitted)
    # For each token: the residual, attention's values and their normed copies, and the widest
    # input with its 8-bit copy. Then that input's Gram matrix, and the results so far.
    floats = _TEXTS * _TEXT_TOKENS * (6 * network.config.hidden_size + 3 * widest // 2) + widest**2
    fitting = 4 * floats + pages * sum(page_bytes([g._replace(layers=1) for g in groups]))
    fitting += sum(packed_size(weight, _native.Format.q4) for weight in fitted)
    held = max(writing, fitting)
    return CalibrationMemory(held, held + weight_bytes(network, "q8"))


def calibration_recipe(network: Network, prompts: CalibrationPrompts, isa: str) -> str:
    """Whatever decides the result, apart from the weights."""
    network.require_blocks(_BLOCKS, 'quant="q4"', 'use quant="q8", or a quantised GGUF file')
    arithmetic = network.config.embedding_scale, network.layers, network.final_norm
    logits = network.config.logit_scale, network.config.logit_cap
    inputs = repr((_METHOD, isa, arithmetic, logits, prompts()))
    return hashlib.sha256(inputs.encode()).hexdigest()


class Calibration:
    """Calibrates all the weights when the first one is asked for."""

    def __init__(
        self,
        network: Network,
        prompts: CalibrationPrompts,
        isa: str,
        team: _native.Team,
        progress: bool,
        positive_scales: bool = False,
    ) -> None:
        self._network, self._prompts, self._isa = network, prompts, isa
        self._team, self._progress, self._positive_scales = team, progress, positive_scales
        self._packed: dict[Weight, bytearray] = {}

    @functools.cached_property
    def recipe(self) -> str:
        return calibration_recipe(self._network, self._prompts, self._isa)

    def packed(self, weight: Weight) -> bytearray:
        if weight not in self._packed:
            self._packed = self._calibrate()
        return self._packed.pop(weight)

    def _calibrate(self) -> dict[Weight, bytearray]:
        network = self._network
        weights = PackedWeights(network, "q8", self._team, self._progress)
        spans = self._write_texts(weights)
        # Within one step, all the layers of a group can use the same pages.
        plan = self._plan([group._replace(layers=1) for group in network.cache_groups], spans)
        with progress_bar(
            "Fitting 4-bit weights", len(network.stacks), shown=self._progress, unit="step"
        ) as done:
            fitter = _Fitter(plan, weights, spans, self._team, done, self._positive_scales)
            forward(fitter, network)
            fitter.finish()
        return fitter.packed

    def _plan(self, groups: Sequence[CacheGroup], spans: list[Span]) -> _native.Plan:
        pages = sum(len(span.tables[0]) for span in spans)
        return _native.Plan(self._isa, self._team, new_caches(groups, [pages] * len(groups)))

    def _write_texts(self, weights: PackedWeights) -> list[Span]:
        """Has the 8-bit model continue the prompts, and returns each text as one span."""
        network, config = self._network, self._network.config
        length = min(_TEXT_TOKENS, config.max_positions) if network.positions else _TEXT_TOKENS
        pages, groups = -(-length // _native.PAGE_TOKENS), network.cache_groups
        known = [[token for token in ids if token < config.vocab_size] for ids in self._prompts()]
        starts = [ids[: length // 2] for ids in known if ids] or [[0]]
        tables = [[list(range(i * pages, (i + 1) * pages))] * len(groups) for i in range(_TEXTS)]
        texts = [Span(tables[i], 0, starts[i % len(starts)][:]) for i in range(_TEXTS)]
        plan = self._plan(groups, texts)
        record_forward(plan, network, weights)
        # A high temperature, since varied text covers more activations than fluent text does.
        samplers = [
            _native.Sampler(config.vocab_size, Sampling(1.0, 0, 0.98, 0, 1, 0.1, 0, [], seed), [])
            for seed in range(_TEXTS)
        ]
        with progress_bar(
            "Writing sample text", length - 1, shown=self._progress, unit="step"
        ) as done:
            for position in range(length - 1):
                spans = [
                    Span(text.tables, position, [text.tokens[position]], Sample(sampler))
                    for text, sampler in zip(texts, samplers, strict=True)
                ]
                for text, outcome in zip(texts, plan.run(spans) or [], strict=True):
                    if outcome.broken:
                        raise ModelError(
                            "the model gives no finite logits; its weights are damaged"
                        )
                    if len(text.tokens) == position + 1:
                        text.tokens += outcome.tokens
                done(1)
        return texts


class _Fitter(Recorder):
    """Before each projection joins the plan, runs the plan that far and fits that matrix."""

    def __init__(
        self,
        plan: _native.Plan,
        weights: PackedWeights,
        spans: list[Span],
        team: _native.Team,
        done: Callable[[int], object],
        positive_scales: bool,
    ) -> None:
        super().__init__(plan, weights)
        self._spans, self._team, self._done = spans, team, done
        self._positive_scales = positive_scales
        self.packed: dict[Weight, bytearray] = {}

    def project(
        self, x: Value, norm: Norm | None, linears: Sequence[Linear], scale: float = 1.0
    ) -> Sequence[Value]:
        self._fit_here(x, norm, linears)
        return super().project(x, norm, linears, scale)

    def attend(
        self,
        queries: Value,
        keys: Value | None,
        values: Value | None,
        params: AttentionParams,
        selection: Value | None = None,
    ) -> Value:
        params = params._replace(cache=params.cache._replace(layer=0))
        return super().attend(queries, keys, values, params, selection)

    def ffn_up(
        self, x: Value, norm: Norm | None, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        self._fit_here(x, norm, [gate, up] if gate else [up])
        return super().ffn_up(x, norm, gate, up, activation)

    def linear_residual(
        self, residual: Value | None, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        self._fit_here(x, None, [linear])
        return super().linear_residual(residual, x, linear, norm, scale)

    def select_rows(self, x: Value) -> Value:
        return x

    def _fit_here(self, x: Value, norm: Norm | None, linears: Sequence[Linear]) -> None:
        self._record(lambda: self._fit(x, norm, linears), [x], [])

    def _fit(self, x: Value, norm: Norm | None, linears: Sequence[Linear]) -> None:
        try:
            quantizer = _native.GptqQuantizer(
                self._plan,
                self._spans,
                x.buffer,
                self._norm(norm) if norm else None,
                self._positive_scales,
            )
        except ValueError as error:
            raise ModelError(
                f"cannot fit {linears[0].weight.name}: {error}; use quant q8"
            ) from None
        for linear in linears:
            if self._positive_scales or not is_exact(linear.weight, _native.Format.q4):
                self.packed[linear.weight] = self._round(quantizer, linear.weight)
        del quantizer
        release_freed_memory()  # glibc would not reuse a fit's aligned buffers
        self._done(1)

    def _round(self, quantizer: _native.GptqQuantizer, weight: Weight) -> bytearray:
        import numpy as np

        (rows, columns), q4 = weight.shape, _native.Format.q4
        step, blocks = max(1, _PIECE_WEIGHTS // columns), bytearray()
        for start in range(0, rows, step):
            floats = weight.floats(start, min(rows, start + step))
            floats = np.pad(floats, [(0, 0), (0, quantizer.columns - columns)])
            piece = bytearray(stored_bytes("Q4_0", floats.size))
            quantizer.round(floats.reshape(-1), piece)
            blocks += piece
        out = bytearray(_native.packed_bytes(q4, rows, columns))
        if not _native.pack(
            self._team, bytes(blocks), _native.Source.Q4_0, rows, quantizer.columns, q4, out
        ):
            raise not_finite(weight)
        return out
