"""Self-attention, over the whole sequence or over a sliding window."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.blocks.indexer import INDEXER_ROLES, Indexer, IndexerConfig
from forerun._models.caches import CacheLayer, KvSpec
from forerun._models.ops import AttentionParams, Linear, Norm, Ops, Temperature, Value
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
    value_norm: bool = False  # a norm without weights on each value head
    keys_as_values: bool = False  # one projection gives both
    lender: int | None = None  # the layer whose keys and values it reads, having none of its own
    gated: bool = False  # the query's projection also gives a sigmoid gate for each head's result
    sinks: bool = False
    temperature: Temperature | None = None
    indexer: IndexerConfig | None = None
    bare: bool = False  # no norm before and no residual, since another block wraps it
    ahead: int | None = None  # as in `AttentionParams`

    def rope_for(self, context: int) -> Rope:
        return self.rope.for_context(context) if self.rope else Rope()

    def window_for(self, context: int) -> int | None:
        """A window that is as long as the context hides nothing."""
        return self.window if self.window and self.window < context else None

    def build(self, builder: Builder) -> "Attention":
        hidden_size, rope = builder.hidden_size, self.rope_for(builder.context)
        query_size, kv_size = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        owns = self.lender is None

        def head_norm(role: str) -> Norm | None:
            return builder.norm(role, self.norm, self.head_dim) if self.qk_norm else None

        norm = None if self.bare else builder.norm("attention_norm", self.norm)
        sizes = {"query": query_size * (1 + self.gated)}
        if owns:
            sizes |= dict.fromkeys(("key",) if self.keys_as_values else ("key", "value"), kv_size)
        qkv = builder.linears(
            sizes,
            hidden_size,
            self.qkv_bias,
            rope_heads={"query": self.num_heads, "key": self.num_kv_heads},
            halves={"query": ("query", "attention_gate", self.head_dim)} if self.gated else None,
        )
        if owns:
            spec = KvSpec(self.num_kv_heads, self.head_dim, self.window_for(builder.context))
            cache = builder.attention_caches[builder.layer] = builder.cache(spec)
        else:
            cache = builder.attention_caches[self.lender]
            for role in "key", "value", "key_norm":
                builder.source.excuse(role, builder.layer)
        for role in () if self.indexer else INDEXER_ROLES:
            builder.source.excuse(role, builder.layer)
        return Attention(
            norm=norm,
            qkv=qkv,
            params=AttentionParams(
                cache,
                self.scale,
                rope,
                self.cap,
                head_norm("query_norm"),
                head_norm("key_norm") if owns else None,
                self.norm.epsilon if self.value_norm and owns else None,
                builder.vector("sinks", self.num_heads) if self.sinks else None,
                self.temperature,
                self.indexer.block_size if self.indexer else 0,
                self.ahead,
            ),
            output=builder.linear("output", hidden_size, query_size, self.output_bias),
            post_norm=builder.norm("attention_post_norm", self.norm) if self.post_norm else None,
            residual_scale=self.residual_scale,
            gated=self.gated,
            indexer=self.indexer.build(builder, self.norm, rope) if self.indexer else None,
        )


@dataclass(frozen=True, kw_only=True)
class Attention:
    name: ClassVar[str] = "attention"

    norm: Norm | None  # None: it is bare
    qkv: tuple[Linear, ...]  # queries; then those that it has of gate, keys and values
    params: AttentionParams
    output: Linear
    post_norm: Norm | None
    residual_scale: float
    gated: bool
    indexer: Indexer | None

    @property
    def cache(self) -> CacheLayer | None:
        return self.params.cache if len(self.qkv) > 1 + self.gated else None

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        queries, *rest = ops.project(x, self.norm, self.qkv)
        gate = rest.pop(0) if self.gated else None
        keys, values = (rest[0], rest[-1]) if rest else (None, None)
        selection = self.indexer.run(ops, x, self.norm, select_rows) if self.indexer else None
        if select_rows:
            x, queries = ops.select_rows(x), ops.select_rows(queries)
        mixed = ops.attend(queries, keys, values, self.params, selection)
        if gate is not None:
            mixed = ops.activate(ops.select_rows(gate) if select_rows else gate, "sigmoid", mixed)
        residual = x if self.norm else None
        return ops.linear_residual(
            residual, mixed, self.output, self.post_norm, self.residual_scale
        )
