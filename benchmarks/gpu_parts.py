"""The other tables of `python -m benchmarks.gpu`: the choice, packed weights and long contexts."""

import random
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import forerun
from benchmarks.measure import table_head, table_row
from benchmarks.prompts import PROMPTS

_GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "speculate": "off"}
_COMPARED_TOKENS = 256


def the_choice(sources: Sequence[str], threads: int) -> None:
    """A load that ends on a GPU includes its trial."""
    table_head("What device=auto chooses", "Model", "Backend", "Device", "Load, s", "Notes")
    for source in sources:
        with forerun.load(source, threads=threads) as model:
            info, stats = model.info, model.generate([5, 6], max_tokens=1).stats
        seconds, notes = f"{stats.load_ms / 1000:.1f}", ". ".join(info.notes)
        table_row(Path(source).name, info.backend, info.device, seconds, notes)


def packed_weights(
    files: Sequence[str], options: Mapping[str, Any], tokens: int, rounds: int
) -> None:
    """The limits are 1.4 times the file's size, and a KL divergence of 0.02."""
    columns = "Native, or quant", "Of the file's size", "KL from native", "Prefill, tokens/s"
    table_head("Quantised files", "File", *columns, "Decode, tokens/s")
    for file in files:
        with (
            forerun.load(file, backend="native", threads=options["threads"]) as native,
            forerun.load(file, backend="torch", prefix_cache=False, **options) as packed,
            forerun.load(
                file, backend="torch", quant="none", prefix_cache=False, **options
            ) as widened,
        ):
            text = " ".join(prompts[0] for prompts in PROMPTS.values())
            ids = native.tokenizer.encode(text)[:_COMPARED_TOKENS]
            expected = torch.from_numpy(native.logits(ids)).log_softmax(-1)
            for name, model in ("native", native), ("auto", packed), ("none", widened):
                got = torch.from_numpy(model.logits(ids)).log_softmax(-1)
                kl = float((expected.exp() * (expected - got)).sum(-1).mean())
                size = model.info.weight_bytes / Path(file).stat().st_size
                rates = _rates(model, len(ids), tokens, rounds)
                table_row(Path(file).name, name, f"{size:.2f}×", f"{kl:.4f}", *rates)


def long_contexts(
    source: str, options: Mapping[str, Any], lengths: Sequence[int], tokens: int, rounds: int
) -> None:
    """Attention reads the cache in place, so a longer context should cost little more."""
    table_head("Attention", "Prompt tokens", "Prefill, tokens/s", "Decode, tokens/s")
    with forerun.load(source, backend="torch", prefix_cache=False, **options) as model:
        for length in (each for each in lengths if each + tokens <= model.info.context):
            table_row(f"{length:,}", *_rates(model, length, tokens, rounds))


def _rates(model: forerun.Model, length: int, tokens: int, rounds: int) -> list[str]:
    """Of prefill and decoding. Each prompt is new, and the first run only warms up."""
    choose, ids = random.Random(length), range(model.info.vocabulary)
    prompts = [choose.choices(ids, k=length) for _ in range(1 + rounds)]
    runs = [model.generate(prompt, max_tokens=tokens, **_GREEDY).stats for prompt in prompts]
    figures = [(stats.prefill_tps or 0.0, stats.decode_tps or 0.0) for stats in runs[1:]]
    return [f"{statistics.median(column):,.1f}" for column in zip(*figures, strict=True)]
