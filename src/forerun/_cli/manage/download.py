"""`forerun download`"""

import argparse
from pathlib import Path

from forerun import ModelError
from forerun._api.preview import preview_checkpoint
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats.hub import Offer
from forerun._formats.hub_cache import Repository
from forerun._formats.hub_errors import Unavailable, Unreachable
from forerun._formats.local_models import full_source
from forerun._formats.names import PROGRAMS, HubName, program_of
from forerun._formats.ollama_store import weights_at
from forerun._formats.remote import HubFiles, RangesIgnored
from forerun._formats.source import as_short_name, local_path, resolve
from forerun._models.checkpoint import OnlyAHead
from forerun._progress import wanted
from forerun._settings.options import LoadOptions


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
    source = full_source(source_from(arguments))
    if isinstance(found := resolve(source), Path):
        path, program = weights_at(found)[0], None if local_path(source) else program_of(source)
        what = f"kept by {PROGRAMS[program]}" if program else "a path"
        say(f"{source} is {what} on this machine, so there is nothing to download")
    else:
        with as_short_name(found):
            path = _download(source, found, arguments.force, wanted(arguments.progress))
    write_text(f"{path.absolute()}\n")


def _download(source: str, name: HubName, unchecked: bool, progress: bool) -> Path:
    try:
        offer = Offer(*name)
        if not unchecked:
            _check(source, offer, progress)
        return offer.download(progress=progress)
    except Unreachable as error:
        if not (path := Repository(name.name, name.revision).find(name.selector, weights=True)):
            raise
        say(f"{source} is on this machine, but may not be the newest revision: {error.reason}")
        return path


def _check(source: str, offer: Offer, progress: bool) -> None:
    """Too little memory is only a note: the model may be meant for a GPU, or another machine."""
    with HubFiles(progress=progress) as files:
        try:
            path = files.add(offer)
            if files.lacks_weights:
                facts = preview_checkpoint(source, path, LoadOptions(backend="native"), files)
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
