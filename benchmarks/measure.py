"""Comparing on a noisy machine: sides take turns, and each round gives one ratio."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

Rounds = dict[str, list[float]]


@dataclass(frozen=True)
class Plan:
    threads: int
    rounds: int
    baseline: str | None = None  # the Python of another installation of Forerun


def alternate(sides: Mapping[str, Callable[[], float]], rounds: int) -> Rounds:
    figures: Rounds = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            time.sleep(0.05)  # lets the other side's threads stop spinning
            figures[name].append(sides[name]())
    return figures


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def table_head(title: str, *columns: str) -> None:
    print(f"\n## {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)


def table_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
