"""Attention that reads the cache's pages where they lie, however they are scattered.

`embedding_bag` sums rows of a table, chosen by index and each with a weight, and never copies them.
It has a kernel for every device, and its shapes do not depend on the indexes. Both of attention's
products are such sums, with one bag for each query and page:

- A page's keys are transposed, so their rows, weighted by the query, sum to the page's scores.
- Its values, weighted by their shares of the softmax, sum to the page's part of the result.
"""

from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.layout import PAGE_TOKENS, ZERO_CELL
from forerun._models.ops import AttentionParams

Fresh = tuple[Tensor, Tensor]  # a pass's own keys and values, (lines, rows, kv_heads, head_dim)


_Bags = tuple[Tensor, Tensor]  # rows of the cache, and where each bag starts among them
_P = ParamSpec("_P")
_R = TypeVar("_R")


def _opaque(function: Callable[_P, _R], fake: Callable[..., _R]) -> Callable[_P, _R]:
    """torch.compile calls it as it is. `fake` gives the results' shapes.

    Inductor takes many minutes to simplify indexes that flatten several sizes which may vary.
    """
    operation = torch.library.custom_op(f"forerun::{function.__name__}", function, mutates_args=())
    operation.register_fake(fake)

    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        chosen: Callable[..., _R] = operation if torch.compiler.is_compiling() else function
        return chosen(*args, **kwargs)

    return call


def _bags(rows: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """`rows` is (lines, kv_heads, pages, rows in a bag). A page's readers come together."""
    flat, size = rows.int()[:, :, :, None].expand(-1, -1, -1, queries, -1).flatten(), rows.shape[3]
    return flat, torch.arange(flat.shape[0] // size, dtype=torch.int32, device=rows.device) * size


def _sums(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """`weights` is (lines * kv_heads, pages, queries, rows in a bag)."""
    sums = torch.embedding_bag(table, rows, offsets, per_sample_weights=weights.flatten())[0]
    return sums.view(*weights.shape[:3], -1)


def _products(
    table: Tensor, rows: Tensor, offsets: Tensor, queries: Tensor, fresh: Tensor, pages: int
) -> Tensor:
    lines, count, heads, head_dim = queries.shape
    keys = fresh.permute(0, 2, 3, 1).flatten(0, 1)
    grouped = queries.transpose(1, 2).reshape(keys.shape[0], -1, head_dim)
    by_page = _sums(table, rows, offsets, grouped.unsqueeze(1).expand(-1, pages, -1, -1))
    products = by_page.transpose(1, 2).flatten(2)
    products[..., -keys.shape[2] :] = grouped.bmm(keys)
    return products.view(lines, heads, count, -1)


def _mixture(table: Tensor, rows: Tensor, offsets: Tensor, shares: Tensor, fresh: Tensor) -> Tensor:
    """From shares (lines, heads, rows, keys) to (lines, heads, rows, head_dim)."""
    values = fresh.transpose(1, 2).flatten(0, 1)
    grouped = shares.reshape(values.shape[0], -1, shares.shape[3])
    by_page = grouped.view(*grouped.shape[:2], -1, PAGE_TOKENS).transpose(1, 2)
    mixed = _sums(table, rows, offsets, by_page).sum(1)
    return mixed.baddbmm_(grouped[..., -values.shape[1] :], values).view(*shares.shape[:3], -1)


_bags_of = _opaque(
    _bags,
    lambda rows, queries: (
        rows.new_empty(rows.numel() * queries, dtype=torch.int32),
        rows.new_empty(rows[..., 0].numel() * queries, dtype=torch.int32),
    ),
)
_products_of = _opaque(
    _products,
    lambda table, rows, offsets, queries, fresh, pages: table.new_empty(
        *queries.transpose(1, 2).shape[:3], pages * PAGE_TOKENS
    ),
)
_mixture_of = _opaque(
    _mixture,
    lambda table, rows, offsets, shares, fresh: table.new_empty(*shares.shape[:3], table.shape[1]),
)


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
        layer = params.cache.layer
        scores = self.products(layer, queries * params.scale, fresh[0])
        if params.cap:
            scores = (scores.float() / params.cap).tanh() * params.cap
        shares = scores.masked_fill_(hidden, -torch.inf).softmax(-1)  # adding would keep a NaN
        if sinks is not None:
            total = scores.float().logsumexp(-1, keepdim=True)
            shares = shares * (total - sinks[:, None, None]).sigmoid()
        table, bags = self._cache.value_rows[layer], self._bags_for(queries)[1]
        return (
            _mixture_of(table, *bags, shares.to(table.dtype), fresh[1]).transpose(1, 2).flatten(2)
        )

    def products(self, layer: int, queries: Tensor, fresh_keys: Tensor) -> Tensor:
        """(lines, heads, rows, keys). Those of a key that is neither cached nor fresh are junk."""
        table, bags = self._cache.key_rows[layer], self._bags_for(queries)[0]
        return _products_of(table, *bags, queries, fresh_keys, self._pages.shape[1])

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

    def _bags_for(self, queries: Tensor) -> tuple[_Bags, _Bags]:
        """For the keys and for the values."""
        count = queries.shape[1] * (queries.shape[2] // self._cache.kv_heads)  # for each KV head
        if self._bags is None or self._bags[0] != count:
            cache, (lines, pages) = self._cache, self._pages.shape
            heads, dimensions, cells = (
                torch.arange(count, device=self._pages.device)
                for count in (cache.kv_heads, cache.head_dim, PAGE_TOKENS)
            )
            tiles = self._pages[:, None, :, None] * cache.kv_heads + heads[:, None, None]
            cached = self._cached.view(lines, 1, pages, PAGE_TOKENS)
            keys = tiles * cache.head_dim + dimensions
            values = torch.where(cached, tiles * PAGE_TOKENS + cells, ZERO_CELL)
            self._bags = count, _bags_of(keys, count), _bags_of(values, count)
        return self._bags[1:]
