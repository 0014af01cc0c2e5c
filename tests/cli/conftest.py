import subprocess
import sys

import pytest

from forerun._cli import main


@pytest.fixture
def call(tmp_path, monkeypatch, capfd):
    """Runs a command in this process and in `tmp_path`, with these bytes on standard input."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments, stdin=b""):
        (tmp_path / ".stdin").write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        with (tmp_path / ".stdin").open() as file:
            monkeypatch.setattr(sys, "stdin", file)
            capfd.readouterr()
            status = main(list(map(str, arguments)))
        return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())

    return call
