"""Files for batch jobs, and jobs that can be caught half-way."""

import contextlib
import json
import subprocess
import time

import forerun._cli
from support.command import FORERUN


def write_requests(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def numbered(count, **settings):
    return [{"id": f"r{n}", "prompt": f"Question {n}", **settings} for n in range(count)]


def records(path):
    """Without their stats, which differ from run to run."""
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    return [{key: line[key] for key in line if key != "stats"} for line in lines]


def batch_here(capfd, *arguments):
    """The command in this process, which is quicker; like `forerun_command` otherwise."""
    capfd.readouterr()
    status = forerun._cli.main(["batch", *map(str, arguments)])
    return subprocess.CompletedProcess(arguments, status, *capfd.readouterr())


@contextlib.contextmanager
def running(*arguments, **keywords):
    command = [*FORERUN, "batch", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **keywords) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_lines(path, count, process):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
