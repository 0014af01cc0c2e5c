"""One seed, one text: whatever is guessed, batched, cached or threaded."""

import random
import threading
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks
from support.scenarios import INTERRUPTED_SCENARIOS, SCENARIOS, run_scenario
from support.tiny import SMOLLM2, random_model, save_model, user

import forerun
from forerun._models.blocks.attention import AttentionConfig


@pytest.fixture(scope="module")
def smaller_folder(tmp_path_factory):
    """The tiny model without its second layer, so it is right some of the time."""
    model = random_model()
    model.model.layers, model.config.num_hidden_layers = model.model.layers[:1], 1
    return save_model(tmp_path_factory.mktemp("smaller"), model)


@settings(max_examples=300)
@given(scenario=SCENARIOS, quant=st.sampled_from(["q8", "none"]), threads=st.integers(1, 3))
def test_tokens_and_logprobs_are_those_of_plain_decoding(
    tiny_folder, smaller_folder, scenario, quant, threads
):
    pairs = run_scenario(
        scenario, tiny_folder, smaller_folder, {"quant": quant}, {"threads": threads}
    )
    for got, expected in pairs:
        assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)
        assert (got.text, got.finish_reason) == (expected.text, expected.finish_reason)


@pytest.mark.parametrize(
    ("name", "draft"),
    [
        ("gpt_oss", "granitemoe"),
        ("qwen3_5_moe", "qwen3_5_moe"),
        ("lfm2_moe", "lfm2_moe"),
        ("gemma4-e2b", "gemma4-a4b"),
        ("qwen4_exp", "qwen3_5"),
    ],
)
@settings(max_examples=20)
@given(
    scenario=INTERRUPTED_SCENARIOS, quant=st.sampled_from(["q8", "none"]), threads=st.integers(1, 3)
)
def test_the_same_with_experts_and_recurrent_states(
    block_folders, name, draft, scenario, quant, threads
):
    folders = block_folders(name), block_folders(draft)
    for got, expected in run_scenario(scenario, *folders, {"quant": quant}, {"threads": threads}):
        assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)
        assert (got.text, got.finish_reason) == (expected.text, expected.finish_reason)


@settings(max_examples=15)
@given(scenario=INTERRUPTED_SCENARIOS)
def test_the_same_with_a_sliding_window_beside_a_state(block_folders, scenario):
    """An LFM2 file may have both, although no config can say so."""
    folder = block_folders("lfm2")
    with mock.patch.object(AttentionConfig, "window_for", lambda self, context: 37):
        for got, expected in run_scenario(scenario, folder, folder, {}, {"threads": 2}):
            assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "qwen4_exp"])
def test_a_hybrid_that_drafts_for_itself_is_never_wrong(block_folders, name):
    with forerun.load(block_folders(name), draft_model=block_folders(name)) as model:
        asked = {"seed": 1, "max_tokens": 200, "ignore_eos": True, "speculate": "draft"}
        stats = model.generate(list(range(5, 90)), **asked).stats
    assert stats.accepted_tokens == stats.drafted_tokens > 50


@pytest.mark.parametrize(("right", "passes", "accepted"), [(1.0, 5, 25), (0.0, 30, 0)])
def test_guesses_are_counted_truly(tiny, right, passes, accepted):
    settings = {"seed": 1, "max_tokens": 31, "ignore_eos": True, "frequency_penalty": 0.5}
    plain = tiny.generate([5, 6], speculate="off", **settings)
    use_drafter(tiny, lambda *_: ScriptedDrafter([5, 6, *plain.tokens], right, depth=5, tree=False))
    chunks = list(tiny.stream([5, 6], **settings))
    stats = chunks[-1].stats
    assert [token for chunk in chunks for token in chunk.tokens] == plain.tokens
    assert (stats.decode_passes, stats.accepted_tokens) == (passes, accepted)
    assert stats.drafted_tokens == (25 if right else 25 * 5 + 4 + 3 + 2 + 1)
    assert sum(flag for chunk in chunks for flag in chunk.guessed) == accepted


def test_an_ending_inside_an_accepted_draft(tiny):
    plain = tiny.generate([5, 6], seed=2, max_tokens=40, ignore_eos=True, speculate="off")
    stop = next(character for character in plain.text[8:] if character.isalpha())
    expected = tiny.generate([5, 6], seed=2, stop=stop, speculate="off")
    use_drafter(tiny, lambda *_: ScriptedDrafter([5, 6, *plain.tokens], 1.0, depth=39, tree=False))
    result = tiny.generate([5, 6], seed=2, stop=stop)
    assert (result.tokens, result.text) == (expected.tokens, expected.text)
    assert (result.stats.decode_passes, result.stats.accepted_tokens) == (1, len(result.tokens) - 1)


def test_callers_on_many_threads(tiny):
    def answer(seed):
        prompt = random.Random(seed).choices(range(3, 259), k=1 + 20 * seed)
        return tiny.generate(
            prompt, seed=seed, max_tokens=60, logprobs=1, presence_penalty=1
        ).logprobs

    together = {}
    threads = [
        threading.Thread(target=lambda s=s: together.update({s: answer(s)})) for s in range(12)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert together == {seed: answer(seed) for seed in range(12)}
    assert_idle_without_leaks(tiny)


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"seed": 5, "repetition_penalty": 1.05}], ids=str
)
def test_every_drafter_on_a_real_model(smollm2, sampling):
    chat = user("Repeat this twice: the quick brown fox jumps over the lazy dog near the old mill.")
    settings = {"max_tokens": 40, "logprobs": 2, **sampling}
    plain = smollm2.generate(chat, speculate="off", **settings)
    with forerun.load(SMOLLM2, draft_model=SMOLLM2, threads=3) as model:
        for mode in ("ngram", "lookahead", "draft", "auto"):
            result = model.generate(chat, speculate=mode, **settings)
            assert result.logprobs == plain.logprobs
            assert result.stats.accepted_tokens > 0
            if mode == "draft":  # the same model with the same noise and penalties is never wrong
                assert result.stats.accepted_tokens >= result.stats.drafted_tokens - 15 * (
                    result.finish_reason == "stop"
                )
        assert_idle_without_leaks(model)
