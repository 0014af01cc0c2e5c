"""Self-attention, over the whole sequence or over a sliding window."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import CacheLayer, KvSpec
from forerun._models.ops import AttentionParams, Linear, Norm, Ops, Value
from forerun._models.rope import Rope, RopeConfig


@dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float  # multiplies the scores
    norm: NormConfig
    rope: RopeConfig | None
    window: int | None = None  # how many positions a row sees, its own included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False  # a norm on each query head and each key head
    post_norm: bool = False  # a norm on what the block adds to the residual stream
    residual_scale: float = 1.0

    def rope_for(self, context: int) -> Rope:
        return self.rope.for_context(context) if self.rope else Rope()

    def window_for(self, context: int) -> int | None:
        """A window that is as long as the context hides nothing."""
        return self.window if self.window and self.window < context else None

    def build(self, builder: Builder) -> "Attention":
        hidden_size, context = builder.hidden_size, builder.context
        query_size, kv_size = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim

        def head_norm(role: str) -> Norm | None:
            return builder.norm(role, self.norm, self.head_dim) if self.qk_norm else None

        return Attention(
            norm=builder.norm("attention_norm", self.norm),
            qkv=builder.linears(
                {"query": query_size, "key": kv_size, "value": kv_size},
                hidden_size,
                self.qkv_bias,
                rope_heads={"query": self.num_heads, "key": self.num_kv_heads},
            ),
            params=AttentionParams(
                builder.cache(KvSpec(self.num_kv_heads, self.head_dim, self.window_for(context))),
                self.scale,
                self.rope_for(context),
                self.cap,
                head_norm("query_norm"),
                head_norm("key_norm"),
            ),
            output=builder.linears({"output": hidden_size}, query_size, self.output_bias)[0],
            post_norm=builder.norm("attention_post_norm", self.norm) if self.post_norm else None,
            residual_scale=self.residual_scale,
        )


@dataclass(frozen=True, kw_only=True)
class Attention:
    name: ClassVar[str] = "attention"

    norm: Norm
    qkv: tuple[Linear, ...]
    params: AttentionParams
    output: Linear
    post_norm: Norm | None
    residual_scale: float

    @property
    def cache(self) -> CacheLayer:
        return self.params.cache

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        queries, keys, values = ops.project(x, self.norm, self.qkv)
        if select_rows:
            x, queries = ops.select_rows(x), ops.select_rows(queries)
        mixed = ops.attend(queries, keys, values, self.params)
        return ops.linear_residual(x, mixed, self.output, self.post_norm, self.residual_scale)
