"""What it costs to refuse input that cannot fit: in the API, the server and a batch job.

Each figure is from a new process, so it includes whatever a first refusal has to set up. The peak
memory of a running process can be reset only on Linux, so this suite needs Linux.
"""

import contextlib
import functools
import http.client
import json
import multiprocessing
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import forerun
from benchmarks.ggufs import smollm2
from benchmarks.measure import Plan, table_head, table_row
from forerun._batch.answering import Answerer, answers
from forerun._batch.reading import open_input
from forerun._batch.requests import Recipe

Body = dict[str, Any]
Cost = tuple[float, float]  # seconds, and MiB by which the peak memory grew

_MODEL = smollm2("135M")
_SIZE = 4_000_000  # bytes
_ITEMS = 300_000
_CAP = 3 * 10**9  # bytes of address space
_HELLO = {"prompt": "Hello", "max_tokens": 2}


def _text(unit: str, size: int = _SIZE) -> str:
    return unit * (size // len(unit.encode()))


def _chat(text: str, times: int = 1) -> Body:
    return {"messages": [{"role": "user", "content": text}] * times}


def _tool(description: str) -> Body:
    return {"type": "function", "function": {"name": "f", "description": description}}


INPUTS: dict[str, Callable[[], Body]] = {
    "4 MB of digits": lambda: {"prompt": _text("1234567890")},
    "4 MB of spaces": lambda: {"prompt": _text(" ")},
    "2 MB of dashes": lambda: {"prompt": _text("-", _SIZE // 2)},
    "4 MB of Chinese": lambda: {"prompt": _text("天空为什么是蓝色的")},
    "4 MB of prose in a message": lambda: _chat(_text("Why is the sky blue? ")),
    "4 MB of markers in a message": lambda: _chat(_text("<|im_end|>")),
    "4 MB of small messages": lambda: _chat("Hi", _SIZE // 35),
    "4 MB in a tool": lambda: _chat("Hi") | {"tools": [_tool(_text("word "))]},
    "300,000 wrong token ids": lambda: {"prompt": [1.0] * _ITEMS},
    "300,000 wrong messages": lambda: {"messages": [1.0] * _ITEMS},
}


def _cost(pid: int, work: Callable[[], object]) -> Cost:
    def peak() -> float:
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 2**10

    Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again from the present
    before, began = peak(), time.perf_counter()
    work()
    return time.perf_counter() - began, peak() - before


def _in_new_process(measure: Callable[[Plan, Body], Cost], plan: Plan, body: Body) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, plan, body).result()


def _api(plan: Plan, body: Body) -> Cost:
    prompt = body.pop("prompt", None) or body.pop("messages")

    def refuse() -> None:
        with contextlib.suppress(forerun.SettingError, forerun.ContextLengthError):
            model.generate(prompt, **body)
            raise RuntimeError("it was not refused")

    with forerun.load(_MODEL, threads=plan.threads) as model:
        model.generate(_chat("Hello")["messages"], max_tokens=2)
        return _cost(os.getpid(), refuse)


def _batch(plan: Plan, body: Body) -> Cost:
    """From opening a file of one line to having its error record."""
    options = {"threads": plan.threads}
    recipe = Recipe(model=_MODEL, options=options, settings={}, raw=False, system=None, seed=1)
    answerer = Answerer(recipe)

    def refuse() -> None:
        with open_input(file.name) as source:
            if not all(record.error for record in answers(answerer, source.entries())):
                raise RuntimeError("it was not refused")

    with answerer.model, tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(_encoded(body))
        return _cost(os.getpid(), refuse)


def _encoded(body: Body) -> bytes:
    return json.dumps(body, ensure_ascii=False).encode()


@contextlib.contextmanager
def _serve(plan: Plan) -> Iterator[tuple[int, int]]:
    """Gives the process id and the port of a server under the cap, which has answered once."""
    command = [sys.executable, "-m", "forerun", "serve", "-m", _MODEL, "--port", "0"]
    with subprocess.Popen(
        [*command, "--threads", str(plan.threads)],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"FORERUN_API_KEY": ""},
        preexec_fn=functools.partial(resource.setrlimit, resource.RLIMIT_AS, (_CAP, _CAP)),
    ) as process:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise RuntimeError(said)
            _expect(
                200, int(url[1]), "/v1/chat/completions", _encoded(_chat("Hi") | {"max_tokens": 2})
            )
            yield process.pid, int(url[1])
        finally:
            process.terminate()


def _expect(status: int, port: int, route: str, data: bytes | None = None) -> float:
    """Returns the seconds that the request took."""
    began = time.perf_counter()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        link.request("POST" if data else "GET", route, data)
        response = link.getresponse()
        text = response.read()
    if response.status != status:
        raise RuntimeError(f"{route} gave {response.status}: {text[:200]!r}")
    return time.perf_counter() - began


def _route(body: Body) -> str:
    return "/v1/chat/completions" if "messages" in body else "/v1/completions"


def _server(plan: Plan, body: Body, route: str | None = None) -> Cost:
    data = _encoded(body)
    with _serve(plan) as (pid, port):
        return _cost(pid, lambda: _expect(400, port, route or _route(body), data))


def _shown(measure: Callable[[], Cost], rounds: int) -> str:
    costs = [measure() for _ in range(rounds)]
    seconds, memory = (statistics.median(column) for column in zip(*costs, strict=True))
    return f"{seconds:.2f} s, {memory:.0f} MiB"


def _four_at_once(plan: Plan, body: Body) -> list[str]:
    data, waits = _encoded(body), []

    def refuse() -> None:
        with ThreadPoolExecutor(4) as pool:
            sent = [pool.submit(_expect, 400, port, _route(body), data) for _ in range(4)]
            while not (waits and all(future.done() for future in sent)):
                waits.append(_expect(200, port, "/health"))
                time.sleep(0.01)
            for future in sent:
                future.result()

    with _serve(plan) as (pid, port):
        seconds, memory = _cost(pid, refuse)
        after = _expect(200, port, "/v1/completions", _encoded(_HELLO))
    return [f"{seconds:.2f} s, {memory:.0f} MiB", f"{max(waits):.2f} s", f"{after:.2f} s"]


def run(plan: Plan) -> None:
    api, batch = (functools.partial(_in_new_process, measure) for measure in (_api, _batch))
    sides = {
        "API": api,
        "Server": _server,
        "`/tokenize`": functools.partial(_server, route="/tokenize"),
        "Batch job": batch,
    }
    table_head("135M: time to refuse, and growth of peak memory", "Input", *sides)
    for name, make in INPUTS.items():
        measures = (functools.partial(side, plan, make()) for side in sides.values())
        table_row(name, *(_shown(measure, plan.rounds) for measure in measures))
    line = {"prompt": _text("1234567890", 11_700_000)}
    table_row("A line of 11.7 M digits", "", "", "", _shown(lambda: batch(plan, line), plan.rounds))

    title = "135M: four at once, to a server with 3 GB of address space"
    table_head(title, "Input", "All refused in", "Slowest `/health`", "The next answer")
    for name, make in INPUTS.items():
        table_row(name, *_four_at_once(plan, make()))
