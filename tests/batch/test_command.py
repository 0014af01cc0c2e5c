"""`forerun batch` on this machine: what it answers, and what it refuses."""

import itertools
import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import time
import types

import pytest
from support.batch import batch_here, numbered, records, write_requests
from support.command import FORERUN, assert_one_line_error, forerun_command
from support.tiny import edit_json, user

import forerun
from forerun import _progress
from forerun._batch import answering
from forerun._batch.reading import Entry
from forerun._errors import OutOfMemory


@pytest.fixture
def batch(capfd, tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(requests, *flags, out="out.jsonl"):
        write_requests(tmp_path / "in.jsonl", requests)
        model = "-m", tiny_folder, "--quant=none", "--max-tokens=6"
        done = batch_here(capfd, "in.jsonl", out, *model, *flags)
        done.records = records(tmp_path / out) if (tmp_path / out).is_file() else None
        return done

    return batch


def test_chats_are_continued(batch, tiny):
    chat = [*user("a"), {"role": "assistant", "content": "b"}]
    done = batch([{"messages": chat, "seed": 0}], "--continue-final-message")
    ids = tiny.tokenizer.encode_chat(chat, continue_final_message=True)
    assert tiny.tokenizer.decode(ids).endswith("assistant\nb")
    assert done.records[0]["tokens"] == tiny.generate(ids, seed=0, max_tokens=6).tokens


def test_each_record_is_the_result_of_its_request(batch, tiny, tmp_path):
    chat = [{"role": "system", "content": "Own"}, *user("b")]
    done = batch(
        [
            {"id": {"row": [1]}, "prompt": "a", "messages": None, "temperature": None},
            {"messages": chat, "max_tokens": 9.0, "logprobs": 2, "seed": 0, "n": 1},
            {"id": "c", "prompt": [5, 6, 7], "temperature": 0, "regex": "[xy]{3}"},
        ],
        "--temperature=1.5",
        "--system=Shared",
    )
    first, _, third = (record["seed"] for record in done.records)
    shared = [{"role": "system", "content": "Shared"}, *user("a")]
    results = [
        tiny.generate(shared, max_tokens=6, temperature=1.5, seed=first),
        tiny.generate(chat, max_tokens=9, temperature=1.5, logprobs=2, seed=0),
        tiny.generate([5, 6, 7], max_tokens=6, temperature=0, regex="[xy]{3}", seed=third),
    ]
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    for line, id, result in zip((1, 2, 3), ({"row": [1]}, 2, "c"), results, strict=True):
        expected = {"id": id, "line": line, **result.to_dict()}
        assert written[line - 1] | {"stats": 0} == expected | {"stats": 0}
        assert written[line - 1]["stats"]["prompt_tokens"] == result.stats.prompt_tokens
    assert (done.returncode, done.stdout) == (0, "")
    assert "3 answers and 0 errors in out.jsonl" in done.stderr


def test_raw_prompts_are_continued(batch, tiny):
    done = batch([{"prompt": "abc", "seed": 1}, {"messages": user("a")}], "--raw")
    assert done.records[0]["tokens"] == tiny.generate("abc", seed=1, max_tokens=6).tokens
    assert "--raw" in done.records[1]["error"]


def test_seeds_come_from_the_job_and_the_place(batch):
    same = [{"prompt": "a"}] * 20
    one, again, other = (batch(same, f"--seed={s}", out=f"{n}") for n, s in enumerate((0, 0, 1)))
    assert one.records == again.records
    assert len({record["seed"] for record in one.records + other.records}) == 40
    assert len({record["text"] for record in one.records}) > 10
    assert batch(same, out="3").records != batch(same, out="4").records


def test_bad_lines_become_error_records(batch):
    bad = {
        "did you mean 'max_tokens'": {"prompt": "a", "max_token": 1},
        "unknown key 'self'": {"prompt": "a", "self": None},
        "n is not supported": {"prompt": "a", "n": 3},
        "temperature must be": {"prompt": "a", "temperature": "hot"},
        "seed must be": {"prompt": "a", "seed": "1"},
        "no prompt": {},
        "both": {"prompt": "a", "messages": user("a")},
        "empty": {"prompt": " "},
        "messages must be": {"messages": "a"},
        "message 0": {"messages": [{"content": "a"}]},
        "a prompt must be": {"prompt": 7},
        "out of range": {"prompt": [9999]},
        "the context is 600": {"prompt": "a" * 700},
        "stop must be": {"prompt": "a", "stop": 7},
        "regex": {"prompt": "a", "regex": "("},
    }
    requests = [r for word in bad for r in ({"id": word} | bad[word], {"prompt": "fine"})]
    done = batch(requests, "--quiet")
    for line, word, record in zip(itertools.count(1, 2), bad, done.records[::2]):
        assert record == {"id": word, "line": line, "error": record["error"]}
        assert word in record["error"]
    assert [bool(record["tokens"]) for record in done.records[1::2]] == [True] * len(bad)
    assert done.returncode == 0
    assert "15 answers and 15 errors" in done.stderr and "line 1: unknown key" in done.stderr


@pytest.mark.parametrize(
    ("flags", "status", "word"),
    [
        (["--regex=("], 2, "regex"),
        (['--logit-bias={"9999": 1}'], 2, "out of range"),
        (["--speculate=draft"], 2, "draft_model"),
        (["-m", "./absent"], 1, "absent"),
        (["--raw", "--system=a"], 2, "--system"),
        (["--num-samples=2"], 2, "--num-samples"),
        (["--workers=2"], 2, "--workers needs --ray"),
    ],
)
def test_what_is_wrong_with_the_job_is_not_blamed_on_lines(batch, tmp_path, flags, status, word):
    assert_one_line_error(batch(numbered(2), *flags), status, word)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_model_without_a_template_asks_for_raw(batch, tiny_folder, tmp_path):
    edit_json(
        shutil.copytree(tiny_folder, tmp_path / "m") / "tokenizer_config.json", chat_template=None
    )
    assert_one_line_error(batch(numbered(2), "-m", "m"), 1, "--raw")


@pytest.mark.parametrize(
    ("error", "lasts", "is_the_lines_fault"),
    [
        (forerun.ModelError("no finite logit"), False, True),
        (forerun.ModelError("no finite logit"), True, False),
        (MemoryError(), False, False),
        (OutOfMemory("the device is full"), False, False),
        (forerun.ModelError("out of memory, it says"), False, True),
        (RuntimeError("device lost"), False, False),
    ],
)
def test_a_failure_while_generating(batch, monkeypatch, error, lasts, is_the_lines_fault):
    from forerun._engine.jobs import Generation

    record, broken = Generation.record, []

    def fail(job, *arguments):
        if job.prompt_length > 100 or (broken and lasts):
            broken.append(True)
            raise error
        return record(job, *arguments)

    requests = [*numbered(3), {"prompt": "a" * 100}, *numbered(3)]
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "record", fail)
        done = batch(requests)
    failed = [record["line"] for record in done.records or () if "error" in record]
    assert (done.returncode, failed) == ((0, [4]) if is_the_lines_fault else (1, []))
    if not is_the_lines_fault:
        assert [bool(record["tokens"]) for record in batch(requests).records] == [True] * 7


