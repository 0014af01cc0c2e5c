"""`forerun export`"""

import argparse
import contextlib
import dataclasses
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from forerun import SettingError
from forerun._cli.flags import add_model_flags, options_from
from forerun._cli.terminal import say
from forerun._export.programs import USUAL_CONTEXT, export_program
from forerun._formats.source import weights_beside
from forerun._progress import wanted
from forerun._settings.options import LoadOptions, resolve_options
from forerun._system import ENDING_SIGNALS

_OPTIONS = ("quant", "threads", "tokenizer", "progress", "context")
_HELP = {
    "quant": "weight format (default: for .gguf as when running; for .onnx and .pte none, float32)",
    "context": f".onnx and .pte: tokens that the KV cache holds (default: at most {USUAL_CONTEXT})",
    "threads": "threads for quantising (default: the physical cores available)",
    "progress": "show progress (default: each stage, and on a terminal also bars)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("out", type=Path, metavar="OUT", help="the file to write, ending in .gguf, .onnx or .pte")
    add(
        "--include-sampler",
        action="store_true",
        help=".onnx and .pte: put penalties, filters and the draw into the program",
    )
    others = [field.name for field in dataclasses.fields(LoadOptions) if field.name not in _OPTIONS]
    add_model_flags(parser, without=others, helps=_HELP)


@contextlib.contextmanager
def _tidying_up_when_killed() -> Iterator[None]:
    """By default these signals end the process at once, which would leave a partial file."""
    numbers = [n for n in ENDING_SIGNALS if signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@_tidying_up_when_killed()
def run(arguments: argparse.Namespace) -> None:
    target: Path = arguments.out
    ending = target.suffix.lower()
    if ending not in (".gguf", ".onnx", ".pte") or target.is_dir():
        raise SettingError(
            f"cannot export to {target}; name a file that ends in .gguf, .onnx or .pte"
        )
    options = resolve_options(options_from(arguments) | {"progress": wanted(arguments.progress)})
    if ending == ".gguf":
        if arguments.include_sampler or options.context:
            flag = "--include-sampler" if arguments.include_sampler else "--context"
            raise SettingError(f"{flag} is for .onnx and .pte files; GGUF holds only the weights")
        from forerun._export.gguf import export_gguf

        parameters, notes = export_gguf(arguments.model, target, options)
        say(_summary(target, parameters))
        for note in notes:
            say(f"note: {note}")
        return
    stages = arguments.progress is not False  # shown in logs too, since each is only one line
    written = export_program(arguments.model, target, options, arguments.include_sampler, stages)
    say(f"{_summary(target, written.parameters)}, context {written.context}")
    names = ", ".join(file.name for file in written.tokenizer)
    say(f"Its tokenizer is in {written.tokenizer[0].parent.absolute()}, and goes with it: {names}")


def _summary(target: Path, parameters: dict[str, int]) -> str:
    total = sum(parameters.values())
    shares = [f"{n / total:.0%} {type}" for type, n in parameters.items() if n >= total / 200]
    files = [file for file in (target, weights_beside(target)) if file.is_file()]
    size = sum(file.stat().st_size for file in files)
    return (
        f"Wrote {' and '.join(map(str, files))}: {size / 1e6:,.1f} MB, weights {', '.join(shares)}"
    )
