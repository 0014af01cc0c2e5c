"""Networks that read a whole input at once, and keep nothing of it: text and picture encoders.

An encoder is a few stages in the backend's operations, with NumPy between them wherever the number
of rows changes. That glue must not use BLAS or the maths library, whose bits vary between systems.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from forerun._models.blocks.base import Builder
from forerun._models.caches import CacheLayer, KvSpec
from forerun._models.ops import Ops, Value
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


class EncoderOps(Ops[Value], Protocol[Value]):
    """What only the native backend has. A row may be supplied with floats of its own."""

    def supplied(self, start: int, width: int) -> Value:
        """Some columns of the supplied floats, which every row has to have."""

    def supply(self, x: Value, start: int, *, add: bool) -> Value:
        """`x`, with the supplied columns from `start` added to it or in its place.

        The rows that were supplied with nothing stay as they are.
        """

    def clamp(self, x: Value, low: float, high: float) -> Value: ...


class EncoderBuilder(Builder):
    """A layer's keys and values are not needed after it, so all equal layers share one cache."""

    def cache(self, spec: KvSpec) -> CacheLayer:
        self._cache_layers[spec] = 1
        group = list(self._cache_layers).index(spec)
        return CacheLayer(spec, group, 0, group)


@dataclass(frozen=True, eq=False)
class Stage:
    """Operations that keep the number of rows. A runner records each stage once, by identity."""

    forward: Callable[[EncoderOps[Any]], Sequence[Any]]  # returns its results
    caches: tuple[KvSpec, ...] = ()  # those of its attention, by group


class Batch(NamedTuple):
    """Inputs, packed one after another. A row attends to all the rows of its own input."""

    lengths: Sequence[int]
    tokens: Sequence[int] | None = None  # for each row
    # (rows,), or (rows, axes) for a rope with up to three. By default, the place within its input.
    positions: "NDArray[np.integer] | None" = None
    supplied: "NDArray[np.float32] | None" = None  # (rows, any width)


class Runner(Protocol):
    def run(self, stage: Stage, batch: Batch) -> "list[NDArray[np.float32]]":
        """Each of the stage's results, as (rows, width). No input changes another's bits."""

    def floats(self, vector: Weight) -> "NDArray[np.float32]":
        """A weight that was asked for as a vector. The array is read-only."""
