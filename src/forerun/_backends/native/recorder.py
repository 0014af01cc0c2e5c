"""Records the forward pass, once, as a plan that C++ replays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun import _native
from forerun._backends.native.weights import PackedWeights
from forerun._models.ops import Activation, AttentionParams, Linear, Norm
from forerun._models.rope import Rope
from forerun._models.weight import Weight
from forerun._native import RowSet


@dataclass(eq=False)
class Value:
    """The result of one operation. It gets its buffer when the recording is finished."""

    width: int
    rows: RowSet
    buffer: _native.Tensor = field(init=False)


class _Step(NamedTuple):
    emit: Callable[[], None]  # adds the operation to the plan, once its values have buffers
    reads: Sequence[Value]
    writes: Sequence[Value]
    # Values that the operation changes in place, each with the earlier value that it starts as.
    updates: Sequence[tuple[Value, Value]]


class Recorder:
    """Every result is a value of its own. Values share a buffer only if their lives do not overlap.

    They also have to be of one shape, since kernels rely on a buffer's padding staying zero.
    """

    def __init__(self, plan: _native.Plan, weights: PackedWeights) -> None:
        self._plan, self._weights = plan, weights
        self._steps: list[_Step] = []
        self._rotaries: dict[Rope, _native.Rotary] = {}

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Value:
        out, matrix = Value(table.shape[1], RowSet.all), self._weights.matrix
        places = matrix(positions) if positions else None
        self._record(lambda: self._plan.embed(matrix(table), scale, places, out.buffer), [], [out])
        return out

    def project(self, x: Value, norm: Norm, linears: Sequence[Linear]) -> Sequence[Value]:
        return self._project(x, norm, linears)

    def attend(
        self, queries: Value, keys: Value, values: Value, params: AttentionParams, selection=None
    ) -> Value:
        out, turned_queries, turned_keys = _like(queries), _like(queries), _like(keys)

        def emit() -> None:
            if (rope := params.rope) not in self._rotaries:
                self._rotaries[rope] = self._plan.add_rotary(rope.frequencies, rope.magnitude)
            self._plan.attend(
                turned_queries.buffer,
                turned_keys.buffer,
                values.buffer,
                out.buffer,
                params.cache.group,
                params.cache.layer,
                self._rotaries[rope],
                params.scale,
                params.cap or 0.0,
                self._norm(params.query_norm) if params.query_norm else None,
                self._norm(params.key_norm) if params.key_norm else None,
            )

        self._record(emit, [values], [out], [(turned_queries, queries), (turned_keys, keys)])
        return out

    def ffn_up(
        self, x: Value, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        out, kind = Value(up.weight.shape[0], x.rows), _native.Activation[activation]
        parts = self._norm(norm), self._linear(gate) if gate else None, self._linear(up)
        self._record(lambda: self._plan.ffn_up(x.buffer, *parts, kind, out.buffer), [x], [out])
        return out

    def linear_residual(
        self, residual: Value, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        out = _like(residual)
        if norm:
            (x,) = self._project(x, None, [linear], scale)

        def emit() -> None:
            if norm:
                self._plan.norm(x.buffer, self._norm(norm), out.buffer, add=True)
            else:
                packed = [self._linear(linear)]
                self._plan.project(x.buffer, None, packed, [out.buffer], scale, add=True)

        self._record(emit, [x], [], [(out, residual)])
        return out

    def select_rows(self, x: Value) -> Value:
        return self._select(x, RowSet.outputs)

    def lm_head(
        self, x: Value, norm: Norm, linear: Linear, scale: float, cap: float | None
    ) -> Value:
        return self._project(self._select(x, RowSet.logits), norm, [linear], scale, cap or 0.0)[0]

    def hidden_states(self, x: Value, norm: Norm) -> Value:
        x = self._select(x, RowSet.hidden_states)
        out = _like(x)
        self._record(lambda: self._plan.norm(x.buffer, self._norm(norm), out.buffer), [x], [out])
        return out

    def finish(self, *results: Value) -> list[_native.Tensor]:
        """Gives every value a buffer, and adds the operations to the plan. Returns the results'."""
        last_use = {}
        for number, step in enumerate(self._steps):
            for value in *step.reads, *step.writes, *(v for pair in step.updates for v in pair):
                last_use[value] = number
        last_use |= dict.fromkeys(results, len(self._steps))
        free: defaultdict[tuple[int, RowSet], list[_native.Tensor]] = defaultdict(list)

        def allot(value: Value) -> None:
            spare = free[shape := (value.width, value.rows)]
            value.buffer = spare.pop() if spare else self._plan.add_tensor(*shape)

        for number, step in enumerate(self._steps):
            inputs = [*step.reads, *(old for _, old in step.updates)]
            touched = dict.fromkeys([*inputs, *step.writes, *(new for new, _ in step.updates)])
            for new, old in step.updates:
                if last_use[old] == number and inputs.count(old) == 1:
                    new.buffer = old.buffer
                    del touched[old]
                else:  # something else still needs the old value
                    allot(new)
                    self._plan.select_rows(old.buffer, new.buffer)
            for value in step.writes:
                allot(value)
            step.emit()
            for value in touched:
                if last_use[value] == number:
                    free[value.width, value.rows].append(value.buffer)
        self._steps = []  # they refer back to the recorder, and a cycle would keep the plan alive
        return [value.buffer for value in results]

    def _record(
        self,
        emit: Callable[[], None],
        reads: Sequence[Value],
        writes: Sequence[Value],
        updates: Sequence[tuple[Value, Value]] = (),
    ) -> None:
        self._steps.append(_Step(emit, reads, writes, updates))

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
            before = self._norm(norm) if norm else None
            self._plan.project(x.buffer, before, packed, buffers, scale, cap)

        self._record(emit, [x], outs)
        return outs

    def _select(self, x: Value, rows: RowSet) -> Value:
        out = Value(x.width, rows)
        self._record(lambda: self._plan.select_rows(x.buffer, out.buffer), [x], [out])
        return out

    def _linear(self, linear: Linear) -> _native.Linear:
        bias = self._weights.vector(linear.bias) if linear.bias else None
        return _native.Linear(self._weights.matrix(linear.weight), bias)

    def _norm(self, norm: Norm) -> _native.Norm:
        bias = self._weights.vector(norm.bias) if norm.bias else None
        return _native.Norm(self._weights.vector(norm.weight), bias, norm.epsilon, norm.centred)


def _like(value: Value) -> Value:
    return Value(value.width, value.rows)
