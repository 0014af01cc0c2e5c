"""Prefill and decode beside llama.cpp, on the same file and threads, with no guessing ahead."""

import functools
import random
import statistics
from dataclasses import dataclass
from pathlib import Path

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.peer import Peer
from forerun._api.model import runtime_of
from forerun._backends.native.backend import read_bandwidth
from forerun._backends.native.weights import choose_formats, packed_size
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.from_gguf import open_gguf

PLAIN: forerun.Settings = {"temperature": 0, "ignore_eos": True, "speculate": "off"}
_DECODED = 64


@dataclass(frozen=True)
class Case:
    size: str
    kind: str
    prefill: int = 512
    depth: int = 16  # tokens in the context when decoding starts
    path: Path | None = None  # instead of SmolLM, with `size` as its name


@dataclass(frozen=True)
class Comparison:
    label: str
    phase: str
    ratio: float


HEADLINE = [Case("360M", "Q4_0"), Case("3B", "Q4_K_M")]
ALL = [
    Case("135M", "Q4_0"),
    Case("135M", "Q4_K_M"),
    Case("360M", "Q4_0"),
    Case("360M", "Q4_0", prefill=2048, depth=2048),
    Case("360M", "Q8_0"),
    Case("1.7B", "Q4_0"),
    Case("1.7B", "Q4_K_M"),
    Case("3B", "Q4_K_M"),
]


def random_tokens(count: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 40000), k=count)


def run(plan: Plan, cases: list[Case]) -> list[Comparison]:
    columns = "Model", "Work", "Forerun", "llama.cpp", "Ratio", "Share of memory bandwidth"
    table_head("Tokens a second", *columns)
    return [comparison for case in cases for comparison in _compare(plan, case)]


def _compare(plan: Plan, case: Case) -> list[Comparison]:
    path = case.path or gguf_file(case.size, case.kind)
    context = max(case.prefill, case.depth) + 2 * _DECODED
    peers = {f"flash {flash}": Peer(path, plan.threads, context, flash) for flash in (False, True)}
    prompt, start = random_tokens(case.prefill, 0), random_tokens(case.depth, 0)
    name = f"{case.size} {case.kind}".strip()

    with forerun.load(path, threads=plan.threads, prefix_cache=False) as model:

        def prefill() -> float:
            return model.generate(prompt, max_tokens=1, **PLAIN).stats.prefill_tps or 0

        model.generate(prompt[:16], max_tokens=2)  # both sides' weights are now in memory
        for peer in peers.values():
            peer.prefill(prompt[:16])
        sides = {key: functools.partial(peer.prefill, prompt) for key, peer in peers.items()}
        prefills = alternate({"ours": prefill, **sides}, plan.rounds)

    with forerun.load(path, threads=plan.threads) as model:

        def decode() -> float:
            return model.generate(start, max_tokens=_DECODED + 1, **PLAIN).stats.decode_tps or 0

        decode()
        sides = {key: functools.partial(p.decode, start, _DECODED) for key, p in peers.items()}
        memory = functools.partial(read_bandwidth, plan.threads)
        decodes = alternate({"ours": decode, **sides, "memory": memory}, plan.rounds)
        bytes_read = _bytes_for_a_token(path) + cache_bytes_per_token(model) * (case.depth + 32)

    share = bytes_read * median_ratio(decodes["ours"], decodes["memory"])
    bandwidth = f"{share:.0%} of {statistics.median(decodes['memory']) / 1e9:.0f} GB/s"
    deep = f", {case.depth:,} deep" if case.depth > 100 else ""
    comparisons = []
    for phase, work, rounds, last in (
        ("prefill", f"prefill {case.prefill:,}", prefills, ""),
        ("decode", f"decode{deep}", decodes, bandwidth),
    ):
        best = max((rounds[key] for key in peers), key=statistics.median)
        ratio = median_ratio(rounds["ours"], best)
        speeds = (f"{statistics.median(side):.1f}" for side in (rounds["ours"], best))
        table_row(name, work, *speeds, f"{ratio:.2f}×", last)
        comparisons.append(Comparison(name + deep, phase, ratio))
    return comparisons


def _bytes_for_a_token(path: Path) -> float:
    """Of the weights, only the chosen experts count. A recurrent state is read and written."""
    network = open_gguf(path, None).network
    used = max((experts.used for experts in network.config.blocks(ExpertsConfig)), default=0)
    return 2 * 4 * network.state_size + sum(
        packed_size(weight, format) * (used / weight.experts if weight.experts else 1)
        for weight, format in choose_formats(network, "auto").items()
        if weight is not network.embedding or network.config.tied_head
    )


def cache_bytes_per_token(model: forerun.Model) -> float:
    layout = runtime_of(model).engine._loop.cache.layout
    return layout.page_budget / layout.tokens
