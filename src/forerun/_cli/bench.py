"""`forerun bench`"""

import argparse
import json
import random
import statistics

from forerun import Model, SettingError, Stats
from forerun._backends.native.backend import read_bandwidth
from forerun._cli.flags import add_model_flags, load_model
from forerun._cli.report import describe
from forerun._settings.fields import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt-tokens", type=int, default=512, metavar="N", help="to prefill (default: 512)")
    add("--max-tokens", type=int, default=128, metavar="N", help="to decode (default: 128)")
    add(
        "--repeats",
        type=int,
        default=3,
        metavar="N",
        help="runs to take the median of (default: 3)",
    )
    add("--json", action="store_true", help="print the figures as JSON")
    add_model_flags(parser, without=("prefix_cache", "draft_model"))


def run(arguments: argparse.Namespace) -> None:
    prompt_tokens = whole(1).check("--prompt-tokens", arguments.prompt_tokens)
    max_tokens = whole(2).check("--max-tokens", arguments.max_tokens)
    repeats = range(whole(1).check("--repeats", arguments.repeats))
    with load_model(arguments, prefix_cache=False) as model:
        info = model.info
        if max_tokens >= info.context:
            raise SettingError(f"--max-tokens must be below the context, {info.context}")
        _run(model, 1, 2)  # brings the weights into memory
        prefill = statistics.median(_run(model, prompt_tokens, 1).prefill_tps or 0 for _ in repeats)
        decode = statistics.median(_run(model, 1, max_tokens).decode_tps or 0 for _ in repeats)
    # A token needs each weight once, so memory sets the ceiling for decoding.
    weights_read = decode * info.weight_bytes / 1e9
    bandwidth = read_bandwidth(info.threads) / 1e9 if info.device == "cpu" else None

    if arguments.json:
        figures = {
            "info": info.to_dict(),
            "prompt_tokens": prompt_tokens,
            "generated_tokens": max_tokens,
            "prefill_tps": prefill,
            "decode_tps": decode,
            "weights_gb_per_second": weights_read,
            "memory_gb_per_second": bandwidth,
        }
        print(json.dumps(figures))
        return
    print(f"{info.source}: {describe(info)}")
    print(f"prefill {prefill:8.1f} tokens/s  on {prompt_tokens} tokens")
    print(f"decode  {decode:8.1f} tokens/s  on {max_tokens} tokens, with no guessing ahead")
    print(f"weights {weights_read:8.1f} GB/s      read while decoding")
    if bandwidth:
        share = f"decoding reaches {weights_read / bandwidth:.0%} of it"
        print(f"memory  {bandwidth:8.1f} GB/s      in a plain read; {share}")


def _run(model: Model, prompt_tokens: int, max_tokens: int) -> Stats:
    prompt = random.Random(0).choices(range(model.info.vocabulary), k=prompt_tokens)
    return model.generate(
        prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, speculate="off"
    ).stats
