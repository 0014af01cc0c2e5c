"""`forerun ps`"""

import argparse
import json
from typing import Any

from forerun import ForerunError
from forerun._cli.serve import DEFAULT_HOST, DEFAULT_PORT, KEY_VARIABLE, api_key
from forerun._cli.terminal import say, write_text
from forerun._formats.files import shown_bytes
from forerun._settings.fields import whole

_HEADINGS = ["MODEL", "MEMORY", "DEVICE", "CONTEXT", "DOING", "UNLOADS"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default=DEFAULT_HOST, help="the server's address (default: %(default)s)")
    add("--port", type=int, default=DEFAULT_PORT, help="its port (default: %(default)s)")
    add("--api-key", metavar="KEY", help=f"its key (default: ${KEY_VARIABLE})")
    add("--json", action="store_true", help="print the server's status as a JSON object")


def run(arguments: argparse.Namespace) -> None:
    status = _ask(arguments)
    if arguments.json:
        print(json.dumps(status))
        return
    if status["starting"]:
        say(f"The server is {status['starting']}.")
    if not status["models"]:
        say("No model is loaded.")
        return
    rows = [_HEADINGS, *map(_row, status["models"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        write_text("  ".join(map(str.ljust, row, widths)).rstrip() + "\n")
    used, most = (shown_bytes(status[name]) for name in ("memory_bytes", "max_memory_bytes"))
    say(f"The models take {used} of {most}, which --max-memory sets.")


def _ask(arguments: argparse.Namespace) -> dict[str, Any]:
    import httpx2

    port, key = whole(1, 65535).check("--port", arguments.port), api_key(arguments)
    place, headers = f"{arguments.host} port {port}", {"x-api-key": key} if key else {}
    try:
        url = httpx2.URL(scheme="http", host=arguments.host, port=port, path="/status")
        response = httpx2.get(url, headers=headers, timeout=10, trust_env=False)
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise ForerunError(
            f"no server answers at {place} ({error}); start one with `forerun serve`, or give its "
            "--host and --port"
        ) from None
    if response.status_code == 401:
        raise ForerunError(f"the server at {place} needs its key; set --api-key or {KEY_VARIABLE}")
    try:
        body = response.json()
    except ValueError:
        body = None
    match body:
        case {"models": [*_], "max_memory_bytes": _}:
            return dict(body)
        case {"error": {"message": str(message), "code": "host_not_allowed"}}:
            raise ForerunError(message)
    raise ForerunError(f"what answers at {place} is not a Forerun server; check --port")


def _row(model: dict[str, Any]) -> list[str]:
    work = [f"{model[kind]} {kind}" for kind in ("running", "waiting") if model[kind]]
    if model["state"] != "loaded":
        doing = "loading" if model["state"] == "loading" else "waiting to load"
        return [model["name"], "-", "-", "-", ", ".join([doing, *work]), "-"]
    unloads = "when memory is needed"
    if (seconds := model["unloads_in_seconds"]) is not None:
        unloads = f"{seconds} s" if seconds < 120 else f"{round(seconds / 60)} min"
        unloads = f"{unloads} after its last answer" if work else f"in {unloads}"
    facts = [shown_bytes(model["memory_bytes"]), model["device"], str(model["context"])]
    return [model["name"], *facts, ", ".join(work) or "idle", unloads]
