"""`forerun bench`"""

import argparse
import functools
import json
import random
import statistics

from forerun import Model, SettingError, Stats
from forerun._backends.native.backend import read_bandwidth
from forerun._cli.adapters import choose_adapter
from forerun._cli.flags import add_adapter_choice, add_model_flags, load_model
from forerun._cli.report import describe
from forerun._cli.terminal import say
from forerun._settings.fields import whole


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options]"
    for flag, default, about in (
        ("--prompt-tokens", 512, "tokens to prefill"),
        ("--max-tokens", 128, "tokens to decode"),
        ("--repeats", 3, "runs to take the median of"),
    ):
        about += " (default: %(default)s)"
        parser.add_argument(flag, type=int, default=default, metavar="N", help=about)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    unused = "prefix_cache", "disk_cache_bytes", "draft_model", "draft_head"
    add_model_flags(parser, without=unused)
    add_adapter_choice(parser)


def run(arguments: argparse.Namespace) -> None:
    prompt_tokens = whole(1).check("--prompt-tokens", arguments.prompt_tokens)
    max_tokens = whole(2).check("--max-tokens", arguments.max_tokens)
    repeats = range(whole(1).check("--repeats", arguments.repeats))
    lora = choose_adapter(arguments)
    with load_model(arguments, prefix_cache=False, draft_head=False) as model:
        info = model.info
        for flag, tokens in (("--prompt-tokens", prompt_tokens), ("--max-tokens", max_tokens)):
            if tokens >= info.context:
                raise SettingError(f"{flag} must be below {info.context}, the model's context")
        measure = functools.partial(_run, model, lora)
        measure(1, 2)  # brings the weights into memory
        prefill = statistics.median(measure(prompt_tokens, 1).prefill_tps or 0 for _ in repeats)
        decode = statistics.median(measure(1, max_tokens).decode_tps or 0 for _ in repeats)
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
    for note in info.notes:
        say(f"note: {note}")


def _run(model: Model, lora: str | None, prompt_tokens: int, max_tokens: int) -> Stats:
    prompt = random.Random(0).choices(range(model.info.vocabulary), k=prompt_tokens)
    stats = model.generate(
        prompt, max_tokens=max_tokens, temperature=0, ignore_eos=True, speculate="off", lora=lora
    ).stats
    if stats.generated_tokens < max_tokens:
        raise SettingError(
            f"the KV cache was full after {stats.generated_tokens} tokens; lower --max-tokens, or "
            "raise --cache-bytes"
        )
    return stats
