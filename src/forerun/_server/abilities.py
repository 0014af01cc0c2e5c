"""What a chat client has to know of the served model before it asks."""

from typing import Any, get_args

from forerun._errors import SettingError
from forerun._server.protocol import ServedModel
from forerun._settings.generation import Speculate


def abilities(model: ServedModel) -> dict[str, Any]:
    runtime = model.runtime

    def takes(speculate: str) -> bool:
        try:
            runtime.generation([[0]], {"speculate": speculate})  # checked, and never started
        except SettingError:
            return False
        return True

    return {
        "max_total_tokens": min(runtime.info.context, runtime.cache_tokens),
        "default_max_tokens": model.defaults.get("max_tokens"),
        "speculate": list(filter(takes, get_args(Speculate))),
    }
