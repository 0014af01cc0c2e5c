"""Windows' rules for files, locks, signals and the console, under Wine."""

import json
import os
import re
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.batch import numbered, wait_for_lines, write_requests
from support.command import forerun_command
from support.fake_hub import FakeHub
from support.terminal import Terminal

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("windows_scenes.py")
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
ENDLESS = "--max-tokens=8000", "--ignore-eos"
# Windows sends Ctrl-Break to a console's processes. Wine has no key for it.
BREAK = """
import signal, sys, threading
from forerun._cli import main

def press():
    sys.stdin.buffer.raw.read(1)
    signal.raise_signal(signal.SIGBREAK)

threading.Thread(target=press, daemon=True).start()
sys.exit(main())
"""


def test_files_locks_paths_and_sockets(windows, long_folder):
    with FakeHub() as hub, tempfile.TemporaryDirectory(dir=windows.drive_c) as folder:
        hub.repositories["owner/model"] = {f.name: f.read_bytes() for f in long_folder.iterdir()}
        scratch = f"C:/{Path(folder).name}"
        environment = hub.environment(Path(scratch)) | {
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "60",  # an inherited one may be too long for Windows' sockets
            "HF_HUB_DISABLE_SYMLINKS": "1",  # Wine says that it has made one, and has not
            "MEMORY": str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
        }
        done = windows.attempt(*windows.python, SCRIPT, long_folder, scratch, env=environment)
        hub.shutdown()
    print(done.stderr)
    assert done.stdout.split() == re.findall(r"@scene\ndef (\w+)", SCRIPT.read_text())


def test_piped_bytes_are_those_of_linux(windows, tiny_folder):
    """The input is as PowerShell 5 saves a file. The answer has every kind of byte."""
    words = "run", tiny_folder, "-q", "--seed=3", "--temperature=5", "--max-tokens=500"
    words += ("--ignore-eos",)
    expected = forerun_command(*words, input="café\n你好\n".encode()).stdout
    assert "\n" in expected and not expected.isascii()
    saved = "café\r\n你好\r\n".encode("utf-16")
    assert windows.run(*windows.forerun, *words, input=saved, encoding=None) == expected.encode()


def test_ctrl_break_stops_a_batch_job_as_ctrl_c_does(windows, long_folder, tmp_path):
    source, out = write_requests(tmp_path / "in", numbered(5000)), tmp_path / "out"
    job = "batch", source, out, "-m", long_folder, "--max-tokens=100", "--ignore-eos"
    pipes = PIPES | {"stdin": subprocess.PIPE}
    with windows.start(*windows.python, "-c", BREAK, *job, **pipes) as process:
        try:
            wait_for_lines(out, 1, process)
            _, said = process.communicate(b"!", timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130 and b"Traceback" not in said, said
    assert 0 < len([json.loads(line) for line in out.read_bytes().splitlines()]) < 5000


def test_ctrl_c_stops_a_server(windows, tiny_folder):
    words = "-m", "forerun", "serve", "-m", tiny_folder, "--port=0"
    with windows.start(*windows.python, *words, **PIPES) as process:
        try:
            assert any(b"Serving" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)  # which Wine delivers as Ctrl-C
            assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)
        finally:
            process.kill()


def test_a_chat_in_the_console(windows, long_folder, tmp_path):
    chat = "-m", "forerun", "chat", "-m", windows.path(long_folder), "--no-history", *ENDLESS
    terminal = Terminal([*windows.emulator, *windows.python, *chat], windows.environment)
    saved = tmp_path / "chat.json"
    try:
        terminal.wait_for("Ctrl-D leaves.*>")
        terminal.press("/system café 你好\r")
        terminal.press("Hi\r")
        terminal.wait_for(r"Hi\n.{40}")
        terminal.press("\x03")
        terminal.wait_for("Stopped.*>")
        terminal.press(f"/save {windows.path(saved)}\r")
        terminal.wait_for("Saved.*>")
        terminal.press("\x04")
        assert terminal.process.wait(60) == 0
    finally:
        terminal.close()
    system, question, answer = json.loads(saved.read_bytes())
    assert (system["content"], question["content"]) == ("café 你好", "Hi") and answer["content"]
    assert b"\r" not in saved.read_bytes()
