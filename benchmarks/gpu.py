"""The torch backend beside transformers' generate, on one device and in one float type.

Run with `python -m benchmarks.gpu`. It makes random weights in a real model's shape, so it needs
no download, unless --model names a real one. Further tables cover what `auto` chooses, quantised
files (by default SmolLM2-360M, which llama.cpp converts) and long contexts.
"""

import argparse
import contextlib
import functools
import gc
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.gpu_parts import long_contexts, packed_weights, the_choice
from benchmarks.measure import alternate, median_ratio, table_head, table_row
from benchmarks.prompts import PROMPTS
from benchmarks.random_models import save_random
from forerun._backends.torch.device import open_device, why_absent
from forerun._machine import usable_cores

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
SHAPES = {
    "tiny": (512, 64, 128, 2, 4, 2),  # only for checking that the benchmark runs
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3),
    "smollm2-360m": (49152, 960, 2560, 32, 15, 5),
    "smollm2-1.7b": (49152, 2048, 8192, 24, 32, 32),
}
EAGER = "transformers, eager"
_PROMPT_TOKENS = 64
_CONTEXTS = 128, 1024, 7680


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "mps", "cpu"], help="default: the GPU")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: the backend's own")
    add("--shape", choices=SHAPES, help="default: smollm2-1.7b, or smollm2-135m on the CPU")
    add("--model", help="a Hugging Face name or a folder, instead of random weights")
    add("--gguf", nargs="*", help="quantised files (default: Q4_0 and Q4_K_M; none on the CPU)")
    add("--max-tokens", type=int, help="default: 129, or 33 on the CPU")
    add("--rounds", type=int, default=3)
    add("--threads", type=int, default=usable_cores())
    add("--compile", action=argparse.BooleanOptionalAction, help="also compiled (default: on CUDA)")
    chosen = parser.parse_args()

    chosen.device = chosen.device or next((d for d in ("cuda", "mps") if not why_absent(d)), "cuda")
    if absent := why_absent(chosen.device):
        parser.error(f"{absent}, or give --device cpu")
    on_cpu = chosen.device == "cpu"
    chosen.dtype = chosen.dtype or open_device(chosen.device, chosen.threads).default_dtype
    chosen.shape = chosen.shape or ("smollm2-135m" if on_cpu else "smollm2-1.7b")
    chosen.max_tokens = chosen.max_tokens or (33 if on_cpu else 129)
    if chosen.max_tokens < 2 or chosen.rounds < 1:
        parser.error("--max-tokens must be at least 2, and --rounds at least 1")
    if chosen.compile is None:
        chosen.compile = chosen.device == "cuda"
    return chosen


def save_random_model(folder: Path, shape: str, dtype: str) -> str:
    sizes = dict(zip(_SIZES, SHAPES[shape], strict=True))
    config = transformers.LlamaConfig(
        **sizes, max_position_embeddings=8192, tie_word_embeddings=True
    )
    save_random(folder, config, dtype)
    return str(folder)


class Arrivals(list[float]):
    """A streamer for transformers: when the prompt, and then each token, reached the host."""

    def put(self, tokens: torch.Tensor) -> None:
        self.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_rate(model: Any, prompt: list[int], count: int, **more: Any) -> float:
    ids, arrivals = torch.tensor([prompt], device=model.device), Arrivals()
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        streamer=arrivals,
        **more,
    )
    assert len(arrivals) == 1 + count
    return (count - 1) / (arrivals[-1] - arrivals[1])


def transformers_sides(
    source: str, prompt: list[int], chosen: argparse.Namespace
) -> dict[str, Callable[[], float]]:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=chosen.dtype)
    rate = functools.partial(transformers_rate, model.to(chosen.device), prompt, chosen.max_tokens)
    sides: dict[str, Callable[[], float]] = {EAGER: rate}
    if chosen.compile:
        config = transformers.CompileConfig(fullgraph=True)
        config._compile_all_devices = True  # or it would quietly stay eager, except on CUDA
        sides["transformers, compiled, static cache"] = functools.partial(
            rate, cache_implementation="static", compile_config=config
        )
    return sides


def main() -> None:
    chosen = parse_arguments()
    torch.set_num_threads(chosen.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {name: getattr(chosen, name) for name in ("device", "dtype", "threads")}
    on_cpu, sizes = chosen.device == "cpu", (chosen.max_tokens, chosen.rounds)
    with tempfile.TemporaryDirectory() as folder:
        source = chosen.model or save_random_model(Path(folder), chosen.shape, chosen.dtype)
        against_transformers(source, options, chosen)
        gc.collect()  # transformers' model
        long_contexts(source, options, _CONTEXTS[: 3 - on_cpu], *sizes)
        files = chosen.gguf or []
        if chosen.gguf is None and not on_cpu:
            files = [str(gguf_file("360M", kind)) for kind in ("Q4_0", "Q4_K_M")]
        if files:
            packed_weights(files, options, *sizes)
        the_choice([source, *files], chosen.threads)


def against_transformers(source: str, options: dict[str, Any], chosen: argparse.Namespace) -> None:
    last_stats: dict[str, forerun.Stats] = {}

    def rate(name: str, model: forerun.Model, **settings: Any) -> float:
        stats = last_stats[name] = model.generate(
            prompt, max_tokens=chosen.max_tokens, temperature=0, ignore_eos=True, **settings
        ).stats
        return stats.decode_tps or 0.0

    with contextlib.ExitStack() as stack:
        sides = {}
        for compiled in (False, True)[: 1 + chosen.compile]:
            model = stack.enter_context(
                forerun.load(source, backend="torch", compile=compiled, **options)
            )
            for speculate in "off", "lookahead":
                for group in 1, 8:
                    name = f"Forerun{', compiled' * compiled}, accumulate {group}"
                    name += ", lookahead" * (speculate != "off")
                    sides[name] = functools.partial(
                        rate, name, model, speculate=speculate, accumulate_tokens=group
                    )
        prompt = random.Random(0).choices(range(model.info.vocabulary), k=_PROMPT_TOKENS)
        if chosen.model:
            prompt = model.tokenizer.encode(PROMPTS["open chat"][0])
        all_sides = transformers_sides(source, prompt, chosen) | sides
        # The first run loads kernels and compiles; transformers records its graph in the second.
        alternate(all_sides, 1 + chosen.compile)
        figures = alternate(all_sides, chosen.rounds)

    place = torch.cuda.get_device_name() if chosen.device == "cuda" else chosen.device
    title = f"{chosen.model or 'Random ' + chosen.shape}, {chosen.dtype}, {place}"
    title += f", {chosen.threads} threads, torch {torch.__version__}"
    title += f", transformers {transformers.__version__}"
    table_head(title, "Decoding", "Tokens/s", "Against eager", "Passes", "Device syncs")
    for name, rates in figures.items():
        stats, ratio = last_stats.get(name), median_ratio(rates, figures[EAGER])
        counts = (str(stats.decode_passes), str(stats.device_syncs)) if stats else ("", "")
        table_row(name, f"{statistics.median(rates):.1f}", f"{ratio:.2f}×", *counts)
    if not chosen.model:
        print("\nRandom weights repeat themselves, which flatters lookahead; --model does not.")


if __name__ == "__main__":
    main()
