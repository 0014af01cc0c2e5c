"""What some networks would take on a device, and how large their caches can be there."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch

from forerun._backends.budget import divided_layout, shared_layout, state_notes
from forerun._backends.protocol import Capabilities
from forerun._backends.torch.cache import page_bytes
from forerun._backends.torch.device import Device
from forerun._backends.torch.forms import WeightPlan, plan_weights
from forerun._backends.torch.layout import MOST_FIXED_ROWS, MOST_PAIRS, PAGE_TOKENS
from forerun._backends.torch.tables import needs_host
from forerun._cache.layout import CacheLayout
from forerun._errors import SettingError
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.network import Network
from forerun._settings.options import LoadOptions, Quant

_ACCUMULATE_TOKENS = 8  # on an accelerator
_LIBRARY_BYTES = 128 << 20  # kernels, their workspaces and captured graphs
_SAMPLING_BYTES = 64  # for each logit that is sampled: penalties, the noise's hashes and a sort
_MOST_BYTES = 1 << 46
_WIDENED_SHARE = 0.75  # of main memory, the most that weights may take by being widened unasked


class NetworkPlan(NamedTuple):
    network: Network
    dtype: torch.dtype
    weights: WeightPlan
    capabilities: Capabilities


class DevicePlan(NamedTuple):
    """For a model, and then its draft model. No weight has been read."""

    parts: list[NetworkPlan]
    free: int
    needed: int  # for the weights, the wanted tokens and working memory
    tokens: int  # the most, up to those wanted, that leave working memory free; may be 0

    @property
    def weight_bytes(self) -> int:
        return sum(part.weights.bytes for part in self.parts)


def plan_device(
    networks: Sequence[Network],
    options: LoadOptions,
    device: Device,
    dtype_name: str,
    free: int,
    wanted: int,
) -> DevicePlan:
    """By default the caches hold at least `wanted` tokens of one sequence, or as many as fit."""
    dtype, weights, spare = getattr(torch, dtype_name), list[WeightPlan](), free
    for network in networks:
        weights.append(_weights(network, options.quant, device, dtype, spare))
        spare -= weights[-1].bytes
    usual = [_layout(network, options, dtype, spare) for network in networks]

    def least(tokens: int) -> list[CacheLayout]:
        if options.cache_bytes:
            return usual
        return [least_cache(each, dtype, min(tokens, each.context)) for each in networks]

    def beside_weights(caches: list[CacheLayout], tokens: int) -> int:
        working = sum(_working_bytes(network, options, tokens) for network in networks)
        widening = max(plan.working_bytes for plan in weights)
        return sum(cache.budget for cache in caches) + working + widening + _LIBRARY_BYTES

    def is_too_much(tokens: int) -> bool:
        return beside_weights(least(tokens), tokens) > spare

    tokens, caches = wanted, usual
    if is_too_much(wanted):
        pages = range(PAGE_TOKENS, wanted, PAGE_TOKENS)
        tokens = PAGE_TOKENS * bisect.bisect(pages, False, key=is_too_much)
    if tokens and not (options.context and tokens < wanted):  # a context that is given is kept
        tight = least(tokens)
        roomy = [max(pair, key=lambda c: c.budget) for pair in zip(usual, tight, strict=True)]
        caches = roomy if beside_weights(roomy, tokens) <= spare else tight
    parts = [
        NetworkPlan(network, dtype, plan, _capabilities(network, options, device, plan, cache))
        for network, plan, cache in zip(networks, weights, caches, strict=True)
    ]
    needed = free - spare + beside_weights(least(wanted), wanted)
    return DevicePlan(parts, free, needed, min(tokens, caches[0].tokens))


def _weights(
    network: Network, quant: Quant, device: Device, dtype: torch.dtype, free: int
) -> WeightPlan:
    """A CPU without kernels widens a quantised file once, if it has room, and not in every pass."""
    plan = plan_weights(network, quant, device.place, dtype, free)
    if quant != "auto" or plan.kernels or device.asynchronous:
        return plan
    widened = plan_weights(network, "none", device.place, dtype, free)
    return widened if widened.bytes <= _WIDENED_SHARE * free else plan


def least_cache(network: Network, dtype: torch.dtype, tokens: int) -> CacheLayout:
    """The smallest that holds a sequence of this length."""

    def within(size: int) -> CacheLayout:
        return _layout(network, LoadOptions(cache_bytes=size), dtype, 0)

    def holds(size: int) -> bool:
        try:
            return within(size).holds(-(-tokens // PAGE_TOKENS))
        except SettingError:  # not even a page
            return False

    return within(bisect.bisect(range(_MOST_BYTES), False, key=holds))


def _layout(network: Network, options: LoadOptions, dtype: torch.dtype, spare: int) -> CacheLayout:
    sizes = [page_bytes(group, dtype) for group in network.cache_groups]
    shared = shared_layout(network, options, PAGE_TOKENS, sizes, spare)
    return divided_layout(shared, network.context)


def _working_bytes(network: Network, options: LoadOptions, tokens: int) -> int:
    """An estimate, on the high side, of the fixed buffers and of a pass's largest values."""
    config = network.config
    rows = max(MOST_FIXED_ROWS, min(options.prefill_chunk, network.context))
    logits = config.vocab_size * (8 * MOST_FIXED_ROWS + _SAMPLING_BYTES * options.most_sequences)
    widest = max(
        sum(linear.weight.shape[0] for linear in stack) for stack in network.stacks if stack
    )
    blocks = config.blocks(AttentionConfig)
    values = 4 * rows * (4 * widest + max(block.num_heads for block in blocks) * tokens)
    # A decode step's indexes, weights and sums. Captured graphs keep that memory to themselves.
    pairs = max(tokens, min(MOST_PAIRS, MOST_FIXED_ROWS * tokens))
    values += pairs * max(block.num_heads * (16 + block.head_dim // 2) for block in blocks)
    fresh = sum(page_bytes(group, torch.float32) for group in network.cache_groups) // PAGE_TOKENS
    return logits + values + fresh * (rows + MOST_FIXED_ROWS) + 4 * 4 * network.state_size


def _capabilities(
    network: Network, options: LoadOptions, device: Device, weights: WeightPlan, cache: CacheLayout
) -> Capabilities:
    head, notes = network.draft_head, weights.notes
    runs_ahead = device.asynchronous and not needs_host(network)
    if device.asynchronous and not runs_ahead:
        notes.append(
            "this model's tables are looked up on the host, so each step waits for the token "
            "before it, whatever accumulate_tokens is"
        )
    return Capabilities(
        name="torch",
        device=device.name,
        instruction_set=None,
        threads=device.threads,
        reproducible=False,
        weight_formats=weights.formats,
        weight_bytes=weights.bytes,
        notes=notes + state_notes(cache, options),
        cache=cache,
        most_sequences=options.most_sequences,
        accumulate_tokens=_ACCUMULATE_TOKENS if runs_ahead else 1,
        draft_head=head.source if head else None,
        short_list=frozenset(head.short_list if head else ()),
    )
