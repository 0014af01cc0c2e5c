"""The part of sparse attention that chooses which blocks of keys a row attends to."""

from dataclasses import dataclass

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import KvSpec
from forerun._models.ops import ConvolutionParams, IndexerParams, Linear, Norm, Ops, Value
from forerun._models.rope import Rope

INDEXER_ROLES = "index_query", "index_key", "index_query_norm", "index_key_norm"


@dataclass(frozen=True, kw_only=True)
class IndexerConfig:
    num_heads: int
    head_dim: int
    block_size: int
    blocks: int  # how many a row attends to

    def build(self, builder: Builder, norm: NormConfig, rope: Rope) -> "Indexer":
        size, taps = self.head_dim, self.block_size
        outputs = {"index_query": self.num_heads * size, "index_key": size}
        return Indexer(
            builder.linears(outputs, builder.hidden_size, False),
            ConvolutionParams(builder.state((taps - 1) * size), taps, 1, None, None, "identity"),
            IndexerParams(
                builder.cache(KvSpec(1, size, None)),
                rope,
                builder.norm("index_query_norm", norm, size),
                builder.norm("index_key_norm", norm, size),
                self.block_size,
                self.blocks,
            ),
        )


@dataclass(frozen=True)
class Indexer:
    qk: tuple[Linear, ...]
    pooling: ConvolutionParams  # a block's key is the mean of its rows'
    params: IndexerParams

    def run(self, ops: Ops[Value], x: Value, norm: Norm | None, select_rows: bool) -> Value:
        queries, keys = ops.project(x, norm, self.qk)
        keys = ops.convolve(keys, self.pooling)
        queries = ops.select_rows(queries) if select_rows else queries
        return ops.select_blocks(queries, keys, self.params)
