"""Records the forward pass, once, as a plan that C++ replays."""

import array
from collections.abc import Callable, Iterable, Sequence

from forerun import _native
from forerun._backends.native.steps import Steps, Value
from forerun._backends.native.weights import MappedWeights
from forerun._models.adapter import Adapter, LowRank
from forerun._models.ops import (
    Activation,
    AttentionParams,
    ConvolutionParams,
    DeltaRuleParams,
    ExpertsParams,
    IndexerParams,
    Linear,
    NgramParams,
    Norm,
)
from forerun._models.rope import Rope
from forerun._models.weight import Weight
from forerun._native import RowSet


class Recorder(Steps):
    """The operations of `EncoderOps`. Each is added to the plan when the recording is finished."""

    def __init__(
        self, plan: _native.Plan, weights: MappedWeights, adapters: Sequence[Adapter] = ()
    ) -> None:
        super().__init__(plan)
        self._weights, self._adapters = weights, adapters
        self._rotaries: dict[tuple[Rope, int], _native.Rotary] = {}
        self.shared: dict[str, Value] = {}

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Value:
        out, matrix = Value(table.shape[1], RowSet.all), self._weights.matrix
        places = matrix(positions) if positions else None
        terms = self._terms(adapter.embedding for adapter in self._adapters)

        def emit() -> None:
            self._plan.embed(matrix(table), scale, places, out.buffer, adapters=terms)

        self._record(emit, [], [out])
        return out

    def look_up(self, table: Weight, scale: float) -> Value:
        out, rows = Value(table.shape[1], RowSet.all), self._weights.table(table)
        self._record(lambda: self._plan.look_up(rows, scale, out.buffer), [], [out])
        return out

    def look_up_ngrams(self, table: Weight, params: NgramParams) -> Value:
        out = Value(table.shape[1] * len(params.hashing.sizes), RowSet.all)
        parts = self._weights.table(table), params.state.offset, *params.hashing, params.boundary
        self._record(lambda: self._plan.look_up_ngrams(*parts, out.buffer), [], [out])
        return out

    def project(
        self, x: Value, norm: Norm | None, linears: Sequence[Linear], scale: float = 1.0
    ) -> Sequence[Value]:
        return self._project(x, norm, linears, scale)

    def attend(
        self,
        queries: Value,
        keys: Value | None,
        values: Value | None,
        params: AttentionParams,
        selection: Value | None = None,
    ) -> Value:
        out, turned = _like(queries), _like(queries)
        updates, value_norm = [(turned, queries)], None
        if keys:
            updates.append((_like(keys), keys))
            keys = updates[-1][0]
        if values and params.value_epsilon:
            ones = (
                memoryview(array.array("f", [1.0] * params.cache.spec.head_dim)).cast("B").cast("f")
            )
            value_norm = _native.Norm(ones, None, params.value_epsilon, False)
            updates.append((_like(values), values))
            values = updates[-1][0]

        def emit() -> None:
            self._plan.attend(
                turned.buffer,
                _buffer(keys),
                _buffer(values),
                out.buffer,
                params.cache.group,
                params.cache.layer,
                self._rotary(params.rope),
                params.scale,
                params.cap or 0.0,
                self._optional_norm(params.query_norm),
                self._optional_norm(params.key_norm),
                value_norm,
                self._vector(params.sinks),
                params.temperature or (0.0, 1),
                _buffer(selection),
                params.block_size,
                -1 if params.ahead is None else params.ahead,
            )

        self._record(emit, [None if value_norm else values, selection], [out], updates)
        return out

    def select_blocks(self, queries: Value, keys: Value, params: IndexerParams) -> Value:
        out, turned_queries, turned_keys = (
            Value(params.blocks, queries.rows),
            _like(queries),
            _like(keys),
        )

        def emit() -> None:
            self._plan.select_blocks(
                turned_queries.buffer,
                turned_keys.buffer,
                out.buffer,
                params.cache.group,
                params.cache.layer,
                self._rotary(params.rope),
                self._rotary(params.rope, 1 - params.block_size),
                self._norm(params.query_norm),
                self._norm(params.key_norm),
                params.block_size,
            )

        self._record(emit, [], [out], [(turned_queries, queries), (turned_keys, keys)])
        return out

    def ffn_up(
        self, x: Value, norm: Norm | None, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        out, kind = Value(up.weight.shape[0], x.rows), _native.Activation[activation]
        parts = self._optional_norm(norm), self._linear(gate) if gate else None, self._linear(up)
        self._record(lambda: self._plan.ffn_up(x.buffer, *parts, kind, out.buffer), [x], [out])
        return out

    def experts(
        self,
        residual: Value | None,
        x: Value,
        norm: Norm | None,
        scores: Value,
        params: ExpertsParams,
    ) -> Value:
        how = params.routing
        vectors = self._vector(how.choice_bias), self._vector(how.expert_scales)
        routing = _native.Routing(how.used, how.sigmoid, how.normalized, how.scale, *vectors)

        def emit(out: _native.Tensor, add: bool) -> None:
            self._plan.experts(
                x.buffer,
                self._optional_norm(norm),
                scores.buffer,
                self._linear(params.gate),
                self._linear(params.up),
                self._linear(params.down),
                _native.Activation[params.activation],
                params.clamp or (1.0, 0.0),
                routing,
                out,
                add,
            )

        # The operation has read its input before it writes, so the residual may be that input.
        return self._onto(residual, _like(x), emit, [None if x is residual else x, scores])

    def convolve(self, x: Value, params: ConvolutionParams) -> Value:
        out, kind = _like(x), _native.Activation[params.activation]
        sizes = params.state.offset, params.taps, params.dilation
        parts = *sizes, self._vector(params.weight), self._vector(params.bias), kind
        self._record(lambda: self._plan.convolve(x.buffer, out.buffer, *parts), [x], [out])
        return out

    def delta_rule(self, qkv: Value, beta: Value, alpha: Value, params: DeltaRuleParams) -> Value:
        out = Value(params.value_heads * params.value_dim, qkv.rows)

        def emit() -> None:
            self._plan.delta_rule(
                qkv.buffer,
                beta.buffer,
                alpha.buffer,
                out.buffer,
                params.state.offset,
                params.key_heads,
                params.value_heads,
                params.key_dim,
                params.value_dim,
                params.tiled,
                self._weights.vector(params.rates),
                params.log_rates,
                self._weights.vector(params.time_step_bias),
            )

        self._record(emit, [qkv, beta, alpha], [out])
        return out

    def linear_residual(
        self, residual: Value | None, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        if norm:
            return self.normalize(self._project(x, None, [linear], scale)[0], norm, None, residual)

        def emit(out: _native.Tensor, add: bool) -> None:
            self._plan.project(x.buffer, None, [self._linear(linear)], [out], scale, add=add)

        return self._onto(residual, Value(linear.weight.shape[0], x.rows), emit, [x])

    def normalize(
        self, x: Value, norm: Norm, size: int | None = None, residual: Value | None = None
    ) -> Value:
        def emit(out: _native.Tensor, add: bool) -> None:
            self._plan.norm(x.buffer, self._norm(norm), out, add, size or 0)

        return self._onto(residual, _like(x), emit, [x])

    def activate(self, x: Value, activation: Activation, factor: Value | None = None) -> Value:
        out, kind = _like(factor or x), _native.Activation[activation]
        in_place = x.width == out.width

        def emit() -> None:
            self._plan.activate((out if in_place else x).buffer, kind, _buffer(factor), out.buffer)

        if in_place:
            self._record(emit, [factor], [], [(out, x)])
        else:
            self._record(emit, [x, factor], [out])
        return out

    def add(self, x: Value, y: Value) -> Value:
        return self.spread(x, y, 1, None, 1.0)

    def scale(self, x: Value, factor: Weight) -> Value:
        out, number = _like(x), self._weights.vector(factor)[0]
        self._record(lambda: self._plan.scale(out.buffer, number), [], [], [(out, x)])
        return out

    def columns(self, x: Value, start: int, width: int, like: Value) -> Value:
        out = Value(width, like.rows)
        self._record(lambda: self._plan.columns(x.buffer, start, out.buffer), [x], [out])
        return out

    def spread(
        self, streams: Value | None, x: Value, count: int, weights: Value | None, scale: float
    ) -> Value:
        def emit(out: _native.Tensor, add: bool) -> None:
            self._plan.spread(x.buffer, _buffer(weights), scale, out, add)

        return self._onto(streams, Value(count * x.width, x.rows), emit, [x, weights])

    def mean_of_streams(self, streams: Value, count: int) -> Value:
        out = Value(streams.width // count, streams.rows)
        self._record(
            lambda: self._plan.mean_of_streams(streams.buffer, out.buffer), [streams], [out]
        )
        return out

    def match_streams(self, keys: Value, queries: Value, count: int) -> Value:
        out, match = Value(count, keys.rows), self._plan.match_streams
        self._record(lambda: match(keys.buffer, queries.buffer, out.buffer), [keys, queries], [out])
        return out

    def select_rows(self, x: Value) -> Value:
        return self._select(x, RowSet.outputs)

    def lm_head(
        self, x: Value, norm: Norm | None, linear: Linear, scale: float, cap: float | None
    ) -> Value:
        return self._project(self._select(x, RowSet.logits), norm, [linear], scale, cap or 0.0)[0]

    def hidden_states(
        self, x: Value, norm: Norm | None, rows: RowSet = RowSet.hidden_states
    ) -> Value:
        x = self._select(x, rows)
        return self.normalize(x, norm) if norm else x

    def supplied(self, start: int, width: int) -> Value:
        out = Value(width, RowSet.all)
        self._record(lambda: self._plan.supply(start, out.buffer, False), [], [out])
        return out

    def supply(self, x: Value, start: int, *, add: bool) -> Value:
        out = _like(x)
        self._record(lambda: self._plan.supply(start, out.buffer, add), [], [], [(out, x)])
        return out

    def clamp(self, x: Value, low: float, high: float) -> Value:
        out = _like(x)
        self._record(lambda: self._plan.clamp(out.buffer, low, high), [], [], [(out, x)])
        return out

    def _onto(
        self,
        residual: Value | None,
        out: Value,
        emit: Callable[[_native.Tensor, bool], None],
        reads: Sequence[Value | None],
    ) -> Value:
        """Records an operation that adds to the residual if there is one, and else overwrites."""
        if residual:
            self._record(lambda: emit(out.buffer, True), reads, [], [(out, residual)])
        else:
            self._record(lambda: emit(out.buffer, False), reads, [out])
        return out

    def _project(
        self,
        x: Value,
        norm: Norm | None,
        linears: Sequence[Linear],
        scale: float = 1.0,
        cap: float = 0.0,
    ) -> Sequence[Value]:
        outs = [Value(linear.weight.shape[0], x.rows) for linear in linears]

        def emit() -> None:
            packed, buffers = list(map(self._linear, linears)), [out.buffer for out in outs]
            self._plan.project(x.buffer, self._optional_norm(norm), packed, buffers, scale, cap)

        self._record(emit, [x], outs)
        return outs

    def _select(self, x: Value, rows: RowSet) -> Value:
        out = Value(x.width, rows)
        self._record(lambda: self._plan.select_rows(x.buffer, out.buffer), [x], [out])
        return out

    def _linear(self, linear: Linear) -> _native.Linear:
        terms = self._terms(adapter.linears.get(linear.weight) for adapter in self._adapters)
        return _native.Linear(self._weights.matrix(linear.weight), self._vector(linear.bias), terms)

    def _terms(self, terms: Iterable[LowRank | None]) -> tuple[_native.LowRank | None, ...]:
        matrix = self._weights.matrix
        return tuple(t and _native.LowRank(matrix(t.a), matrix(t.b), t.scale) for t in terms)

    def _norm(self, norm: Norm) -> _native.Norm:
        bias = self._vector(norm.bias)
        return _native.Norm(self._weights.vector(norm.weight), bias, norm.epsilon, norm.centred)

    def _optional_norm(self, norm: Norm | None) -> _native.Norm | None:
        return self._norm(norm) if norm else None

    def _vector(self, weight: Weight | None) -> "memoryview[float] | None":
        return self._weights.vector(weight) if weight else None

    def _rotary(self, rope: Rope, shift: int = 0) -> _native.Rotary:
        if (rope, shift) not in self._rotaries:
            parts = rope.frequencies, rope.magnitude, shift, rope.axes, rope.parts
            self._rotaries[rope, shift] = self._plan.add_rotary(*parts)
        return self._rotaries[rope, shift]


def _like(value: Value) -> Value:
    return Value(value.width, value.rows)


def _buffer(value: Value | None) -> _native.Tensor | None:
    return value.buffer if value else None
