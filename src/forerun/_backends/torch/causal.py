"""A prefill's attention without a mask, which FlashAttention would not take."""

import itertools
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.device import Device
from forerun._backends.torch.layout import PREFILL_STEP, Prefill, round_up
from forerun._backends.torch.pages import Fresh, PageReader
from forerun._models.ops import AttentionParams

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias


class CausalAttention:
    """Rows that follow cached keys need the causal triangle aligned to the lower right.

    Only CUDA has kernels for that. Elsewhere PyTorch would build a mask in every layer.
    """

    def __init__(self, device: Device) -> None:
        self._step = PREFILL_STEP if device.asynchronous else 1
        self._bias = None
        if device.asynchronous and device.place.type != "mps":
            from torch.nn.attention import bias  # it imports the compiler, which takes seconds

            self._bias = bias

    def suits(self, prefill: Prefill, params: AttentionParams) -> bool:
        window = params.cache.spec.window
        return (
            prefill.chains
            and (self._bias is not None or not any(prefill.starts))
            and (not window or prefill.end <= window)
            and params.cap is None  # no fused kernel has these two
            and params.sinks is None
        )

    def attend(
        self,
        queries: Tensor,
        fresh: Fresh,
        pages: PageReader,
        prefill: Prefill,
        params: AttentionParams,
    ) -> Tensor:
        """`queries` is (lines, rows, heads, head_dim)."""
        own = torch.cat(fresh, 2).transpose(1, 2)
        cached = pages.copy(params.cache.layer) if any(prefill.starts) else None
        results, (_, heads, rows, head_dim), done = [], own.shape, 0
        for start, alike in itertools.groupby(prefill.starts):
            lines = slice(done, done := done + len(list(alike)))
            # The queries are padded on both sides to whole steps. The keys end where they do, so
            # the triangle stays in its place, and there are few shapes for all starts and lengths.
            before, end = start % self._step, round_up(start + rows, self._step)
            known = own.new_zeros(lines.stop - lines.start, heads, end, head_dim)
            if cached is not None:
                known[:, :, :start] = cached[lines, :, :start]
            known[:, :, start : start + rows] = own[lines]
            padding = 0, 0, before, end - start - rows
            mixed = self._run(
                functional.pad(queries[lines].transpose(1, 2), padding), known, params
            )
            results.append(mixed[:, :, before : before + rows].transpose(1, 2))
        return torch.cat(results).flatten(2)

    def _run(self, queries: Tensor, known: Tensor, params: AttentionParams) -> Tensor:
        """Each KV head is a batch, broadcast to its query heads, so no kernel has to know GQA."""
        (lines, _, rows, head_dim), count = queries.shape, known.shape[2]
        grouped = queries.reshape(lines * params.cache.spec.kv_heads, -1, rows, head_dim)
        keys, values = (
            half.flatten(0, 1)[:, None].expand(-1, grouped.shape[1], -1, -1)
            for half in known.chunk(2, 1)
        )
        triangle = None if rows == count else self._lower_right(rows, count)
        mixed = functional.scaled_dot_product_attention(
            grouped, keys, values, triangle, is_causal=triangle is None, scale=params.scale
        )
        return mixed.reshape(queries.shape)

    def _lower_right(self, rows: int, keys: int) -> Tensor:
        """`causal_lower_right` would also allocate 2 * rows * keys floats, and never use them."""
        assert self._bias is not None
        triangle: CausalBias = Tensor._make_subclass(self._bias.CausalBias, torch.empty(0))
        self._bias.CausalBias.__init__(triangle, self._bias.CausalVariant.LOWER_RIGHT, rows, keys)
        return triangle
