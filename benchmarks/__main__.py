"""python -m benchmarks [SUITE ...]: prints Markdown tables. Run it on an otherwise idle machine."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    agent,
    baseline,
    chart,
    costs,
    disk_cache,
    embedding,
    families,
    heads,
    kv_cache,
    load,
    lora,
    pictures,
    quantisation,
    refusals,
    server,
    several_models,
    speculation,
    speed,
    startup,
)
from benchmarks.measure import Plan

SUITES: dict[str, Callable[[Plan], object]] = {
    "headline": lambda plan: speed.run(plan, speed.HEADLINE),
    "speculation": speculation.drafters,
    "batching": speculation.batching,
    "speed": lambda plan: chart.draw(speed.run(plan, speed.ALL), Path("docs/speed.svg")),
    "heads": heads.small,
    "heads-3b": heads.large,
    "draft": speculation.draft_model,
    "families": families.small,
    "large": families.large,
    "experts-accuracy": families.accuracy,
    "experts-guessing": families.guessing,
    "sampling": costs.sampling,
    "rows": costs.rows,
    "depth": costs.depth,
    "sharing": costs.sharing,
    "server": server.one_client,
    "crowd": server.crowd,
    "several-models": several_models.run,
    "load": load.run,
    "refusals": refusals.run,
    "agent": agent.two_steps,
    "quant": quantisation.run,
    "embedding": embedding.run,
    "pictures": pictures.run,
    "lora": lora.run,
    "kv-cache": kv_cache.run,
    "disk-cache": disk_cache.run,
    "launch": startup.launch,
    "first-load": lambda plan: startup.first_load(plan, ("360M", "1.7B")),
    "baseline": baseline.speed,
    "windows": baseline.windows,
}
DEFAULT = ["headline", "speculation", "batching"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)} (default: the first three)")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--baseline", metavar="PYTHON", help="another installation, to compare with")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - SUITES.keys():
    parser.error(f"no such suite: {', '.join(unknown)}")
os.environ["CUDA_VISIBLE_DEVICES"] = ""  # these suites are about the native backend
for name in arguments.suites or DEFAULT:
    SUITES[name](Plan(arguments.threads, arguments.rounds, arguments.baseline))
