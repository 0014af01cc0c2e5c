"""What sampling, extra rows, a deep context and a shared machine cost."""

import functools
import statistics
import subprocess
import sys
import time

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.speed import PLAIN, cache_bytes_per_token, random_tokens
from forerun._backends.choose import open_backends
from forerun._backends.protocol import Draft, Sample, Span
from forerun._engine.jobs import sampling_for
from forerun._models.from_gguf import open_gguf
from forerun._settings.generation import GenerationSettings
from forerun._settings.options import LoadOptions

_CHAT = [{"role": "user", "content": "Write a long story about a baker who cannot smell."}]


def _decode(model: forerun.Model, prompt: list, count: int, **settings: object) -> float:
    return model.generate(prompt, max_tokens=count, **(PLAIN | settings)).stats.decode_tps or 0


def sampling(plan: Plan) -> None:
    busy = {"temperature": 1, "top_p": 0.95, "repetition_penalty": 1.1}
    busy |= {"frequency_penalty": 0.2, "presence_penalty": 0.2}
    with forerun.load(gguf_file("135M", "Q4_0"), threads=plan.threads) as model:
        decode = functools.partial(_decode, model, _CHAT, 100)
        rounds = alternate({"greedy": decode, "busy": lambda: decode(**busy)}, 8 * plan.rounds)
    table_head("135M Q4_0: sampling", "Settings", "Time against greedy")
    ratio = median_ratio(rounds["greedy"], rounds["busy"])
    table_row("temperature 1, top-p 0.95, all three penalties", f"{ratio:.3f}×")


def rows(plan: Plan) -> None:
    counts = 1, 2, 3, 4, 8, 16
    table_head("Time of a pass against one row, 100 tokens deep", "Rows", *map(str, counts))
    for size, kind in (("135M", "Q4_0"), ("360M", "Q4_0"), ("360M", "Q8_0"), ("3B", "Q4_K_M")):
        network = open_gguf(gguf_file(size, kind), None).network
        (backend,) = open_backends([network], LoadOptions(threads=plan.threads), prompts=list)
        greedy = sampling_for(GenerationSettings(temperature=0), 0, 0, network.config.vocab_size)
        sampler, tables = backend.new_sampler(greedy, []), [[0, 1, 2, 3]]
        backend.submit([Span(tables, 0, random_tokens(100, 0))])
        seconds: dict[int, list[float]] = {count: [] for count in counts}
        for _ in range(10 * plan.rounds):
            for count in counts:
                draft = Draft(random_tokens(count - 1, 1), list(range(-1, count - 2)))
                began = time.perf_counter()
                backend.submit([Span(tables, 100, [1000], Sample(sampler, draft))])
                seconds[count].append(time.perf_counter() - began)
        table_row(
            f"{size} {kind}", *(f"{median_ratio(seconds[n], seconds[1]):.2f}" for n in counts)
        )


def depth(plan: Plan) -> None:
    text = random_tokens(8000, 0)
    with forerun.load(gguf_file("360M", "Q4_0"), threads=plan.threads) as model:
        _decode(model, text, 2)
        sides = {
            str(deep): functools.partial(_decode, model, text[:deep], 32)
            for deep in (16, 1000, 2000, 4000, 8000)
        }
        rounds = alternate(sides, 3 * plan.rounds)
        weights, per_token = model.info.weight_bytes, cache_bytes_per_token(model)
    table_head("360M Q4_0: decoding by depth", "Depth", "ms a token", "Time", "Bytes read")
    for deep, speeds in rounds.items():
        growth = (weights + int(deep) * per_token) / (weights + 16 * per_token)
        slowdown = median_ratio(rounds["16"], speeds)
        milliseconds = 1000 / statistics.median(speeds)
        table_row(f"{int(deep):,}", f"{milliseconds:.1f}", f"{slowdown:.2f}×", f"{growth:.2f}×")


def sharing(plan: Plan) -> None:
    path = gguf_file("360M", "Q4_0")
    model = forerun.load(path, threads=plan.threads)
    crowded = forerun.load(path, threads=2 * plan.threads)

    def beside_a_busy_process() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
            try:
                return _decode(model, _CHAT, 100)
            finally:
                process.kill()

    sides = {
        "alone": functools.partial(_decode, model, _CHAT, 100),
        "beside one busy process": beside_a_busy_process,
        "twice as many threads": functools.partial(_decode, crowded, _CHAT, 100),
    }
    rounds = alternate(sides, plan.rounds)
    table_head("360M Q4_0: decoding on a shared machine", "", "Speed")
    for name, speeds in rounds.items():
        table_row(name, f"{median_ratio(speeds, rounds['alone']):.2f}×")
    model.close()
    crowded.close()
