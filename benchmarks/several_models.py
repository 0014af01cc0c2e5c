"""Three models on one port, in memory that holds two, asked through every protocol at once."""

import contextlib
import http.client
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import forerun
from benchmarks.ggufs import gguf_file
from benchmarks.measure import Plan, table_head, table_row
from benchmarks.server import metrics_of, serve

_MODELS = [("135M", "Q4_0"), ("135M", "Q8_0"), ("360M", "Q4_0")]  # the server's default first
_MEMORY, _CACHE = "560M", "16M"
_CLIENTS, _CHATS, _TOKENS = 8, 20, 8
_ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]


def _body(route: str, messages: list[Any], seed: int) -> dict[str, Any]:
    if route == "/api/chat":
        return {"messages": messages, "options": {"seed": seed, "num_predict": _TOKENS}}
    if route == "/v1/responses":
        return {"input": messages, "seed": seed, "max_output_tokens": _TOKENS, "store": False}
    return {"messages": messages, "seed": seed, "max_tokens": _TOKENS}


def _text(event: Any) -> str:
    """What a whole answer or a streamed event adds, in any of the protocols."""
    match event:
        case (
            {"choices": [{"message": {"content": text}} | {"delta": {"content": text}}]}
            | {"type": "response.output_text.delta", "delta": text}
            | {"object": "response", "output": [{"content": [{"text": text}]}]}
            | {"type": "content_block_delta", "delta": {"text": text}}
            | {"type": "message", "content": [{"text": text}]}
            | {"done": _, "message": {"content": text}}
        ):
            return text
    return ""


def _ask(port: int, route: str, body: dict[str, Any]) -> tuple[int, str]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as link:
        link.request("POST", route, json.dumps(body))
        response = link.getresponse()
        lines = (line.removeprefix(b"data:").strip() for line in response)
        return response.status, "".join(_text(json.loads(x)) for x in lines if x.startswith(b"{"))


def run(plan: Plan, requests: int = 500) -> None:
    paths = [gguf_file(*model) for model in _MODELS]
    chats = [[{"role": "user", "content": f"Name {count} things."}] for count in range(_CHATS)]
    alone = {}
    for path in paths:
        with forerun.load(path, threads=plan.threads) as model:
            for seed, chat in enumerate(chats):
                alone[path.name, seed] = model.generate(chat, seed=seed, max_tokens=_TOKENS).text
    flags = [word for path in paths[1:] for word in ("-m", str(path))]
    log: list[str] = []
    with serve(plan, *flags, "--max-memory", _MEMORY, "--cache-bytes", _CACHE, log=log) as port:

        def visit(number: int) -> tuple[bool, bool]:
            """Whether the answer was wrong, and whether it was an error."""
            chance = random.Random(number)
            (name, seed), route = chance.choice(list(alone)), chance.choice(_ROUTES)
            body = _body(route, chats[seed], seed) | {"model": name, "stream": number % 2 == 0}
            status, text = _ask(port, route, body)
            return text != alone[name, seed], status != 200

        title = f"Three models in {_MEMORY}: {requests} requests from {_CLIENTS} clients"
        table_head(title, "Requests", "Wrong answers", "Errors", "Memory", "Seconds")
        results, step, began = list[tuple[bool, bool]](), requests // 5, time.perf_counter()
        with ThreadPoolExecutor(_CLIENTS) as pool:
            for done in range(step, requests + 1, step):
                results += pool.map(visit, range(done - step, done))
                for path in (paths * 2)[:5]:  # so that every reading has the same two loaded
                    _ask(port, _ROUTES[0], _body(_ROUTES[0], chats[0], 0) | {"model": path.name})
                memory = metrics_of(port).get("process_resident_memory_bytes")  # only on Linux
                table_row(
                    str(done),
                    *(str(sum(column)) for column in zip(*results, strict=True)),
                    f"{memory / 2**20:.1f} MiB" if memory else "unknown",
                    f"{time.perf_counter() - began:.0f}",
                )
    print(f"\nModels were loaded {sum(line.startswith('Loaded') for line in log)} times.")
