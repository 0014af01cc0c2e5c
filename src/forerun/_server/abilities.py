"""What a chat client has to know of a model before it asks."""

from typing import get_args

from forerun._api.model import runtime_of
from forerun._errors import SettingError
from forerun._server import limits
from forerun._server.catalogue import ModelEntry
from forerun._server.fields import Object
from forerun._server.pictures import PICTURE_LIMITS
from forerun._settings.generation import Speculate


def abilities(entry: ModelEntry) -> Object:
    """Of a model that is not loaded, only what its headers show is known; the rest is None."""
    model, card = entry.instance.model, entry.instance.card
    capabilities = entry.capabilities
    facts: Object = {
        "capabilities": capabilities,
        "picture_limits": PICTURE_LIMITS if "vision" in (capabilities or ()) else None,
        "max_body_bytes": limits.BODY_BYTES,
        "status": entry.instance.state,
        "max_model_len": card and card.context,
        "max_total_tokens": card and min(card.context, card.cache_tokens),
        "default_max_tokens": entry.defaults.get("max_tokens"),
        "speculate": None,
    }
    if not model:
        return facts
    runtime = runtime_of(model)
    speculations = get_args(Speculate) if "completion" in model.info.capabilities else ()

    def takes(speculate: str) -> bool:
        try:
            runtime.generation([[0]], {"speculate": speculate})  # checked, and never started
        except SettingError:
            return False
        return True

    return facts | {
        "max_model_len": runtime.info.context,
        "max_total_tokens": runtime.room.tokens,
        "speculate": list(filter(takes, speculations)),
    }
