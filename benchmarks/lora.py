"""What a LoRA adapter of rank 16 on every linear layer costs."""

import functools
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.speed import random_tokens

_RANK, _LAYERS, _HIDDEN, _KEYS, _MLP = 16, 32, 960, 320, 2560  # of SmolLM2-360M
_SHAPES = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (_HIDDEN, _HIDDEN)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (_KEYS, _HIDDEN)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (_MLP, _HIDDEN)),
    "mlp.down_proj": (_HIDDEN, _MLP),
}
_NAMES = "a", "b", "c", "d"
_SETTINGS = {"temperature": 0, "ignore_eos": True, "speculate": "off"}


def run(plan: Plan) -> None:
    title = f"360M with adapters of rank {_RANK}, in tokens/s"
    table_head(title, "Weights", "Work", "Without", "With", "Cost")
    with tempfile.TemporaryDirectory() as root:
        adapters = {name: _write(Path(root, name), seed) for seed, name in enumerate(_NAMES)}
        for kind in "Q4_0", "Q8_0":
            load = functools.partial(
                forerun.load, gguf_file("360M", kind), threads=plan.threads, prefix_cache=False
            )
            with load() as plain, load(lora=adapters) as adapted:
                _compare(kind, plain, adapted, plan.rounds)


def _compare(kind: str, plain: forerun.Model, adapted: forerun.Model, rounds: int) -> None:
    works = {
        "decode": (_decode, _NAMES[:1]),
        "decode, with no adapter chosen": (_decode, [None]),
        "prefill": (_prefill, _NAMES[:1]),
        "four requests, one adapter": (_batch, _NAMES[:1] * 4),
        "four requests, four adapters": (_batch, _NAMES),
    }
    _batch(plain, [None])  # brings the weights into memory
    _batch(adapted, _NAMES)
    for work, (measure, names) in works.items():
        sides = {
            "without": functools.partial(measure, plain, [None] * len(names)),
            "with": functools.partial(measure, adapted, names),
        }
        figures = alternate(sides, 3 * rounds)
        speeds = (f"{statistics.median(each):.1f}" for each in figures.values())
        cost = 1 - median_ratio(figures["with"], figures["without"])
        table_row(kind, work, *speeds, f"{cost:.1%}")


def _decode(model: forerun.Model, names: Sequence[str | None]) -> float:
    result = model.generate(random_tokens(8, 0), max_tokens=48, lora=names[0], **_SETTINGS)
    return result.stats.decode_tps


def _prefill(model: forerun.Model, names: Sequence[str | None]) -> float:
    result = model.generate(random_tokens(256, 0), max_tokens=1, lora=names[0], **_SETTINGS)
    return result.stats.prefill_tps


def _batch(model: forerun.Model, names: Sequence[str | None]) -> float:
    requests = [
        forerun.Request(random_tokens(2, seed), max_tokens=24, lora=name, **_SETTINGS)
        for seed, name in enumerate(names)
    ]
    began = time.perf_counter()
    results = model.generate_batch(requests)
    return sum(len(result.tokens) for result in results) / (time.perf_counter() - began)


def _write(folder: Path, seed: int) -> Path:
    """Random factors in float32, as PEFT saves them."""
    rng, tensors = np.random.default_rng(seed), {}
    for layer, (module, (outputs, inputs)) in itertools.product(range(_LAYERS), _SHAPES.items()):
        for letter, shape in ("A", (_RANK, inputs)), ("B", (outputs, _RANK)):
            name = f"base_model.model.model.layers.{layer}.{module}.lora_{letter}.weight"
            tensors[name] = 0.02 * rng.standard_normal(shape, np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 2 * _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
