"""What one request's long prompt costs the others."""

import functools
import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.speed import PLAIN, random_tokens

_LONG, _SHORT, _HEAD_START = 4000, 300, 0.2
_seeds = itertools.count()  # no prompt is used twice, so none is cached


def _fresh(length: int) -> list[int]:
    return random_tokens(length, next(_seeds))


def run(plan: Plan) -> None:
    _short_beside_long(plan)
    _stream_beside_long(plan)
    _samples(plan)


def _short_beside_long(plan: Plan) -> None:
    """Times to the first token. Every request goes on to 16 tokens, with the default guessing."""
    model = forerun.load(gguf_file("135M", "Q4_0"), threads=plan.threads)
    short_times: dict[str, list[float]] = {}

    def long_time(case: str, shared: int | None, other_long: bool = False) -> float:
        long, settings = _fresh(_LONG), {"max_tokens": 16, "ignore_eos": True}
        streams = [model.stream(long, **settings)]
        if shared is not None:
            time.sleep(_HEAD_START)
            others = [_fresh(_LONG)] * other_long + [long[:shared] + _fresh(_SHORT - shared)]
            streams += [model.stream(prompt, **settings) for prompt in others]
            short_times.setdefault(case, []).append(list(streams[-1])[-1].stats.ttft_ms)
        milliseconds = list(streams[0])[-1].stats.ttft_ms
        for stream in streams:
            stream.close()
        time.sleep(0.2)
        return milliseconds

    cases = {
        "alone": (None,),
        "unrelated": (0,),
        "with the same first 200 tokens": (200,),
        "behind a second long one": (0, True),
    }
    with model:
        sides = {case: functools.partial(long_time, case, *args) for case, args in cases.items()}
        rounds = alternate(sides, plan.rounds)
    title = f"135M Q4_0: a prompt of {_SHORT} tokens, {_HEAD_START} s after one of {_LONG:,}"
    table_head(title, "The short one is", "Short, s", "Long, s", "Short / long", "Long / alone")
    for case, times in short_times.items():
        seconds = (f"{statistics.median(side) / 1000:.2f}" for side in (times, rounds[case]))
        ratios = median_ratio(times, rounds[case]), median_ratio(rounds[case], rounds["alone"])
        table_row(case, *seconds, *(f"{ratio:.2f}×" for ratio in ratios))


def _stream_beside_long(plan: Plan) -> None:
    """The longest pause in one stream, while another request reads a long prompt and answers."""
    path, small = gguf_file("360M", "Q4_0"), gguf_file("135M", "Q4_0")
    model = forerun.load(path, threads=plan.threads, draft_model=small)

    def longest_pause(mode: str) -> float:
        settings = PLAIN | {"max_tokens": 64, "speculate": mode}
        with ThreadPoolExecutor() as pool, model.stream(_fresh(8), **PLAIN) as stream:
            moments, other = [], pool.submit(model.generate, _fresh(2000), **settings)
            while not other.done():
                next(stream)
                moments.append(time.perf_counter())
        return max(b - a for a, b in itertools.pairwise(moments))

    with model:
        sides = {mode: functools.partial(longest_pause, mode) for mode in ("off", "ngram", "draft")}
        rounds = alternate(sides, plan.rounds)
    title = "360M Q4_0 with the 135M: a stream beside a request of 2,000 tokens"
    table_head(title, "That request's drafter", "The stream's longest pause, s", "Against off")
    for mode, pauses in rounds.items():
        ratio = median_ratio(pauses, rounds["off"])
        table_row(mode, f"{statistics.median(pauses):.2f}", f"{ratio:.2f}×")


def _samples(plan: Plan) -> None:
    """On a tiny model, since the cheaper a pass is, the more the drafter's own time shows."""
    title = "A tiny model: 32 samples from a cached prompt of 20,000 tokens"
    table_head(title, "Tokens each", "The prompt's index", "auto, s", "off, s", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        _save_tiny(Path(folder))
        with forerun.load(folder, threads=plan.threads) as model:

            def seconds(prompt: list[int], **settings: object) -> float:
                began = time.perf_counter()
                model.generate_batch([prompt], n=32, seed=1, ignore_eos=True, **settings)
                return time.perf_counter() - began

            for count, kept in itertools.product((4, 64), (False, True)):
                rounds: dict[str, list[float]] = {"auto": [], "off": []}
                for number in range(3 * plan.rounds):
                    prompt = [token % 256 for token in _fresh(20_000)]
                    model.generate(prompt, max_tokens=4, speculate="auto" if kept else "off")
                    for mode in list(rounds)[:: -1 if number % 2 else 1]:
                        rounds[mode].append(seconds(prompt, max_tokens=count, speculate=mode))
                medians = (f"{statistics.median(side):.3f}" for side in rounds.values())
                index = "kept from the last turn" if kept else "not yet built"
                table_row(str(count), index, *medians, f"{median_ratio(*rounds.values()):.2f}×")


def _save_tiny(folder: Path) -> None:
    import transformers

    from benchmarks.random_models import save_random

    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32_768,
    )
    save_random(folder, config)
