"""`forerun batch --ray`. The slow tests use a real Ray, which stays on loopback."""

import contextlib
import dataclasses
import importlib.util
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support.adapters import save_adapter
from support.batch import batch_here, numbered, records, running, wait_for_lines, write_requests
from support.command import assert_one_line_error, forerun_command
from support.encoders import bert
from support.fake_vision import png
from support.tiny import user
from support.vision import save_vision_model

import forerun
from forerun import SettingError, _native
from forerun._batch.cluster import divide
from forerun._batch.interrupts import ctrl_c_last
from forerun._batch.reports import Reports, report_of

WORKER = "ray::MapWorker"
# `ray start --head` would also start the process that looks for a cloud's metadata service.
HEAD = """
import sys
from forerun._batch import cluster
cluster.keep_to_this_machine()
cluster.start_instance(2)
import ray
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""
# Ctrl-C comes while another thread is fetching a block, and Ray Data then fails to stop cleanly, as
# it may on a busy machine. Status 3: Ray was shut down under that thread.
SLOW_READER = """
import os, signal, sys, threading, time
from forerun._batch import cluster, job
cluster.keep_to_this_machine()
import forerun._cli, ray, ray.data
get, shutdown, writing, fetching = ray.get, ray.shutdown, threading.Event(), threading.Event()
def slow_get(*arguments, **keywords):
    if writing.is_set() and threading.current_thread().name == "iter_threaded":
        fetching.set()
        time.sleep(3)
        fetching.clear()
    return get(*arguments, **keywords)
def interrupt(self, error):
    writing.set()
    if fetching.wait(0.05):
        signal.raise_signal(signal.SIGINT)
    self.done += 1
end = ray.data.DataIterator._on_iteration_end
def end_badly(*arguments):
    end(*arguments)
    raise RuntimeError("dictionary changed size during iteration")
ray.data.DataIterator._on_iteration_end = end_badly
ray.get, job.BatchJob._count = slow_get, interrupt
ray.shutdown = lambda: os._exit(3) if fetching.is_set() else shutdown()
sys.exit(forerun._cli.main(sys.argv[1:]))
"""


def real_ray(test):
    only_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
    return pytest.mark.slow(only_linux(test))


@pytest.mark.parametrize(
    ("nodes", "workers", "options", "expected"),
    [
        ([{"CPU": 2}], None, {}, (1, 2, 0)),
        ([{"CPU": 12}], None, {}, (2, 6, 0)),
        ([{}, {"CPU": 16}, {"CPU": 32}], None, {}, (6, 8, 0)),
        ([{"CPU": 16}, {"CPU": 32}], 2, {}, (2, 16, 0)),
        ([{"CPU": 5}, {"CPU": 5}], None, {"threads": 2}, (4, 2, 0)),
        ([{"CPU": 8}], 2, {"threads": 1}, (2, 1, 0)),
        ([{"CPU": 64}, {"CPU": 16, "GPU": 4}], None, {}, (4, 4, 1)),
        ([{"CPU": 16, "GPU": 4}], None, {"quant": "q4"}, (2, 8, 0)),
        ([{"CPU": 16, "GPU": 4}], None, {"kv_cache": "q8"}, (2, 8, 0)),
        ([{"CPU": 16, "GPU": 4}], None, {"device": "cpu"}, (2, 8, 0)),
    ],
)
def test_machines_are_divided_among_workers(nodes, workers, options, expected):
    assert divide(nodes, workers, options) == expected


@pytest.mark.parametrize(
    ("workers", "options"), [(5, {}), (None, {"threads": 5}), (None, {"device": "cuda"})]
)
def test_workers_that_could_never_start_are_refused(workers, options):
    with pytest.raises(SettingError, match="has room for"):
        divide([{"CPU": 4}], workers, options)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--ray", "in.jsonl", "out.jsonl"], ["'in.jsonl' for its ADDRESS", "after IN and OUT"]),
        (["in.jsonl", "--ray", "out.jsonl"], ["'out.jsonl' for its ADDRESS"]),
        (["in", "out", "--ray", "ray://127.0.0.1:10001"], ["Ray Client"]),
        (["in", "out", "--ray", "--workers=0"], ["--workers must be"]),
    ],
)
def test_wrong_usage(capfd, arguments, words):
    assert_one_line_error(batch_here(capfd, *arguments), 2, *words)


def test_workers_whose_bits_differ_get_one_note(tiny_folder, monkeypatch):
    monkeypatch.setattr(_native, "PORTABLE_FUSES", False)
    with forerun.load(tiny_folder) as model:
        reports, info = Reports(), dataclasses.replace(model.info, notes=["Rounded"])

    def notes(**changes):
        return reports.new_notes(report_of(dataclasses.replace(info, **changes)))

    assert notes(instruction_set="avx2") == ["Rounded"]
    assert notes(instruction_set="neon") == notes(instruction_set="avx512") == []
    (note,) = notes(instruction_set="portable")
    assert "native; native without AVX2" in note
    assert notes(instruction_set="portable") == []
    (note,) = notes(backend="torch", device="cuda", instruction_set=None)
    assert "torch on cuda" in note


def test_without_the_extra(capfd, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name != "ray" and find(name))
    assert_one_line_error(batch_here(capfd, "in", "out", "--ray"), 2, "forerun[ray]")


@pytest.fixture
def job(tiny_folder, tmp_path, monkeypatch):
    """The arguments, with paths that mean nothing in a worker's own directory."""
    (tmp_path / "job").mkdir()
    monkeypatch.chdir(tmp_path / "job")
    shutil.copytree(tiny_folder, "model")
    odd = [{"oops": 1}, {"messages": user("é\0"), "logprobs": 2, "seed": 1}, {"prompt": "a" * 700}]
    write_requests(Path("in"), odd + numbered(400))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # it holds sockets
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        yield "in", "out", "-m", "model", "--max-tokens=24", "--ignore-eos", "--seed=1"


