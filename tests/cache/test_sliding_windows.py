"""Sliding-window layers free their old pages, and chats still reuse their prefixes."""

import random

import numpy as np
import pytest
from support.engine import assert_idle_without_leaks, loop_of, watch_steps
from support.families import family_model
from support.tiny import save_model
from support.torch_devices import GPUS, load_torch

import forerun

KV_BYTES = 2 * 2 * 32 * 2  # for a token in a layer: keys and values, heads, head_dim, 16 bits
FIXED = {"seed": 3, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def gemma(folder, window):
    sizes = {"num_hidden_layers": 6, "sliding_window": window, "max_position_embeddings": 8192}
    return save_model(folder, family_model("gemma3", **sizes))


def without_windows(tokens):
    """What the cache would take if all six layers kept every token."""
    return 6 * tokens * KV_BYTES


def words(length, seed):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def said(role, text):
    return {"role": role, "content": text}


def long_chat(tokens, last):
    """A token is a character, and each message has about ten more around it."""
    chat = [said("system", "Be brief.")]
    for turn in range(4):
        length = (tokens - last - 150) // 8
        chat += [said("user", words(length, turn)), said("assistant", words(length, -1 - turn))]
    return [*chat, said("user", words(last, 9))]


def assert_reuses(model, plain, chat, unshared):
    """The answer is that of a model without a prefix cache, and at most `unshared` were read."""
    result, expected = model.generate(chat, **FIXED), plain.generate(chat, **FIXED)
    assert result.tokens == expected.tokens
    if model.info.reproducible:
        assert result.logprobs == expected.logprobs
    assert result.stats.prompt_tokens - result.stats.cached_tokens <= unshared
    return result


def talk(model, plain, chat):
    """A retry, an edit of the last message, and a follow-up turn."""
    assert_reuses(model, plain, chat, unshared=10**6)
    assert_reuses(model, plain, chat, unshared=1)
    edited = [*chat[:-1], said("user", "Something else.")]
    assert_reuses(model, plain, edited, unshared=len("Something else.") + 13)
    following = [*edited, said("assistant", "Yes."), said("user", "And?")]
    assert_reuses(model, plain, following, unshared=len("Yes.And?") + 22)


@pytest.mark.parametrize(("window", "last"), [(256, 40), (512, 400)])
def test_at_ten_times_the_window_the_cache_takes_about_a_third(tmp_path, window, last):
    folder, tokens = gemma(tmp_path, window), 10 * window
    with forerun.load(folder) as model, forerun.load(folder, prefix_cache=False) as plain:
        model.generate(chat := long_chat(tokens, last), **FIXED)
        assert 0.98 * tokens < len(model.tokenizer.encode_chat(chat)) < tokens
        assert loop_of(model).cache.pool.resident_bytes <= 0.35 * without_windows(tokens)
        talk(model, plain, chat)
        assert_idle_without_leaks(model)


@pytest.mark.parametrize("backend", ["native", "cpu", "replayed", *GPUS])
@pytest.mark.parametrize("window", [128, 200])
def test_a_budget_of_a_third_holds_the_chat_and_its_checkpoints(tmp_path, window, backend):
    folder, tokens = gemma(tmp_path, window), 10 * window
    budget = int(0.35 * without_windows(tokens)) * (1 if backend == "native" else 2)

    def load(**options):
        if backend == "native":
            return forerun.load(folder, context=tokens, **options)
        return load_torch(folder, backend, context=tokens, **options)

    with load(cache_bytes=budget) as model, load(prefix_cache=False) as plain:
        assert model.info.cache_bytes <= budget
        assert not any("cache_bytes" in note for note in model.info.notes)
        talk(model, plain, long_chat(tokens - 30, 24))
        assert_idle_without_leaks(model)


@pytest.mark.parametrize("budget", [None, int(0.35 * without_windows(5120))])
def test_a_last_message_longer_than_the_window_can_be_edited(tmp_path, budget):
    folder = gemma(tmp_path, 512)
    model, plain = (
        forerun.load(folder, cache_bytes=budget),
        forerun.load(folder, prefix_cache=False),
    )
    with model, plain:
        talk(model, plain, long_chat(4800, 1024))


def test_the_previous_turn_can_still_be_retried(tmp_path):
    """After undoing a turn, or after a client has asked for the chat's title."""
    folder, chat = gemma(tmp_path, 64), long_chat(1500, 200)
    with forerun.load(folder) as model, forerun.load(folder, prefix_cache=False) as plain:
        model.generate(chat, max_tokens=1)
        later = [*chat, said("assistant", words(300, 1)), said("user", words(300, 2))]
        for _ in range(2):
            model.generate(later, max_tokens=1)
        assert_reuses(model, plain, chat, unshared=1)


def test_a_final_tool_result_can_be_replaced(tmp_path):
    folder, call = gemma(tmp_path, 64), {"function": {"name": "look", "arguments": "{}"}}
    chat = [*long_chat(800, 30), said("assistant", words(300, 0)) | {"tool_calls": [call]}]
    with forerun.load(folder) as model, forerun.load(folder, prefix_cache=False) as plain:
        model.generate([*chat, said("tool", words(500, 1))], max_tokens=1)
        assert_reuses(model, plain, [*chat, said("tool", "Nothing.")], unshared=100)


def test_a_raw_prompt_can_be_edited_near_its_end_or_from_its_last_addition(tmp_path):
    folder, text = gemma(tmp_path, 256), words(2560, 0)
    with forerun.load(folder) as model, forerun.load(folder, prefix_cache=False) as plain:
        model.generate(text[:-1000], max_tokens=1)
        for _ in range(2):
            model.generate(text, max_tokens=1)
        for changed in 200, 1000:
            assert_reuses(model, plain, text[:-changed] + "Other.", unshared=len("Other."))


def test_a_new_chat_reuses_the_system_text_after_many_turns(tmp_path):
    folder, system = gemma(tmp_path, 64), said("system", words(500, 0))
    with forerun.load(folder) as model, forerun.load(folder, prefix_cache=False) as plain:
        chat = [system]
        for turn in range(12):
            chat += [said("user", words(40, turn))]
            model.generate(chat, max_tokens=1)
            chat += [said("assistant", words(40, -1 - turn))]
        tokens = len(model.tokenizer.encode_chat(chat))
        assert loop_of(model).cache.pool.resident_bytes <= 0.45 * without_windows(tokens)
        assert_reuses(model, plain, [system, said("user", "Hello")], unshared=len("Hello") + 13)


def test_a_long_answer_frees_its_pages_and_can_be_retried_or_continued(tmp_path):
    folder, prompt = gemma(tmp_path, 256), list(range(3, 103))
    with forerun.load(folder, prefill_chunk=32) as model:
        first = model.generate(prompt, **FIXED | {"max_tokens": 2460})
        assert loop_of(model).cache.pool.resident_bytes <= 0.35 * without_windows(2560)
        for text in prompt, prompt + first.tokens[:-20]:
            again = model.generate(text, **FIXED)
            assert again.stats.cached_tokens == len(text) - 1
        assert model.generate(prompt, **FIXED).logprobs == first.logprobs[:12]


@pytest.mark.parametrize("shared", [100, 700])
def test_prompts_of_one_batch_share_a_beginning_longer_than_the_window(tmp_path, shared):
    with forerun.load(gemma(tmp_path, 64)) as model:
        prompts = [words(shared, 0) + str(n) + words(400, n + 1) for n in range(3)]
        results = model.generate_batch(prompts, max_tokens=1)
    assert [result.stats.cached_tokens for result in results] == [0, shared, shared]


def test_prompts_of_one_batch_may_part_at_several_places(tmp_path):
    with forerun.load(gemma(tmp_path, 64)) as model:
        prompts = [words(2000, 0)[:length] + "!" * 500 for length in (2000, 500, 1000)]
        results = model.generate_batch(prompts, max_tokens=1)
    assert [result.stats.cached_tokens for result in results] == [0, 500, 1000]


def test_the_least_budget_reads_a_long_text_in_small_chunks(tmp_path):
    folder, ids = gemma(tmp_path, 40), random.Random(0).choices(range(3, 259), k=640)
    least = 32 * KV_BYTES * (20 + 5 * 3)  # the full layer's 20 pages, and 3 for each other
    with forerun.load(folder, cache_bytes=least) as model, forerun.load(folder) as roomy:
        steps = watch_steps(model)
        np.testing.assert_array_equal(model.logits(ids), roomy.logits(ids))
        assert len(steps) <= 20
        with pytest.raises(forerun.ContextLengthError, match="the KV cache holds 640"):
            model.generate(ids)
