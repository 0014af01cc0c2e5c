"""`forerun serve` in a process of its own: what it costs one client, and what a crowd leaves."""

import contextlib
import functools
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, alternate, median_ratio, table_head, table_row
from benchmarks.prompts import PROMPTS

Body = dict[str, Any]

_CLIENTS = 8
_KINDS = 60  # of request in the crowd; each is first answered alone
_SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@contextlib.contextmanager
def serve(plan: Plan, *flags: str, log: list[str] | None = None) -> Iterator[int]:
    """Gives the port. The 135M is the default model. Afterwards `log` has the server's lines."""
    command = [sys.executable, "-m", "forerun", "serve", "-m", str(gguf_file("135M", "Q4_0"))]
    command += ["--port", "0", "--threads", str(plan.threads), *flags]
    environment = os.environ | {"FORERUN_API_KEY": "", "FORERUN_CONFIG": os.devnull}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:(\d+)", said)):
                said += (line := process.stderr.readline())
                if not line:
                    raise RuntimeError(said)
            with ThreadPoolExecutor(1) as reader:
                reading = reader.submit(list, process.stderr)
                try:
                    yield int(url[1])
                finally:
                    process.terminate()
            if log is not None:
                log += reading.result()
        finally:
            process.terminate()


@contextlib.contextmanager
def _sent(port: int, body: Body | None) -> Iterator[http.client.HTTPConnection]:
    """With no body, it asks for the metrics."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as link:
        if body is None:
            link.request("GET", "/metrics")
        else:
            route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
            link.request("POST", route, json.dumps(body))
        yield link


def _texts(port: int, body: Body) -> dict[int, str]:
    """Each choice's text, streamed or not."""
    with _sent(port, body) as link:
        response = link.getresponse()
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        if body.get("stream"):
            answers = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        else:
            answers = iter([json.load(response)])
        texts: dict[int, str] = {}
        for choice in (choice for answer in answers for choice in answer["choices"]):
            said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            texts[choice["index"]] = texts.get(choice["index"], "") + (said.get("content") or "")
        return texts


def metrics_of(port: int) -> dict[str, float]:
    with _sent(port, None) as link:
        families = text_string_to_metric_families(link.getresponse().read().decode())
        return {sample.name: sample.value for family in families for sample in family.samples}


def one_client(plan: Plan, tokens: int = 200) -> None:
    """Whole calls, timed by the caller. The client shares the model's cores."""
    import openai

    chat = [{"role": "user", "content": PROMPTS["open chat"][1]}]
    settings: Any = {"max_tokens": tokens, "seed": 1, "ignore_eos": True, "speculate": "off"}
    path = gguf_file("135M", "Q4_0")
    with serve(plan) as port, forerun.load(path, threads=plan.threads) as model:
        direct = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct
        )
        create = functools.partial(
            client.chat.completions.create, model="any", messages=chat, extra_body=settings
        )
        calls = {
            "Python, `generate`": lambda: model.generate(chat, **settings).text,
            "openai client": lambda: create().choices[0].message.content,
            "Python, `stream`": lambda: "".join(c.text for c in model.stream(chat, **settings)),
            "openai client, streamed": lambda: "".join(
                chunk.choices[0].delta.content or "" for chunk in create(stream=True)
            ),
            "http.client, streamed": lambda: _texts(
                port, {"messages": chat, "stream": True, **settings}
            )[0],
        }
        if len({call() for call in calls.values()}) != 1:  # and this warms each side up
            raise RuntimeError("the server and the Python API gave different texts")

        def speed(name: str) -> float:
            began = time.perf_counter()
            calls[name]()
            return tokens / (time.perf_counter() - began)

        sides = {name: functools.partial(speed, name) for name in calls}
        rounds = alternate(sides, 2 * plan.rounds + 1)
    table_head("135M Q4_0: one client", "Caller", "Tokens a second", "Against the same in Python")
    for name, speeds in rounds.items():
        baseline = "Python, `stream`" if "stream" in name else "Python, `generate`"
        ratio = median_ratio(speeds, rounds[baseline])
        table_row(name, f"{statistics.median(speeds):.0f}", f"{ratio:.2f}×")


def _request(kind: int) -> Body:
    text = f"Name {kind} things."
    chat = {"messages": [{"role": "user", "content": text}]}
    forms = [
        chat,
        chat | {"n": 2, "stop": ["."]},
        chat | {"logprobs": True, "top_logprobs": 5, "speculate": "ngram"},
        chat | {"json_schema": _SCHEMA},
        {"prompt": text, "frequency_penalty": 0.5},
        {"prompt": text, "echo": True, "logprobs": 1},
    ]
    return forms[kind % len(forms)] | {"seed": kind, "max_tokens": 2 + kind % 7}


def crowd(plan: Plan, requests: int = 1000) -> None:
    """Mixed requests from several clients. Each fifth asks for a long answer and leaves."""
    with serve(plan, "--cache-bytes", "32M") as port:
        alone = [_texts(port, _request(kind)) for kind in range(min(_KINDS, requests))]

        def visit(number: int) -> bool:
            """Returns whether its answer was wrong."""
            chance = random.Random(number)
            kind = chance.randrange(len(alone))
            body = _request(kind) | {"stream": chance.random() < 0.5}
            if number % 5:
                return _texts(port, body) != alone[kind]
            endless = {"max_tokens": 1000, "ignore_eos": True, "json_schema": None, "stop": None}
            with _sent(port, body | endless):
                time.sleep(chance.uniform(0.02, 0.2))
            return False

        title = f"135M Q4_0: {requests:,} mixed requests from {_CLIENTS} clients"
        table_head(title, "Requests", "Abandoned", "Wrong answers", "Left running", "Memory")
        wrong, step = 0, requests // 5
        with ThreadPoolExecutor(_CLIENTS) as pool:
            for done in range(step, requests + 1, step):
                wrong += sum(pool.map(visit, range(done - step, done)))
                time.sleep(0.3)  # for the last departure to be seen
                now = metrics_of(port)
                left = now["forerun_running_answers"] + now["forerun_waiting_answers"]
                memory = now.get("process_resident_memory_bytes")  # only on Linux
                table_row(
                    f"{done:,}",
                    f"{now['forerun_abandoned_requests_total']:.0f}",
                    str(wrong),
                    f"{left:.0f}",
                    f"{memory / 2**20:.1f} MiB" if memory else "unknown",
                )
