"""A job that is stopped in any way goes on with no line lost or doubled."""

import hashlib
import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.batch import batch_here, numbered, records, running, wait_for_lines, write_requests
from support.command import assert_one_line_error
from support.tiny import edit_json, random_model, save_model

from forerun._batch.fingerprints import digest
from forerun._batch.reading import open_input

IN, OUT, STATE = Path("in.jsonl"), Path("out.jsonl"), Path("out.jsonl.resume")


@pytest.fixture
def flags(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_requests(IN, [*numbered(2), {"oops": 1}, *numbered(3)])
    return "-m", tiny_folder, "--max-tokens=4", "--ignore-eos"


@pytest.fixture
def batch(capfd, flags):
    return lambda *more, out=OUT: batch_here(capfd, IN, out, *flags, *more)


@pytest.fixture
def half_done(batch):
    """Gives the records of the whole job."""
    batch()
    whole = records(OUT)
    OUT.write_bytes(b"".join(OUT.read_bytes().splitlines(True)[:4]) + b'{"id": "r')
    return whole


def uninterrupted(batch):
    assert batch(f"--seed={json.loads(STATE.read_text())['seed']}", out="other").returncode == 0
    return records(Path("other"))


def test_an_output_cut_anywhere_is_completed(batch):
    batch()
    expected, data = records(OUT), OUT.read_bytes()
    first = data.index(b"\n") + 1
    cuts = [data[:size] for size in (0, 3, 50, first - 1, first, first + 1, len(data) - 1)]
    for cut in [*cuts, data[:first] + bytes(99)]:
        OUT.write_bytes(cut)
        done = batch()
        assert records(OUT) == expected
        assert OUT.read_bytes().startswith(cut[: cut.rfind(b"\n") + 1])  # stats and all
        assert "5 answers and 1 error" in done.stderr and "line 3: unknown key" in done.stderr


def test_a_finished_job_is_left_alone(batch, monkeypatch):
    batch()
    before = [(path.read_bytes(), path.stat().st_mtime_ns) for path in (OUT, STATE)]
    monkeypatch.delattr("forerun.load")
    done = batch()
    assert done.returncode == 0 and "6 of 6 records already" in done.stderr
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in (OUT, STATE)] == before


