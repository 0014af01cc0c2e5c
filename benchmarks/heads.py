"""What a head that the model has taught itself gains in decoding."""

import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import forerun
from benchmarks import llama_server, speculation
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan

_MINUTES = 15


def small(plan: Plan) -> None:
    _compare(plan, "360M Q4_0", gguf_file("360M", "Q4_0"), prompts=None)


def large(plan: Plan) -> None:
    _compare(plan, "SmolLM3-3B Q4_K_M", gguf_file("3B", "Q4_K_M"), prompts=2)


def _compare(plan: Plan, name: str, path: Path, prompts: int | None) -> None:
    load = functools.partial(forerun.load, path, threads=plan.threads)
    with (
        load(draft_head=_tuned(path, plan)) as model,
        load(draft_head="none") as bare,
        llama_server.serving(path, plan.threads, *llama_server.NGRAM) as server,
    ):
        for temperature in 0, 0.7:
            sides: speculation.Sides = {
                "off": functools.partial(speculation.ours, bare, "off"),
                "auto, with the head": functools.partial(speculation.ours, model, "auto"),
                "auto, without": functools.partial(speculation.ours, bare, "auto"),
                "llama-server, n-gram": functools.partial(speculation.served, server),
            }
            kinds = ["open chat"] if temperature or prompts else None
            title = f"{name} with a head tuned for {_MINUTES} minutes"
            speculation.table(title, model, sides, plan.rounds, prompts, kinds, temperature)


def _tuned(path: Path, plan: Plan) -> Path:
    """It is kept beside the model. The run has a cache of its own, so it starts from nothing."""
    head = path.with_suffix(".head.safetensors")
    if not head.exists():
        command = [sys.executable, "-m", "forerun", "tune", "-m", path, "--out", head]
        command += [f"--minutes={_MINUTES}", f"--threads={plan.threads}"]
        with tempfile.TemporaryDirectory(dir=path.parent) as cache:
            began = time.perf_counter()
            subprocess.run(command, env=os.environ | {"FORERUN_CACHE": cache}, check=True)
            print(f"\nTuning took {(time.perf_counter() - began) / 60:.1f} minutes.")
    return head