def test_a_slow_request_holds_up_no_other_and_the_window_is_bounded():
    read, slow, crowd = [], [], []

    def entries():
        for number in range(1, 5001):
            read.append(number)
            yield Entry(number, number, "")

    def begin(entry, ended):
        if entry.number == 1:
            slow.append(ended)
        elif 1000 <= entry.number < 1063:
            crowd.append(ended)
            for end in crowd if len(crowd) == 63 else ():  # only if every other place is in use
                end()
        else:
            ended()
        return lambda: answering.Record(entry.number, "", None)

    finished = answering.answers(types.SimpleNamespace(begin=begin, in_flight=64), entries())
    early = [record.number for record in itertools.islice(finished, 4095)]
    assert (sorted(early), len(read)) == (list(range(2, 4097)), 4097)
    slow[0]()
    assert next(finished).number == 1
    assert sorted(record.number for record in finished) == list(range(4097, 5001))


@pytest.mark.parametrize(("flags", "most"), [([], 32), (["--max-batch=80"], 80)])
def test_requests_share_passes_and_come_out_in_order(batch, monkeypatch, flags, most):
    from forerun._backends.native.backend import NativeBackend

    submit, sizes = NativeBackend.submit, []
    begin, begun = answering.Answerer.begin, []
    monkeypatch.setattr(answering.Answerer, "begin", lambda *a: begun.append(a) or begin(*a))

    def counted(backend, spans):
        # A tiny model would answer as fast as requests come. The first step is the try-out.
        while len(sizes) == 1 and len(begun) < most + 15:
            time.sleep(0.001)
        sizes.append(len(spans))
        return submit(backend, spans)

    monkeypatch.setattr(NativeBackend, "submit", counted)
    requests = [{"prompt": "slow", "max_tokens": 400}, *numbered(99, max_tokens=60)]
    done = batch(requests, "--ignore-eos", "--quiet", *flags)
    assert [record["line"] for record in done.records] == list(range(1, 101))
    assert max(sizes) == most and done.stderr == ""


