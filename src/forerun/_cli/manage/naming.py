"""How these commands are told which model is meant."""

import argparse

from forerun import SettingError
from forerun._cli.flags import add_model_flags
from forerun._settings.fields import SOURCE
from forerun._settings.options import DEFAULT_MODEL


def add_source(
    parser: argparse.ArgumentParser, *, required: bool = False, with_options: bool = False
) -> None:
    """As an argument, or with the --model flag of the other commands."""
    about = "a Hugging Face name, NAME:FILE.gguf, NAME:Q4_K_M or NAME@REVISION; ollama:NAME:TAG; "
    about += "the short name of a model on this machine; a folder or a file"
    about += "" if required else f" (default: {DEFAULT_MODEL})"
    parser.usage = f"%(prog)s {'SOURCE' if required else '[SOURCE]'} [options]"
    group = parser.add_argument_group("source", conflict_handler="resolve")
    group.add_argument("source", nargs="?", metavar="SOURCE", help=about)
    if with_options:
        unused = "progress", "prefill_chunk", "prefix_cache", "disk_cache_bytes"
        add_model_flags(parser, without=unused)
    # It replaces the options' own --model, whose default would hide whether it was given.
    group.add_argument("-m", "--model", metavar="SOURCE", help="the same, as a flag")
    parser.set_defaults(source_required=required)


def source_from(arguments: argparse.Namespace) -> str:
    given = [name for name in (arguments.source, arguments.model) if name is not None]
    if len(given) > 1:
        raise SettingError("name the model once: as an argument, or with --model")
    if arguments.source_required and not given:
        raise SettingError("name a model; `forerun list` shows those on this machine")
    source: str = SOURCE.check("the model", given[0] if given else DEFAULT_MODEL)
    return source
