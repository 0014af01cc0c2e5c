"""What each drafter gains or loses against plain decoding, and what batching gains."""

import functools
import statistics
import time
from collections.abc import Callable

from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.peer import Peer
from benchmarks.prompts import PROMPTS
from benchmarks.speed import PLAIN, random_tokens

_MAX_TOKENS = 160


Sides = dict[str, Callable[[list[int]], float]]


def drafters(plan: Plan) -> None:
    path, small = gguf_file("360M", "Q4_0"), gguf_file("135M", "Q4_0")
    with (
        forerun.load(path, threads=plan.threads) as model,
        forerun.load(path, threads=plan.threads, draft_model=small) as paired,
    ):
        sides: Sides = {
            mode: functools.partial(ours, model, mode) for mode in ("off", "auto", "ngram")
        }
        sides["draft (135M)"] = functools.partial(ours, paired, "draft")
        table("360M Q4_0", model, sides, plan.rounds)

        # These are far from the line and slow to run, so they get one round.
        sides = {mode: functools.partial(ours, model, mode) for mode in ("off", "lookahead")}
        sides["llama.cpp"] = functools.partial(_theirs, Peer(path, plan.threads, 1024, False))
        for length in (2, 10):  # the package suggests 2 for a CPU, and defaults to 10
            lookup = LlamaPromptLookupDecoding(num_pred_tokens=length)
            peer = Peer(path, plan.threads, 1024, False, draft_model=lookup)
            sides[f"llama.cpp, prompt lookup of {length}"] = functools.partial(_theirs, peer)
        table("360M Q4_0", model, sides, rounds=1)


def draft_model(plan: Plan) -> None:
    path, small = gguf_file("1.7B", "Q4_0"), gguf_file("135M", "Q4_0")
    with forerun.load(path, threads=plan.threads, draft_model=small) as model:
        sides: Sides = {
            mode: functools.partial(ours, model, mode) for mode in ("off", "auto", "ngram", "draft")
        }
        table("1.7B Q4_0 with the 135M", model, sides, plan.rounds, prompts=1)


def table(
    title: str, model: forerun.Model, sides: Sides, rounds: int, prompts: int | None = None
) -> None:
    cells: dict[str, list[str]] = {name: [] for name in sides}
    for texts in PROMPTS.values():
        chats = [[{"role": "user", "content": text}] for text in texts[:prompts]]
        speeds = _speeds(sides, [model.tokenizer.encode_chat(chat) for chat in chats], rounds)
        for name, side in speeds.items():
            cells[name].append(
                f"{median_ratio(side, speeds['off']):.2f}× ({statistics.median(side):.0f})"
            )
    table_head(f"{title}, greedy: gain over plain decoding (tokens a second)", "", *PROMPTS)
    for name, row in cells.items():
        table_row(name, *row)


def _speeds(sides: Sides, prompts: list[list[int]], rounds: int) -> dict[str, list[float]]:
    """For each round, the speed over all prompts with each weighing the same."""
    each = [
        alternate({name: functools.partial(side, ids) for name, side in sides.items()}, rounds)
        for ids in prompts
    ]
    return {
        name: [statistics.harmonic_mean([runs[name][i] for runs in each]) for i in range(rounds)]
        for name in sides
    }


def ours(model: forerun.Model, mode: str, ids: list[int]) -> float:
    result = model.generate(ids, max_tokens=_MAX_TOKENS, temperature=0, speculate=mode)
    return result.stats.decode_tps or 0


def _theirs(peer: Peer, ids: list[int]) -> float:
    moments = []
    for token in peer.llama.generate(ids, temp=0):
        moments.append(time.perf_counter())
        if token == peer.llama.token_eos() or len(moments) == _MAX_TOKENS:
            break
    return (len(moments) - 1) / (moments[-1] - moments[0])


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
