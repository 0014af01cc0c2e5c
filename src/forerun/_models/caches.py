"""What blocks remember about a sequence from one step to the next."""

from typing import NamedTuple


class KvSpec(NamedTuple):
    """A cache of keys and values. Layers whose specs are equal share a group."""

    kv_heads: int
    head_dim: int
    window: int | None  # how many positions a row sees, its own included; None: all of them


class CacheGroup(NamedTuple):
    """A page of a group holds the same run of positions for each of the group's layers."""

    spec: KvSpec
    layers: int


class CacheLayer(NamedTuple):
    """Where one block's cache is."""

    spec: KvSpec
    group: int
    layer: int  # counted within the group
    number: int  # counted over all groups


class StatePart(NamedTuple):
    """One operation's part of a sequence's recurrent state, which is one array of float32.

    It is all zeros before the first token. The backend chooses the order within it.
    """

    offset: int
    size: int
