"""A LoRA adapter, fitted to one network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from forerun._models.weight import Weight


class LowRank(NamedTuple):
    """Adds scale * b a to a matrix. For an embedding, `a` is transposed: a row for each token."""

    a: Weight
    b: Weight
    scale: float


@dataclass(frozen=True, kw_only=True)
class Adapter:
    name: str | None  # None: it applies to every request
    source: str  # as the user gave it
    key: bytes  # stands for its files and its scales in the prefix cache, also on disk
    linears: Mapping[Weight, LowRank]  # by the network's matrix
    embedding: LowRank | None  # apart from those, since a tied head has the same matrix
    # Its file's copy of a matrix, and the network's own. They have to be alike.
    copies: tuple[tuple[Weight, Weight], ...]

    @property
    def weights(self) -> tuple[Weight, ...]:
        terms = filter(None, (self.embedding, *self.linears.values()))
        return tuple(dict.fromkeys(weight for term in terms for weight in (term.a, term.b)))


def sources_of(adapters: Sequence[Adapter]) -> str | dict[str, str] | None:
    """In the form of the option `lora`."""
    named = {each.name: each.source for each in adapters if each.name is not None}
    return named or (adapters[0].source if adapters else None)
