"""The memory behind the KV cache, on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun._backends.torch.layout import FIRST_CELL, PAGE_TOKENS, ZERO_CELL
from forerun._models.caches import CacheGroup


def page_bytes(group: CacheGroup, dtype: torch.dtype) -> int:
    spec = group.spec
    return PAGE_TOKENS * group.layers * 2 * spec.kv_heads * spec.head_dim * dtype.itemsize


class KvCache:
    """The storage of one cache group. A cell holds one token's keys and values."""

    def __init__(self, group: CacheGroup, pages: int, dtype: torch.dtype, place: torch.device):
        spec, self.window = group.spec, group.spec.window
        # (layers, cells, key heads and then value heads, head_dim). It is left uninitialised, so
        # that on the CPU only the pages in use take memory.
        sizes = group.layers, FIRST_CELL + pages * PAGE_TOKENS, 2 * spec.kv_heads, spec.head_dim
        self.cells = torch.empty(sizes, dtype=dtype, device=place)
        self.cells[:, ZERO_CELL] = 0

    def copy_page(self, source: int, target: int) -> None:
        pages = self.cells[:, FIRST_CELL:].unflatten(1, (-1, PAGE_TOKENS))  # type: ignore[no-untyped-call]
        pages[:, target] = pages[:, source]


def commit(caches: Sequence[KvCache], cells: Tensor, fresh: Sequence[Tensor]) -> None:
    """Stores a pass's keys and values. `cells` is (lines, rows, groups)."""
    for group, (cache, rows) in enumerate(zip(caches, fresh, strict=True)):
        cache.cells.index_copy_(1, cells[..., group].flatten(), rows)
