"""Requests that share passes and prefixes."""

import threading

import pytest
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import (
    assert_idle_without_leaks,
    loop_of,
    page_bytes_of,
    wait_until,
    watch_steps,
)
from support.tiny import user

import forerun
from forerun import Request
from forerun._events import logprobs_of

FIXED = {"seed": 1, "ignore_eos": True, "speculate": "off"}


def rows(steps):
    return [sum(len(span.tokens) for span in spans) for spans in steps]


def with_pages(folder, pages, **options):
    page_bytes = page_bytes_of(forerun.load(folder))
    return forerun.load(folder, quant="none", cache_bytes=pages * page_bytes, **options)


def test_a_batch_shares_its_passes(tiny):
    steps = watch_steps(tiny)
    results = tiny.generate_batch(["abc", Request("de", max_tokens=2), "f"], max_tokens=4, **FIXED)
    assert [len(result.tokens) for result in results] == [4, 2, 4]
    assert rows(steps) == [6, 3, 2, 2]
    assert tiny.generate_batch([]) == []


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("max_tokens", [1, 9])
def test_samples_share_one_prefill(tiny_folder, prefix_cache, max_tokens):
    model = forerun.load(tiny_folder, prefix_cache=prefix_cache)
    steps, settings = watch_steps(model), FIXED | {"max_tokens": max_tokens, "temperature": 50}
    results = model.generate_batch(["x" * 300], n=3, **settings)
    assert sum(rows(steps)) == 300 + 2 + 3 * (max_tokens - 1)
    assert len({tuple(result.tokens) for result in results}) == 3
    alone = model.generate("x" * 300, **settings)
    assert (alone.tokens, alone.stats.cached_tokens) == (results[0].tokens, 299 * prefix_cache)


def test_a_long_prompt_is_prefilled_beside_a_running_answer(tiny):
    joined = threading.Event()
    steps = watch_steps(tiny, lambda spans: joined.wait(20))
    running = tiny.stream("a", max_tokens=30, **FIXED)
    wait_until(lambda: steps)
    late = tiny.stream("b" * 200, max_tokens=1, **FIXED)
    joined.set()
    assert (len(list(running)), len(list(late))) == (30, 1)
    assert rows(steps)[:6] == [1, 65, 65, 65, 9, 1]


def test_samples_wait_for_a_last_chunk_of_one_token(tiny):
    results = tiny.generate_batch(["x" * 257], n=3, max_tokens=1)
    assert [result.stats.cached_tokens for result in results] == [0, 256, 256]


def test_a_short_prompt_does_not_wait_out_a_long_one(tiny):
    steps = watch_steps(tiny)
    tiny.generate_batch(["a" * 590, "b" * 10], max_tokens=1)
    assert [[len(s.tokens) for s in spans] for spans in steps] == [[10, 54], [256], [256], [24]]


def test_a_prompt_uses_the_pages_of_a_long_one_that_is_still_being_read(tiny_folder):
    model, text = forerun.load(tiny_folder, prefill_chunk=64), "abcdefg" * 84
    steps, prompts = watch_steps(model), [text, text[:100] + "z" * 20]
    _, short = model.generate_batch(prompts, max_tokens=1, logprobs=1)
    assert short.stats.cached_tokens == 100
    assert [(span.start, bool(span.sample)) for span in steps[2]] == [(100, True), (128, False)]
    alone = forerun.load(tiny_folder).generate(prompts[1], max_tokens=1, logprobs=1)
    assert short.logprobs[0].top == alone.logprobs[0].top


def test_a_long_prompt_is_not_all_queued_on_the_backend_at_once(long_folder):
    model, reads = forerun.load(long_folder), []
    backend = loop_of(model)._backend
    backend.read = lambda tickets: reads.append(len(tickets)) or tickets
    model.generate("a" * 2500, max_tokens=1)
    assert reads == [4, 4, 2]


def test_reading_a_cached_text_again_takes_no_more_pages(tiny_folder):
    model = forerun.load(tiny_folder, prefill_chunk=50)
    sizes, pool = [], loop_of(model).cache.pool
    for _ in range(3):
        model.score([5], [6, 7, 8] * 190)
        assert_idle_without_leaks(model)
        sizes.append(len(pool._groups[0].cached))
    assert sizes == [18] * 3


def test_scored_texts_share_steps_and_a_bound_on_logits(tiny):
    texts = [[5, 6, 7] * 150, [8, 9] * 20]
    expected = [tiny.score(text[:1], text[1:]) for text in texts]
    steps = watch_steps(tiny)
    with tiny._runtime.scoring(texts, 1, 0) as handle:
        assert [logprobs_of(events) for events in handle.collect()] == expected
    assert [[span.read_rows for span in spans] for spans in steps[:2]] == [[32, 32], [7, 57]]
    assert max(sum(span.read_rows for span in spans) for spans in steps) == 64


