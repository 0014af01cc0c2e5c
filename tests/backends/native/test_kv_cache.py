"""kv_cache="q8". tests/native/q8_cache.cpp has its kernels alone."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import forerun_command
from support.engine import loop_of
from support.families import family_model
from support.heads import head_answers, save_with_assistant, save_with_mtp
from support.oracle import PROSE, mean_kl, reference_logits, row_kls
from support.scenarios import INTERRUPTED_SCENARIOS, run_scenario
from support.tiny import SMOLLM2, save_model

import forerun

IDS = np.random.default_rng(0).integers(0, 259, 300).tolist()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("llama", {"head_dim": 80}),
        ("gemma2", {}),  # windows and soft caps
        ("gpt_oss", {}),  # sinks
        ("gemma4-e2b", {}),  # borrowed keys and values, and two sizes of head
        ("qwen4_exp", {}),  # sparse attention
    ],
    ids=str,
)
def test_each_kind_of_attention_against_transformers(tmp_path, name, config):
    """Large random weights magnify rounding, and a few rows tip to another expert or block."""
    reference = family_model(name, **config)
    expected = reference_logits(reference, IDS)
    with forerun.load(save_model(tmp_path, reference), quant="none", kv_cache="q8") as model:
        kls = row_kls(expected, model.logits(IDS))
    assert 0 < np.median(kls) < mean_kl(expected, expected[::-1]) / 200


@pytest.mark.slow
def test_a_real_model_against_transformers(smollm2_reference):
    with forerun.load(SMOLLM2, quant="none", kv_cache="q8") as model:
        ids = model.tokenizer.encode(PROSE)
        assert mean_kl(reference_logits(smollm2_reference, ids), model.logits(ids)) < 0.003


def assert_one_text(scenario, folder, draft_folder, threads):
    pairs = run_scenario(scenario, folder, draft_folder, {"kv_cache": "q8"}, {"threads": threads})
    for got, expected in pairs:
        assert (got.tokens, got.logprobs) == (expected.tokens, expected.logprobs)


@settings(max_examples=20)
@given(scenario=INTERRUPTED_SCENARIOS, threads=st.integers(1, 3))
def test_one_seed_one_text(tiny_folder, scenario, threads):
    assert_one_text(scenario, tiny_folder, tiny_folder, threads)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "gemma4-e2b", "qwen4_exp"])
@settings(max_examples=20)
@given(scenario=INTERRUPTED_SCENARIOS, threads=st.integers(1, 3))
def test_one_seed_one_text_with_each_kind_of_attention(block_folders, name, scenario, threads):
    assert_one_text(scenario, block_folders(name), block_folders(name), threads)


def test_a_draft_model_has_the_same_format(tiny_folder):
    """Or it would now and then differ from the model that it is a copy of."""
    with forerun.load(tiny_folder, draft_model=tiny_folder, kv_cache="q8") as model:
        asked = {"seed": 1, "max_tokens": 300, "ignore_eos": True, "speculate": "draft"}
        stats = model.generate(IDS[:50], **asked).stats
        assert loop_of(model)._speculator.draft_model.backend.capabilities.kv_cache == "q8"
    assert stats.accepted_tokens == stats.drafted_tokens > 50


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "save"), [("qwen3_5", save_with_mtp), ("gemma4-12b", save_with_assistant)]
)
def test_a_draft_head_guesses_nearly_as_in_transformers(tmp_path, name, save):
    """One has a cache of its own, and the other reads the model's."""
    reference = save(tmp_path / name, name)
    with forerun.load(tmp_path / name, quant="none", kv_cache="q8") as model:
        answers = head_answers(model, [IDS[:29]], 8)[:20]
    same = [reference.logits(*row).argmax() == best[0][0] for *row, best in answers]
    assert np.mean(same) >= 0.8


def test_a_budget_holds_nearly_twice_the_tokens(tmp_path):
    folder = save_model(tmp_path, family_model("llama", head_dim=64, num_hidden_layers=1))
    budget = 8 * 32 * 3 * 2 * 64 * 2  # eight pages of two heads and a spare, in 16 bits
    with forerun.load(folder, cache_bytes=budget) as model:
        assert model.info.kv_cache == "f16"
        assert "holds only 256 tokens" in model.info.notes[0]
    with forerun.load(folder, cache_bytes=budget, kv_cache="q8") as model:
        assert model.info.kv_cache == "q8"
        assert len(model.generate(IDS, max_tokens=180, ignore_eos=True).tokens) == 180
    done = forerun_command("info", folder, f"--cache-bytes={budget}", "--kv-cache=q8")
    assert "as it is used; q8" in done.stdout
    assert "holds only 480 tokens" in done.stdout
