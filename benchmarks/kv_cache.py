"""The 8-bit KV cache beside the 16-bit one, on a long prompt."""

import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import forerun
from benchmarks.baseline import Ask, worker
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.speed import random_tokens

_DEPTH, _PIECE = 6000, 512
_KL_TOKENS = 1024


def run(plan: Plan) -> None:
    path = gguf_file("360M", "Q4_0")
    sides = {"q8": (sys.executable, {"kv_cache": "q8"}), "f16": (sys.executable, {})}
    if plan.baseline:
        sides["baseline"] = plan.baseline, {}
    with contextlib.ExitStack() as stack:
        asks = {
            side: stack.enter_context(worker(python, path, threads=plan.threads, **options))
            for side, (python, options) in sides.items()
        }
        for ask in asks.values():
            ask(random_tokens(16, 0), max_tokens=2)
        texts = [random_tokens(_DEPTH, seed) for seed in range(1, 1 + max(1, plan.rounds // 3))]
        passes = [_prefill(asks, text) for text in texts]
        decodes = {side: functools.partial(_decode, ask, texts[-1]) for side, ask in asks.items()}
        works = {
            "prefill": {side: [speeds[side] for speeds in passes] for side in sides},
            "decode": alternate(decodes, 3 * plan.rounds),
        }
    *others, last = sides
    ratios = (f"{side} over {last}" for side in others)
    table_head(f"360M Q4_0 at {_DEPTH:,} tokens, by KV cache", "Tokens/s", *sides, *ratios)
    for work, rounds in works.items():
        table_row(
            work,
            *(f"{statistics.median(figures):.1f}" for figures in rounds.values()),
            *(f"{median_ratio(rounds[side], rounds[last]):.2f}×" for side in others),
        )
    _divergence(path, plan.threads)


def _prefill(asks: dict[str, Ask], text: list[int]) -> dict[str, float]:
    """It takes long, so the sides take turns on its pieces, through the prefix cache."""

    def pieces(ask: Ask) -> Iterator[float]:
        for start in range(0, len(text), _PIECE):
            yield ask(text[: start + _PIECE], max_tokens=1)["prefill_ms"] / 1000

    sides = {side: pieces(ask).__next__ for side, ask in asks.items()}
    seconds = alternate(sides, math.ceil(len(text) / _PIECE))
    return {side: len(text) / sum(each) for side, each in seconds.items()}


def _decode(ask: Ask, text: list[int]) -> float:
    return ask(text, max_tokens=13)["decode_tps"]


def _divergence(path: Path, threads: int) -> None:
    """On a chapter of Python's language reference, which comes with the interpreter."""
    from pydoc_data.topics import topics

    logprobs = []
    for kv_cache in "f16", "q8":
        with forerun.load(path, threads=threads, kv_cache=kv_cache) as model:
            ids = model.tokenizer.encode(topics["execmodel"])[:_KL_TOKENS]
            logprobs.append(log_softmax(model.logits(ids), axis=-1))
    expected, got = logprobs
    divergence = (np.exp(expected) * (expected - got)).sum(-1).mean()
    same = (expected.argmax(-1) == got.argmax(-1)).mean()
    table_head("360M Q4_0: q8 against f16", "Tokens", "KL divergence", "Same top token")
    table_row(f"{len(ids):,}", f"{divergence:.4f}", f"{same:.1%}")
