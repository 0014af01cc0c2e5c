"""Start `forerun serve` and talk to it with OpenAI's client (pip install openai).

Usage: python examples/openai_client.py [MODEL]
"""

import os
import re
import subprocess
import sys

from openai import OpenAI


def ask(url):
    """All that is needed when a server is running already."""
    client = OpenAI(base_url=f"{url}/v1", api_key=os.environ.get("FORERUN_API_KEY") or "unused")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    events = client.chat.completions.create(
        model="any", messages=chat, temperature=0, max_tokens=20, stream=True
    )
    for event in events:
        print(event.choices[0].delta.content or "", end="", flush=True)
    print()


def wait_for_url(server):
    for line in server.stderr:
        print(line, end="", file=sys.stderr)
        if ready := re.search(r"http://127\.0\.0\.1:\d+$", line):
            return ready[0]
    sys.exit(server.wait())


command = [sys.executable, "-m", "forerun", "serve", "--port", "0"]  # any free port
if sys.argv[1:]:
    command += ["--model", *sys.argv[1:]]

with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        ask(wait_for_url(server))
    finally:
        server.terminate()
