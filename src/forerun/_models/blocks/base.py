"""What every block is, and how it asks for its weights and its cache."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Protocol

from forerun._models.caches import CacheGroup, CacheLayer, KvSpec
from forerun._models.ops import Linear, Norm, Ops, Value
from forerun._models.weight import Weight


class Block(Protocol):
    """Reads the residual stream and adds to it."""

    name: ClassVar[str]  # by which a backend may refuse it

    @property
    def cache(self) -> CacheLayer | None: ...

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        """With `select_rows`, a block that has a cache returns only the output rows.

        It still has to write its cache for all rows.
        """


class BlockConfig(Protocol):
    """A block's sizes and switches, as a frozen dataclass."""

    def build(self, builder: "Builder") -> Block: ...


@dataclass(frozen=True)
class NormConfig:
    epsilon: float
    centred: bool = False  # LayerNorm, with a bias, instead of RMSNorm


class WeightSpec(NamedTuple):
    """A weight that a block needs. The family knows what its files call each role."""

    role: str  # such as "query"
    kind: str  # "weight" or "bias"
    layer: int | None
    shape: tuple[int, ...]
    # The rows of each role that reads the same input. A file may hold these in one fused tensor.
    siblings: Mapping[str, int] = MappingProxyType({})
    rope_heads: int = 0  # if set, its rows are this many heads that rope will turn


class Builder:
    """Finds each weight that blocks ask for, and sorts their caches into groups."""

    def __init__(self, hidden_size: int, context: int, find: Callable[[WeightSpec], Weight]):
        self.hidden_size, self.context, self._find = hidden_size, context, find
        self.layer: int | None = None  # the one being built
        self.weights: list[Weight] = []
        self.stacks: list[tuple[Linear, ...]] = []
        self._cache_layers: Counter[KvSpec] = Counter()

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return tuple(CacheGroup(spec, layers) for spec, layers in self._cache_layers.items())

    def cache(self, spec: KvSpec) -> CacheLayer:
        counts = self._cache_layers
        counts[spec] += 1
        return CacheLayer(spec, list(counts).index(spec), counts[spec] - 1, counts.total() - 1)

    def matrix(self, role: str, rows: int) -> Weight:
        return self._weight(WeightSpec(role, "weight", self.layer, (rows, self.hidden_size)))

    def norm(self, role: str, config: NormConfig, size: int | None = None) -> Norm:
        def vector(kind: str) -> Weight:
            return self._weight(WeightSpec(role, kind, self.layer, (size or self.hidden_size,)))

        weight = vector("weight")
        bias = vector("bias") if config.centred else None
        return Norm(weight, bias, config.epsilon, config.centred)

    def linears(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool,
        rope_heads: Mapping[str, int] | None = None,
    ) -> tuple[Linear, ...]:
        """Projections of one input. `outputs` has the role and the size of each."""

        def part(role: str, kind: str, *shape: int) -> Weight:
            heads = (rope_heads or {}).get(role, 0)
            return self._weight(WeightSpec(role, kind, self.layer, shape, outputs, heads))

        stack = tuple(
            Linear(part(role, "weight", rows, inputs), part(role, "bias", rows) if bias else None)
            for role, rows in outputs.items()
        )
        self.stacks.append(stack)
        return stack

    def _weight(self, spec: WeightSpec) -> Weight:
        self.weights.append(self._find(spec))
        return self.weights[-1]
