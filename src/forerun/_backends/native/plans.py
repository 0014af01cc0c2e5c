"""The C++ objects that run a network: its cache groups, and the plan of its forward pass."""

from collections.abc import Sequence

from forerun import _native
from forerun._backends.native.heads import HeadRecorder
from forerun._backends.native.weights import PackedWeights
from forerun._models.caches import CacheGroup
from forerun._models.forward import forward_with_head, logits
from forerun._models.network import Network
from forerun._settings.options import KvFormat

_FEW_HEADS = 16  # in a page. Below this, one more would waste too much


def page_bytes(groups: Sequence[CacheGroup], kv_cache: KvFormat = "f16") -> list[int]:
    """The size of a page in each group.

    A spare head makes the number of heads odd. Otherwise, all the pages of one head would compete
    for the same few sets of the processor's cache.
    """
    sizes, format = [], _native.KvFormat[kv_cache]
    for group in groups:
        heads = group.layers * group.spec.kv_heads
        padded = heads | 1 if len(groups) == 1 or heads >= _FEW_HEADS else heads
        sizes.append(_native.KvCache.least_page_bytes(1, padded, group.spec.head_dim, format))
    return sizes


def new_caches(
    groups: Sequence[CacheGroup], pages: Sequence[int], kv_cache: KvFormat = "f16"
) -> tuple[_native.KvCache, ...]:
    sizes, format = page_bytes(groups, kv_cache), _native.KvFormat[kv_cache]
    return tuple(
        _native.KvCache(
            g.layers, g.spec.kv_heads, g.spec.head_dim, g.spec.window or 0, count, size, format
        )
        for g, count, size in zip(groups, pages, sizes, strict=True)
    )


def record_forward(plan: _native.Plan, network: Network, weights: PackedWeights) -> None:
    recorder = HeadRecorder(plan, weights, network.adapters)
    plan.allow_adapters(len(network.adapters))
    x = forward_with_head(recorder, network)
    states = recorder.hidden_states(x, network.final_norm)
    sampled = recorder.hidden_states(x, network.final_norm, _native.RowSet.logits)
    plan.finish(*recorder.finish(logits(recorder, network, x), states, sampled))
