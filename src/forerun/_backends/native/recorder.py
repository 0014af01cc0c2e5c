"""Records the forward pass, once, as a plan that C++ replays."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun import _native
from forerun._backends.native.weights import PackedWeights
from forerun._models.architecture import Activation, Rope
from forerun._models.network import Attention, Linear, Norm
from forerun._models.weight import Weight


class Value(NamedTuple):
    tensor: _native.Tensor
    width: int
    outputs_only: bool


class Recorder:
    """Layers share their buffers: a result is good until the same operation is recorded again."""

    def __init__(self, plan: _native.Plan, weights: PackedWeights) -> None:
        self._plan, self._weights = plan, weights
        self._values: dict[tuple[object, int, bool], Value] = {}
        self._rotaries: dict[Rope, _native.Rotary] = {}

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Value:
        out = self._value("stream", table.shape[1], False)
        matrix = self._weights.matrix
        self._plan.embed(matrix(table), scale, matrix(positions) if positions else None, out.tensor)
        return out

    def project(self, x: Value, norm: Norm, linears: Sequence[Linear]) -> Sequence[Value]:
        outs = [self._result(("project", i), x, linear) for i, linear in enumerate(linears)]
        packed = [self._linear(linear) for linear in linears]
        self._plan.project(x.tensor, self._norm(norm), packed, [out.tensor for out in outs])
        return outs

    def attend(self, queries: Value, keys: Value, values: Value, attention: Attention) -> Value:
        out, rope = self._value("attend", queries.width, queries.outputs_only), attention.rope
        if rope not in self._rotaries:
            self._rotaries[rope] = self._plan.add_rotary(rope.frequencies, rope.magnitude)
        self._plan.attend(
            queries.tensor,
            keys.tensor,
            values.tensor,
            out.tensor,
            attention.layer,
            self._rotaries[rope],
            attention.scale,
            attention.window or 0,
            attention.cap or 0.0,
            self._norm(attention.query_norm) if attention.query_norm else None,
            self._norm(attention.key_norm) if attention.key_norm else None,
        )
        return out

    def expand(
        self, x: Value, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        out = self._result("expand", x, up)
        self._plan.expand(
            x.tensor,
            self._norm(norm),
            self._linear(gate) if gate else None,
            self._linear(up),
            _native.Activation[activation],
            out.tensor,
        )
        return out

    def add(
        self, residual: Value, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        out = self._result("add", x, linear) if norm else residual
        self._plan.project(
            x.tensor, None, [self._linear(linear)], [out.tensor], scale, add=not norm
        )
        if norm:
            self._plan.add_norm(out.tensor, self._norm(norm), residual.tensor)
        return residual

    def outputs(self, x: Value) -> Value:
        out = self._value(x, x.width, True)
        self._plan.keep_outputs(x.tensor, out.tensor)
        return out

    def head(self, x: Value, norm: Norm, linear: Linear, scale: float, cap: float | None) -> Value:
        out, packed = self._result("head", x, linear), self._linear(linear)
        self._plan.project(x.tensor, self._norm(norm), [packed], [out.tensor], scale, cap or 0.0)
        return out

    def _value(self, use: object, width: int, outputs_only: bool) -> Value:
        key = use, width, outputs_only
        if key not in self._values:
            tensor = self._plan.add_tensor(width, outputs_only)
            self._values[key] = Value(tensor, width, outputs_only)
        return self._values[key]

    def _result(self, use: object, x: Value, linear: Linear) -> Value:
        return self._value(use, linear.weight.shape[0], x.outputs_only)

    def _linear(self, linear: Linear) -> _native.Linear:
        bias = self._weights.vector(linear.bias) if linear.bias else None
        return _native.Linear(self._weights.matrix(linear.weight), bias)

    def _norm(self, norm: Norm) -> _native.Norm:
        bias = self._weights.vector(norm.bias) if norm.bias else None
        return _native.Norm(self._weights.vector(norm.gain), bias, norm.epsilon, norm.centred)
