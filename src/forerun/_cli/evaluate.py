"""`forerun eval`"""

import argparse
import contextlib
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import forerun
from forerun import Model, ModelError, SettingError
from forerun._cli.adapters import choose_adapter
from forerun._cli.flags import add_adapter_choice, add_model_flags, load_model
from forerun._cli.inputs import read_input
from forerun._cli.terminal import say
from forerun._formats.source import is_program
from forerun._progress import progress_bar, wanted
from forerun._settings.fields import whole
from forerun._settings.options import Quant

_PIECE_CHARACTERS = 1 << 16  # tokenized at a time
_ROWS = 32  # of logits worked on at a time
_WINDOW = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--text", required=True, metavar="FILE", help="the text to predict; - for standard input")
    add("--reference", metavar="MODEL", help="also compare with this model, run unquantised")
    add(
        "--window",
        type=int,
        metavar="N",
        help=f"tokens in each piece of the text (default: {_WINDOW})",
    )
    add("--max-tokens", type=int, metavar="N", help="predict only this many (default: all)")
    add("--json", action="store_true", help="print the figures as JSON")
    unused = "prefix_cache", "disk_cache_bytes", "draft_model", "draft_head"
    add_model_flags(parser, without=unused)
    add_adapter_choice(parser)


@dataclass
class _Sums:
    tokens: int = 0
    surprise: float = 0.0  # in nats
    reference_surprise: float = 0.0
    divergence: float = 0.0
    agreements: int = 0


def run(arguments: argparse.Namespace) -> None:
    for flag, value, least in (
        ("--window", arguments.window, 2),
        ("--max-tokens", arguments.max_tokens, 1),
    ):
        if value is not None:
            whole(least).check(flag, value)
    text, sums, lora = read_input(arguments.text), _Sums(), choose_adapter(arguments)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(load_model(arguments, prefix_cache=False, draft_head=False))
        reference = stack.enter_context(_load_reference(arguments)) if arguments.reference else None
        for note in model.info.notes:
            say(f"note: {note}")
        context = min(each.info.context for each in (model, reference or model))
        window = arguments.window or min(_WINDOW, context)
        if window > context:
            raise SettingError(f"--window is {window}, but the context is {context}; lower it")
        shown = wanted(arguments.progress)
        done = stack.enter_context(progress_bar("Reading", len(text), shown=shown, unit="char"))
        for ids in _windows(model, reference, text, window):
            ids = ids[: 1 + (arguments.max_tokens or sums.tokens + window) - sums.tokens]
            if len(ids) < 2:
                break
            _add_window(sums, model, lora, reference, ids)
            done(len(model.tokenizer.decode(ids[1:])))
    if not sums.tokens:
        raise SettingError(f"{arguments.text} is too short; give a text of at least two tokens")
    _print(sums, window, reference is not None, arguments.json)


def _load_reference(arguments: argparse.Namespace) -> Model:
    """Loads it on the same device as the model, but with the weights exactly as they are stored."""
    shared = {
        name: getattr(arguments, name) for name in ("threads", "progress", "backend", "device")
    }
    quant: Quant = "auto" if is_program(Path(arguments.reference)) else "none"
    return forerun.load(
        arguments.reference, quant=quant, prefix_cache=False, draft_head=False, **shared
    )


def _pieces(text: str) -> Iterator[str]:
    """Cut at line ends where there are any."""
    start = 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text):
            stop = text.rfind("\n", start, stop) + 1 or stop
        yield text[start:stop]
        start = stop


def _windows(model: Model, reference: Model | None, text: str, size: int) -> Iterator[list[int]]:
    """Cuts the text so that each token is predicted once. A window's first is only context."""
    marked, bare = model.tokenizer.encode("a"), model.tokenizer.encode("a", False)
    start = marked[:1] if marked[:1] != bare[:1] else []
    waiting = start[:]
    for piece in _pieces(text):
        ids = model.tokenizer.encode(piece, False)
        if reference and reference.tokenizer.encode(piece, False) != ids:
            raise ModelError(
                f"{reference.info.source} tokenizes the text otherwise than {model.info.source}; "
                "compare models that share a tokenizer"
            )
        waiting += ids
        while len(waiting) >= size:
            yield waiting[:size]
            waiting = (start or waiting[size - 1 : size]) + waiting[size:]
    yield waiting


def _add_window(
    sums: _Sums, model: Model, lora: str | None, reference: Model | None, ids: list[int]
) -> None:
    sums.tokens += len(ids) - 1
    if reference is None:
        sums.surprise -= sum(entry.logprob for entry in model.score(ids[:1], ids[1:], lora=lora))
        return
    ours, theirs = model.logits(ids[:-1], lora=lora), reference.logits(ids[:-1])
    width = min(ours.shape[1], theirs.shape[1])  # spare rows of a vocabulary may differ
    for first in range(0, len(ours), _ROWS):
        got, expected = (_log_softmax(x[first : first + _ROWS, :width]) for x in (ours, theirs))
        targets = np.arange(len(got)), ids[first + 1 : first + 1 + _ROWS]
        sums.surprise -= float(got[targets].sum())
        sums.reference_surprise -= float(expected[targets].sum())
        sums.divergence += float((np.exp(expected) * (expected - got)).sum())
        sums.agreements += int((got.argmax(-1) == expected.argmax(-1)).sum())


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(-1, keepdims=True))
    return shifted


def _print(sums: _Sums, window: int, compared: bool, as_json: bool) -> None:
    def perplexity(surprise: float) -> float:
        return math.exp(min(surprise / sums.tokens, 700))

    figures = {"tokens": sums.tokens, "window": window, "perplexity": perplexity(sums.surprise)}
    if compared:
        figures["reference_perplexity"] = perplexity(sums.reference_surprise)
        figures["kl_divergence"] = sums.divergence / sums.tokens
        figures["top_token_agreement"] = sums.agreements / sums.tokens
    if as_json:
        print(json.dumps(figures))
        return
    print(f"tokens                {sums.tokens}, in windows of {window}")
    print(f"perplexity            {figures['perplexity']:.3f}")
    if compared:
        print(f"reference perplexity  {figures['reference_perplexity']:.3f}")
        print(f"KL divergence         {figures['kl_divergence']:.5f} nats a token")
        print(f"top-token agreement   {figures['top_token_agreement']:.1%}")
