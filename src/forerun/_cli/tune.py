"""`forerun tune`"""

import argparse
import dataclasses
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from forerun._cli.flags import add_model_flags, options_from
from forerun._cli.terminal import say
from forerun._settings.fields import number
from forerun._settings.options import LoadOptions

if TYPE_CHECKING:
    from forerun._tune.tuner import Result

_OPTIONS = (
    *("quant", "threads", "context", "max_batch", "cache_bytes", "kv_cache", "tokenizer"),
    "progress",
)
_HELP = {
    "max_batch": "texts to write at once (default: 32)",
    "progress": "show progress (default: a bar on a terminal, and otherwise an occasional line)",
}
_BLAS_THREADS = "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-m SOURCE] [--minutes N] [--out FILE] [options]"
    parser.add_argument(
        "--minutes",
        type=float,
        default=15,
        metavar="N",
        help="how long the command takes; with 0, it only writes --out (default: %(default)s)",
    )
    parser.add_argument(
        "--out", type=Path, metavar="FILE", help="also write the head to this .safetensors file"
    )
    others = [field.name for field in dataclasses.fields(LoadOptions) if field.name not in _OPTIONS]
    add_model_flags(parser, without=others, helps=_HELP)


def run(arguments: argparse.Namespace) -> None:
    minutes = number(0, 100_000).check("--minutes", arguments.minutes)
    deadline = time.monotonic() + 60 * minutes if minutes else None
    # Each of our threads takes a part of a batch. NumPy reads these when it is first imported.
    os.environ.update(dict.fromkeys(_BLAS_THREADS, "1"))
    from forerun._tune.command import tune

    result = tune(arguments.model, options_from(arguments), deadline, arguments.out, say)
    if result:
        print(_summary(result))


def _summary(result: "Result") -> str:
    line = (
        f"The first guess is right for {result.accuracy:.1%} of {result.judged:,} held-out tokens"
    )
    if result.rival is None:
        return f"{line}."
    if result.is_new:
        return f"{line}, against {result.rival:.1%} before."
    return (
        f"{line}. The earlier head stays, since the new one, at {result.rival:.1%}, is not clearly "
        "better."
    )
