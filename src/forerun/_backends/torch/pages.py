"""Attention that reads the cache's pages where they lie, however they are scattered.

`embedding_bag` sums rows of a table, chosen by index and each with a weight, and never copies them.
It has a kernel for every device, and its shapes do not depend on the indexes. Both of attention's
products are such sums, with one bag for each query and page:

- A page's keys are transposed, so their rows, weighted by the query, sum to the page's scores.
- Its values, weighted by their shares of the softmax, sum to the page's part of the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.layout import PAGE_TOKENS, ZERO_CELL
from forerun._models.ops import AttentionParams


class _Bags(NamedTuple):
    """In the order (lines, pages, kv_heads, queries), so that all who read a page are together."""

    rows: Tensor
    offsets: Tensor

    @staticmethod
    def of(rows: Tensor, queries: int) -> "_Bags":
        """`rows` is (lines, pages, kv_heads, rows in a bag)."""
        flat = rows.int()[:, :, :, None].expand(-1, -1, -1, queries, -1).flatten()
        size = rows.shape[3]
        offsets = torch.arange(flat.shape[0] // size, dtype=torch.int32, device=rows.device) * size
        return _Bags(flat, offsets)

    def sums(self, table: Tensor, weights: Tensor) -> Tensor:
        """`weights` is (lines, pages, kv_heads, queries, rows in a bag)."""
        sums = functional.embedding_bag(
            self.rows,
            table.flatten(0, 2),
            self.offsets,
            mode="sum",
            per_sample_weights=weights.flatten(),
        )
        return sums.view(*weights.shape[:4], table.shape[3])


class PageReader:
    """One cache group's pages in a pass.

    Queries and fresh rows are (lines, rows, heads, head_dim). The fresh rows are the pass's own,
    and take the place of a line's last keys, which are never cached ones.
    """

    def __init__(self, cache: KvCache, pages: Tensor, cached: Tensor) -> None:
        """`pages` is (lines, pages). `cached` (lines, keys) is false where a cell holds junk."""
        self._cache, self._pages, self._cached = cache, pages, cached
        self._bags: dict[int, tuple[_Bags, _Bags]] = {}  # by query heads; all layers share them
        self._rows = 0  # that the bags are for

    def attend(
        self,
        queries: Tensor,
        fresh: Tensor,
        visible: Tensor,
        params: AttentionParams,
        sinks: Tensor | None,
    ) -> Tensor:
        """`fresh` has key heads and then value heads, and `visible` is (lines, rows, keys)."""
        (lines, rows, heads, head_dim), layer = queries.shape, params.cache.layer
        keys, values = fresh.chunk(2, 2)
        scores = self.products(layer, queries * params.scale, keys)
        if params.cap:
            scores = (scores.float() / params.cap).tanh() * params.cap
        scores = torch.where(visible[:, None], scores, -torch.inf)  # adding would keep a NaN
        shares = scores.softmax(-1)
        if sinks is not None:
            total = scores.float().logsumexp(-1, keepdim=True)
            shares = shares * (total - sinks[:, None, None]).sigmoid()
        shares = shares.to(values.dtype).view(lines, values.shape[2], -1, shares.shape[3])
        by_page = shares.view(*shares.shape[:3], -1, PAGE_TOKENS).permute(0, 3, 1, 2, 4)
        mixed = self._bags_for(queries)[1].sums(self._cache.values[layer], by_page).sum(1)
        mixed = mixed + shares[..., -values.shape[1] :] @ values.transpose(1, 2)
        return mixed.view(lines, heads, rows, head_dim).transpose(1, 2).flatten(2)

    def products(self, layer: int, queries: Tensor, fresh_keys: Tensor) -> Tensor:
        """(lines, heads, rows, keys). Those of a key that is neither cached nor fresh are junk."""
        lines, rows, heads, head_dim = queries.shape
        grouped = queries.transpose(1, 2).reshape(lines, self._cache.kv_heads, -1, head_dim)
        weights = grouped[:, None].expand(-1, self._pages.shape[1], -1, -1, -1)
        by_page = self._bags_for(queries)[0].sums(self._cache.keys[layer], weights)
        products = by_page.permute(0, 2, 3, 1, 4).flatten(3)
        products[..., -fresh_keys.shape[1] :] = grouped @ fresh_keys.permute(0, 2, 3, 1)
        return products.view(lines, heads, rows, -1)

    def copy(self, layer: int, fresh: Tensor | None = None) -> Tensor:
        """For a prefill: (lines, key and then value heads, keys, head_dim), with zeros for junk."""
        cache, numbers = self._cache, self._pages.flatten()
        tiles = (
            cache.keys[layer].index_select(0, numbers).mT,
            cache.values[layer].index_select(0, numbers),
        )
        lines, pages = self._pages.shape
        known = cache.keys.new_empty(lines, 2 * cache.kv_heads, pages, PAGE_TOKENS, cache.head_dim)
        for half, part in zip(known.chunk(2, 1), tiles, strict=True):
            half.copy_(part.view(lines, pages, *part.shape[1:]).transpose(1, 2))
        known = known.flatten(2, 3).masked_fill_(~self._cached[:, None, :, None], 0)
        if fresh is not None:
            known[:, :, -fresh.shape[1] :] = fresh.transpose(1, 2)
        return known

    def _bags_for(self, queries: Tensor) -> tuple[_Bags, _Bags]:
        """For the keys, and for the values."""
        cache, (_, rows, heads, _) = self._cache, queries.shape
        if rows != self._rows:
            self._bags, self._rows = {}, rows
        if heads not in self._bags:
            counting = torch.arange(
                max(cache.kv_heads, cache.head_dim, PAGE_TOKENS), device=queries.device
            )
            tiles = (self._pages[..., None] * cache.kv_heads + counting[: cache.kv_heads])[
                ..., None
            ]
            cached = self._cached.view(*self._pages.shape, 1, PAGE_TOKENS)
            keys = tiles * cache.head_dim + counting[: cache.head_dim]
            values = torch.where(cached, tiles * PAGE_TOKENS + counting[:PAGE_TOKENS], ZERO_CELL)
            count = heads // cache.kv_heads * rows
            self._bags[heads] = _Bags.of(keys, count), _Bags.of(values, count)
        return self._bags[heads]
