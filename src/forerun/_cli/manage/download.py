"""`forerun download`"""

import argparse
from pathlib import Path

from forerun import ModelError
from forerun._api.heads import asked_head
from forerun._api.preview import preview_checkpoint
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats.hub import Offer
from forerun._formats.hub_cache import Repository
from forerun._formats.hub_errors import Unavailable, Unreachable
from forerun._formats.local_models import full_source
from forerun._formats.names import PROGRAMS, program_of
from forerun._formats.ollama_store import weights_at
from forerun._formats.remote import HubFiles, RangesIgnored
from forerun._formats.source import as_short_name, local_path, resolve
from forerun._models.checkpoint import OnlyAHead
from forerun._progress import wanted
from forerun._settings.options import LoadOptions, resolve_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--force", action="store_true", help="download it even if Forerun cannot run it"
    )
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress bars (default: on a terminal)",
    )


def run(arguments: argparse.Namespace) -> None:
    """A preset's other sources are fetched too, since a server downloads nothing for a request."""
    source, progress = source_from(arguments), wanted(arguments.progress)
    options = resolve_options(arguments.preset.options if arguments.preset else {})
    if options.tokenizer:  # first, since the checks read it
        _fetch(options.tokenizer, None, progress, weights=False)
    checked: LoadOptions | None = None
    if not arguments.force:
        checked = LoadOptions(backend="native", quant=options.quant, tokenizer=options.tokenizer)
    path = _fetch(source, checked, progress)
    if options.draft_model:
        _fetch(options.draft_model, checked, progress)
    if head := asked_head(options):
        _fetch(head, None, progress)  # it is checked when its model is loaded
    write_text(f"{path.absolute()}\n")


def _fetch(source: str, checked: LoadOptions | None, progress: bool, weights: bool = True) -> Path:
    """Without `checked`, the options that it has to run with, it is fetched whatever it is."""
    source = full_source(source)
    if isinstance(name := resolve(source, weights=weights), Path):
        program = None if local_path(source) else program_of(source)
        what = f"kept by {PROGRAMS[program]}" if program else "a path"
        path = weights_at(name)[0]
        say(f"{source} is {what} on this machine, so there is nothing to download")
        return path
    with as_short_name(name):
        try:
            offer = Offer(*name, weights=weights)
            if checked:
                _check(source, offer, checked, progress)
            return offer.download(progress=progress)
        except Unreachable as error:
            repository = Repository(name.name, name.revision)
            if not (earlier := repository.find(name.selector, weights=weights)):
                raise
            say(f"{source} is on this machine, but may not be the newest revision: {error.reason}")
            return earlier


def _check(source: str, offer: Offer, options: LoadOptions, progress: bool) -> None:
    """Too little memory is only a note: the model may be meant for a GPU, or another machine."""
    with HubFiles(progress=progress) as files:
        try:
            path = files.add(offer)
            if files.lacks_weights:
                facts = preview_checkpoint(source, path, options, files)
                if not facts.fits:
                    say(f"note: {source} is too large for main memory; `forerun info` says more")
        except Unavailable:
            raise
        except OnlyAHead:
            pass  # it is checked when its model is loaded
        except RangesIgnored:
            say(f"note: {source} is not checked, since the server sends only whole files")
        except ModelError as error:
            raise ModelError(f"{error}. To download it anyway, add --force") from None
        files.keep_small_files()
