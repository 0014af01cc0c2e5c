"""`forerun bench` measures what it says, or refuses. test_commands.py has its figures."""

import pytest

from forerun._cli import main


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-tokens=600"], "--max-tokens must be below 600"),
        (["--prompt-tokens=600"], "--prompt-tokens must be below 600"),
        (["--prompt-tokens=9", "--max-tokens=500", "--cache-bytes=65536"], "raise --cache-bytes"),
    ],
)
def test_a_length_that_does_not_fit_is_refused(tiny_folder, capsys, flags, words):
    assert main(["bench", "-m", str(tiny_folder), "--repeats=1", *flags]) == 2
    assert words in capsys.readouterr().err
