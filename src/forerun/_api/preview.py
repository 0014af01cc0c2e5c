"""What `load` would give, from a model's headers alone: nothing is fetched or packed."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun._api.loading import describe, program_parts
from forerun._api.memory import Fit
from forerun._api.opening import open_drafts, open_model
from forerun._backends.choose import choose_device
from forerun._backends.native.backend import plan_capabilities
from forerun._backends.protocol import Capabilities
from forerun._formats.files import shown_bytes
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program, locate_offline
from forerun._machine import usable_cores, usable_memory
from forerun._models.network import Network
from forerun._results import Info
from forerun._settings.options import LoadOptions, resolve_options
from forerun._text.calibration_prompts import calibration_prompts


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preview:
    info: Info  # as the loaded model would have it
    path: Path
    layers: int
    stored_formats: dict[str, int]  # parameters of each type in the files
    chat_template: bool
    sampling: dict[str, Any]  # the model's own defaults
    memory_bytes: int  # of the machine, or free on the accelerator
    fits: bool

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = dataclasses.asdict(self) | {"path": str(self.path)}
        return {**fields.pop("info"), **fields}


def preview(name: str, given: Mapping[str, object]) -> Preview:
    options = resolve_options(given)
    path = locate_offline(name).absolute()
    if options.tokenizer:
        tokenizer = locate_offline(options.tokenizer, weights=False)
        options = dataclasses.replace(options, tokenizer=str(tokenizer))
    if options.draft_model:
        draft = locate_offline(options.draft_model)
        options = dataclasses.replace(options, draft_model=str(draft))
    with ModelFiles() as files:
        if is_program(path):
            return _of_program(name, path, options, files)
        checkpoint, vocabulary = open_model(path, options, files)
        networks = [checkpoint.network, *open_drafts(name, vocabulary, options, files)]

    device, notes = choose_device(options)
    fit = Fit(networks, lambda: calibration_prompts(vocabulary), usable_memory())
    if device:
        capabilities, memory, problem = _on_torch(networks, options, device)
        problem = problem and problem + fit.instead_of_torch(options)
    else:
        memory = usable_memory()
        capabilities = plan_capabilities(networks[0], options, memory)
        problem = fit.shortage(name, options.quant)
    notes = [*capabilities.notes, *notes, *filter(None, [problem])]
    stored: Counter[str] = Counter()
    for weight in networks[0].weights:
        stored[weight.stored.type] += weight.size
    return Preview(
        info=describe(name, networks[0].info, dataclasses.replace(capabilities, notes=notes)),
        path=path,
        layers=len(networks[0].layers),
        stored_formats=dict(stored.most_common()),
        chat_template=bool(vocabulary.templates),
        sampling=checkpoint.sampling,
        memory_bytes=memory,
        fits=problem is None,
    )


def _of_program(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> Preview:
    """An exported program does get loaded, since only its runtime can read it."""
    parts = program_parts(name, path, dataclasses.replace(options, draft_model=None), files)
    open_drafts(name, parts.vocabulary, options, files)  # checked, but not packed
    capabilities, memory = parts.backends[0].capabilities, usable_memory()
    return Preview(
        info=describe(name, parts.model_info, capabilities),
        path=path,
        layers=parts.model_info.layers,
        stored_formats=capabilities.weight_formats,
        chat_template=bool(parts.vocabulary.templates),
        sampling=dict(parts.sampling),
        memory_bytes=memory,
        fits=capabilities.weight_bytes + capabilities.cache.budget <= memory,
    )


def _on_torch(
    networks: list[Network], options: LoadOptions, device_name: str
) -> tuple[Capabilities, int, str | None]:
    """The capabilities, the device's free memory, and a message if the weights do not fit."""
    from forerun._backends.torch import backend
    from forerun._backends.torch.device import open_device

    device = open_device(device_name, options.threads or usable_cores())
    free = device.free_memory()
    capabilities, *drafts = (
        backend.plan_capabilities(network, options, device, free) for network in networks
    )
    size = sum(each.weight_bytes for each in (capabilities, *drafts))
    problem = (
        f"the weights take {shown_bytes(size)} and only {shown_bytes(free)} is free; "
        "use a smaller model"
    )
    return capabilities, free, problem if size > free else None
