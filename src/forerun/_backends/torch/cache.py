"""The memory behind the KV cache, on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forerun._backends.torch.layout import FIRST_PAGE, PAGE_TOKENS
from forerun._models.caches import CacheGroup


def page_bytes(group: CacheGroup, dtype: torch.dtype) -> int:
    spec = group.spec
    return PAGE_TOKENS * group.layers * 2 * spec.kv_heads * spec.head_dim * dtype.itemsize


class KvCache:
    """The storage of one cache group. A cell is one token's place in a page.

    A page's keys are transposed, which lets `PageReader` score them where they lie.
    """

    def __init__(self, group: CacheGroup, pages: int, dtype: torch.dtype, place: torch.device):
        spec, self.window = group.spec, group.spec.window
        self.layers, self.kv_heads, self.head_dim = group.layers, spec.kv_heads, spec.head_dim
        # Left uninitialised, so that on the CPU only the pages in use take memory.
        tiles = group.layers, FIRST_PAGE + pages, spec.kv_heads
        self.keys = torch.empty((*tiles, spec.head_dim, PAGE_TOKENS), dtype=dtype, device=place)
        self.values = torch.empty((*tiles, PAGE_TOKENS, spec.head_dim), dtype=dtype, device=place)
        self.keys[:, :FIRST_PAGE] = self.values[:, :FIRST_PAGE] = 0
        # The same memory, as each layer's table of rows.
        self.key_rows = self.keys.flatten(1, 3).unbind()
        self.value_rows = self.values.flatten(1, 3).unbind()

    def fresh_sizes(self, rows: int) -> tuple[int, int, int, int]:
        """The shape in which `commit` takes this many rows: key heads, and then value heads."""
        return self.layers, rows, 2 * self.kv_heads, self.head_dim

    def copy_page(self, source: int, target: int) -> None:
        for pages in self.keys, self.values:
            pages[:, FIRST_PAGE + target] = pages[:, FIRST_PAGE + source]


def commit(caches: Sequence[KvCache], cells: Tensor, fresh: Sequence[Tensor]) -> None:
    """Stores a pass's keys and values. `cells` is (lines, rows, groups)."""
    for group, (cache, rows) in enumerate(zip(caches, fresh, strict=True)):
        own = cells[..., group].flatten()
        pages, offsets = own // PAGE_TOKENS, own % PAGE_TOKENS
        keys, values = rows.transpose(0, 1).chunk(2, 2)
        cache.keys[:, pages, :, :, offsets] = keys
        cache.values[:, pages, :, offsets] = values
