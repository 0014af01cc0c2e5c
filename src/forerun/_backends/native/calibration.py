"""4-bit weights fitted to text that the model itself writes.

The 8-bit model continues some openings, then reads its own text in one long step. That step is run
an operation at a time, so only one projection's inputs are held at once.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun import _native
from forerun._backends.native.recorder import Recorder, Value
from forerun._backends.native.weights import PackedWeights, is_exact, not_finite
from forerun._backends.protocol import Sampling, Span
from forerun._errors import ModelError
from forerun._formats.tensors import stored_bytes
from forerun._models.architecture import Activation
from forerun._models.forward import forward
from forerun._models.network import Attention, Linear, Network, Norm
from forerun._models.weight import Weight
from forerun._progress import progress_bar

CalibrationPrompts = Callable[
    [], list[list[int]]
]  # the first tokens of some texts; called only if needed

_METHOD = 2  # raise it whenever the result would change
_TEXTS = 32
_TEXT_TOKENS = 288
_PIECE_WEIGHTS = 1 << 22  # rounded in one call, so that Ctrl-C is noticed


class Calibration:
    """Does its work when the first weight is asked for."""

    def __init__(
        self,
        network: Network,
        calibration_prompts: CalibrationPrompts,
        isa: str,
        pool: _native.Pool,
        progress: bool,
        positive_scales: bool = False,
    ) -> None:
        self._network, self._calibration_prompts, self._isa = network, calibration_prompts, isa
        self._pool, self._progress, self._positive_scales = pool, progress, positive_scales
        self._packed: dict[Weight, bytearray] = {}

    @functools.cached_property
    def recipe(self) -> str:
        architecture = replace(self._network.architecture, context=0)
        inputs = repr((_METHOD, self._isa, architecture, self._calibration_prompts()))
        return hashlib.sha256(inputs.encode()).hexdigest()

    def packed(self, weight: Weight) -> bytearray:
        if weight not in self._packed:
            self._packed = self._calibrate()
        return self._packed.pop(weight)

    def _calibrate(self) -> dict[Weight, bytearray]:
        network = self._network
        weights = PackedWeights(network, "q8", self._pool, self._progress)
        spans = self._write_texts(weights)
        plan = self._plan(1, spans)  # within one step, every layer can use the same pages
        steps = 4 * len(network.layers)
        with progress_bar(
            "Fitting 4-bit weights", steps, shown=self._progress, unit="step"
        ) as done:
            fitter = _Fitter(plan, weights, spans, self._pool, done, self._positive_scales)
            forward(fitter, network)
        return fitter.packed

    def _plan(self, layers: int, spans: list[Span]) -> _native.Plan:
        a, pages = self._network.architecture, sum(len(span.pages) for span in spans)
        cache = _native.KvCache(layers, a.kv_heads, a.head_dim, pages)
        return _native.Plan(self._isa, self._pool, cache)

    def _write_texts(self, weights: PackedWeights) -> list[Span]:
        """Each text as one span."""
        a = self._network.architecture
        length = min(_TEXT_TOKENS, a.learned_positions or _TEXT_TOKENS)
        pages = -(-length // _native.PAGE_TOKENS)
        known = [
            [token for token in ids if token < a.vocab_size] for ids in self._calibration_prompts()
        ]
        starts = [ids[: length // 2] for ids in known if ids] or [[0]]
        texts = [
            Span(list(range(i * pages, (i + 1) * pages)), 0, starts[i % len(starts)][:])
            for i in range(_TEXTS)
        ]
        plan = self._plan(a.layers, texts)
        plan.finish(forward(Recorder(plan, weights), self._network).tensor)
        # Warm enough to wander: varied text covers more than fluent text does.
        samplers = [
            _native.Sampler(a.vocab_size, Sampling(1.0, 0, 0.98, 0, 1, 0.1, 0, [], seed), [])
            for seed in range(_TEXTS)
        ]
        with progress_bar(
            "Writing sample text", length - 1, shown=self._progress, unit="step"
        ) as done:
            for position in range(length - 1):
                spans = [
                    Span(text.pages, position, [text.tokens[position]], sampler)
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
    """Before recording a projection, it runs the plan that far and fits the weights there."""

    def __init__(
        self,
        plan: _native.Plan,
        weights: PackedWeights,
        spans: list[Span],
        pool: _native.Pool,
        done: Callable[[int], object],
        positive_scales: bool,
    ) -> None:
        super().__init__(plan, weights)
        self._spans, self._pool, self._done = spans, pool, done
        self._positive_scales = positive_scales
        self.packed: dict[Weight, bytearray] = {}

    def project(self, x: Value, norm: Norm, linears: Sequence[Linear]) -> Sequence[Value]:
        self._fit(x, norm, linears)
        return super().project(x, norm, linears)

    def attend(self, queries: Value, keys: Value, values: Value, attention: Attention) -> Value:
        return super().attend(queries, keys, values, replace(attention, layer=0))

    def expand(
        self, x: Value, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        self._fit(x, norm, [gate, up] if gate else [up])
        return super().expand(x, norm, gate, up, activation)

    def add(
        self, residual: Value, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        self._fit(x, None, [linear])
        return super().add(residual, x, linear, norm, scale)

    def outputs(self, x: Value) -> Value:
        return x

    def head(self, x: Value, norm: Norm, linear: Linear, scale: float, cap: float | None) -> Value:
        return x

    def _fit(self, x: Value, norm: Norm | None, linears: Sequence[Linear]) -> None:
        try:
            quantizer = _native.GptqQuantizer(
                self._plan,
                self._spans,
                x.tensor,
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
            self._pool, bytes(blocks), _native.Source.Q4_0, rows, quantizer.columns, q4, out
        ):
            raise not_finite(weight)
        return out
