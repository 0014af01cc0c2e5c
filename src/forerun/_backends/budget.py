"""How large the KV cache may grow, and how its groups share that."""

import math
from collections.abc import Sequence

from forerun._cache.layout import MOST_PAGES, CacheLayout, GroupLayout
from forerun._errors import SettingError
from forerun._models.network import Network
from forerun._settings.options import LoadOptions

# Of main memory: the interpreter, the tokenizer, a pass's buffers and the KV cache's first pages.
WORKING_BYTES = 128 << 20
_LEAST_DEFAULT = 1 << 30  # room for a batch, or for several conversations' prefixes
_WINDOWS_KEPT = 2  # by a sequence that fills the context: its current one, and a checkpoint
_STATE_BYTES = 1 << 30  # by default, for recurrent states
_FEWEST_STATES, _FEW_STATES, _USUAL_STATES, _MOST_STATES = 4, 8, 16, 1024


def shared_layout(
    network: Network, options: LoadOptions, page_tokens: int, page_bytes: Sequence[int], memory: int
) -> CacheLayout:
    """For a backend that takes memory page by page: any group may use the whole budget."""
    windows = [group.spec.window for group in network.cache_groups]
    least, budget, state_bytes = sum(page_bytes), options.cache_bytes, 4 * network.state_size
    states = _states(state_bytes, budget, memory) if state_bytes else 0
    if budget is not None:
        budget -= states * state_bytes
    else:
        whole = -(-network.context // page_tokens) * least
        budget = max(least, min(max(whole, _LEAST_DEFAULT), memory // 4))
        if options.context:  # then it has to fit, whatever the memory
            kept = [min(network.context, _WINDOWS_KEPT * (w or network.context)) for w in windows]
            sizes = zip(kept, page_bytes, strict=True)
            budget = max(budget, sum(-(-tokens // page_tokens) * size for tokens, size in sizes))
    if budget < least:
        raise SettingError(
            f"cache_bytes is {options.cache_bytes}, but one page of {page_tokens} tokens"
            f"{' with a recurrent state' * bool(states)} takes {least + state_bytes} "
            "for this model; give at least that"
        )
    budget = min(budget - budget % math.gcd(*page_bytes), MOST_PAGES * least)
    groups = (
        GroupLayout(window, size, min(budget // size, MOST_PAGES))
        for window, size in zip(windows, page_bytes, strict=True)
    )
    return CacheLayout(
        page_tokens, tuple(groups), budget + states * state_bytes, state_bytes, states
    )


def _states(size: int, budget: int | None, memory: int) -> int:
    """How many recurrent states there is room for. They have a fixed part of the budget."""
    if budget is None:
        count = max(_USUAL_STATES, _STATE_BYTES // size)
        count = max(_FEWEST_STATES, min(count, memory // 8 // size))
    else:  # a quarter; or up to half, if that is needed for a few
        count = max(1, budget // 4 // size, min(_FEW_STATES, budget // 2 // size))
    return min(count, _MOST_STATES)


def state_notes(layout: CacheLayout, options: LoadOptions) -> list[str]:
    """A `max_batch` that was asked for may be more than there are recurrent states for."""
    if not layout.states or (options.max_batch or 0) <= layout.running_states:
        return []
    return [
        f"cache_bytes holds recurrent states for only {layout.running_states} requests at once, "
        f"not max_batch's {options.max_batch}"
    ]


def smaller_cache(options: LoadOptions, budget: int) -> str:
    """How to get a smaller KV cache. Only a large default depends on the context."""
    follows_context = options.cache_bytes is None and budget > _LEAST_DEFAULT
    return "lower cache_bytes" + " or context" * follows_context


def divided_layout(shared: CacheLayout, context: int) -> CacheLayout:
    """For a backend that reserves its whole cache while loading: each group gets a fixed part.

    The groups get equally many pages. If that is too few for the context, the sliding-window
    groups give up to half of theirs to the others.
    """
    sliding = [group for group in shared.groups if group.window]
    sliding_bytes = sum(group.page_bytes for group in sliding)
    full_bytes = sum(group.page_bytes for group in shared.groups) - sliding_bytes
    room = shared.page_budget
    window_pages = full_pages = equal = room // (full_bytes + sliding_bytes)
    if sliding and full_bytes:
        left = (room - shared.pages_for(context) * full_bytes) // sliding_bytes
        window_pages = min(equal, max(left, equal // 2, *map(shared.window_pages, sliding)))
        full_pages = min((room - window_pages * sliding_bytes) // full_bytes, MOST_PAGES)
    groups = [g._replace(pages=window_pages if g.window else full_pages) for g in shared.groups]
    budget = sum(group.pages * group.page_bytes for group in groups)
    return shared._replace(groups=tuple(groups), budget=budget + shared.budget - room)
