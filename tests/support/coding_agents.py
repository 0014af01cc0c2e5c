"""Runs real coding agents against a scripted model, in a network namespace with only loopback.

`runs_in_namespace` starts this module there as a program. It serves the model, runs each agent
with a home of its own, and writes down what happened.
"""

import fcntl
import json
import logging
import os
import shutil
import socket
import struct
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from support.long_scripted import scripted_site
from support.responses import call

TESTS = Path(__file__).parents[1]
MODULES = TESTS.parent / "build" / "agents" / "node_modules"
# With its own processes too, so that none outlives the run.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]

FILE, BEFORE, AFTER = "greeting.txt", "Helo, world\n", "Hello, world\n"
TASK = f"Mend the typo in {FILE}."
THOUGHT, DONE = "One letter is missing.", "The typo is mended."
CONTEXT = 2**17  # a token is a byte
PATCH = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


def runs_in_namespace(folder):
    """By the name of each run: what `_run` returns."""
    _require(shutil.which("node"), "node is not on PATH")
    _require(_codex().exists() and _opencode(), "the agents are missing; run `make agents`")
    works = shutil.which("unshare") and subprocess.run([*UNSHARE, "true"]).returncode == 0
    _require(works, "unshare cannot make a network namespace here")
    command = [*UNSHARE, sys.executable, "-m", __name__, folder]
    done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return json.loads((folder / "runs.json").read_text())


def _require(condition, problem):
    if not condition:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(problem)


def _codex():
    return MODULES / ".bin" / "codex"


def _opencode():
    """Its install script would run it, so the script is skipped. The baseline build sorts last."""
    return max(MODULES.glob("opencode-linux-*/bin/opencode"), key=lambda p: p.parts, default=None)


def _start_codex(url, home, model="local", instructions="Be brief."):
    (home / ".codex").mkdir()
    (home / ".codex" / "config.toml").write_text(f"""
model = "{model}"
model_provider = "forerun"
model_context_window = {CONTEXT}
developer_instructions = "{instructions}"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false

[model_providers.forerun]
name = "Forerun"
base_url = "{url}/v1"
""")
    return [_codex(), "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK], {}


def _start_opencode(url, home, model="local"):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Forerun",
        "options": {"baseURL": f"{url}/v1"},
        "models": {model: {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    config = {"model": f"forerun/{model}", "provider": {"forerun": provider}}
    path = home / ".config" / "opencode" / "opencode.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(config | {"autoupdate": False, "share": "disabled"}))
    off = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "SHARE")
    return [_opencode(), "run", "--pure", TASK], {f"OPENCODE_DISABLE_{x}": "1" for x in off}


_SHELL = [call("exec_command", cmd=f"sed -i s/Helo/Hello/ {FILE}")]
_EDIT = [
    call("read", filePath=FILE),
    call("edit", filePath=FILE, oldString="Helo", newString="Hello"),
]
# By name: how to start the agent, and the calls that the model makes.
_RUNS = {
    "codex": (_start_codex, _SHELL),
    # For a model that it knows, Codex offers apply_patch, which is a custom tool.
    "codex-patching": (partial(_start_codex, model="gpt-5.5"), [call("apply_patch", input=PATCH)]),
    "codex-overflowing": (partial(_start_codex, instructions="x" * CONTEXT), []),
    "opencode": (_start_opencode, _EDIT),
}


class _Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())


def _run(site, folder, start):
    home, project, log = folder / "home", folder / "project", _Log()
    for made in (home, project, folder / "tmp"):
        made.mkdir(parents=True)
    (project / FILE).write_text(BEFORE)
    command, variables = start(site.url, home)
    variables |= {"HOME": home, "PWD": project, "TMPDIR": folder / "tmp", "DO_NOT_TRACK": "1"}
    logging.getLogger("forerun").addHandler(log)
    done = subprocess.run(
        command,
        cwd=project,
        env=variables | {"PATH": os.environ["PATH"]},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=150,
    )
    logging.getLogger("forerun").removeHandler(log)
    said = {"status": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
    return said | {"file": (project / FILE).read_text(), "log": log.lines}


def _bring_up_loopback():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this is not the namespace"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def _answer(calls, prompt):
    if "<tools>" not in prompt:
        return "A title"
    opening = "" if prompt.endswith("<think>\n") else "<think>\n"
    return f"{opening}{THOUGHT}\n</think>\n\n" + [*calls, DONE][prompt.count("<tool_response>")]


def _main(folder):
    _bring_up_loopback()
    logging.getLogger("forerun").setLevel(logging.INFO)
    runs = {}
    with scripted_site(folder / "model", CONTEXT) as site:
        for name, (start, calls) in _RUNS.items():
            site.script, site.prompts = partial(_answer, calls), []
            runs[name] = _run(site, folder / name, start) | {"prompts": site.prompts}
    (folder / "runs.json").write_text(json.dumps(runs))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
