"""`forerun export`"""

import argparse
import dataclasses
from pathlib import Path

from forerun import SettingError
from forerun._cli.flags import add_model_flags, options_from
from forerun._cli.terminal import say
from forerun._progress import wanted
from forerun._settings.options import LoadOptions, resolve_options

_OPTIONS = ("quant", "threads", "tokenizer", "progress")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("out", type=Path, metavar="OUT", help="the file to write, ending in .gguf")
    others = [field.name for field in dataclasses.fields(LoadOptions) if field.name not in _OPTIONS]
    add_model_flags(parser, without=others)


def run(arguments: argparse.Namespace) -> None:
    target: Path = arguments.out
    if target.suffix.lower() != ".gguf" or target.is_dir():
        raise SettingError(f"cannot export to {target}; name a file that ends in .gguf")
    options = resolve_options(options_from(arguments) | {"progress": wanted(arguments.progress)})
    from forerun._api.export_gguf import export_gguf

    parameters = export_gguf(arguments.model, target, options)
    total = sum(parameters.values())
    shares = [f"{n / total:.0%} {type}" for type, n in parameters.items() if n >= total / 200]
    say(f"Wrote {target}: {target.stat().st_size / 1e6:,.1f} MB, weights {', '.join(shares)}")
