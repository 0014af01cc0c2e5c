"""What each drafter gains or loses against plain decoding, and what batching gains."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import forerun
from benchmarks import llama_server
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, Rounds, alternate, median_ratio, table_head, table_row
from benchmarks.prompts import PROMPTS
from benchmarks.speed import PLAIN, random_tokens

_MAX_TOKENS = 160

Side = Callable[..., float]  # the decode speed for token ids, a temperature and a seed
Sides = dict[str, Side]


def drafters(plan: Plan) -> None:
    path, small = gguf_file("360M", "Q4_0"), gguf_file("135M", "Q4_0")
    load = functools.partial(forerun.load, path, threads=plan.threads, draft_head="none")
    with (
        load() as model,
        load(draft_model=small) as paired,
        llama_server.serving(path, plan.threads) as plain,
        llama_server.serving(path, plan.threads, *llama_server.NGRAM) as guessing,
    ):
        sides: Sides = {
            mode: functools.partial(ours, model, mode) for mode in ("off", "auto", "ngram")
        }
        sides["draft (135M)"] = functools.partial(ours, paired, "draft")
        sides["llama-server"] = functools.partial(served, plain)
        sides["llama-server, n-gram"] = functools.partial(served, guessing)
        table("360M Q4_0", model, sides, plan.rounds)

        # This is far from the line and slow to run, so it gets one round.
        sides = {mode: functools.partial(ours, model, mode) for mode in ("off", "lookahead")}
        table("360M Q4_0", model, sides, rounds=1, prompts=1)


def draft_model(plan: Plan) -> None:
    path, small = gguf_file("1.7B", "Q4_0"), gguf_file("135M", "Q4_0")
    with forerun.load(path, threads=plan.threads, draft_model=small, draft_head="none") as model:
        sides: Sides = {
            mode: functools.partial(ours, model, mode) for mode in ("off", "auto", "ngram", "draft")
        }
        table("1.7B Q4_0 with the 135M", model, sides, plan.rounds, prompts=1)


def table(
    title: str,
    model: forerun.Model,
    sides: Sides,
    rounds: int,
    prompts: int | None = None,
    kinds: list[str] | None = None,
    temperature: float = 0,
) -> None:
    cells: dict[str, list[str]] = {name: [] for name in sides}
    for kind in kinds or PROMPTS:
        chats = [[{"role": "user", "content": text}] for text in PROMPTS[kind][:prompts]]
        ids = [model.tokenizer.encode_chat(chat) for chat in chats]
        speeds = _speeds(sides, ids, rounds, temperature)
        for name, side in speeds.items():
            cells[name].append(
                f"{median_ratio(side, speeds['off']):.2f}× ({statistics.median(side):.0f})"
            )
    title += f", temperature {temperature}: gain over plain decoding (tokens a second)"
    table_head(title, "", *(kinds or PROMPTS))
    for name, row in cells.items():
        table_row(name, *row)


def _speeds(sides: Sides, prompts: list[list[int]], rounds: int, temperature: float) -> Rounds:
    """For each round, the speed over all prompts with each weighing the same."""

    def rounds_of(side: Side, ids: list[int]) -> Callable[[], float]:
        seeds = itertools.count()
        return lambda: side(ids, temperature=temperature, seed=next(seeds))

    each = [
        alternate({name: rounds_of(side, ids) for name, side in sides.items()}, rounds)
        for ids in prompts
    ]
    return {
        name: [statistics.harmonic_mean([runs[name][i] for runs in each]) for i in range(rounds)]
        for name in sides
    }


def ours(model: forerun.Model, mode: str, ids: list[int], **sampling: float) -> float:
    result = model.generate(ids, max_tokens=_MAX_TOKENS, speculate=mode, **sampling)
    return result.stats.decode_tps or 0


def served(server: Side, ids: list[int], **sampling: float) -> float:
    return server(ids, n_predict=_MAX_TOKENS, **sampling)


def batching(plan: Plan) -> None:
    """Whole calls on short prompts, prefill included, with no guessing ahead."""
    with forerun.load(gguf_file("360M", "Q4_0"), threads=plan.threads, prefix_cache=False) as model:

        def speed(requests: int) -> float:
            prompts = [random_tokens(16, seed) for seed in range(requests)]
            began = time.perf_counter()
            results = model.generate_batch(prompts, max_tokens=128, **PLAIN)
            return sum(len(result.tokens) for result in results) / (time.perf_counter() - began)

        speed(1)
        sides = {str(count): functools.partial(speed, count) for count in (1, 2, 4, 8, 16)}
        rounds = alternate(sides, plan.rounds)
    table_head("360M Q4_0: requests together", "Requests", "Tokens a second", "Against one")
    for count, speeds in rounds.items():
        ratio = median_ratio(speeds, rounds["1"])
        table_row(count, f"{statistics.median(speeds):.0f}", f"{ratio:.2f}×")
