"""What a backend would make of some networks, and whether they would fit. No weight is read."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from forerun._api.heads import Heads, asked_head
from forerun._api.memory import Fit
from forerun._backends.choose import choose_backend
from forerun._backends.native.backend import choose_instruction_set, plan_capabilities
from forerun._backends.native.calibration import calibration_memory, calibration_recipe
from forerun._backends.native.weights import weight_bytes
from forerun._backends.protocol import Capabilities
from forerun._errors import ModelError, OutOfMemory
from forerun._models.network import Network
from forerun._models.retrieval import is_encoder
from forerun._settings.options import LoadOptions
from forerun._text.calibration_prompts import calibration_prompts
from forerun._text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from forerun._backends.torch.opening import Opener


class Forecast(NamedTuple):
    capabilities: Capabilities  # of the first network
    memory: int  # of the machine, or free on the accelerator
    shortage: ModelError | None  # what a load would raise for lack of memory
    packed_bytes: int  # that a first load writes to the cache of packed weights


def forecast(
    name: str,
    networks: Sequence[Network],
    vocabulary: Vocabulary,
    options: LoadOptions,
    memory: int,
) -> Forecast:
    """Raises as the backend would for a model that it refuses."""
    opener, notes = choose_backend(networks, options)
    fit = Fit(networks, functools.cache(lambda: calibration_prompts(vocabulary)), memory)
    found = _on_torch(fit, options, opener) if opener else _on_native(name, fit, options)
    return _with_notes(found, notes)


def forecast_with_head(name: str, heads: Heads, drafts: list[Network], memory: int) -> Forecast:
    """For the model with the head that a load would give it."""
    if is_encoder(heads.checkpoint):
        from forerun._api.encoder_plan import forecast_encoder

        return forecast_encoder(name, heads.checkpoint, heads.options, memory)

    def attempt(network: Network) -> Forecast:
        assert heads.vocabulary
        found = forecast(name, [network, *drafts], heads.vocabulary, heads.options, memory)
        if found.shortage and network.draft_head and not asked_head(heads.options):
            raise found.shortage
        return found

    found, notes = heads.attempt(attempt)
    return _with_notes(found, [] if found.shortage else notes)


def _with_notes(found: Forecast, notes: list[str]) -> Forecast:
    notes = [*found.capabilities.notes, *notes]
    return found._replace(capabilities=dataclasses.replace(found.capabilities, notes=notes))


def _on_native(name: str, fit: Fit, options: LoadOptions) -> Forecast:
    planned = [plan_capabilities(network, options, fit.memory) for network in fit.networks]
    packed = sum(each.weight_bytes for each in planned)
    for network in fit.networks:
        if options.quant == "q4" and calibration_memory(network):
            calibration_recipe(network, fit.prompts, choose_instruction_set())  # which may refuse
            packed += weight_bytes(network, "q8")
    problem = fit.shortage(name, options.quant)
    return Forecast(planned[0], fit.memory, ModelError(problem) if problem else None, packed)


def _on_torch(fit: Fit, options: LoadOptions, opener: "Opener") -> Forecast:
    if shortage := opener.shortage:
        shortage = OutOfMemory(f"{shortage}{fit.instead_of_torch(options)}")
    return Forecast(opener.plan.parts[0].capabilities, opener.plan.free, shortage, 0)
