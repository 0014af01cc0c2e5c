"""The request handle: each kind of event, and when readers are woken."""

import asyncio
import itertools
import threading

import numpy as np
import pytest
from support.engine import assert_idle_without_leaks, wait_until, watch_steps
from support.scripted import scripted_model
from support.tiny import user

import forerun
from forerun._api.handle import RequestHandle
from forerun._api.model import runtime_of
from forerun._events import (
    End,
    Failure,
    LogitRows,
    PrefillProgress,
    ScoredTokens,
    Text,
    Thought,
    Token,
    ToolArguments,
    ToolCall,
    logprobs_of,
    result_of,
)

LONG = {"ignore_eos": True, "max_tokens": 50, "speculate": "off"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "where")]


def outputs_of(handle):
    with handle:
        return list(handle.collect())


def events_of(model, prompt, **settings):
    (events,) = outputs_of(runtime_of(model).generation([prompt], settings))
    return events


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    with scripted_model(tmp_path_factory.mktemp("greeter"), "Hi there", context=20) as model:
        yield model


@pytest.mark.parametrize(
    ("prompt", "settings", "text", "ending"),
    [
        (">", {}, "Hi there", ("end_token", None, "stop")),
        (">", {"stop": ["re", "the", "he"]}, "Hi ", ("stop_string", "the", "stop")),
        (">", {"stop": "Hi", "max_tokens": 2}, "", ("stop_string", "Hi", "stop")),
        (">", {"regex": "Hi t"}, "Hi t", ("grammar_complete", None, "stop")),
        (">", {"max_tokens": 2}, "Hi", ("max_tokens", None, "length")),
        (">" * 18, {"max_tokens": 2}, "Hi", ("max_tokens", None, "length")),
        (">" * 18, {"max_tokens": 3}, "Hi", ("context_full", None, "length")),
    ],
)
def test_the_end_says_its_cause(greeter, prompt, settings, text, ending):
    *events, end = events_of(greeter, prompt, seed=5, **settings)
    assert "".join(event.text for event in events if isinstance(event, Text)) == text
    assert (end.cause, end.stop_string, end.finish_reason) == ending
    tokens = sum(isinstance(event, Token) for event in events)
    assert (end.seed, end.stats.generated_tokens) == (5, tokens)


@pytest.mark.parametrize("group", [1, 1000])
def test_a_thought_text_and_calls_come_in_the_order_they_were_written(tmp_path, group):
    now, where = (
        f'<tool_call>{{"name": "{name}", "arguments": {{}}}}</tool_call>'
        for name in ("now", "where")
    )
    with scripted_model(tmp_path, f"<think>Hm</think>First{now}then{where}", "hermes") as model:
        *events, end = events_of(model, user("a"), tools=TOOLS, accumulate_tokens=group)
    parts = [event for event in events if not isinstance(event, Token | PrefillProgress)]
    runs = [
        (kind, "".join(event.name if kind is ToolCall else event.text for event in run))
        for kind, run in itertools.groupby(parts, type)
    ]
    assert runs == [
        (Thought, "Hm"),
        (Text, "First"),
        (ToolCall, "now"),
        (ToolArguments, "{}"),
        (Text, "then"),
        (ToolCall, "where"),
        (ToolArguments, "{}"),
    ]
    indexes = [event.index for event in parts if isinstance(event, ToolCall | ToolArguments)]
    assert (indexes, end.cause) == ([0, 0, 0, 1, 1, 1], "tool_calls")


def test_prefill_progress_counts_cached_tokens_as_done(tiny_folder):
    with forerun.load(tiny_folder, prefill_chunk=64) as model:
        *progress, token = events_of(model, [7] * 150, max_tokens=1, ignore_eos=True)[:4]
        assert progress == [PrefillProgress(done, 150) for done in (0, 64, 128)]
        assert isinstance(token, Token)
        assert events_of(model, [7] * 150 + [8] * 9, max_tokens=1)[0] == PrefillProgress(150, 159)


def test_each_output_is_a_sample_of_a_prompt(tiny):
    settings = {"seed": 1, "max_tokens": 9, "logprobs": 1}
    outputs = outputs_of(runtime_of(tiny).generation(["a", "b"], settings, n=2))
    expected = tiny.generate_batch(["a", "b"], n=2, **settings)
    assert [result_of(events).logprobs for events in outputs] == [r.logprobs for r in expected]
    assert result_of(outputs[2]).tokens == tiny.generate("b", **settings).tokens


