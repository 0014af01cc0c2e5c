"""How large the KV cache may grow."""

from forerun._errors import SettingError
from forerun._settings.options import LoadOptions

_LEAST_DEFAULT = 1 << 30  # room for a batch, or for several conversations' prefixes


def page_budget(
    options: LoadOptions, context: int, page_tokens: int, page_bytes: int, memory: int
) -> int:
    """The number of pages, on a device with this much memory."""
    budget = options.cache_bytes
    if budget is None:
        one_context = -(-context // page_tokens) * page_bytes
        budget = max(page_bytes, min(max(one_context, _LEAST_DEFAULT), memory // 4))
        if options.context:
            budget = max(budget, one_context)
    if budget < page_bytes:
        raise SettingError(
            f"cache_bytes is {budget}, but one page of {page_tokens} tokens takes {page_bytes} "
            "for this model; give at least that"
        )
    return min(budget // page_bytes, 1 << 24)