def test_killed_interrupted_and_locked_out(batch, flags):
    write_requests(IN, numbered(300, max_tokens=30))
    with running(IN, OUT, *flags) as process:
        wait_for_lines(OUT, 1, process)
        process.send_signal(signal.SIGSTOP)
        assert_one_line_error(batch(), 1, "another job is writing")
    assert process.returncode == -signal.SIGKILL
    with running(IN, OUT, *flags, "--threads=1") as process:
        wait_for_lines(OUT, OUT.read_bytes().count(b"\n") + 1, process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert "the same command goes on" in process.stderr.read().splitlines()[-1]
    assert batch().returncode == 0
    assert [record["id"] for record in records(OUT)] == [f"r{n}" for n in range(300)]
    assert records(OUT) == uninterrupted(batch)


def test_a_running_job_is_locked_under_every_name(batch, flags):
    write_requests(IN, numbered(300, max_tokens=30))
    with running(IN, OUT, *flags) as process:
        wait_for_lines(OUT, 1, process)
        process.send_signal(signal.SIGSTOP)
        written = OUT.read_bytes()
        Path("soft").symlink_to(OUT)
        Path("hard").hardlink_to(OUT)
        for name in ("soft", "hard"):
            assert_one_line_error(batch(out=name), 1, "another job is writing")
        assert OUT.read_bytes().startswith(written)


@pytest.mark.parametrize("moment", ["os.fsync", "forerun.load"], ids=["state", "loading"])
def test_killed_before_the_first_record(batch, flags, moment):
    script = (
        f"import os, sys, forerun._cli; {moment} = lambda *a, **k: os.kill(os.getpid(), 9); "
        "forerun._cli.main(sys.argv[1:])"
    )
    killed = subprocess.run([sys.executable, "-c", script, "batch", IN, OUT, *flags])
    assert killed.returncode == -signal.SIGKILL
    assert batch().returncode == 0
    assert sorted(Path().iterdir()) == [IN, OUT, STATE]
    assert records(OUT) == uninterrupted(batch)


def test_a_full_disk(batch, flags):
    expected = batch("--seed=1", out="other") and records(Path("other"))  # and packs the weights

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    with running(IN, OUT, *flags, "--seed=1", "--quiet", preexec_fn=limit) as process:
        (line,) = process.stderr.read().splitlines()
        assert process.wait() == 1 and "cannot write out.jsonl" in line and "same command" in line
    assert OUT.stat().st_size == 1000
    assert batch().returncode == 0 and records(OUT) == expected


def test_what_may_change_between_runs(batch, half_done, tiny_folder):
    IN.write_bytes(IN.read_text().replace("\n", "\r\n").encode("utf-16"))
    moved = shutil.copytree(tiny_folder, "moved")
    free = "--threads=1", "--speculate=off", "--no-prefix-cache", "--quant=auto", "--cache-bytes=1M"
    free += ("--kv-cache=f16",)
    assert batch("-m", moved, *free).returncode == 0
    assert records(OUT) == half_done


def replace_in(path, old, new):
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (["--seed=5"], "a job with --seed "),
        (["--max-tokens=5"], "a job with --max-tokens 4;"),
        (["--temperature=0.7"], "a job with no --temperature"),
        (["--raw"], "no --raw"),
        (["--system=a"], "no --system"),
        (["--quant=none"], "no --quant"),
        (["--kv-cache=q8"], "no --kv-cache"),
        (lambda: replace_in(IN, "Question 2", "Question 3"), "other input"),
        (lambda: STATE.unlink(), "no out.jsonl.resume"),
        (lambda: STATE.write_text("my notes"), "not a job's resume state"),
        (lambda: edit_json(STATE, seed=None), "damaged"),
        (lambda: edit_json(STATE, version=2), "later release"),
        (lambda: edit_json(STATE, seed=1), "line 1 of out.jsonl"),
        (lambda: OUT.write_text("my notes"), "line 1 of out.jsonl"),
        (lambda: OUT.write_text(OUT.read_text().partition("\n")[2]), "line 1 of out.jsonl"),
        (lambda: replace_in(OUT, '"r1"', '"r9"'), "line 2 of out.jsonl"),
    ],
)
def test_another_jobs_output_is_refused_and_kept(batch, half_done, change, words):
    more = change if isinstance(change, list) else change() and []
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert_one_line_error(batch(*more or ()), 1, words)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_other_weights_under_the_same_name_are_refused(batch, tiny_folder):
    batch("-m", shutil.copytree(tiny_folder, "model"))
    save_model(Path("model"), random_model(seed=1))
    assert_one_line_error(batch("-m", "model"), 1, "another model")


def test_deleting_the_output_starts_afresh(batch, half_done):
    OUT.unlink()
    assert batch("--max-tokens=2").returncode == 0
    assert len(records(OUT)[0]["tokens"]) == 2 and records(OUT)[0]["seed"] != half_done[0]["seed"]


def test_input_that_changes_during_a_run_stops_it(flags):
    with open_input(str(IN)) as source:
        entries = source.entries()
        next(entries)
        write_requests(IN, numbered(9))
        with pytest.raises(Exception, match="written to while the job ran"):
            next(entries)


def test_a_job_stored_in_version_1_goes_on(capfd, tiny_folder, flags):
    """Spelled out, since jobs that were stopped under an earlier release depend on every part."""

    def sha256(data):
        return hashlib.sha256(data).hexdigest()

    IN.write_text('oops\n\n{"prompt": "a"}\n')
    OUT.write_text('{"id": null, "line": 1, "error": "not valid JSON"}\n')
    names = "model.safetensors", "config.json", "generation_config.json", "tokenizer.json"
    files = [(tiny_folder / name).read_bytes() for name in (*names, "tokenizer_config.json")]
    state = {
        "format": "forerun-batch",
        "version": 1,
        "seed": 7,
        "input": sha256(b'1 oops\x003 {"prompt": "a"}\x00'),
        "model": sha256(b"".join(len(data).to_bytes(8, "big") + data for data in files)),
        "flags": {"max_tokens": 4, "ignore_eos": True, "stop": ["x"], "logit_bias": {"9": 1.0}},
    }
    STATE.write_text(json.dumps(state))
    assert batch_here(capfd, IN, OUT, *flags, "--stop=x", '--logit-bias={"9": 1}').returncode == 0
    assert records(OUT)[1]["seed"] == int(sha256(b"7:2")[:16], 16) % 2**53


def test_a_large_model_is_told_apart_by_samples_from_all_over(tmp_path):
    path, digests = tmp_path / "model.gguf", set()
    for start in (0, 8 << 20, 15 << 20):
        path.write_bytes((bytes(start) + b"\1" * 100_000).ljust(16 << 20, b"\0"))
        digests.add(digest([path]))
    assert len(digests) == 3
