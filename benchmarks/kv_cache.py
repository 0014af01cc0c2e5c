"""The 8-bit KV cache beside the 16-bit one, on a long prompt."""

import contextlib
import functools
import statistics
import sys
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import forerun
from benchmarks.baseline import Ask, worker
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.speed import random_tokens

_DEPTH = 6000
_KL_TOKENS = 1024


def run(plan: Plan) -> None:
    path = gguf_file("360M", "Q4_0")
    sides = {"q8": (sys.executable, {"kv_cache": "q8"}), "f16": (sys.executable, {})}
    if plan.baseline:
        sides["baseline"] = plan.baseline, {}
    # Each prefill has a new prompt. Decoding finds the last one in the prefix cache.
    seeds = dict.fromkeys(sides, 0)

    def prefill(side: str, ask: Ask) -> float:
        seeds[side] += 1
        return ask(random_tokens(_DEPTH, seeds[side]), max_tokens=1)["prefill_tps"]

    def decode(side: str, ask: Ask) -> float:
        return ask(random_tokens(_DEPTH, seeds[side]), max_tokens=17)["decode_tps"]

    against = list(sides)[-1]
    ratios = [f"{side} over {against}" for side in sides if side != against]
    table_head(f"360M Q4_0 at {_DEPTH:,} tokens, by KV cache", "Tokens/s", *sides, *ratios)
    with contextlib.ExitStack() as stack:
        asks = {
            side: stack.enter_context(worker(python, path, threads=plan.threads, **options))
            for side, (python, options) in sides.items()
        }
        for ask in asks.values():
            ask(random_tokens(16, 0), max_tokens=2)
        for work, count in (prefill, plan.rounds), (decode, 3 * plan.rounds):
            rounds = alternate({s: functools.partial(work, s, a) for s, a in asks.items()}, count)
            table_row(
                work.__name__,
                *(f"{statistics.median(figures):.1f}" for figures in rounds.values()),
                *(f"{median_ratio(rounds[s], rounds[against]):.2f}×" for s in list(sides)[:-1]),
            )
    _divergence(path, plan.threads)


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
