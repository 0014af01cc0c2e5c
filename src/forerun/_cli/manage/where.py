"""`forerun where`"""

import argparse
from pathlib import Path

from forerun import ModelError
from forerun._cli.manage.holdings import own_files
from forerun._cli.manage.naming import add_source, source_from
from forerun._cli.terminal import say, write_text
from forerun._formats.local_models import full_source
from forerun._formats.ollama_store import weights_at
from forerun._formats.packed import packed_files
from forerun._formats.remote import HubFiles
from forerun._formats.source import is_program, locate_offline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser)
    parser.add_argument("--packed", action="store_true", help="print its packed weights instead")


def run(arguments: argparse.Namespace) -> None:
    source = _loaded_from(full_source(source_from(arguments)))
    paths = weights_at(source)[:1]
    if arguments.packed:
        paths = [path for path in packed_files(own_files(source)) if path.suffix == ".packed"]
        if is_program(source):
            say("An exported program is run as it is, with no packed weights.")
        elif not paths:
            say("It has no packed weights; the native backend makes them when it first loads it.")
    for path in paths:
        write_text(f"{path.absolute()}\n")


def _loaded_from(source: str) -> Path:
    """Where `load` would ask the hub what the name means, so does this."""
    path = locate_offline(source)
    with HubFiles() as files:
        stand_in = files.stand_ins.get(files.find(source))
    if not (stand_in and stand_in.lacks_weights):
        return path
    if path.is_file() and not stand_in.offer.gguf:
        other = f"the GGUF model that is here is {source}:{path.name}"
        problem = f"means the repository's safetensors, which are not on this machine ({other})"
    else:
        problem = "is on this machine only in an earlier revision, or in part"
    raise ModelError(f"{source} {problem}; fetch it with `forerun download {source}`")
