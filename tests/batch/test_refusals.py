"""A line that cannot fit gets an error record, and the job goes on."""

import functools
import resource
import subprocess
import sys
import types

import pytest
import torch
from support.batch import batch_here, numbered, records, write_requests
from support.refusals import watch_tokenizer
from support.tiny import SMOLLM2, user

from forerun._batch import answering
from forerun._batch.reading import Entry


@pytest.fixture
def batch(capfd, tiny_folder, tmp_path):
    def batch(requests, *flags):
        files = write_requests(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
        done = batch_here(capfd, *files, "-m", tiny_folder, "--max-tokens=2", *flags)
        return done, records(files[1]) if files[1].exists() else []

    return batch


def test_huge_lines_get_error_records(batch, monkeypatch):
    lengths = watch_tokenizer(monkeypatch)
    refused = {
        "more than 600 tokens": {"prompt": "1234567890" * 1_170_000},
        "more than 16384 messages": {"messages": user("a") * 20_000},
        "a list with float": {"prompt": [1.0] * 300_000},
        "over 262,144 lists and objects": {"messages": [{}] * 300_000},
        "over 2,097,152 values": {"prompt": [1] * 2**21},
        "unknown key": {"prompt": "a", "k" * 500_000: 1},
    }
    done, written = batch([*refused.values(), {"prompt": "a"}])
    assert done.returncode == 0 and written[-1]["tokens"]
    for words, record in zip(refused, written[:-1], strict=True):
        assert words in record["error"] and len(record["error"]) < 300
    assert sum(lengths) < 1000


def test_an_answer_with_too_many_logprobs_gets_an_error_record(batch, monkeypatch):
    monkeypatch.setattr(answering, "_MOST_LOGPROBS", 100)
    request = {"prompt": "a", "logprobs": 9, "ignore_eos": True}
    done, (over, within) = batch([request | {"max_tokens": 11}, request | {"max_tokens": 10}])
    assert done.returncode == 0 and len(within["logprobs"]) == 10
    assert "at most 100 logprobs" in over["error"]


def test_long_lines_are_not_all_held_at_once(monkeypatch):
    monkeypatch.setattr(answering, "_MOST_CHARACTERS", 250)
    begun = []

    def begin(entry, ended):
        begun.append(ended())
        return lambda: answering.Record(entry.number, "", None)

    answerer = types.SimpleNamespace(begin=begin, in_flight=64)
    entries = [Entry(number, number, "a" * 100) for number in range(1, 21)]
    assert [len(begun) for _ in answering.answers(answerer, entries)] == [*range(2, 21), 20]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_many_long_lines_under_a_cap_on_memory(tmp_path):
    long = [{"prompt": "1234567890" * 13_000}] * 70 + [{"prompt": "-" * 200_000 + "1" * 9000}] * 10
    requests = [*long, {"prompt": "1" * 11_700_000}, {"prompt": "Hi"}]
    files = write_requests(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "forerun", "batch", *files, "-m", SMOLLM2, "--threads=2"]
    cap = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (3 * 10**9,) * 2)
    subprocess.run([*command, "--max-tokens=1"], check=True, preexec_fn=cap)
    assert ["error" in record for record in records(files[1])] == [True] * 81 + [False]


def test_torch_running_out_of_memory_is_a_stop_that_can_be_resumed(batch, monkeypatch):
    silu = torch.nn.functional.silu

    def short_of_memory(rows, *others, **keywords):
        if rows.shape[-2] > 150:
            raise torch.OutOfMemoryError("Tried to allocate 80.00 GiB")
        return silu(rows, *others, **keywords)

    requests, flags = [{"prompt": "a" * 300}, *numbered(2)], ["--backend=torch", "--max-batch=1"]
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "silu", short_of_memory)
        done, written = batch(requests, *flags)
    assert (done.returncode, written) == (1, []) and "out of cpu memory" in done.stderr
    done, written = batch(requests, *flags)
    assert done.returncode == 0 and [bool(record["tokens"]) for record in written] == [True] * 3