def test_scores_and_logits_come_in_pieces(tiny):
    runtime, ids = runtime_of(tiny), list(range(3, 203))
    long, single = outputs_of(runtime.scoring([ids, [5]], 1, 2))
    assert len(long) > 1 and all(isinstance(event, ScoredTokens) for event in long)
    assert [entry.token for entry in logprobs_of(long)] == ids[1:]
    assert logprobs_of(single) == []
    (pieces,) = outputs_of(runtime.logits(ids))
    assert len(pieces) > 1 and all(isinstance(event, LogitRows) for event in pieces)
    likeliest = np.concatenate([event.rows for event in pieces]).argmax(-1)[:-1]
    assert likeliest.tolist() == [entry.top[0][0] for entry in logprobs_of(long)]


def test_a_failure_ends_only_its_own_output(tiny_folder):
    def fail_the_first(spans):
        if len(steps) == 1:
            raise RuntimeError("device lost")

    with forerun.load(tiny_folder, max_batch=1) as model:
        steps = watch_steps(model, fail_the_first)
        failed, fine = outputs_of(runtime_of(model).generation(["a", "b"], LONG))
    assert isinstance(failed[-1], Failure) and isinstance(fine[-1], End)
    with pytest.raises(forerun.ForerunError, match="device lost"):
        result_of(failed)


@pytest.fixture
def looks(monkeypatch):
    """Gains an item each time that a reader looks for updates: at first, and when it is woken."""
    seen, must_wait = [], RequestHandle._must_wait
    monkeypatch.setattr(RequestHandle, "_must_wait", lambda *a: seen.append(1) or must_wait(*a))
    return seen


def test_a_reader_of_whole_answers_is_woken_only_at_the_end(tiny, looks):
    watch_steps(tiny, lambda spans: wait_until(lambda: looks))
    assert len(tiny.generate("abc", **LONG).tokens) == 50
    assert len(looks) <= 2


@pytest.mark.parametrize("patience", [None, 600])
def test_a_patient_task_is_woken_only_at_the_end(tiny, looks, patience):
    watch_steps(tiny, lambda spans: wait_until(lambda: looks))
    with runtime_of(tiny).generation(["abc"], LONG) as handle:
        updates = asyncio.run(handle.atake(patience=patience))
        assert (len(updates), handle.exhausted) == (51, True)
    assert len(looks) <= 2


def test_patience_runs_out_and_a_timeout_loses_nothing(tiny):
    resume = threading.Event()
    steps = watch_steps(tiny, lambda spans: len(steps) < 4 or resume.wait(20))

    async def read(handle):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(handle.atake(patience=None), 0.01)
        return await handle.atake(patience=0.01)

    with runtime_of(tiny).generation(["abc"], LONG) as handle:
        wait_until(lambda: len(steps) == 4)
        early = asyncio.run(read(handle))
        assert (len(early), handle.unfinished) == (4, 1)  # the progress, and three tokens
        resume.set()
        assert len(handle.take(eager=False)) == 47


@pytest.mark.parametrize("blocking", [True, False])
def test_cancelling_from_another_thread_wakes_the_reader(tiny, looks, blocking):
    resume = threading.Event()
    steps = watch_steps(tiny, lambda spans: resume.wait(20))
    with runtime_of(tiny).generation(["a", "b"], LONG) as handle:
        threading.Thread(
            target=lambda: wait_until(lambda: looks and steps) or handle.cancel()
        ).start()
        taken = list(handle.collect()) if blocking else asyncio.run(handle.atake(patience=None))
        assert (taken, handle.exhausted) == ([], True)
    resume.set()
    assert_idle_without_leaks(tiny)
    assert len(steps) == 1


def test_a_request_that_is_cancelled_before_it_starts_never_runs(tiny):
    steps = watch_steps(tiny)
    handle = runtime_of(tiny).generation(["abc"], LONG)
    handle.cancel()
    handle.start()
    tiny.generate("a", max_tokens=1)
    assert_idle_without_leaks(tiny)
    assert [len(spans) for spans in steps] == [1]
