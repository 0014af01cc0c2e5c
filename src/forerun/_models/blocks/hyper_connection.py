"""Several residual streams side by side. A block reads a gated mean of them, and adds to each."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Block, BlockConfig, Builder, NormConfig
from forerun._models.caches import CacheLayer, StatePart
from forerun._models.ops import Linear, Norm, Ops, Value


@dataclass(frozen=True)
class Streams:
    """Comes first, and starts each stream as the embedding. It is its own config."""

    name: ClassVar[str] = "streams"
    cache: ClassVar[None] = None

    count: int

    def build(self, builder: Builder) -> "Streams":
        return self

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        return ops.spread(None, x, self.count, None, 1.0)


@dataclass(frozen=True, kw_only=True)
class HyperConnectionConfig:
    role: str  # the start of its weights' roles
    count: int
    rank: int
    norm: NormConfig
    inner: BlockConfig | None  # a bare block. Without one, the mean replaces the streams

    @property
    def parts(self) -> tuple[BlockConfig, ...]:
        return (self.inner,) if self.inner else ()

    def build(self, builder: Builder) -> "HyperConnection":
        role, width = self.role, self.count * builder.hidden_size
        sizes = {f"{role}_down": self.rank} | ({f"{role}_inject": self.count} if self.inner else {})
        return HyperConnection(
            count=self.count,
            norm=builder.norm(f"{role}_norm", self.norm, width),
            down=builder.linears(sizes, width, False),
            up=builder.linear(f"{role}_up", width, self.rank),
            inner=self.inner.build(builder) if self.inner else None,
        )


@dataclass(frozen=True, kw_only=True)
class HyperConnection:
    name: ClassVar[str] = "hyper_connection"

    count: int
    norm: Norm
    down: tuple[Linear, ...]  # towards the gates; and then for each stream's share of the result
    up: Linear
    inner: Block | None

    @property
    def cache(self) -> CacheLayer | StatePart | None:
        return self.inner.cache if self.inner else None

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        normed = ops.normalize(x, self.norm, self.norm.weight.size // self.count)
        low, *shares = ops.project(normed, None, self.down, 1 / self.count)
        (gates,) = ops.project(ops.activate(low, "silu"), None, [self.up])
        mixed = ops.mean_of_streams(ops.activate(gates, "sigmoid", normed), self.count)
        if not self.inner:
            return mixed
        weights = ops.activate(shares[0], "sigmoid")
        result = self.inner.run(ops, mixed, select_rows=select_rows)
        if select_rows:
            x, weights = ops.select_rows(x), ops.select_rows(weights)
        return ops.spread(x, result, self.count, weights, 2.0)
