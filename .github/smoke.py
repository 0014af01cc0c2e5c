"""Tries an installed Forerun as a user would: `python smoke.py`, with that environment's Python.

It needs only the standard library, so the environment holds nothing but Forerun's own dependencies.
"""

import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
from pathlib import Path
from urllib.parse import urljoin

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORERUN = Path(sysconfig.get_path("scripts"), "forerun")
QUESTION = "What is the capital of France?"
TYPES = {"": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
REFERENCE = re.compile(r'\b(?:href=|src=|from |url\()"([\w./-]+\.\w+)"')

fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


def generate(*flags, **environment):
    command = [FORERUN, "generate", QUESTION, "-m", MODEL, "--temperature", "0", *flags]
    return subprocess.check_output(
        [*command, "--max-tokens", "12", "--quiet"], env=os.environ | environment, encoding="utf-8"
    )


def try_generate():
    for environment in {}, {"FORERUN_ISA": "portable"}:
        answer = generate(**environment)
        assert "Paris" in answer, (environment, answer)
    answer = generate("--regex", "[0-9]{4}")
    assert re.fullmatch("[0-9]{4}\n", answer), answer
    print("generated")


def try_page(url, seen):
    """Fetches a file and all that it refers to."""
    seen.add(url)
    with fetch(url, timeout=60) as response:
        name = url.rpartition("/")[2]
        assert response.headers.get_content_type() == TYPES[Path(name).suffix], url
        text = response.read().decode()
    assert text, url
    print("fetched", name or "index.html")
    for reference in REFERENCE.findall(text):
        if (target := urljoin(url, reference)) not in seen:
            try_page(target, seen)


def try_chat(url):
    body = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 12}
    request = urllib.request.Request(
        f"{url}/v1/chat/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    with fetch(request, timeout=120) as response:
        answer = json.load(response)["choices"][0]["message"]["content"]
    assert "Paris" in answer, answer
    print("served")


def try_serve():
    command = [FORERUN, "serve", "-m", MODEL, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            said = ""
            while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
                line = server.stderr.readline()
                assert line, said
                said += line
            try_page(f"{url[0]}/", set())
            try_chat(url[0])
        finally:
            server.terminate()
            server.communicate()  # on Windows the launcher ends before the Python that it started
    if sys.platform != "win32":  # where `terminate` kills
        assert server.returncode == 0, server.returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(FORERUN_CACHE=cache, FORERUN_API_KEY="")  # this build packs the weights
        try_generate()
        try_serve()
