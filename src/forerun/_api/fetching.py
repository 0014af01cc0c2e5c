"""Brings a model to this machine, unless its config and headers show that it would be refused."""

import contextlib
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from forerun._api.adapter_base import refuse_adapter, with_base
from forerun._api.heads import asked_head
from forerun._api.opening import open_checkpoint, open_drafts, open_model
from forerun._api.vision import with_vision
from forerun._errors import ModelError
from forerun._formats.handles import ModelFiles
from forerun._formats.hub import download_or_earlier
from forerun._formats.hub_errors import Unavailable
from forerun._formats.mmproj_files import holds_mmproj
from forerun._formats.names import Kind
from forerun._formats.remote import HubFiles, RangesIgnored
from forerun._formats.source import is_program, local_path, offline
from forerun._models.network import files_of
from forerun._settings.options import NO_HEAD, LoadOptions

# Raises for a model that is not worth downloading. It reads only through the given files.
Check = Callable[[str, Path, LoadOptions, ModelFiles], None]


def require_readable(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> None:
    """That Forerun knows the family, the tensors and the tokenizer, whatever the machine."""
    if not is_program(path):
        open_drafts(name, open_model(path, options, files)[1], options, files)
    elif options.draft_model:
        open_model(Path(options.draft_model), dataclasses.replace(options, context=None), files)


def fetch_model(name: str, options: LoadOptions, check: Check = require_readable) -> Path:
    """What the name stands for. Whatever the options name is checked and fetched with it.

    For an adapter that is its own folder or file, though its base is fetched too.
    """
    path, chosen = fetch_with_base(name, options, check)
    return path if chosen.lora == options.lora else Path(str(chosen.lora))


def fetch_whole_model(name: str, options: LoadOptions) -> Path:
    """Like `fetch_model`, for a job that applies no adapter."""
    return _fetch(name, options, require_readable, adapter=False)[0]


def fetch_with_base(name: str, options: LoadOptions, check: Check) -> tuple[Path, LoadOptions]:
    """Like `fetch_model`. For an adapter, it gives the base model and options with the adapter."""
    return _fetch(name, options, check, adapter=True)


def _fetch(
    name: str, options: LoadOptions, check: Check, *, adapter: bool
) -> tuple[Path, LoadOptions]:
    progress = bool(options.progress)
    with HubFiles(progress=progress) as files:
        named = _find_model(name, options, files)
        try:
            if not adapter:
                refuse_adapter(name, named, files)
            path, based = find_base(name, named, options, files)
            located = find_companions(based, files)
            with contextlib.suppress(RangesIgnored):  # it is checked again when it is opened
                if files.lacks_weights:
                    check(name, path, located, files)
                files.keep_small_files()
        except Unavailable:  # what this machine has may do
            with contextlib.suppress(ModelError), offline():
                path, based = find_base(name, _find_model(name, options, files), options, files)
                find_companions(based, files)
                if adapter or based is options:
                    return path, based
            raise
        offers = {str(place): stand_in.offer for place, stand_in in files.stand_ins.items()}
    real = {at: str(download_or_earlier(offer, progress=progress)) for at, offer in offers.items()}
    if based is not options:
        lora, tokenizer = str(named), based.tokenizer or ""
        based = dataclasses.replace(
            based, lora=real.get(lora, lora), tokenizer=real.get(tokenizer, based.tokenizer)
        )
    return Path(real.get(str(path), path)), based


def find_sources(name: str, options: LoadOptions, files: HubFiles) -> tuple[Path, LoadOptions]:
    """The model's path, and the options with paths for their sources. Any may be a stand-in.

    For an adapter, the model is its base.
    """
    path, options = find_base(name, _find_model(name, options, files), options, files)
    return path, find_companions(options, files)


def find_companions(options: LoadOptions, files: HubFiles) -> LoadOptions:
    """The options, with a path for each source."""
    found: dict[str, Any] = {}
    if options.tokenizer:
        found["tokenizer"] = str(files.find(options.tokenizer, weights=False))
    if options.draft_model:
        draft = files.find(options.draft_model, head=False, mmproj=False)
        refuse_adapter(options.draft_model, draft, files)
        found["draft_model"] = str(draft)
    if (head := asked_head(options)) and not local_path(head):
        found["draft_head"] = str(files.find(head, mmproj=False))

    def standing_in(source: str, kind: Kind) -> str:
        """What is here keeps the user's name for it."""
        path = files.find(source, kind=kind)
        return str(path) if path in files.stand_ins else source

    if options.mmproj not in (None, NO_HEAD):
        found["mmproj"] = standing_in(str(options.mmproj), "mmproj")
    if isinstance(options.lora, dict):
        paths = {source: standing_in(source, "adapter") for source in set(options.lora.values())}
        found["lora"] = {name: paths[source] for name, source in options.lora.items()}
    elif options.lora:
        found["lora"] = standing_in(options.lora, "adapter")
    return dataclasses.replace(options, **found)


def _find_model(source: str, options: LoadOptions, files: HubFiles) -> Path:
    return files.find(source, head=not options.draft_head, mmproj=not options.mmproj)


def find_base(
    name: str, path: Path, options: LoadOptions, files: HubFiles
) -> tuple[Path, LoadOptions]:
    """As `with_base`, for what may be a stand-in."""
    path, options = with_base(name, path, options, files, lambda s: _find_model(s, options, files))
    choose_mmproj(path, files)
    return path, options


def choose_mmproj(model: Path, files: HubFiles, *, check: bool = True) -> None:
    """Of a stand-in's mmproj files, leaves for the download only the one that a load would use.

    Without `check`, any picture encoder will do.
    """
    if not (stand_in := files.stand_ins.get(model)):
        return
    # This raises for a failure of the network, which `with_vision` would take for a bad file.
    names = [name for name in stand_in.offer.mmprojs if holds_mmproj(stand_in.root / name, files)]
    stand_in.offer.mmprojs = names
    if not (names and check):
        return
    with contextlib.suppress(ModelError):  # the check says what is wrong with the model
        checkpoint = with_vision(open_checkpoint(model, None, files), LoadOptions(), files)
        vision = checkpoint.network.vision
        used = {file.path for file in files_of(vision.weights)} if vision else set()
        stand_in.offer.mmprojs = [name for name in names if stand_in.root / name in used]
