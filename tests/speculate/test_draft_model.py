"""The draft model's work is chunked and batched like the large model's."""

import random

import pytest
from support.engine import assert_idle_without_leaks, loop_of, page_bytes_of, watch_steps

import forerun
from forerun import Request

FIXED = {"seed": 1, "ignore_eos": True, "max_tokens": 60, "presence_penalty": 0.5}


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


@pytest.fixture
def paired(tiny_folder):
    """The draft model is the model itself, so all its guesses are right."""
    with forerun.load(tiny_folder, quant="none", draft_model=tiny_folder) as model:
        yield model
        assert_idle_without_leaks(model)


def watch_draft_passes(model, before=None):
    return watch_steps(model, before, loop_of(model)._speculator.draft_model.backend)


def test_a_long_prompt_is_read_between_steps_and_once_for_all_samples(tiny, paired):
    steps, rows_by_step = watch_steps(paired), {}

    def count(spans):
        rows = sum(len(span.tokens) for span in spans if not span.sample)
        rows_by_step[len(steps)] = rows_by_step.get(len(steps), 0) + rows

    watch_draft_passes(paired, count)
    batch = [Request(text(500), speculate="draft"), Request("a", speculate="off")]
    results = paired.generate_batch(batch, n=3, **FIXED)[:3]
    expected = tiny.generate_batch([text(500)], n=3, speculate="off", **FIXED)
    assert [result.tokens for result in results] == [result.tokens for result in expected]
    assert all(r.stats.accepted_tokens == r.stats.drafted_tokens > 10 for r in results)
    assert max(rows_by_step.values()) == 64
    assert 500 <= sum(rows_by_step.values()) < 620


def test_alone_it_reads_whole_chunks(paired):
    passes = watch_draft_passes(paired)
    paired.generate(text(520), speculate="draft", **FIXED)
    assert [len(spans[0].tokens) for spans in passes[:2]] == [256, 256]


def test_auto_does_not_have_it_read_a_long_prompt_for_a_short_answer(long_folder):
    with forerun.load(long_folder, draft_model=long_folder) as model:
        passes = watch_draft_passes(model)
        model.generate(text(6000), **FIXED | {"max_tokens": 12})
        assert not passes


def test_the_guesses_of_several_requests_share_passes(paired):
    passes = watch_draft_passes(paired)
    results = paired.generate_batch([text(9, n) for n in range(4)], speculate="draft", **FIXED)
    guessing = [len(spans) for spans in passes if spans[0].sample]
    assert max(guessing) == 4
    assert len(guessing) < sum(result.stats.drafted_tokens for result in results) / 2
    assert all(r.stats.accepted_tokens == r.stats.drafted_tokens for r in results)


@pytest.mark.parametrize("chunk", [1, 256])
def test_guesses_stay_right_when_its_cache_is_too_small_for_all(tiny, tiny_folder, chunk):
    options = {"cache_bytes": 8 * page_bytes_of(tiny), "prefill_chunk": chunk, "quant": "none"}
    with forerun.load(tiny_folder, draft_model=tiny_folder, **options) as model:
        prompts, settings = [text(40, n) for n in range(4)], FIXED | {"max_tokens": 150}
        results = model.generate_batch(prompts, speculate="draft", **settings)
        assert all(r.stats.accepted_tokens == r.stats.drafted_tokens > 0 for r in results)
        assert_idle_without_leaks(model)


@pytest.mark.parametrize("while_guessing", [False, True])
def test_its_failure_ends_only_the_requests_that_use_it(tiny, paired, while_guessing):
    watch_draft_passes(paired, lambda spans: bool(spans[0].sample) != while_guessing or 1 / 0)
    batch = [Request("abc", speculate="draft"), Request("abc", speculate="ngram")]
    failed, other = paired.generate_batch(batch, return_errors=True, **FIXED)
    assert "ZeroDivisionError" in str(failed)
    assert other.tokens == tiny.generate("abc", **FIXED).tokens
