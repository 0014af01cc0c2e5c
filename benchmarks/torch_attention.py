"""The torch backend's speed at a short and a long context, on any device.

Run with `python -m benchmarks.torch_attention`. It makes random weights in a real model's shape,
and uses only the public API, so it runs against any version.
"""

import argparse
import functools
import random
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

import forerun
from benchmarks.gpu import SHAPES, save_random_model
from benchmarks.measure import alternate, table_head, table_row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cuda", "mps", "cpu"], default="cpu")
    add("--dtype", choices=["auto", "float32", "bfloat16", "float16"], default="auto")
    add("--shape", choices=SHAPES, default="smollm2-135m")
    add("--contexts", type=int, nargs="+", default=[64, 4096], help="prompt tokens, up to 8,000")
    add("--max-tokens", type=int, default=33)
    add("--rounds", type=int, default=3)
    add("--threads", type=int)
    add("--compile", action="store_true")
    return parser.parse_args()


def main() -> None:
    chosen = parse_arguments()
    transformers.logging.disable_progress_bar()
    options = {name: getattr(chosen, name) for name in ("device", "dtype", "threads", "compile")}

    def stats(prompt: list[int], speculate: str) -> forerun.Stats:
        return model.generate(
            prompt,
            max_tokens=chosen.max_tokens,
            temperature=0,
            ignore_eos=True,
            speculate=speculate,
        ).stats

    def pass_ms(prompt: list[int], speculate: str) -> float:
        took = stats(prompt, speculate)
        return (took.total_ms - took.ttft_ms) / took.decode_passes

    with tempfile.TemporaryDirectory() as folder:
        source = save_random_model(Path(folder), chosen.shape, "bfloat16")
        with forerun.load(source, backend="torch", **options) as model:
            title = f"Random {chosen.shape}, {chosen.device}, torch {torch.__version__}"
            columns = "Prefill tokens/s", "ms a plain step", "ms a lookahead step"
            table_head(title, "Context", *columns)
            for context in chosen.contexts:
                ids = range(model.info.vocabulary)
                # The first prompt loads the kernels. After the second, the prefix cache has it.
                for seed in range(2):
                    prompt = random.Random(2 * context + seed).choices(ids, k=context)
                    prefill = 1000 * context / stats(prompt, "off").ttft_ms
                sides = {
                    way: functools.partial(pass_ms, prompt, way) for way in ("off", "lookahead")
                }
                medians = map(statistics.median, alternate(sides, chosen.rounds).values())
                table_row(str(context), f"{prefill:.0f}", *(f"{ms:.1f}" for ms in medians))


if __name__ == "__main__":
    main()
