"""This Forerun beside another installation of it, such as the last release."""

import contextlib
import functools
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.prompts import PROMPTS
from benchmarks.speed import PLAIN, random_tokens
from benchmarks.startup import generate_command, time_launch

# It uses only the public interface, so that any release can run it.
_WORKER = """
import json, resource, sys, forerun
model = forerun.load(sys.argv[1], **json.loads(sys.argv[2]))
for line in sys.stdin:
    prompt, settings = json.loads(line)
    stats = model.generate(prompt, **settings).stats.to_dict()
    pages = int(open("/proc/self/statm").read().split()[1]) if sys.platform == "linux" else 0
    print(json.dumps(stats | {"resident": pages * resource.getpagesize()}), flush=True)
"""
_WINDOW = 512

Ask = Callable[..., dict[str, Any]]


@contextlib.contextmanager
def worker(python: str, source: Path, **options: Any) -> Iterator[Ask]:
    command = [python, "-c", _WORKER, source, json.dumps(options)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def ask(prompt: Any, **settings: Any) -> dict[str, Any]:
            process.stdin.write(json.dumps([prompt, PLAIN | settings]).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield ask


def _pythons(plan: Plan) -> dict[str, str]:
    if not plan.baseline:
        sys.exit("this suite needs --baseline, the Python of another installation")
    return {"this": sys.executable, "baseline": plan.baseline}


def speed(plan: Plan) -> None:
    pythons = _pythons(plan)
    table_head("Beside the baseline", "Model", "Work", "This", "Baseline", "Ratio")

    def compare(name: str, work: str, sides: dict[str, Callable[[], float]]) -> None:
        alternate(sides, 1)
        rounds = alternate(sides, 7 * plan.rounds)
        medians = (f"{statistics.median(figures):.1f}" for figures in rounds.values())
        table_row(name, work, *medians, f"{median_ratio(*rounds.values()):.3f}×")

    for size in "135M", "360M":
        path, name = gguf_file(size, "Q4_0"), f"{size} Q4_0"
        works = {
            "prefill 512, tokens/s": ("prefill_tps", [random_tokens(512, 0)], {"max_tokens": 1}),
            "decode, tokens/s": ("decode_tps", [random_tokens(16, 0)], {"max_tokens": 64}),
        }
        for kind in "answers from a text", "edits":
            chats = [[{"role": "user", "content": text}] for text in PROMPTS[kind]]
            guessing = {"max_tokens": 96, "speculate": "auto"}
            works[f"{kind} with guessing, tokens/s"] = "decode_tps", chats, guessing
        with contextlib.ExitStack() as stack:
            options = {"threads": plan.threads, "prefix_cache": False}
            asks = {s: stack.enter_context(worker(p, path, **options)) for s, p in pythons.items()}
            for work, job in works.items():
                compare(name, work, {side: _stats(ask, *job) for side, ask in asks.items()})
        command = generate_command(str(path), plan.threads)
        launches = {s: functools.partial(_launch_ms, p, command) for s, p in pythons.items()}
        compare(name, "launch to first token, ms", launches)


def _stats(ask: Ask, name: str, prompts: list, settings: dict[str, Any]) -> Callable[[], float]:
    """Each round takes the next prompt."""
    return (ask(prompt, **settings)[name] for prompt in itertools.cycle(prompts)).__next__


def _launch_ms(python: str, command: list[str]) -> float:
    return 1000 * time_launch(command, python=python)[0]


def windows(plan: Plan) -> None:
    """The growth of the process's resident memory, which only Linux reports here."""
    pythons, draw = _pythons(plan), functools.partial(random.Random(0).choices, range(256))
    cases = {
        "a prompt": (draw(k=10 * _WINDOW - 16), 16),
        "an answer": (draw(k=16), 10 * _WINDOW - 16),
        "half of each": (draw(k=5 * _WINDOW), 5 * _WINDOW),
    }
    table_head("MiB of cache at ten times the window", "Text", "This", "Baseline", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        _save_gemma(Path(folder))
        for name, (prompt, answer) in cases.items():
            sizes = []
            for python in pythons.values():
                with worker(python, Path(folder), threads=plan.threads, prefill_chunk=64) as ask:
                    before = ask([0], max_tokens=1)["resident"]
                    sizes.append(ask(prompt, max_tokens=answer)["resident"] - before)
            table_row(name, *(f"{s / 2**20:.0f}" for s in sizes), f"{sizes[0] / sizes[1]:.2f}×")


def _save_gemma(folder: Path) -> None:
    """Random weights. The heads are large, so that the cache outweighs all other growth."""
    import transformers

    from benchmarks.random_models import save_random

    config = transformers.Gemma3TextConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=6,
        num_attention_heads=8,
        num_key_value_heads=8,
        head_dim=256,
        sliding_window=_WINDOW,
    )
    save_random(folder, config)
