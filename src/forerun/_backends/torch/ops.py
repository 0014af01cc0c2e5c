"""A pass over the paged cache.

A pass only reads the cache. It returns its rows' keys and values, and the caller commits them once
it knows which rows are kept. So a draft needs no scratch space.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.layers import Rotary, TensorOps, grouped_attention, grouped_mask
from forerun._backends.torch.layout import (
    FIRST_CELL,
    PAGE_TOKENS,
    ZERO_CELL,
    LineColumn,
    OutputColumn,
    RowColumn,
    TableColumn,
)
from forerun._models.forward import forward, logits
from forerun._models.network import Network
from forerun._models.ops import AttentionParams


class Transformer:
    """The state that all passes share: weights, KV caches and rope tables."""

    def __init__(self, network: Network, weights: dict[str, Tensor], caches: list[KvCache]) -> None:
        self.network, self.weights, self.caches = network, weights, caches
        self.rotary = Rotary(network, weights[network.embedding.name].device)

    def run(
        self,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        tables: Sequence[Tensor],
        last_samples: Tensor,
        between_layers: Callable[[], None] | None = None,
        hidden_states: bool = False,
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the outputs' logits or hidden states, and each group's new keys and values."""
        ops = _PagedOps(self, lines, rows, outputs, tables, last_samples, between_layers)
        network, x = self.network, forward(ops, self.network)
        x = ops.hidden_states(x, network.final_norm) if hidden_states else logits(ops, network, x)
        return x, [torch.stack(view.fresh).flatten(1, 2) for view in ops.views]


def sees(enter: Tensor, leave: Tensor) -> Tensor:
    """At [line, i, j]: whether j is i or one of its ancestors."""
    return (enter[:, None] <= enter[..., None]) & (enter[..., None] < leave[:, None])


class _GroupView:
    """One cache group in a pass. A line's keys are the cached ones, padding, then its own rows'."""

    def __init__(self, cache: KvCache, table: Tensor, starts: Tensor, slots: Tensor, own: Tensor):
        offsets, count = torch.arange(PAGE_TOKENS, device=table.device), slots.shape[1]
        cells = (table[:, TableColumn.PAGES :, None] * PAGE_TOKENS + offsets + FIRST_CELL).flatten(
            1
        )
        columns = torch.arange(cells.shape[1], device=table.device)
        key_slots = table[:, TableColumn.FIRST_SLOT, None] + columns
        cached = key_slots < starts[:, None]
        self.cells = torch.where(cached, cells, ZERO_CELL)  # (lines, keys)
        self.visible = torch.cat([cached[:, None, :-count].expand(-1, count, -1), own], 2)
        if cache.window:
            key_slots = torch.cat([key_slots[:, :-count], slots], 1)
            self.visible = self.visible & (slots[..., None] - key_slots[:, None] < cache.window)
        self.fresh: list[Tensor] = []  # by layer


class _PagedOps(TensorOps):
    def __init__(
        self,
        model: Transformer,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        tables: Sequence[Tensor],
        last_samples: Tensor,
        between_layers: Callable[[], None] | None,
    ) -> None:
        tokens = rows[..., RowColumn.TOKEN]
        last = last_samples.index_select(0, lines[:, LineColumn.SAMPLER])
        tokens = torch.where(tokens < 0, last[:, None], tokens)
        dtype = model.weights[model.network.embedding.name].dtype
        super().__init__(model.weights, model.rotary, tokens, rows[..., RowColumn.POSITION], dtype)
        self._caches, self._between_layers = model.caches, between_layers
        self._output_rows = outputs[..., OutputColumn.ROW, None]

        own = sees(rows[..., RowColumn.ENTER], rows[..., RowColumn.LEAVE])
        own = own | (
            torch.arange(rows.shape[1], device=rows.device) < rows[..., RowColumn.BOUND, None]
        )
        starts, slots = lines[:, LineColumn.START], rows[..., RowColumn.SLOT]
        self.views = [
            _GroupView(cache, table, starts, slots, own)
            for cache, table in zip(model.caches, tables, strict=True)
        ]
        self._masks: dict[tuple[int, int, bool], Tensor] = {}

    def select_rows(self, x: Tensor) -> Tensor:
        return x if self._positions.shape[1] == 1 else super().select_rows(x)

    def _of_outputs(self, x: Tensor) -> Tensor:
        return x.gather(1, self._output_rows.expand(-1, -1, x.shape[2]))

    def _mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        if self._between_layers is not None:
            self._between_layers()
        group, fresh = params.cache.group, torch.cat([keys, values], 2)
        view = self.views[group]
        view.fresh.append(fresh)
        known = self._caches[group].cells[params.cache.layer].index_select(0, view.cells.flatten())
        known = known.view(*view.cells.shape, *fresh.shape[2:])
        known[:, -fresh.shape[1] :] = fresh
        mask = self._mask(group, queries.shape[2] // keys.shape[2], fresh.dtype)
        keys, values = known.transpose(1, 2).chunk(2, 1)
        return grouped_attention(queries, keys, values, mask, params, fused=True)

    def _mask(self, group: int, gqa: int, dtype: torch.dtype) -> Tensor:
        if (key := (group, gqa, self._outputs_only)) not in self._masks:
            visible = self.views[group].visible
            visible = self._of_outputs(visible) if self._outputs_only else visible
            self._masks[key] = grouped_mask(visible, gqa, dtype)
        return self._masks[key]
