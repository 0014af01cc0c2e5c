"""Whole processes: time to the first token, peak memory, and a model's first load."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.ggufs import gguf_file, smollm2
from benchmarks.measure import Plan, median_ratio, table_head, table_row

_QUESTION = "Why is the sky blue?"
_PEER_SCRIPT = """
import sys, llama_cpp
threads = int(sys.argv[2])
llama = llama_cpp.Llama(sys.argv[1], n_threads=threads, n_threads_batch=threads, verbose=False)
chat = [{"role": "user", "content": sys.argv[3]}]
for chunk in llama.create_chat_completion(chat, max_tokens=32, temperature=0, stream=True):
    print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
"""
# A child's peak memory starts from its parent's, so a small process stands between.
_MIDDLEMAN = """
import os, sys
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)
_, status, usage = os.wait4(child, 0)
print(usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10), file=sys.stderr)
sys.exit(bool(status))
"""


def time_launch(
    arguments: list[str], environment: dict[str, str] | None = None, python: str = sys.executable
) -> tuple[float, float]:
    """Seconds to the first byte of output, and peak resident MiB."""
    command = [sys.executable, "-S", "-c", _MIDDLEMAN, python, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    # An editable install then caches its bytecode, which any other has from the start.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (environment or {})
    began = time.perf_counter()
    with subprocess.Popen(command, env=environment, **pipes) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        errors = process.communicate()[1].decode()
    if process.returncode:
        raise RuntimeError(errors)
    return seconds, float(errors.split()[-1])


def generate_command(source: str, threads: int) -> list[str]:
    flags = f"--threads {threads} --max-tokens 32 --temperature 0 --quiet".split()
    return ["-m", "forerun", "generate", _QUESTION, "--model", source, *flags]


def launch(plan: Plan) -> None:
    path = str(gguf_file("360M", "Q4_0"))
    sides = (
        generate_command(path, plan.threads),
        ["-c", _PEER_SCRIPT, path, str(plan.threads), _QUESTION],
    )
    rounds = [[time_launch(side) for side in sides] for _ in range(2 * plan.rounds + 1)][1:]
    table_head("360M Q4_0: a whole process", "", "Forerun", "llama-cpp-python script", "Ratio")
    for index, (label, form) in enumerate(
        (("First token", "{:.2f} s"), ("Peak memory", "{:.0f} MiB"))
    ):
        ours, theirs = ([pair[side][index] for pair in rounds] for side in (0, 1))
        medians = (form.format(statistics.median(side)) for side in (ours, theirs))
        table_row(label, *medians, f"{median_ratio(ours, theirs):.2f}×")


def first_load(plan: Plan, sizes: tuple[str, ...]) -> None:
    table_head("First load from safetensors, to q8", "Model", "To the first token", "Peak memory")
    for size in sizes:
        runs = []
        for _ in range(4):  # the first may download
            with tempfile.TemporaryDirectory() as cache:
                runs.append(
                    time_launch(
                        generate_command(smollm2(size), plan.threads), {"FORERUN_CACHE": cache}
                    )
                )
        seconds, memory = (statistics.median(column) for column in zip(*runs[1:], strict=True))
        table_row(size, f"{seconds:.1f} s", f"{memory:.0f} MiB")
