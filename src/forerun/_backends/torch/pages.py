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

from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.layout import PAGE_TOKENS, ZERO_CELL
from forerun._models.ops import AttentionParams

Fresh = tuple[Tensor, Tensor]  # a pass's own keys and values, (lines, rows, kv_heads, head_dim)


class _Bags(NamedTuple):
    """In the order (lines, kv_heads, pages, queries), so that a page's readers are together."""

    rows: Tensor
    offsets: Tensor

    @staticmethod
    def of(rows: Tensor, queries: int) -> "_Bags":
        """`rows` is (lines, kv_heads, pages, rows in a bag)."""
        flat = rows.int()[:, :, :, None].expand(-1, -1, -1, queries, -1).flatten()
        size = rows.shape[3]
        offsets = torch.arange(flat.shape[0] // size, dtype=torch.int32, device=rows.device) * size
        return _Bags(flat, offsets)

    def sums(self, table: Tensor, weights: Tensor) -> Tensor:
        """`weights` is (lines * kv_heads, pages, queries, rows in a bag)."""
        flat = weights.flatten()
        sums = torch.embedding_bag(table, self.rows, self.offsets, per_sample_weights=flat)[0]
        return sums.view(*weights.shape[:3], -1)


class PageReader:
    """One cache group's pages in a pass. Queries are (lines, rows, heads, head_dim).

    The fresh rows take the place of a line's last keys, which are never cached ones.
    """

    def __init__(self, cache: KvCache, pages: Tensor, cached: Tensor) -> None:
        """`pages` is (lines, pages). `cached` (lines, keys) is false where a cell holds junk."""
        self._cache, self._pages, self._cached = cache, pages, cached
        self._bags: tuple[int, _Bags, _Bags] | None = None  # the layers share them

    def attend(
        self,
        queries: Tensor,
        fresh: Fresh,
        hidden: Tensor,
        params: AttentionParams,
        sinks: Tensor | None,
    ) -> Tensor:
        """`hidden` is (lines, 1, rows, keys), and true where a row does not see a key."""
        (lines, rows, heads, head_dim), layer = queries.shape, params.cache.layer
        scores = self.products(layer, queries * params.scale, fresh[0])
        if params.cap:
            scores = (scores.float() / params.cap).tanh() * params.cap
        shares = scores.masked_fill_(hidden, -torch.inf).softmax(-1)  # adding would keep a NaN
        if sinks is not None:
            total = scores.float().logsumexp(-1, keepdim=True)
            shares = shares * (total - sinks[:, None, None]).sigmoid()
        values, pages = fresh[1].transpose(1, 2).flatten(0, 1), self._pages.shape[1]
        shares = shares.to(values.dtype).view(values.shape[0], -1, pages * PAGE_TOKENS)
        by_page = shares.view(*shares.shape[:2], pages, PAGE_TOKENS).transpose(1, 2)
        bags = self._bags_for(shares.shape[1])[1]
        mixed = bags.sums(self._cache.value_rows[layer], by_page).sum(1)
        mixed = mixed.baddbmm_(shares[..., -values.shape[1] :], values)
        return mixed.view(lines, heads, rows, head_dim).transpose(1, 2).flatten(2)

    def products(self, layer: int, queries: Tensor, fresh_keys: Tensor) -> Tensor:
        """(lines, heads, rows, keys). Those of a key that is neither cached nor fresh are junk."""
        lines, rows, heads, head_dim = queries.shape
        keys = fresh_keys.permute(0, 2, 3, 1).flatten(0, 1)
        grouped = queries.transpose(1, 2).reshape(keys.shape[0], -1, head_dim)
        weights = grouped.unsqueeze(1).expand(-1, self._pages.shape[1], -1, -1)
        by_page = self._bags_for(grouped.shape[1])[0].sums(self._cache.key_rows[layer], weights)
        products = by_page.transpose(1, 2).flatten(2)
        products[..., -keys.shape[2] :] = grouped.bmm(keys)
        return products.view(lines, heads, rows, -1)

    def copy(self, layer: int, fresh: Fresh | None = None) -> Tensor:
        """For a prefill: (lines, key and then value heads, keys, head_dim), with zeros for junk."""
        cache, numbers, (lines, pages) = self._cache, self._pages.flatten(), self._pages.shape
        keys = cache.keys[layer].index_select(0, numbers).mT
        values = cache.values[layer].index_select(0, numbers)
        known = keys.new_empty(lines, 2 * cache.kv_heads, pages, PAGE_TOKENS, cache.head_dim)
        for half, tiles in zip(known.chunk(2, 1), (keys, values), strict=True):
            half.copy_(tiles.view(lines, pages, *tiles.shape[1:]).transpose(1, 2))
        known = known.flatten(2, 3).masked_fill_(~self._cached[:, None, :, None], 0)
        if fresh is not None:
            known[:, :, -fresh[0].shape[1] :] = torch.cat(fresh, 2).transpose(1, 2)
        return known

    def _bags_for(self, queries: int) -> tuple[_Bags, _Bags]:
        """For the keys and for the values, with this many queries for each KV head."""
        if self._bags is None or self._bags[0] != queries:
            cache, (lines, pages) = self._cache, self._pages.shape
            heads, dimensions, cells = (
                torch.arange(count, device=self._pages.device)
                for count in (cache.kv_heads, cache.head_dim, PAGE_TOKENS)
            )
            tiles = self._pages[:, None, :, None] * cache.kv_heads + heads[:, None, None]
            cached = self._cached.view(lines, 1, pages, PAGE_TOKENS)
            keys = tiles * cache.head_dim + dimensions
            values = torch.where(cached, tiles * PAGE_TOKENS + cells, ZERO_CELL)
            self._bags = queries, _Bags.of(keys, queries), _Bags.of(values, queries)
        return self._bags[1:]
