"""Projections whose input and output are clamped to bounds that were learned with them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple

from forerun._formats.files import damaged
from forerun._models.blocks.attention import Attention
from forerun._models.blocks.base import Builder
from forerun._models.blocks.mlp import Mlp
from forerun._models.encoder import EncoderOps, Runner
from forerun._models.ops import Activation, Linear, Norm, Value
from forerun._models.weight import Weight

_ROLES = ("query", "key", "value", "output", "gate", "up", "down")
_ENDS = ("input_min", "input_max", "output_min", "output_max")


class Bounds(NamedTuple):
    input: tuple[float, float]
    output: tuple[float, float]


class Clip(NamedTuple):
    linear: Linear
    ends: tuple[Weight, ...]  # a number for each of _ENDS

    def bounds(self, runner: Runner) -> Bounds:
        low, high, least, most = (float(runner.floats(end)[0]) for end in self.ends)
        if not (low <= high and least <= most):
            stored = self.linear.weight.stored
            raise damaged(stored.path, f"the bounds of {stored.name} leave no room")
        return Bounds((low, high), (least, most))


def clip_names(names: Mapping[str, str], ending: str = "") -> dict[str, str]:
    """The names of the bounds, from those of the projections without their `ending`."""
    pairs = itertools.product(_ROLES, _ENDS)
    return {f"{role}_{end}": f"{names[role].removesuffix(ending)}.{end}" for role, end in pairs}


def find_clips(builder: Builder, attention: Attention, mlp: Mlp) -> list[Clip]:
    linears = *attention.qkv, attention.output, mlp.gate, mlp.up, mlp.down
    return [
        Clip(linear, tuple(builder.vector(f"{role}_{end}", 1) for end in _ENDS))
        for role, linear in zip(_ROLES, linears, strict=True)
        if linear
    ]


class ClippedOps(Generic[Value]):
    """The operations that attention and a gated MLP use, with the clamps put in."""

    def __init__(self, ops: EncoderOps[Value], bounds: Mapping[Linear, Bounds]) -> None:
        self._ops, self._bounds, self.attend = ops, bounds, ops.attend

    def project(
        self, x: Value, norm: Norm | None, linears: Sequence[Linear], scale: float = 1.0
    ) -> Sequence[Value]:
        ops, bounds = self._ops, self._bounds
        x = ops.normalize(x, norm) if norm else x
        results: list[Value] = []
        # Projections of one input usually have the same bounds for it, and then stay fused.
        for limits, run in itertools.groupby(linears, lambda linear: bounds[linear].input):
            results += ops.project(ops.clamp(x, *limits), None, list(run), scale)
        pairs = zip(results, linears, strict=True)
        return [ops.clamp(result, *bounds[linear].output) for result, linear in pairs]

    def ffn_up(
        self, x: Value, norm: Norm | None, gate: Linear, up: Linear, activation: Activation
    ) -> Value:
        gates, factors = self.project(x, norm, [gate, up])
        return self._ops.activate(gates, activation, factors)

    def linear_residual(
        self, residual: Value, x: Value, linear: Linear, norm: Norm, scale: float
    ) -> Value:
        return self._ops.normalize(self.project(x, None, [linear], scale)[0], norm, None, residual)
