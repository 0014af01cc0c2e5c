"""What every block is, and how it asks for its weights and its cache."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Protocol

from forerun._models.caches import CacheGroup, CacheLayer, KvSpec, StatePart
from forerun._models.ops import Linear, Norm, Ops, Value
from forerun._models.weight import Use, Weight

_STATE_ALIGNMENT = 16  # floats


class Block(Protocol):
    """Reads the residual stream and adds to it."""

    name: ClassVar[str]  # by which a backend may refuse it

    @property
    def cache(self) -> CacheLayer | StatePart | None:
        """What it writes for each row, if anything."""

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
    shape: tuple[int, ...]  # with experts, of each one's
    # The rows of each role that reads the same input. A file may hold these in one fused tensor.
    siblings: Mapping[str, int] = MappingProxyType({})
    rope_heads: int = 0  # if set, its rows are this many heads that rope will turn
    experts: int = 0
    # If the role's rows are two matrices that take turns: (this one's name, 0 or 1, rows a turn).
    half: tuple[str, int, int] | None = None
    flat: bool = False  # wanted as a vector, whatever its shape
    use: Use = "plain"


class WeightSource(Protocol):
    def weight(self, spec: WeightSpec) -> Weight: ...

    def integers(self, role: str, layer: int | None, count: int) -> tuple[int, ...]: ...

    def excuse(self, role: str, layer: int | None) -> None:
        """Lets the file have this role's tensors, although nothing uses them."""


class Builder:
    """Finds each weight that blocks ask for, and sorts their caches into groups."""

    def __init__(self, hidden_size: int, context: int, source: WeightSource):
        self.hidden_size, self.context, self.source = hidden_size, context, source
        self.layer: int | None = None  # the one being built
        self.weights: list[Weight] = []
        self.specs: dict[Weight, WeightSpec] = {}  # how each weight was asked for
        self.stacks: list[tuple[Linear, ...]] = []
        self.state_size = 0
        self.attention_caches: dict[int | None, CacheLayer] = {}  # by layer, for others to borrow
        self._cache_layers: Counter[KvSpec] = Counter()

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return tuple(CacheGroup(spec, layers) for spec, layers in self._cache_layers.items())

    def go_on_from(self, groups: Sequence[CacheGroup], state_size: int) -> None:
        """Puts further caches and states after those of a finished network."""
        self._cache_layers, self.state_size = Counter(dict(groups)), state_size

    def layers(self, configs: Sequence[Sequence[BlockConfig]]) -> tuple[tuple[Block, ...], ...]:
        layers = []
        for self.layer, blocks in enumerate(configs):
            layers.append(tuple(block.build(self) for block in blocks))
        self.layer = None
        return tuple(layers)

    def cache(self, spec: KvSpec) -> CacheLayer:
        counts = self._cache_layers
        counts[spec] += 1
        return CacheLayer(spec, list(counts).index(spec), counts[spec] - 1, counts.total() - 1)

    def state(self, size: int) -> StatePart:
        part = StatePart(self.state_size, size)
        self.state_size += size + -size % _STATE_ALIGNMENT
        return part

    def matrix(self, role: str, rows: int) -> Weight:
        return self._weight(WeightSpec(role, "weight", self.layer, (rows, self.hidden_size)))

    def table(self, role: str, least_rows: int, columns: int) -> Weight:
        shape = least_rows, columns
        return self._weight(WeightSpec(role, "weight", self.layer, shape, use="table"))

    def vector(self, role: str, *shape: int, kind: str = "weight") -> Weight:
        """A tensor of this shape, flattened."""
        return self._weight(WeightSpec(role, kind, self.layer, shape, flat=True))

    def norm(self, role: str, config: NormConfig, size: int | None = None) -> Norm:
        size = size or self.hidden_size
        weight = self.vector(role, size)
        bias = self.vector(role, size, kind="bias") if config.centred else None
        return Norm(weight, bias, config.epsilon, config.centred)

    def linears(
        self,
        outputs: Mapping[str, int],
        inputs: int,
        bias: bool,
        rope_heads: Mapping[str, int] | None = None,
        *,
        halves: Mapping[str, tuple[str, str, int]] | None = None,
        use: Use = "plain",
    ) -> tuple[Linear, ...]:
        """Projections of one input. `outputs` has the role and the size of each.

        A role in `halves` gives two projections, with those names, whose rows take turns in runs of
        that length.
        """
        stack = []
        for role, rows in outputs.items():
            heads = (rope_heads or {}).get(role, 0)
            spec = WeightSpec(role, "weight", self.layer, (rows, inputs), outputs, heads, use=use)
            if halves and role in halves:
                first, second, run = halves[role]
                stack.append(self._linear(spec._replace(half=(first, 0, run)), bias))
                spec = spec._replace(half=(second, 1, run))
            stack.append(self._linear(spec, bias))
        self.stacks.append(tuple(stack))
        return self.stacks[-1]

    def linear(self, role: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        return self.linears({role: outputs}, inputs, bias)[0]

    def experts(
        self, count: int, outputs: Mapping[str, int], inputs: int, bias: bool
    ) -> list[Linear]:
        """Like `linears`, for each of `count` experts. These are in no stack."""
        specs = (
            WeightSpec(role, "weight", self.layer, (rows, inputs), outputs, experts=count)
            for role, rows in outputs.items()
        )
        return [self._linear(spec, bias) for spec in specs]

    def _linear(self, spec: WeightSpec, bias: bool) -> Linear:
        weight, vector = self._weight(spec), spec._replace(kind="bias", shape=spec.shape[:1])
        return Linear(weight, self._weight(vector) if bias else None)

    def _weight(self, spec: WeightSpec) -> Weight:
        self.weights.append(weight := self.source.weight(spec))
        self.specs[weight] = spec
        return weight
