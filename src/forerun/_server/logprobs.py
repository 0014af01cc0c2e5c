"""What every dialect has to do about logprobs."""

import math

from forerun._server import limits
from forerun._server.fields import Object
from forerun._server.served import ServedModel

_IMPOSSIBLE = -9999.0  # stands for minus infinity, which JSON lacks


def finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def held_tokens(model: ServedModel, settings: Object, answers: int = 1) -> int | None:
    """The `max_tokens` for answers that hold all their logprobs; None if they end sooner anyway."""
    if (top := settings.get("logprobs")) is None:
        return None
    share: int = limits.LOGPROBS // (answers * (1 + top))
    longest = min(settings.get("max_tokens") or math.inf, model.runtime.room.tokens)
    return share if share < longest else None