@pytest.fixture
def long_job(job):
    """Records come in order, so one worker must not get through it while the other starts."""
    return tuple(word.replace("--max-tokens=24", "--max-tokens=240") for word in job)


def assert_as_without_ray(capfd, job):
    assert batch_here(capfd, "in", "local", *job[2:]).returncode == 0
    assert len(records(Path("out"))) == 403
    assert records(Path("out")) == records(Path("local"))


def descendants(root):
    """The command line of each, by process id."""
    found = {}
    for listing in Path(f"/proc/{root}").glob("task/*/children"):
        with contextlib.suppress(OSError):
            for child in map(int, listing.read_text().split()):
                found |= {child: command_of(child)} | descendants(child)
    return found


def command_of(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def workers_of(process):
    return [pid for pid, line in descendants(process.pid).items() if line.startswith(WORKER)]


def kill_all(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@real_ray
def test_a_killed_worker_changes_nothing(long_job, capfd):
    with running(
        *long_job, "--ray", "--workers=2", "--no-progress", stdout=subprocess.PIPE
    ) as process:
        wait_for_lines(Path("out"), 1, process)
        commands, workers = descendants(process.pid).values(), workers_of(process)
        kill_all(workers)
        assert len(workers) == 2 and Path("out").read_bytes().count(b"\n") < 403
        assert not any("dashboard.py" in line for line in commands)
        assert any("--node_ip_address=127.0.0.1" in line for line in commands)
        said = process.stderr.read().splitlines()
        assert (process.wait(), process.stdout.read(), len(said)) == (0, "", 3), said
    assert "2 workers" in said[0] and "401 answers and 2 errors" in said[1]
    assert_as_without_ray(capfd, long_job)


@real_ray
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_a_job_stopped_on_ray_leaves_nothing_running_and_goes_on_without(job, capfd, sent, status):
    with running(*job, "--ray") as process:
        wait_for_lines(Path("out"), 1, process)
        started = descendants(process.pid)
        process.send_signal(sent)
        assert process.wait() == status, process.stderr.read()
    if sent == signal.SIGKILL:  # Ray's two agents take a minute to notice
        kill_all(pid for pid in started if command_of(pid).rstrip("\0").endswith("Agent"))
    while any(map(command_of, started)):
        time.sleep(0.1)
    assert "records already" in batch_here(capfd, *job).stderr
    assert_as_without_ray(capfd, job)


@pytest.fixture
def head(job, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", HEAD], cwd=tmp_path, **pipes) as process:
        process.address = process.stdout.readline().strip()
        assert process.address.startswith("127.0.0.1:")
        yield process


@real_ray
def test_a_local_job_goes_on_at_an_address_in_several_datasets(job, head, capfd):
    batch_here(capfd, *job)
    Path("out").write_bytes(Path("out").read_bytes()[:100_000])
    script = (
        "import sys, forerun._cli, forerun._batch.on_ray as r; r._DATASET_REQUESTS = 70; "
        "sys.exit(forerun._cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "batch", *job, "--threads=1", "--ray", head.address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "2 workers with 1 thread" in done.stderr, done.stderr
    assert_as_without_ray(capfd, job)


@real_ray
def test_texts_adapters_and_pictures_at_an_address(job, head, capfd):
    bert(Path("encoder"))
    write_requests(Path("texts"), [7, *(f"Text {n}" for n in range(600))])
    Path("seeing").mkdir()
    model = save_vision_model(Path("seeing"))
    save_adapter(Path("adapter"), model, target_modules=".*text_model.*q_proj")
    Path("a.png").write_bytes(png(20, 20))
    write_requests(Path("asks"), numbered(2, images=["a.png"], lora="x", logprobs=1, seed=1))
    for name, errors, *flags in [
        ("texts", 1, "-m", "encoder"),
        ("asks", 0, "-m", "seeing", "--lora=x=adapter", "--max-tokens=2"),
    ]:
        there, here = Path(f"{name}.ray"), Path(f"{name}.local")
        done = forerun_command("batch", name, there, *flags, "--ray", head.address)
        assert done.returncode == 0 and f" and {errors} error" in done.stderr, done.stderr
        local = batch_here(capfd, name, here, *flags)
        assert re.findall("note: .*", done.stderr) == re.findall("note: .*", local.stderr)
        assert records(there) == records(here)


@real_ray
def test_failures_on_workers_end_the_job_in_one_line(job, head):
    done = forerun_command("batch", *job, "--ray", head.address, "--speculate=draft", "-q")
    assert_one_line_error(done, 2, "draft_model")
    with running(*job, "--ray", head.address, "-q") as process:
        while process.poll() is None:  # as if each ran out of memory once it had the model
            for pid in workers_of(head):
                with contextlib.suppress(OSError):
                    kill_all([pid] if ".packed" in Path(f"/proc/{pid}/maps").read_text() else [])
            time.sleep(0.01)
        (line,) = process.stderr.read().splitlines()
    assert process.returncode == 1 and "keep dying" in line
    assert not Path("out").exists()


@real_ray
def test_an_address_where_nothing_listens(job):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        done = forerun_command("batch", *job, "--ray", address)
    assert_one_line_error(done, 1, f"no Ray answers at {address}")


@real_ray
def test_ctrl_c_waits_for_the_threads_that_still_call_ray(job):
    done = subprocess.run([sys.executable, "-c", SLOW_READER, "batch", *job, "--ray"])
    assert done.returncode == 130


def test_ctrl_c_lets_ray_be_stopped_whole_and_outranks_what_it_broke():
    steps = []
    with pytest.raises(KeyboardInterrupt), ctrl_c_last(defer=False):
        try:
            with ctrl_c_last(defer=True):
                signal.raise_signal(signal.SIGINT)
                steps.append("stopped")
        except KeyboardInterrupt:
            raise RuntimeError("broken by the interruption") from None
    with pytest.raises(KeyboardInterrupt), ctrl_c_last(defer=True):
        for press in "first", "second":
            signal.raise_signal(signal.SIGINT)
            steps.append(press)
    assert steps == ["stopped", "first"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