def test_a_bad_item(tiny):
    prompts = ["a", "", Request("b", top_p=7), "c" * 601, "d"]
    with pytest.raises(forerun.SettingError, match="empty"):
        tiny.generate_batch(prompts)
    results = tiny.generate_batch(prompts, max_tokens=3, return_errors=True, **FIXED)
    kinds = [type(result).__name__ for result in results]
    assert kinds == ["Result", "SettingError", "SettingError", "ContextLengthError", "Result"]
    with pytest.raises(forerun.SettingError, match="list of prompts"):
        tiny.generate_batch("abc")


@pytest.mark.parametrize("method", ["propose", "observe"])
def test_a_failure_in_mid_answer_touches_no_other(tiny, method):
    expected = tiny.generate("ab", max_tokens=20, **FIXED).tokens
    failing = ScriptedDrafter([], 0.0, 2, tree=False)
    setattr(failing, method, lambda *_: 1 / 0)
    use_drafter(tiny, lambda settings, *_: failing if settings.seed == 2 else None)
    batch = ["ab", Request("ab", seed=2), "ab"]
    first, failed, last = tiny.generate_batch(batch, max_tokens=20, return_errors=True, **FIXED)
    assert first.tokens == last.tokens == expected
    assert isinstance(failed, forerun.ForerunError)
    assert "ZeroDivisionError" in str(failed)
    assert_idle_without_leaks(tiny)


def test_a_failed_step_leaves_the_engine_right(tiny, tiny_folder):
    def fail_once(spans):
        if len(steps) == 1:
            raise MemoryError

    steps = watch_steps(tiny, fail_once)
    with pytest.raises(forerun.ModelError, match="out of memory"):
        tiny.generate("abc" * 30)
    result = tiny.generate("abc" * 30, max_tokens=5, **FIXED)
    assert result.stats.cached_tokens == 0
    assert (
        result.tokens
        == forerun.load(tiny_folder, quant="none")
        .generate("abc" * 30, max_tokens=5, **FIXED)
        .tokens
    )


def test_pages_of_a_step_that_fails_when_it_is_read_are_not_reused(tiny):
    backend = loop_of(tiny)._backend
    backend.read = lambda tickets: 1 / 0
    with pytest.raises(forerun.ForerunError, match="ZeroDivisionError"):
        tiny.generate("abc" * 190)
    del backend.read
    assert tiny.generate("abc" * 190, max_tokens=1).stats.cached_tokens == 0
    assert_idle_without_leaks(tiny)


@pytest.mark.parametrize("group", [1, 8])
def test_a_small_budget_makes_requests_wait_or_start_again(tiny, tiny_folder, group):
    model, prompts = with_pages(tiny_folder, 6), [letter * 20 for letter in "abcde"]
    used, settings = set(), FIXED | {"max_tokens": 150, "accumulate_tokens": group}
    steps = watch_steps(model, lambda spans: used.update(*(span.tables[0] for span in spans)))
    results = model.generate_batch(prompts, **settings)
    assert [r.tokens for r in results] == [
        r.tokens for r in tiny.generate_batch(prompts, **settings)
    ]
    assert sum(rows(steps)) > 5 * (20 + 149)
    assert used == set(range(6))
    assert_idle_without_leaks(model)


def test_a_budget_below_the_context_is_said(tiny_folder):
    model = with_pages(tiny_folder, 2)
    assert "only 64 tokens" in model.info.notes[0]
    result = model.generate("a" * 60, **FIXED)
    assert (len(result.tokens), result.finish_reason) == (4, "length")
    with pytest.raises(forerun.ContextLengthError, match="raise cache_bytes"):
        model.generate("a" * 65)


def test_a_follow_up_prefills_only_what_is_new(smollm2):
    chat = user("Name a colour that begins with G.")
    first = smollm2.generate(chat, temperature=0, max_tokens=40)
    second = smollm2.generate([*chat, first.message, *user("And another?")], max_tokens=1)
    assert second.stats.cached_tokens >= first.stats.prompt_tokens + len(first.tokens) - 1


def test_the_least_recently_used_prefix_goes_first(tiny_folder):
    model = with_pages(tiny_folder, 7)

    def cached(letter):
        return model.generate(letter * 64, max_tokens=1).stats.cached_tokens

    assert [cached(letter) for letter in "abcadacb"] == [0, 0, 0, 63, 0, 63, 63, 0]
