"""A line that cannot fit gets an error record, and the job goes on."""

import contextlib
import threading
import types

import pytest
import torch
from support.batch import batch_here, numbered, records, write_requests
from support.refusals import watch_tokenizer
from support.tiny import user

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
        "more than 33368 tokens": {"prompt": "1234567890" * 1_170_000},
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


def test_long_lines_are_not_all_held_at_once(monkeypatch):
    monkeypatch.setattr(answering, "_MOST_CHARACTERS", 250)
    pair, events = threading.Barrier(2, timeout=60), []

    def answer(entry):
        events.append(+1)
        pair.wait()
        return answering.Record(entry.number, "", None)

    answerer = types.SimpleNamespace(answer=answer, in_flight=64, model=contextlib.nullcontext())
    entries = [Entry(number, number, "a" * 100) for number in range(1, 21)]
    for taken, _ in enumerate(answering.answer_here(answerer, entries)):
        assert len(events) <= taken + 2
    assert len(events) == 20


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
