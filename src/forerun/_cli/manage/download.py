"""`forerun download`"""

import argparse
import dataclasses
from pathlib import Path

from forerun import ModelError
from forerun._api.adapter_base import OnlyAnMmproj
from forerun._api.fetching import choose_mmproj, find_base, find_companions
from forerun._api.heads import asked_head
from forerun._api.preview import preview_checkpoint
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats.adapter_files import NoBase, base_of, is_adapter
from forerun._formats.handles import ModelFiles
from forerun._formats.hub import Offer
from forerun._formats.hub_cache import Repository
from forerun._formats.hub_errors import Unavailable, Unreachable
from forerun._formats.local_models import full_source
from forerun._formats.names import PROGRAMS, Kind, program_of
from forerun._formats.ollama_store import weights_at
from forerun._formats.remote import HubFiles, RangesIgnored
from forerun._formats.source import as_short_name, local_path, resolve
from forerun._models.checkpoint import OnlyAHead
from forerun._progress import wanted
from forerun._settings.options import NO_HEAD, LoadOptions, resolve_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument(
        "--force", action="store_true", help="download it even if Forerun cannot run it"
    )
    parser.add_argument(
        "--mmproj",
        metavar="SOURCE",
        help="another picture encoder for a GGUF model, or none (default: the one that fits)",
    )
    parser.add_argument(
        "--no-base", action="store_true", help="for a LoRA adapter: leave its base model on the hub"
    )
    parser.add_argument(
        "--progress",
        action=argparse.BooleanOptionalAction,
        help="show progress bars (default: on a terminal)",
    )


def run(arguments: argparse.Namespace) -> None:
    """A preset's other sources are fetched too, since a server downloads nothing for a request."""
    source, given = (
        source_from(arguments),
        dict(arguments.preset.options if arguments.preset else {}),
    )
    options = resolve_options(given | ({"mmproj": arguments.mmproj} if arguments.mmproj else {}))
    job = _Job(wanted(arguments.progress), not arguments.force, not arguments.no_base)
    if options.tokenizer:  # first, since the checks read it
        job.fetch(options.tokenizer, weights=False)
    plain = LoadOptions(backend="native", quant=options.quant, tokenizer=options.tokenizer)
    equipped = dataclasses.replace(plain, lora=options.lora, mmproj=options.mmproj)
    path = job.fetch(source, equipped)
    if job.with_base and (base := _base(source, path)):
        say(f"{source} is a LoRA adapter, which needs {base}; --no-base leaves that out")
        job.fetch(base, equipped)
    if options.draft_model:
        job.fetch(options.draft_model, dataclasses.replace(plain, mmproj=NO_HEAD))
    if head := asked_head(options):
        job.fetch(head)  # it is checked when its model is loaded
    if options.mmproj and options.mmproj != NO_HEAD:
        job.fetch(options.mmproj, kind="mmproj")
    adapters = options.lora.values() if isinstance(options.lora, dict) else [options.lora]
    for adapter in filter(None, dict.fromkeys(adapters)):
        job.fetch(adapter, kind="adapter")
    write_text(f"{weights_at(path)[0].absolute()}\n")


def _base(source: str, path: Path) -> str | None:
    with ModelFiles() as files:
        try:
            return base_of(source, path, files) if is_adapter(path, files) else None
        except NoBase as error:
            say(f"note: {error}")
        except ModelError:  # with --force it may be anything
            pass
    return None


@dataclasses.dataclass
class _Job:
    progress: bool
    checks: bool
    with_base: bool

    def fetch(
        self,
        source: str,
        options: LoadOptions | None = None,
        *,
        weights: bool = True,
        kind: Kind = "model",
    ) -> Path:
        """Without `options`, which it has to run with, it is fetched whatever it is."""
        source = full_source(source)
        if isinstance(name := resolve(source, weights=weights, kind=kind), Path):
            program = None if local_path(source) else program_of(source)
            what = f"kept by {PROGRAMS[program]}" if program else "a path"
            weights_at(name)  # which raises if ollama lacks them
            say(f"{source} is {what} on this machine, so there is nothing to download")
            return name
        with as_short_name(name):
            try:
                offer = Offer(*name, weights=weights, kind=kind)
                if options and options.mmproj:
                    offer.mmprojs = []
                if options and self.checks:
                    self._check(source, offer, options)
                elif offer.mmprojs:
                    with HubFiles() as files:
                        choose_mmproj(files.add(offer), files, check=False)
                return offer.download(progress=self.progress)
            except Unreachable as error:
                repository = Repository(name.name, name.revision)
                if not (earlier := repository.find(name.selector, weights=weights, kind=kind)):
                    raise
                why = error.reason
                say(f"{source} is on this machine, but may not be the newest revision: {why}")
                return earlier

    def _check(self, source: str, offer: Offer, options: LoadOptions) -> None:
        """Too little memory is only a note: it may be meant for a GPU, or another machine."""
        with HubFiles(progress=self.progress) as files:
            try:
                path = files.add(offer)
                if self.with_base or not is_adapter(path, files):
                    path, options = find_base(source, path, options, files)
                    options = find_companions(options, files)
                    if (
                        files.lacks_weights
                        and not preview_checkpoint(source, path, options, files).fits
                    ):
                        say(
                            f"note: {source} is too large for main memory; `forerun info` says more"
                        )
            except Unavailable:
                raise
            except (OnlyAHead, OnlyAnMmproj):
                pass  # it is checked when its model is loaded
            except RangesIgnored:
                say(f"note: {source} is not checked, since the server sends only whole files")
            except NoBase as error:
                say(f"note: {error}")
                self.with_base = False
            except ModelError as error:
                raise ModelError(f"{error}. To download it anyway, add --force") from None
            files.keep_small_files()
