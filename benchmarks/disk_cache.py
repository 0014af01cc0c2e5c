"""The prefix cache on disk: a long prompt after a restart, and what writing it costs."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.ggufs import smollm2
from benchmarks.measure import Plan, median_ratio, table_head, table_row
from benchmarks.speed import random_tokens

_PROMPT, _ANSWER, _BUDGET = 4000, 64, 2 << 30
_SCRIPT = """
import dataclasses, json, sys, time, forerun
source, options, prompt, answer = json.load(sys.stdin)
with forerun.load(source, **options) as model:
    result = model.generate(
        prompt, max_tokens=answer, ignore_eos=True, seed=1, logprobs=5, speculate="off"
    )
    answered = time.perf_counter()
close_ms = 1000 * (time.perf_counter() - answered)
facts = {"logprobs": repr(result.logprobs), "close_ms": close_ms}
json.dump(dataclasses.asdict(result.stats) | facts, sys.stdout)
"""
_OFF, _COLD = "no disk cache", "empty disk cache"
_RESTART, _REBOOT = "restart", "restart, files not in the system's cache"


def run(plan: Plan) -> None:
    sides = [_OFF, _COLD, _RESTART] + [_REBOOT] * hasattr(os, "posix_fadvise")
    runs: dict[str, list[dict[str, Any]]] = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as cache:
        store = Path(cache, "prefixes")
        _process(plan, cache, 0, [1])  # packs the weights
        for number in range(plan.rounds):
            prompt = random_tokens(_PROMPT, number)
            shutil.rmtree(store, ignore_errors=True)
            for side in sides[1:] + sides[:1] if number % 2 else sides:
                if side == _REBOOT:
                    _drop_from_memory(store)
                runs[side].append(_process(plan, cache, 0 if side == _OFF else _BUDGET, prompt))
        size = sum(path.stat().st_size for path in store.glob("*/*"))

    def figures(side: str, key: str) -> list[Any]:
        return [each[key] for each in runs[side]]

    table_head(
        f"360M, a prompt of {_PROMPT:,} tokens in a new process ({size / 2**20:.0f} MiB on disk)",
        *("", "Cached tokens", "First token", "Times sooner", "Decode, tokens/s", "Closing"),
        "Same logprobs",
    )
    for side in sides:
        cached, ttft, decode, close = (
            statistics.median(figures(side, key))
            for key in ("cached_tokens", "ttft_ms", "decode_tps", "close_ms")
        )
        sooner = median_ratio(figures(_OFF, "ttft_ms"), figures(side, "ttft_ms"))
        same = figures(side, "logprobs") == figures(_OFF, "logprobs")
        cells = f"{cached:,.0f}", f"{ttft:,.0f} ms", f"{sooner:.2f}×", f"{decode:.1f}"
        table_row(side, *cells, f"{close:.0f} ms", "yes" if same else "NO")


def _process(plan: Plan, cache: str, budget: int, prompt: list[int]) -> dict[str, Any]:
    options = {"threads": plan.threads, "disk_cache_bytes": budget}
    output = subprocess.check_output(
        [sys.executable, "-c", _SCRIPT],
        input=json.dumps([smollm2("360M"), options, prompt, _ANSWER]),
        env=os.environ | {"FORERUN_CACHE": cache},
        text=True,
    )
    return json.loads(output)


def _drop_from_memory(store: Path) -> None:
    for path in store.glob("*/*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
