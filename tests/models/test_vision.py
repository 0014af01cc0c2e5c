"""Each family's picture encoder, from a chat to logits, against transformers."""

import functools
import json

import pytest
from support.oracle import mean_kl, row_kls
from support.tiny import edit_json
from support.vision import (
    VISION_CASES,
    encoded,
    expected_logits,
    expected_rows,
    picture,
    prepared,
    relative_error,
    save_vision_model,
    scored_logits,
    user_with,
)

import forerun
from forerun._api.model import runtime_of

CHAT = user_with("Is", picture(90, 41), "like", picture(23, 37, seed=1), "or is it not?")
ANSWER = list(range(40, 52))
# The most KL divergence. Keys have 16 bits, and the random layers of two models magnify that.
CLOSE = dict.fromkeys(VISION_CASES, 2e-5) | {"gemma3": 2e-4, "gemma4-a4b": 5e-4}
ONE_OF_EACH = ["idefics3", "gemma3", "qwen3_vl", "gemma4-e2b", "gemma4-12b"]
SIZES = [(1, 1), (2, 3), (150, 1), (1, 199), (400, 7), (26, 26), (27, 53), (64, 48), (333, 500)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_vision_model(folder, name)

    return save


def kl_from(reference, folder, name, model, chat, **settings):
    ids, expected = expected_logits(reference, folder, name, chat, ANSWER, **settings)
    assert model.generate(chat, max_tokens=1).stats.prompt_tokens == len(ids)
    return row_kls(expected[:-1], scored_logits(model, chat, ANSWER)).max()


@pytest.mark.parametrize("name", VISION_CASES)
def test_two_pictures_among_text(saved, name):
    folder, reference = saved(name)
    with forerun.load(folder, quant="none", prefill_chunk=16) as model:
        assert "vision" in model.info.capabilities
        result = model.generate(CHAT, temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
        scored = scored_logits(model, CHAT, result.tokens)
        prompt = runtime_of(model).ids_and_pictures(CHAT)[0]
    ids, expected = expected_logits(reference, folder, name, CHAT, result.tokens)
    row_token = reference.config.image_token_id  # which some families' rows do not keep
    assert [ours if id != row_token else id for ours, id in zip(prompt, ids, strict=True)] == ids
    assert row_kls(expected[:-1], scored).max() < CLOSE[name]
    assert result.tokens == expected[:-1].argmax(-1).tolist()
    decoded = [each.logprob for each in result.logprobs]
    assert decoded == pytest.approx(scored[range(8), result.tokens], abs=1e-6)
    other = user_with("Is", picture(90, 41, 2), "like", picture(23, 37, 3), "or is it not?")
    blind = expected_logits(reference, folder, name, other, result.tokens)[1]
    assert mean_kl(expected, blind) > 100 * CLOSE[name]  # so the pictures matter


@pytest.mark.parametrize("name", VISION_CASES)
def test_a_pictures_rows(saved, name):
    (folder, reference), image = saved(name), picture(90, 41)
    expected, rows = (
        expected_rows(reference, folder, name, image),
        encoded(folder, image, quant="none"),
    )
    assert relative_error(expected, rows) < 5e-4
    assert (rows == encoded(folder, image, quant="none", threads=2)).all()
    assert relative_error(expected, encoded(folder, image, quant="q8")) < 0.04


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_thin_and_tiny_pictures(saved, name):
    folder, reference = saved(name)
    with forerun.load(folder, quant="none") as model:
        vision = runtime_of(model).vocabulary.vision
        for size in SIZES:
            rows = vision.layout(*size).text.count(vision.markers.row)
            (text,) = prepared(folder, name, [picture(*size)])[1]
            assert vision.layout(*size).text == text or rows == 50 < text.count(vision.markers.row)
        chat = user_with(picture(2, 2), picture(150, 4), picture(5, 140))
        assert kl_from(reference, folder, name, model, chat) < CLOSE[name]
        # transformers refuses some of these, and gives others more rows than its own limit.
        for size in (9000, 1), (1, 9000):
            assert 0 < vision.layout(*size).text.count(vision.markers.row) <= 70
            assert len(model.generate(user_with(picture(*size)), max_tokens=1).tokens) == 1


@pytest.mark.parametrize(
    ("name", "tokens", "same_as"),
    [
        ("idefics3", 11, {"size": {"longest_edge": 26}}),
        ("idefics3", 12, {}),  # two tiles and the whole
        ("qwen3_vl", 12, {"size": {"shortest_edge": 512, "longest_edge": 12 * 64}}),
        ("qwen3_vl", 5000, {}),
        ("gemma4-e2b", 279, {"max_soft_tokens": 140}),
        ("gemma3", 49, {}),
    ],
)
def test_image_max_tokens_scales_as_the_processor_would(saved, name, tokens, same_as):
    folder, reference = saved(name)
    with forerun.load(folder, quant="none", image_max_tokens=tokens) as model:
        chat = user_with(picture(90, 41), "?")
        assert kl_from(reference, folder, name, model, chat, **same_as) < CLOSE[name]


@pytest.mark.parametrize(("name", "least"), [("idefics3", 4), ("gemma3", 49), ("gemma4-12b", 70)])
def test_fewer_tokens_than_a_family_can_give_are_refused(saved, name, least):
    with pytest.raises(forerun.SettingError, match=f"image_max_tokens .* at least {least} tokens"):
        forerun.load(saved(name)[0], image_max_tokens=least - 1)


def test_a_picture_has_at_most_2048_rows_unless_more_are_asked_for(tmp_path):
    save_vision_model(tmp_path, "qwen3_vl", size={"shortest_edge": 512, "longest_edge": 1 << 24})
    for asked, expected in (None, 45 * 45), (5000, 70 * 70), (1, 1):
        with forerun.load(tmp_path, image_max_tokens=asked) as model:
            lines, columns = runtime_of(model).vocabulary.vision.layout(3000, 3000).grid
            assert lines * columns == expected


@pytest.mark.parametrize(
    ("name", "vision", "settings"),
    [
        ("idefics3", {}, {"do_image_splitting": False, "resample": 0}),
        ("idefics3", {}, {"size": {"longest_edge": 91}, "do_normalize": False}),
        ("gemma3", {"layer_norm_eps": 0.1}, {"rescale_factor": 0.002, "image_mean": 0.1}),
        ("qwen3_vl", {"deepstack_visual_indexes": [2, 0, 1]}, {"min_pixels": 2000}),
        ("qwen3_5", {"hidden_size": 144, "num_heads": 2}, {}),  # heads of 72, as published
        ("qwen3_5", {"spatial_merge_size": 3}, {"merge_size": 3, "resample": 2}),
        (
            "gemma4-a4b",
            {"num_key_value_heads": 2, "head_dim": 24, "pooling_kernel_size": 2},
            {"pooling_kernel_size": 2, "do_normalize": True, "image_std": [0.9, 0.8, 0.7]},
        ),
    ],
)
def test_the_models_own_settings(tmp_path, name, vision, settings):
    reference = save_vision_model(tmp_path, name, vision=vision, **settings)
    with forerun.load(tmp_path, quant="none") as model:
        assert kl_from(reference, tmp_path, name, model, CHAT) < CLOSE[name]


def test_gemma4_12b_sees_ahead_unless_its_config_says_otherwise(tmp_path):
    reference = save_vision_model(tmp_path, name := "gemma4-12b")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["use_bidirectional_attention"]
    edit_json(tmp_path / "config.json", text_config=text)
    with forerun.load(tmp_path, quant="none") as model:
        assert kl_from(reference, tmp_path, name, model, CHAT) < CLOSE[name]
