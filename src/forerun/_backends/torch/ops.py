"""A pass over the paged cache.

It changes nothing: it reads the cache, and returns its rows' keys and values for the caller to
store once it knows which rows are kept. So a draft needs no scratch space.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from forerun._backends.torch.layers import Rotary, TensorOps, grouped_attention, grouped_mask
from forerun._backends.torch.layout import (
    FIRST_CELL,
    PAGE_TOKENS,
    ZERO_CELL,
    LineColumn,
    OutputColumn,
    RowColumn,
)
from forerun._models.forward import forward
from forerun._models.network import Attention, Network


class Transformer:
    """What lasts from pass to pass."""

    def __init__(self, network: Network, weights: dict[str, Tensor], cache: Tensor) -> None:
        self.network, self.weights = network, weights
        self.cache = cache  # (layers, cells, kv_heads of keys and then of values, head_dim)
        self.rotary = Rotary(network.architecture, cache.device)

    def run(
        self,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The outputs' logits, and the rows' keys and values, shaped like the cache."""
        ops = _Pass(self, lines, rows, outputs, last_samples, between_layers)
        return forward(ops, self.network), torch.stack(ops.fresh).flatten(1, 2)


def sees(enter: Tensor, leave: Tensor) -> Tensor:
    """At [line, i, j]: whether j is i or one of its ancestors."""
    return (enter[:, None] <= enter[..., None]) & (enter[..., None] < leave[:, None])


class _Pass(TensorOps):
    def __init__(
        self,
        model: Transformer,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None,
    ) -> None:
        tokens, last = (
            rows[..., RowColumn.TOKEN],
            last_samples.index_select(0, lines[:, LineColumn.SLOT]),
        )
        tokens, positions = (
            torch.where(tokens < 0, last[:, None], tokens),
            rows[..., RowColumn.POSITION],
        )
        super().__init__(model.weights, model.rotary, tokens, positions, model.cache.dtype)
        self._cache, self._between_layers = model.cache, between_layers
        self._output_rows = outputs[..., OutputColumn.ROW, None]
        self.fresh: list[Tensor] = []

        # A line's keys are its cached positions, then padding, then its own rows.
        offsets = torch.arange(PAGE_TOKENS, device=rows.device)
        cells = (lines[:, LineColumn.PAGES :, None] * PAGE_TOKENS + offsets + FIRST_CELL).flatten(1)
        columns = torch.arange(cells.shape[1], device=rows.device)
        cached = columns < lines[:, LineColumn.START, None]
        self._cells = torch.where(cached, cells, ZERO_CELL)
        count = rows.shape[1]
        own = sees(rows[..., RowColumn.ENTER], rows[..., RowColumn.LEAVE])
        self._visible = torch.cat([cached[:, None, :-count].expand(-1, count, -1), own], 2)
        before = columns[:-count].expand(rows.shape[0], -1)
        self._key_positions = torch.cat([before, positions], 1)
        self._masks: dict[int, Tensor] = {}  # by window

    def outputs(self, x: Tensor) -> Tensor:
        if self._positions.shape[1] == 1:
            return x
        self._masks = {}
        return super().outputs(x)

    def _of_outputs(self, x: Tensor) -> Tensor:
        return x.gather(1, self._output_rows.expand(-1, -1, x.shape[2]))

    def _mix(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        if self._between_layers is not None:
            self._between_layers()
        fresh = torch.cat([keys, values], 2)
        self.fresh.append(fresh)
        known = self._cache[attention.layer].index_select(0, self._cells.flatten())
        known = known.view(*self._cells.shape, *fresh.shape[2:])
        known[:, -fresh.shape[1] :] = fresh
        mask = self._mask(attention.window or 0, queries.shape[2] // keys.shape[2])
        keys, values = known.transpose(1, 2).chunk(2, 1)
        return grouped_attention(queries, keys, values, mask, attention, fused=True)

    def _mask(self, window: int, group: int) -> Tensor:
        if window not in self._masks:
            visible = self._visible
            if window:
                distances = self._positions[..., None] - self._key_positions[:, None]
                visible = visible & (distances < window)
            if self._outputs_only:
                visible = self._of_outputs(visible)
            self._masks[window] = grouped_mask(visible, group, self._cache.dtype)
        return self._masks[window]
