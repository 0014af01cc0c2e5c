"""/api/show. It needs a model's vocabulary, which is read without loading the model."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

from forerun._api.model import runtime_of
from forerun._errors import ForerunError
from forerun._server.catalogue import ModelEntry
from forerun._server.errors import ApiError
from forerun._server.exchange import LOG, one_line
from forerun._server.facts import Facts, facts_of, read_facts
from forerun._server.fields import Object
from forerun._server.ollama.listing import details, modified_at
from forerun._server.residency import Instance

# Our setting -> the parameter that a request would set it by.
_PARAMETERS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "seed", "stop")},
    **{name: name for name in ("frequency_penalty", "presence_penalty", "reasoning_effort")},
    "repetition_penalty": "repeat_penalty",
    "max_tokens": "num_predict",
}
# Continue fills in the middle only if it finds Ollama's variable for that in the template.
_TAKES_SUFFIX = "{# The model can also fill in between .Prompt and .Suffix. #}"


class Descriptions:
    """Used only from the event loop."""

    def __init__(self) -> None:
        self._facts: dict[Instance, Facts] = {}
        self._reading = asyncio.Lock()  # editors ask about all models at once

    async def of(self, entry: ModelEntry) -> Object:
        instance = entry.instance
        try:
            card = instance.card or await asyncio.to_thread(instance.read_card)
            facts = await self._facts_of(entry)
        except (ForerunError, OSError) as error:  # which may name a path
            LOG.warning("%s", one_line(f"{entry.name} cannot be read: {error}"))
            message = f"{entry.name} cannot be read; the server's log has the cause"
            raise ApiError(message, status=503) from None
        context = min(card.context, card.cache_tokens)
        parameters = [("num_ctx", context), *_parameters({**facts.sampling, **entry.defaults})]
        lines = [f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in parameters]
        system = facts.system if entry.system is None else entry.system
        modelfile = [f"FROM {entry.name}", *[f'SYSTEM """{system}"""'] * bool(system)]
        modelfile += [f"PARAMETER {line}" for line in lines]
        size = facts.embedding_size
        return {
            "modelfile": "\n".join(modelfile) + "\n",
            "parameters": "\n".join(lines),
            "template": facts.template + _TAKES_SUFFIX * ("insert" in facts.capabilities),
            **({"system": system} if system else {}),
            "details": details(entry),
            "model_info": {
                "general.architecture": card.family,
                "general.basename": entry.name,
                "general.parameter_count": card.parameters,
                f"{card.family}.context_length": context,
                **({f"{card.family}.embedding_length": size} if size else {}),
            },
            "capabilities": facts.capabilities,
            "modified_at": modified_at(entry),
        }

    async def _facts_of(self, entry: ModelEntry) -> Facts:
        instance = entry.instance
        if instance.model:
            self._facts[instance] = facts_of(runtime_of(instance.model))
        elif instance not in self._facts:
            async with self._reading:
                if instance not in self._facts:
                    self._facts[instance] = await asyncio.to_thread(
                        read_facts, entry.source, entry.options
                    )
        return self._facts[instance]


def _parameters(settings: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Each stop string is a parameter of its own."""
    return [
        (name, value)
        for setting, name in _PARAMETERS.items()
        if (given := settings.get(setting)) is not None
        for value in (given if isinstance(given, list | tuple) else [given])
    ]
