"""Gemma 4's additions to each layer: an embedding of its own, and a scale on its result."""

import math
from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.ops import Activation, Linear, Norm, Ops, Value
from forerun._models.weight import Weight

_INPUTS = "per_layer_inputs"


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingConfig:
    """Comes first in the first layer, and makes the inputs of all layers."""

    vocab_size: int
    layers: int
    size: int  # for each layer
    norm: NormConfig

    def build(self, builder: Builder) -> "PerLayerEmbedding":
        width, hidden_size = self.layers * self.size, builder.hidden_size
        return PerLayerEmbedding(
            table=builder.table("per_layer_table", self.vocab_size, width),
            projection=builder.linear("per_layer_projection", width, hidden_size),
            scale=1 / math.sqrt(hidden_size),
            norm=builder.norm("per_layer_norm", self.norm, self.size),
        )


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbedding:
    name: ClassVar[str] = "per_layer_embedding"
    cache: ClassVar[None] = None

    table: Weight
    projection: Linear
    scale: float
    norm: Norm

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        size = self.norm.weight.size
        (projected,) = ops.project(x, None, [self.projection], self.scale)
        looked_up = ops.look_up(self.table, math.sqrt(size))
        ops.shared[_INPUTS] = ops.normalize(projected, self.norm, size, looked_up)
        return x


@dataclass(frozen=True, kw_only=True)
class PerLayerInputConfig:
    size: int
    norm: NormConfig
    activation: Activation

    def build(self, builder: Builder) -> "PerLayerInput":
        return PerLayerInput(
            start=(builder.layer or 0) * self.size,
            gate=builder.linear("per_layer_gate", self.size, builder.hidden_size),
            activation=self.activation,
            output=builder.linear("per_layer_output", builder.hidden_size, self.size),
            post_norm=builder.norm("per_layer_post_norm", self.norm),
        )


@dataclass(frozen=True, kw_only=True)
class PerLayerInput:
    name: ClassVar[str] = "per_layer_input"
    cache: ClassVar[None] = None

    start: int  # of its columns among all layers' inputs
    gate: Linear
    activation: Activation
    output: Linear
    post_norm: Norm

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        own = ops.columns(ops.shared[_INPUTS], self.start, self.gate.weight.shape[0], x)
        (gate,) = ops.project(x, None, [self.gate])
        gated = ops.activate(gate, self.activation, own)
        # The inputs are a sum of two, which the model divides by the root of 2.
        return ops.linear_residual(x, gated, self.output, self.post_norm, math.sqrt(0.5))


@dataclass(frozen=True)
class LayerScaleConfig:
    def build(self, builder: Builder) -> "LayerScale":
        return LayerScale(builder.vector("layer_scale", 1))


@dataclass(frozen=True)
class LayerScale:
    name: ClassVar[str] = "layer_scale"
    cache: ClassVar[None] = None

    factor: Weight

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        return ops.scale(x, self.factor)
