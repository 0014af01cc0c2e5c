"""Experts and hybrids beside llama.cpp: speed, accuracy, and what guessing ahead gains."""

import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

import forerun
from benchmarks import speculation, speed
from benchmarks.ggufs import GRANITE_MOE, converted
from benchmarks.measure import Plan, median_ratio, table_head, table_row
from benchmarks.peer import Peer
from benchmarks.prompts import PROMPTS
from benchmarks.shapes import shaped_file

_LARGE = {
    "Gemma 4 E2B's shape, Q4_K_M": ("gemma-4-e2b-it", "Q4_K_M"),
    "gpt-oss-20b's shape, MXFP4": ("gpt-oss-20b", "MXFP4"),
}
# Each side has a process of its own, since two copies of a large model do not fit in memory.
_SIDE = """
import json, random, resource, sys, time
side, path, threads = sys.argv[1], sys.argv[2], int(sys.argv[3])
prompt = random.Random(0).choices(range(1000, 40000), k=512)
began = time.perf_counter()
if side == "ours":
    import forerun
    model = forerun.load(path, threads=threads, prefix_cache=False, context=1024)
    plain = {"temperature": 0, "ignore_eos": True, "speculate": "off"}
    prefill = lambda ids: model.generate(ids, max_tokens=1, **plain).stats.prefill_tps
    decode = lambda ids, count: model.generate(ids, max_tokens=count + 1, **plain).stats.decode_tps
else:
    from benchmarks.peer import Peer
    peer = Peer(path, threads, 1024, side == "flash")
    prefill, decode = peer.prefill, peer.decode
prefill(prompt[:1])
load = time.perf_counter() - began
prefill(prompt[:128])
speeds = prefill(prompt), decode(prompt[:16], 32)
print(json.dumps([*speeds, load, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20]))
"""


def small(plan: Plan) -> None:
    files = {
        "Granite 3.1 1B-A400M Q4_K_M": converted(GRANITE_MOE, "Q4_K_M"),
        "Granite 3.1 1B-A400M IQ4_XS": converted(GRANITE_MOE, "IQ4_XS"),
        "Qwen3.5-0.8B's shape, Q4_K_M": shaped_file("qwen3.5-0.8b", "Q4_K_M"),
    }
    speed.run(plan, [speed.Case(name, "", path=path) for name, path in files.items()])


def large(plan: Plan) -> None:
    paths = {name: shaped_file(*which) for name, which in _LARGE.items()}
    columns = "Prefill 512", "Decode", "Launch to first token, s", "Peak memory, GiB"
    table_head("Each side in a process of its own", "Model", "Side", *columns)
    for name, path in paths.items():
        with tempfile.TemporaryDirectory(dir=path.parent) as cache:
            first = _side("ours", path, plan, cache)
            runs: dict[str, list[list[float]]] = {"ours": [], "plain": [], "flash": []}
            for number in range(plan.rounds):
                for side in list(runs)[:: -1 if number % 2 else 1]:
                    runs[side].append(_side(side, path, plan, cache))
        ours, plain, flash = (list(zip(*runs[side], strict=True)) for side in runs)
        best = [max, max, min, min]
        theirs = [
            f(a, b, key=statistics.median) for f, a, b in zip(best, plain, flash, strict=True)
        ]
        for side, figures in ("Forerun", ours), ("llama.cpp", theirs):
            table_row(name, side, *(f"{statistics.median(each):.1f}" for each in figures))
        ratios = (f"{median_ratio(a, b):.2f}×" for a, b in zip(ours, theirs, strict=True))
        table_row(name, "ratio", *ratios)
        table_row(name, "Forerun's first load", "", "", f"{first[2]:.1f}", f"{first[3]:.1f}")


def _side(side: str, path: Path, plan: Plan, cache: str) -> list[float]:
    command = [sys.executable, "-c", _SIDE, side, path, str(plan.threads)]
    environment = os.environ | {"FORERUN_CACHE": cache}
    root = Path(__file__).parents[1]
    return json.loads(subprocess.check_output(command, env=environment, cwd=root))


def accuracy(plan: Plan) -> None:
    """On the prompts of the other suites with the model's own answers, against transformers."""
    import torch
    import transformers

    with forerun.load(GRANITE_MOE, quant="none", threads=plan.threads) as model:
        chats = [[{"role": "user", "content": text}] for each in PROMPTS.values() for text in each]
        answers = model.generate_batch(chats, seed=0, max_tokens=200)
        texts = [
            model.tokenizer.encode_chat(c) + a.tokens for c, a in zip(chats, answers, strict=True)
        ]
        floats = [model.logits(ids) for ids in texts]
    reference = transformers.AutoModelForCausalLM.from_pretrained(GRANITE_MOE, dtype=torch.float32)
    with torch.no_grad():
        expected = [log_softmax(reference(torch.tensor([t])).logits[0].numpy(), -1) for t in texts]

    def divergence(logits: list[np.ndarray]) -> float:
        pairs = zip(expected, logits, strict=True)
        total = sum(float((np.exp(e) * (e - log_softmax(x, -1))).sum()) for e, x in pairs)
        return total / sum(map(len, texts))

    title = f"Granite 3.1 1B-A400M: KL divergence over {sum(map(len, texts)):,} tokens"
    table_head(title, "Weights", "Forerun", "llama.cpp", "Ratio")
    table_row("float", f"{divergence(floats):.1e}", "", "")
    for kind in "Q4_K_M", "IQ4_XS":
        path = converted(GRANITE_MOE, kind)
        with forerun.load(path, threads=plan.threads) as model:
            ours = divergence([model.logits(ids) for ids in texts])
        peer, logits = Peer(path, plan.threads, 2048, False, logits_all=True), []
        for ids in texts:
            peer.prefill(ids)
            logits.append(np.array(peer.llama.scores[: len(ids)]))
        theirs = divergence(logits)
        table_row(kind, f"{ours:.4f}", f"{theirs:.4f}", f"{ours / theirs:.2f}×")


def guessing(plan: Plan) -> None:
    with forerun.load(converted(GRANITE_MOE, "Q4_K_M"), threads=plan.threads) as model:
        sides: speculation.Sides = {
            mode: functools.partial(speculation.ours, model, mode) for mode in ("off", "auto")
        }
        speculation.table("Granite 3.1 1B-A400M Q4_K_M", model, sides, plan.rounds)
