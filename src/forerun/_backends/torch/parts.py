"""Finds what a network's blocks will hand to the operations, before any pass has run."""

import dataclasses
from collections.abc import Iterator
from typing import TypeVar

from forerun._models.network import Network
from forerun._models.weight import Weight

Part = TypeVar("Part")


def parts_of(network: Network, kind: type[Part]) -> list[Part]:
    """Everything of this type that the blocks or the draft head are or hold, at any depth."""

    def within(holder: object) -> Iterator[Part]:
        if isinstance(holder, kind):
            yield holder
        elif isinstance(holder, tuple):
            for item in holder:
                yield from within(item)
        elif dataclasses.is_dataclass(holder) and not isinstance(holder, Weight):
            for field in dataclasses.fields(holder):
                yield from within(getattr(holder, field.name))

    return list(within((*network.blocks, network.draft_head and network.draft_head.layers)))
