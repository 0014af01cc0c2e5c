"""Which keys each row of a pass sees: by ancestry, within a window, and in an indexer's blocks."""

import torch
from torch import Tensor

from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.layout import FIRST_PAGE, PAGE_TOKENS, TableColumn
from forerun._backends.torch.pages import Fresh, PageReader
from forerun._models.ops import IndexerParams


def sees(enter: Tensor, leave: Tensor) -> Tensor:
    """At [line, i, j]: whether j is i or one of its ancestors."""
    return (enter[:, None] <= enter[..., None]) & (enter[..., None] < leave[:, None])


class GroupView:
    """One cache group in a pass. A line's keys are the cached ones, padding, then its own rows'."""

    def __init__(self, cache: KvCache, table: Tensor, starts: Tensor, slots: Tensor, own: Tensor):
        pages, count = table[:, TableColumn.PAGES :] + FIRST_PAGE, slots.shape[1]
        columns = torch.arange(pages.shape[1] * PAGE_TOKENS, device=table.device)
        key_slots = table[:, TableColumn.FIRST_SLOT, None] + columns
        cached = key_slots < starts[:, None]
        self._slots, self._page_slots = slots, key_slots
        self.pages = PageReader(cache, pages, cached)
        self.visible = torch.cat([cached[:, None, :-count].expand(-1, count, -1), own], 2)
        if cache.window:
            distances = slots[..., None] - self.key_slots()[:, None]
            self.visible = self.visible & (distances < cache.window)
        self.fresh: dict[int, Fresh] = {}  # by layer

    def key_slots(self) -> Tensor:
        """(lines, keys)"""
        return torch.cat([self._page_slots[:, : -self._slots.shape[1]], self._slots], 1)


def choose_blocks(
    view: GroupView, products: Tensor, slots: Tensor, visible: Tensor, params: IndexerParams
) -> Tensor:
    """A selection: at [line, row, 1 + n], whether the row attends to block n.

    `products` (lines, heads, rows, keys) are of the queries and the keys. `slots` (lines, rows, 1)
    and `visible` are for the same rows.
    """
    size, key_slots = params.block_size, view.key_slots()
    keys, count = key_slots.shape[1], view.fresh[params.cache.layer][0].shape[1]
    # A block can end at every `size`th cached key, and at any of the pass's own.
    ends = torch.arange(keys // size, device=slots.device) * size + size - 1
    own = torch.arange(count, device=slots.device) + (keys - count)
    columns = torch.cat([ends, own])
    end_slots = key_slots.index_select(1, columns)[:, None]
    whole = visible.index_select(2, columns) & (end_slots % size == size - 1) & (end_slots <= slots)
    whole = whole & torch.cat([ends < keys - count, own >= 0])  # so that no key counts twice

    scores = products.index_select(3, columns).float().relu().sum(1)
    # Along a row's path, columns are in the order of their slots.
    order = torch.where(whole, scores, -1.0).sort(dim=2, descending=True, stable=True).indices
    is_best = torch.arange(order.shape[2], device=slots.device) < params.blocks
    numbers = torch.where(whole, end_slots // size + 1, 0).gather(2, order) * is_best
    return visible.new_zeros(*slots.shape[:2], keys + 1).scatter(2, numbers, True)


def selected(view: GroupView, selection: Tensor, slots: Tensor, block_size: int) -> Tensor:
    """At [line, row, key]: whether the key is in a chosen block, or after the last whole one."""
    blocks = (view.key_slots() // block_size)[:, None]
    places = (blocks + 1).clamp(max=selection.shape[2] - 1).expand(-1, slots.shape[1], -1)
    return selection.gather(2, places) | (blocks >= (slots + 1) // block_size)
