"""What `load` would give, from a model's headers alone: no weight is fetched or packed."""

import dataclasses
import shutil
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun._api.fetching import find_sources
from forerun._api.forecast import forecast_with_head
from forerun._api.heads import Heads
from forerun._api.loading import describe, program_parts
from forerun._api.opening import equipped, open_drafts, open_model
from forerun._formats.files import shown_bytes
from forerun._formats.handles import ModelFiles
from forerun._formats.hub_cache import hub_folder
from forerun._formats.hub_errors import Unreachable
from forerun._formats.ollama_store import weights_at
from forerun._formats.packed import cache_folder
from forerun._formats.packed_budget import nearest_folder
from forerun._formats.remote import HubFiles
from forerun._formats.source import is_program
from forerun._machine import usable_memory
from forerun._models.retrieval import recipe_of
from forerun._progress import wanted
from forerun._results import Info
from forerun._settings.options import LoadOptions, resolve_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class Download:
    """What a first load would put on the disk."""

    download_bytes: int
    packed_bytes: int
    free_bytes: int  # where downloads are kept
    fits: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preview:
    info: Info  # as the loaded model would have it
    path: Path | None  # None if it is not downloaded
    layers: int
    stored_formats: dict[str, int]  # parameters of each type in the files
    chat_template: bool
    sampling: dict[str, Any]  # the model's own defaults
    memory_bytes: int  # of the machine, or free on the accelerator
    fits: bool  # in memory
    disk: Download | None = None  # None if there are no weights to download

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = dataclasses.asdict(self) | {"path": self.path and str(self.path)}
        return {**fields.pop("info"), **fields}


def preview(name: str, given: Mapping[str, object]) -> Preview:
    options = resolve_options(given)
    try:
        with HubFiles(progress=wanted(options.progress)) as files:
            path, options = find_sources(name, options, files)
            if is_program(path):
                return _of_program(name, path.absolute(), options, files)
            return preview_checkpoint(name, path, options, files)
    except Unreachable as error:
        raise Unreachable(
            f"{error.name} is not on this machine, or only in part, and the hub cannot be asked "
            f"about it ({error.reason}); {error.remedy}, then try again or fetch it with "
            f"`forerun download {error.name}`"
        ) from None


def preview_checkpoint(name: str, path: Path, options: LoadOptions, files: HubFiles) -> Preview:
    checkpoint, vocabulary = open_model(path, options, files)
    checkpoint = equipped(checkpoint, vocabulary, options, files)
    network, drafts = checkpoint.network, open_drafts(name, vocabulary, options, files)
    heads = Heads(checkpoint, vocabulary, options, files)
    found = forecast_with_head(name, heads, drafts, usable_memory())
    notes = [*found.capabilities.notes, *([str(found.shortage)] if found.shortage else [])]
    disk = None
    if files.lacks_weights:
        disk, shortages = _on_disk(files.missing_bytes, found.packed_bytes)
        notes += shortages
    stored: Counter[str] = Counter()
    for weight in network.weights:
        stored[weight.stored.type] += weight.size
    place: Path | None = weights_at(path)[0].absolute()
    if stand_in := files.stand_ins.get(path):
        place = None if stand_in.lacks_weights else stand_in.offer.earlier()
    head, notes = found.capabilities.draft_head, list(map(files.with_hub_names, notes))
    lora = found.capabilities.lora
    if isinstance(lora, dict):
        lora = {name: files.with_hub_names(source) for name, source in lora.items()}
    elif lora:
        lora = files.with_hub_names(lora)
    capabilities = dataclasses.replace(
        found.capabilities, notes=notes, lora=lora, draft_head=head and files.with_hub_names(head)
    )
    return Preview(
        info=describe(name, network.info, capabilities, vocabulary, recipe_of(checkpoint)),
        path=place,
        layers=len(network.layers),
        stored_formats=dict(stored.most_common()),
        chat_template=bool(vocabulary.templates),
        sampling=checkpoint.sampling,
        memory_bytes=found.memory,
        fits=found.shortage is None,
        disk=disk,
    )


def _on_disk(download: int, packed: int) -> tuple[Download, list[str]]:
    """With a note for each cache that lacks room."""
    hub, cache = nearest_folder(hub_folder()), nearest_folder(cache_folder())
    free, notes = shutil.disk_usage(hub).free, []
    left = shutil.disk_usage(cache).free - download * (hub.stat().st_dev == cache.stat().st_dev)
    if download > free:
        notes.append(
            f"the download takes {shown_bytes(download)}, but {shown_bytes(free)} is free at "
            f"{hub_folder()}; free some space or set HF_HUB_CACHE to another place"
        )
    if packed > (left := max(0, left)):
        notes.append(
            f"the packed weights take {shown_bytes(packed)}, but {shown_bytes(left)} would be free "
            f"at {cache_folder()}; free some space or set FORERUN_CACHE to another place"
        )
    facts = Download(download_bytes=download, packed_bytes=packed, free_bytes=free, fits=not notes)
    return facts, notes


def _of_program(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> Preview:
    """An exported program does get loaded, since only its runtime can read it."""
    parts = program_parts(name, path, dataclasses.replace(options, draft_model=None), files)
    open_drafts(name, parts.vocabulary, options, files)  # checked, but not packed
    capabilities, memory = parts.backends[0].capabilities, usable_memory()
    return Preview(
        info=describe(name, parts.model_info, capabilities, parts.vocabulary),
        path=path,
        layers=parts.model_info.layers,
        stored_formats=capabilities.weight_formats,
        chat_template=bool(parts.vocabulary.templates),
        sampling=dict(parts.sampling),
        memory_bytes=memory,
        fits=capabilities.weight_bytes + capabilities.cache.budget <= memory,
    )