def test_pipes(tiny_folder, tmp_path, batch):
    expected = batch(numbered(3), "--seed=1").records
    flags = "-m", tiny_folder, "--quant=none", "--max-tokens=6", "--seed=1"
    data = (tmp_path / "in.jsonl").read_bytes()
    (tmp_path / "piped").write_text(forerun_command("batch", "-", "-", *flags, input=data).stdout)
    with (tmp_path / "redirected").open("wb") as file:
        command = [*FORERUN, "batch", "/dev/stdin", "/dev/stdout", *flags]
        subprocess.run(command, input=data, stdout=file, check=True)
    assert records(tmp_path / "piped") == records(tmp_path / "redirected") == expected
    assert [path.name for path in tmp_path.glob("*.resume")] == ["out.jsonl.resume"]


def test_paths_that_will_not_do(batch, capfd, tmp_path):
    assert_one_line_error(batch([], out="no/out.jsonl"), 1, "cannot write no/out.jsonl")
    assert_one_line_error(batch([], out="."), 1, "cannot write .", "directory")
    assert_one_line_error(batch_here(capfd, "absent", "out"), 1, "cannot read absent")
    assert_one_line_error(batch_here(capfd, "in.jsonl"), 2, "IN and OUT")
    (tmp_path / "link").hardlink_to(tmp_path / "in.jsonl")
    for name in ("in.jsonl", "link"):
        done = batch(numbered(2), out=name)
        assert_one_line_error(done, 2, "same file")
        assert done.records == numbered(2)


def test_an_empty_file_is_a_finished_job(batch):
    done = batch([])
    assert (done.returncode, done.records) == (0, []) and "0 answers" in done.stderr


def test_a_terminal_gets_a_bar(tiny_folder, tmp_path):
    source = write_requests(tmp_path / "in", numbered(5, max_tokens=2))
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [*FORERUN, "batch", source, tmp_path / "out", "-m", tiny_folder]
    subprocess.run(command, stderr=theirs, check=True)
    assert re.search(r"%\|.*\| \d of 5 requests", os.read(ours, 1 << 16).decode())
    os.close(ours)
    os.close(theirs)


def test_a_log_gets_ever_fewer_lines_with_the_time_left(monkeypatch, capsys):
    clock = itertools.count(0, 0.5)  # so each request takes half a second
    monkeypatch.setattr(_progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    with _progress.job_progress("requests", 400, 1000, None) as advance:
        for _ in range(600):
            advance()
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "403 of 1000 requests, 04:58 left"
    assert (len(lines), lines[-1]) == (10, "889 of 1000 requests, 00:55 left")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_memory_does_not_grow_with_the_file(tiny_folder, tmp_path, layout):
    script = "import sys, forerun._cli; forerun._cli.main(sys.argv[1:]); "
    script += "print(open('/proc/self/status').read())"

    def peak(count):
        lines = (json.dumps({"id": "x" * 20_000, "prompt": f"{n}"}) for n in range(count))
        text = layout.format(("\n" if layout == "{}" else ",").join(lines))
        (tmp_path / "in").write_text(text)
        flags = "-m", tiny_folder, "--max-tokens=1", "--cache-bytes=1M"
        command = [sys.executable, "-c", script, "batch", tmp_path / "in", tmp_path / f"{count}"]
        status = subprocess.run([*command, *flags], capture_output=True, text=True).stdout
        assert len(records(tmp_path / f"{count}")) == count
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1]), len(text)

    (small, _), (large, size) = peak(300), peak(3000)
    assert large - small < size / 4
