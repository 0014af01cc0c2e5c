"""The original transformer's layer, with a norm after each sum and none before a block."""

import math
from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import CacheLayer, KvSpec
from forerun._models.ops import Activation, AttentionParams, Linear, Norm, Ops, Value
from forerun._models.rope import Rope, RopeConfig


@dataclass(frozen=True, kw_only=True)
class PostNormConfig:
    num_heads: int
    head_dim: int
    intermediate_size: int
    norm: NormConfig
    activation: Activation
    rope: RopeConfig | None = None
    gated: bool = False
    bias: bool = True

    def build(self, builder: Builder) -> "PostNormLayer":
        hidden_size, width = builder.hidden_size, self.num_heads * self.head_dim
        cache = builder.cache(KvSpec(self.num_heads, self.head_dim, None))
        rope = self.rope.for_context(builder.context) if self.rope else Rope()
        qkv = dict.fromkeys(("query", "key", "value"), width)
        widening = dict.fromkeys(("gate", "up") if self.gated else ("up",), self.intermediate_size)
        return PostNormLayer(
            qkv=builder.linears(qkv, hidden_size, self.bias),
            params=AttentionParams(cache, 1 / math.sqrt(self.head_dim), rope, None, None, None),
            output=builder.linear("output", hidden_size, width, self.bias),
            attention_norm=builder.norm("attention_post_norm", self.norm),
            widening=builder.linears(widening, hidden_size, self.bias),
            activation=self.activation,
            down=builder.linear("down", hidden_size, self.intermediate_size, self.bias),
            mlp_norm=builder.norm("mlp_post_norm", self.norm),
        )


@dataclass(frozen=True, kw_only=True)
class PostNormLayer:
    name: ClassVar[str] = "post_norm"

    qkv: tuple[Linear, ...]
    params: AttentionParams
    output: Linear
    attention_norm: Norm
    widening: tuple[Linear, ...]  # the gate if it has one, and up
    activation: Activation
    down: Linear
    mlp_norm: Norm

    @property
    def cache(self) -> CacheLayer:
        return self.params.cache

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        queries, keys, values = ops.project(x, None, self.qkv)
        if select_rows:
            x, queries = ops.select_rows(x), ops.select_rows(queries)
        mixed = ops.attend(queries, keys, values, self.params)
        x = ops.linear_residual(x, mixed, self.output, None, 1.0)
        x = ops.normalize(x, self.attention_norm)
        gate = self.widening[0] if len(self.widening) > 1 else None
        hidden = ops.ffn_up(x, None, gate, self.widening[-1], self.activation)
        return ops.normalize(ops.linear_residual(x, hidden, self.down, None, 1.0), self.mlp_norm)
