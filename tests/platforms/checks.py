"""What every system has to do as this one does."""

import json
import re
import subprocess
import zipfile

import httpx
from platforms.rigs import ROOT, succeeded
from support.command import forerun_command
from support.server import announced

HASHES = ROOT / "tests/one_text/hashes.py"
PAGE = ROOT / "src/forerun/_server/page"


def core_tests_passed(rig, **options):
    """The instruction sets that the core's C++ tests passed with."""
    return re.findall(r"^tested (\w+)", rig.run(rig.core_tests, **options), re.MULTILINE)


def assert_the_hashes_hold(rig, **options):
    expected = json.loads(HASHES.with_suffix(".json").read_text())
    assert json.loads(rig.run(*rig.python, HASHES, **options)) == expected


def assert_says_what_linux_says(rig, *arguments, input="", **options):
    expected = succeeded(forerun_command(*arguments, input=input.encode()))
    assert expected.strip()
    found = rig.run(*rig.forerun, *arguments, input=input.encode(), encoding=None, **options)
    # Windows may end lines in its own way; a tiny model may also say "\r".
    assert found.decode() in (expected, expected.replace("\n", "\r\n"))


def assert_serves(rig, source, body, expected):
    """The page, and the completion `expected`."""
    command = *rig.forerun, "serve", "-m", source, "--port", "0"
    pipes = {"stderr": subprocess.PIPE, "encoding": "utf-8"}
    with rig.start(*command, env={"FORERUN_API_KEY": ""}, **pipes) as server:
        try:
            url, _ = announced(server)
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
                assert "<html" in http.get("/").text
                answer = http.post("/v1/completions", json=body).raise_for_status().json()
            assert answer["choices"][0]["text"] == expected
        finally:
            server.terminate()
    assert server.returncode == 0


def names_in(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()
