"""A draft head guesses the tokens after the next from a model's last hidden state."""

import functools
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol

from forerun._errors import ModelError
from forerun._models.caches import StatePart
from forerun._models.ops import AttentionParams, Linear, Ops, Value
from forerun._models.weight import Weight


class WrongHead(ModelError):
    """A file holds no draft head, or another model's."""


class HeadOps(Ops[Value], Protocol[Value]):
    """The operations that only heads need. A backend without them runs no head."""

    def embed_previous(self, table: Weight, scale: float) -> Value:
        """Like `embed`, for the token before each row's. Only in `HeadLayers.run`."""

    def join(self, *parts: Value) -> Value:
        """Their columns, side by side."""

    def delay(self, x: Value, state: StatePart) -> Value:
        """Each row gets the row before it in its sequence; a text's first row gets zeros."""

    def store(self, keys: Value, values: Value, params: AttentionParams) -> None:
        """Caches keys and values as `attend` does, for no query."""


class HeadLayers(Protocol):
    def run(self, ops: HeadOps[Value], states: Value) -> tuple[Value, Value]:
        """A row is a token that the model has not read, and the hidden state that gave it.

        Returns the state that stands in for the model's next one, and the vector to score.
        Attention sees the slots before the text's last token in the model's caches.
        """

    def follow(self, ops: HeadOps[Value], states: Value) -> None:
        """Fills the head's own cache, in the model's pass, from the hidden states of all rows."""


class Clusters(NamedTuple):
    """The short list in equal runs, of which only those with the best centroids are scored."""

    centroids: Weight
    used: int


@dataclass(frozen=True, kw_only=True)
class DraftHead:
    """Hidden states are those after the model's final norm."""

    kind: Literal["mtp", "assistant", "tuned"]
    source: str  # where it came from, as a user would name it
    layers: HeadLayers
    weights: tuple[Weight, ...]  # each once, without those of the model that it uses
    stacks: tuple[tuple[Linear, ...], ...] = ()  # as the network's
    output: Weight  # a row for each token: the model's head, or one of `weights`
    short_list: tuple[int, ...]  # the tokens that it chooses among, each once
    clusters: Clusters | None = None  # if set, the short list has all tokens
    logit_scale: float = 1.0
    logit_cap: float | None = None
    # With a cache, which is among the network's, `follow` is called. Each guess then sees those
    # before it, and stands one position further. Without, all stand at the last token's position.
    has_cache: bool = False

    @property
    def lists_all(self) -> bool:
        """Then `short_rows` is all that is needed of `output`."""
        return len(self.short_list) == self.output.shape[0]

    @property
    def held(self) -> list[Weight]:
        """What a backend loads for it."""
        unused = self.output if self.lists_all else None
        return [*(weight for weight in self.weights if weight is not unused), self.short_rows]

    @functools.cached_property
    def short_rows(self) -> Weight:
        """The short list's rows of `output`."""
        shape = len(self.short_list), self.output.shape[1]
        return replace(self.output, name="short_list", shape=shape, picked=self.short_list)
