"""Choosing among adapters, and what their requests share."""

import random
import shutil

import numpy as np
import pytest
import torch
from support.adapters import linear_names, save_adapter
from support.engine import assert_idle_without_leaks, watch_steps
from support.families import family_model
from support.heads import save_with_mtp
from support.oracle import greedy_loop
from support.tiny import edit_json

import forerun
from forerun import SettingError

IDS = random.Random(0).choices(range(60, 70), k=100)
SETTINGS = {"seed": 1, "max_tokens": 20, "ignore_eos": True, "logprobs": 2}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_reference):
    """They differ in rank and in the matrices that they touch."""
    root, everything = tmp_path_factory.mktemp("adapters"), linear_names(tiny_reference)
    save_adapter(root / "all", tiny_reference, 1, target_modules=[*everything, "embed_tokens"])
    save_adapter(root / "wide", tiny_reference, 2, r=40, target_modules=["v_proj", "up_proj"])
    save_adapter(root / "head", tiny_reference, 3, target_modules=["lm_head"])
    return {name: root / name for name in ("all", "wide", "head")}


def answer(result):
    return result.tokens, result.logprobs


@pytest.fixture(scope="module", params=["none", "q8"])
def alone(request, tiny_folder, adapters):
    """The quant, and each answer from a model that has loaded only that adapter."""
    answers = {}
    for name in None, *adapters:
        options = {"quant": request.param, "threads": 1, "lora": adapters.get(name)}
        with forerun.load(tiny_folder, **options) as model:
            answers[name] = answer(model.generate(IDS, speculate="off", **SETTINGS))
    assert len({logprobs[0].logprob for _, logprobs in answers.values()}) == 4
    return request.param, answers


@pytest.mark.parametrize(
    ("threads", "chunk", "speculate"), [(2, 512, "lookahead"), (3, 7, "ngram"), (1, 90, "draft")]
)
def test_requests_for_different_adapters_share_a_pass_and_keep_their_bits(
    tiny_folder, adapters, alone, threads, chunk, speculate
):
    (quant, answers), names = alone, ["wide", None, "all", "all", "head", None, "wide"]
    options = {"threads": threads, "prefill_chunk": chunk, "draft_model": tiny_folder}
    with forerun.load(tiny_folder, quant=quant, lora=adapters, **options) as model:
        steps = watch_steps(model)
        requests = [forerun.Request(IDS, lora=n, speculate=speculate, **SETTINGS) for n in names]
        for _ in range(2):  # the second time from the prefix cache
            results = model.generate_batch(requests)
            assert list(map(answer, results)) == [answers[name] for name in names]
        assert any(len({span.adapter for span in spans}) == 4 for spans in steps)
        assert_idle_without_leaks(model)


def test_cached_work_is_found_only_under_the_same_adapter(tiny_folder, adapters):
    with forerun.load(tiny_folder, lora=adapters) as model:
        names = [None, "all", "wide"] * 2
        cached = [model.generate(IDS, lora=name, **SETTINGS).stats.cached_tokens for name in names]
    assert cached[:3] == [0, 0, 0] and min(cached[3:]) >= 96


def test_pages_on_disk_belong_to_one_version_of_an_adapter(
    tmp_path, monkeypatch, tiny_folder, tiny_reference, adapters
):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    folder = shutil.copytree(adapters["all"], tmp_path / "adapter")

    def cached(lora, name=None):
        with forerun.load(tiny_folder, lora=lora, disk_cache_bytes=1 << 30) as model:
            result = model.generate(IDS, lora=name, **SETTINGS)
        with forerun.load(tiny_folder, lora=lora, prefix_cache=False) as model:
            assert answer(result) == answer(model.generate(IDS, lora=name, **SETTINGS))
        return result.stats.cached_tokens >= 96 or result.stats.cached_tokens

    assert (cached(None), cached(folder)) == (0, 0)
    assert cached({"other": adapters["wide"], "again": folder}, "again") is True
    assert cached({"unused": folder}) is True
    edit_json(folder / "adapter_config.json", lora_alpha=8)
    assert cached(folder) == 0
    save_adapter(folder, tiny_reference, 9, lora_alpha=8)
    assert (cached(folder), cached(folder)) == (0, True)


def test_scores_and_greedy_text_follow_the_adapter(tmp_path, tiny_folder, tiny_reference):
    adapted = save_adapter(tmp_path, tiny_reference)
    with forerun.load(tiny_folder, quant="none", lora={"it": tmp_path}) as model:
        result = model.generate(IDS, lora="it", temperature=0, max_tokens=8, ignore_eos=True)
        assert result.tokens == greedy_loop(adapted, IDS, 8)
        scores = model.score(IDS, result.tokens, lora="it")
    with torch.no_grad():
        logprobs = adapted(torch.tensor([IDS + result.tokens])).logits[0, -9:-1].log_softmax(-1)
    expected = logprobs[range(8), result.tokens]
    np.testing.assert_allclose([each.logprob for each in scores], expected, atol=0.02)


def test_a_draft_head_still_only_guesses(tmp_path):
    save_with_mtp(tmp_path / "base", "qwen3_5")
    base = family_model("qwen3_5")
    save_adapter(tmp_path / "it", base, target_modules=[*linear_names(base), "embed_tokens"])
    with forerun.load(tmp_path / "base", lora=tmp_path / "it", prefix_cache=False) as model:
        guessing = model.generate(IDS, speculate="head", **SETTINGS)
        assert guessing.stats.drafted_tokens
        assert answer(guessing) == answer(model.generate(IDS, speculate="off", **SETTINGS))


def test_info_shows_the_adapters_and_an_unknown_name_gets_the_known_ones(tiny_folder, adapters):
    named = {name: str(folder) for name, folder in adapters.items()}
    for lora, remedy in (
        (named, "choose one of 'all', 'wide', 'head'"),
        (named["all"], "applies to every request"),
        (None, r"load the model with lora=\{name: source\}"),
    ):
        with forerun.load(tiny_folder, lora=lora) as model:
            assert model.info.lora == lora
            with pytest.raises(SettingError, match=f"lora is 'sql'.*{remedy}"):
                model.generate(IDS, lora="sql")
            with pytest.raises(SettingError, match=remedy):
                model.logits(IDS, lora="sql")
