"""Runs the command line as a user would."""

import os
import subprocess
import sys

FORERUN = [sys.executable, "-m", "forerun"]


def forerun_command(*arguments, input=b"", environment=None):
    """The finished process, with its output decoded."""
    done = subprocess.run(
        [*FORERUN, *map(str, arguments)],
        input=input,
        capture_output=True,
        env=os.environ | (environment or {}),
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


def assert_one_line_error(done, status, *words):
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    assert line.startswith("forerun: ")
    assert all(word in line for word in words), line
