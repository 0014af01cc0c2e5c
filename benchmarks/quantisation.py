"""Size and speed of each choice of weights, and how long calibrating takes."""

import functools
import statistics

import forerun
from benchmarks.ggufs import gguf_file, smollm2
from benchmarks.measure import Plan, alternate, table_head, table_row
from benchmarks.speed import PLAIN, random_tokens


def run(plan: Plan) -> None:
    """A load includes packing or calibrating, unless FORERUN_CACHE has the result already."""
    sources = {quant: (smollm2("360M"), quant) for quant in ("none", "q8", "q4")}
    sources |= {f"{kind} file": (gguf_file("360M", kind), "auto") for kind in ("Q4_K_M", "Q4_0")}
    models = {
        name: forerun.load(source, quant=quant, threads=plan.threads, prefix_cache=False)
        for name, (source, quant) in sources.items()
    }

    def speed(model: forerun.Model, prompt: int, output: int) -> float:
        stats = model.generate(random_tokens(prompt, 0), max_tokens=output, **PLAIN).stats
        return stats.decode_tps or stats.prefill_tps or 0

    loads = {
        name: model.generate([1], max_tokens=1).stats.load_ms for name, model in models.items()
    }
    prefills, decodes = (
        alternate(
            {name: functools.partial(speed, m, *work) for name, m in models.items()}, plan.rounds
        )
        for work in ((512, 1), (16, 65))
    )
    table_head("360M: weights", "Choice", "MB", "Load, s", "Prefill 512", "Decode")
    for name, model in models.items():
        speeds = (f"{statistics.median(rounds[name]):.0f}" for rounds in (prefills, decodes))
        table_row(
            name, f"{model.info.weight_bytes / 1e6:.0f}", f"{loads[name] / 1000:.1f}", *speeds
        )
        model.close()
