"""Tab, in real shells."""

import os
import shlex
import shutil

import pytest
from support.command import FORERUN, forerun_command
from support.terminal import Terminal
from support.tiny import SMOLLM2

from forerun._cli import main

SHELLS = {
    "bash": (["--norc", "--noprofile"], 'eval "$(forerun completion bash)"'),
    "zsh": (["-f"], 'autoload -U compinit; compinit -uD; eval "$(forerun completion zsh)"'),
    "fish": (["--no-config", "--private"], "forerun completion fish | source"),
}


@pytest.fixture
def shell(tmp_path, monkeypatch, request):
    if not (program := shutil.which(request.param)):
        pytest.skip(f"{request.param} is not installed")
    monkeypatch.chdir(tmp_path)
    (launcher := tmp_path / "forerun").write_text(f'#!/bin/sh\nexec {shlex.join(FORERUN)} "$@"\n')
    launcher.chmod(0o755)
    (tmp_path / "config.toml").write_text('[presets."poet:2"]\nsource = "a/b"')
    (tmp_path / "notes.txt").touch()
    environment = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "FORERUN_CONFIG": str(tmp_path / "config.toml"),
        "HISTFILE": os.devnull,
        "INPUTRC": os.devnull,
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_DATA_HOME": str(tmp_path),
    }
    flags, setup = SHELLS[request.param]
    screen = Terminal([program, *flags, "-i"], environment)
    screen.press(f"{setup}; echo re''ady\r")
    screen.wait_for("ready")
    yield screen
    screen.close()


@pytest.mark.usefixtures("smollm2")
@pytest.mark.parametrize(
    "shell",
    ["bash", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zsh", "fish"))],
    indirect=True,
)
def test_commands_flags_choices_models_and_files(shell):
    line = "forerun"
    shell.press(line)
    for keys, word in (
        (" ru", "run"),
        ("poet:", "poet:2"),
        ("--kv", "--kv-cache"),
        ("q", "q8"),
        ("--file not", "--file notes.txt"),
        ("--image not", "--image notes.txt"),
        ("--lora sql=not", "--lora sql=notes.txt"),
        (f"--draft-model {SMOLLM2[:-3]}", f"--draft-model {SMOLLM2}"),
    ):
        shell.press(f"{keys}\t")
        shell.wait_for(line := f"{line} {word}")


def test_ollamas_names_for_commands(capsys):
    for alias, name in (("pull", "download"), ("ls", "list"), ("rm", "remove"), ("show", "info")):
        helps = []
        for word in (alias, name):
            with pytest.raises(SystemExit):
                main([word, "--help"])
            helps.append(capsys.readouterr().out.partition("\n\n")[2])
        assert helps[0] == helps[1] != ""
    assert "(also: ls)" in forerun_command("--help").stdout
