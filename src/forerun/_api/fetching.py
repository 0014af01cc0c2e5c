"""Brings a model to this machine, unless its config and headers show that it would be refused."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from forerun._api.heads import asked_head
from forerun._api.opening import open_drafts, open_model
from forerun._formats.handles import ModelFiles
from forerun._formats.hub import download_or_earlier
from forerun._formats.hub_errors import Unavailable
from forerun._formats.remote import HubFiles, RangesIgnored
from forerun._formats.source import is_program, local_path
from forerun._settings.options import LoadOptions

# Raises for a model that is not worth downloading. It reads only through the given files.
Check = Callable[[str, Path, LoadOptions, ModelFiles], None]


def require_readable(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> None:
    """That Forerun knows the family, the tensors and the tokenizer, whatever the machine."""
    if not is_program(path):
        open_drafts(name, open_model(path, options, files)[1], options, files)
    elif options.draft_model:
        open_model(Path(options.draft_model), dataclasses.replace(options, context=None), files)


def fetch_model(name: str, options: LoadOptions, check: Check = require_readable) -> Path:
    """The model's folder or file. Whatever the options name is checked and fetched with it."""
    progress = bool(options.progress)
    with HubFiles(progress=progress) as files:
        path, located = find_sources(name, options, files)
        offers = {place: stand_in.offer for place, stand_in in files.stand_ins.items()}
        try:
            if files.lacks_weights:
                check(name, path, located, files)
            files.keep_small_files()
        except RangesIgnored:
            pass  # it is checked again when it is opened
        except Unavailable:
            earlier = {place: offer.earlier() for place, offer in offers.items()}
            if not all(earlier.values()):
                raise
            return earlier.get(path) or path
    paths = {at: download_or_earlier(offer, progress=progress) for at, offer in offers.items()}
    return paths.get(path, path)


def fetch_with_base(name: str, options: LoadOptions, check: Check) -> tuple[Path, LoadOptions]:
    """Like `fetch_model`. For an adapter, it gives the base model and options with the adapter."""
    return fetch_model(name, options, check), options


def find_sources(name: str, options: LoadOptions, files: HubFiles) -> tuple[Path, LoadOptions]:
    """The model's path, and the options with paths for their sources. Any may be a stand-in."""
    path = files.find(name, head=not options.draft_head)
    tokenizer = options.tokenizer and str(files.find(options.tokenizer, weights=False))
    draft = options.draft_model and str(files.find(options.draft_model, head=False))
    if (head := asked_head(options)) and not local_path(head):
        options = dataclasses.replace(options, draft_head=str(files.find(head)))
    return path, dataclasses.replace(options, tokenizer=tokenizer, draft_model=draft)
