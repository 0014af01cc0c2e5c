"""The delta rule's value heads, which llama.cpp's converter puts in another order.

It has to be undone, or done, when an adapter and its base are in different formats.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from forerun._formats.tensors import StoredTensor, to_floats
from forerun._models.adapter import LowRank
from forerun._models.blocks.base import Block
from forerun._models.blocks.delta_rule import DeltaRule
from forerun._models.weight import Weight


@dataclass(frozen=True)
class _PickedColumns(StoredTensor):
    original: StoredTensor
    columns: tuple[int, ...] = field(repr=False)

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return (self.original,)

    def read(self, start: int, stop: int) -> bytes:
        values = to_floats(self.original.read(start, stop), self.original.type)
        return values.reshape(stop - start, -1)[:, self.columns].tobytes()


def reorder_heads(linears: dict[Weight, LowRank], blocks: Sequence[Block], tiled: bool) -> None:
    """Changes the terms of an adapter whose heads are `tiled`, or not, to the blocks' order."""
    for rule in _rules(blocks):
        keys, values, size = rule.params.key_heads, rule.params.value_heads, rule.params.value_dim
        if rule.params.tiled == tiled or keys in (1, values):
            continue
        # For each of the block's heads, its place in the adapter: a grid, read by columns.
        rows = values // keys if tiled else keys
        order = [head % rows * (values // rows) + head // rows for head in range(values)]
        for linear, width in zip(rule.inputs, (size, size, 1, 1), strict=True):
            if term := linears.get(linear.weight):
                picked = _places(term.b.shape[0], order, width)
                linears[linear.weight] = term._replace(b=replace(term.b, picked=picked))
        if term := linears.get(rule.output.weight):
            a, columns = term.a.stored, _places(values * size, order, size)
            stored = _PickedColumns(a.name, a.file, a.offset, "F32", a.shape, a, columns)
            name = f"{term.a.name} with heads {order}"  # which is part of its recipe
            linears[rule.output.weight] = term._replace(a=Weight(name, stored, a.shape))


def _rules(blocks: Sequence[Block]) -> Iterator[DeltaRule]:
    for block in blocks:
        if isinstance(rule := getattr(block, "inner", block), DeltaRule):
            yield rule


def _places(count: int, order: Sequence[int], width: int) -> tuple[int, ...]:
    """The heads are the last of `count` items, and have `width` items each."""
    first = count - len(order) * width
    return *range(first), *(first + head * width + i for head in order for i in range(width))
