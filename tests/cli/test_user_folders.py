"""The packed weights and the chat's history are where the docs say, on Linux and on macOS."""

import os
import pwd
import subprocess
import sys

import pytest

import forerun

# platformdirs chooses its system when it is imported.
SCRIPT = """
import sys
real, sys.platform = sys.platform, sys.argv[1]
import platformdirs
sys.platform = real
from forerun._cli.chat.lines import history_file
from forerun._formats.packed import cache_folder
print(cache_folder(), history_file(), sep="\\n")
"""
VARIABLES = "FORERUN_CACHE", "XDG_CACHE_HOME", "XDG_STATE_HOME"
XDG = {"XDG_CACHE_HOME": "c", "XDG_STATE_HOME": "s"}


@pytest.mark.parametrize(
    ("system", "variables", "cache", "state"),
    [
        ("linux", {}, ".cache/forerun", ".local/state"),
        ("darwin", {}, "Library/Caches/forerun", ".local/state"),
        ("linux", XDG, "c/forerun", "s"),
        ("darwin", XDG, "c/forerun", "s"),
        ("darwin", XDG | {"FORERUN_CACHE": "own"}, "own", "s"),
    ],
)
def test_the_places(tmp_path, system, variables, cache, state):
    environment = os.environ | dict.fromkeys(VARIABLES, "") | {"HOME": str(tmp_path)}
    environment |= {name: str(tmp_path / value) for name, value in variables.items()}
    said = subprocess.check_output([sys.executable, "-c", SCRIPT, system], env=environment)
    expected = tmp_path / cache, tmp_path / state / "forerun/chat-history"
    assert said.decode().splitlines() == list(map(str, expected))


def test_a_user_with_no_home_can_load_a_model(tiny_folder, tiny, tmp_path, monkeypatch):
    for name in ("HOME", *VARIABLES):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    with forerun.load(tiny_folder, quant="none") as model:
        assert (model.logits([5]) == tiny.logits([5])).all()
