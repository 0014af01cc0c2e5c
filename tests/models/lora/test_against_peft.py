"""Adapters from PEFT's folders, against peft."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import linear_names, save_adapter
from support.families import family_model
from support.multimodal import MULTIMODAL, multimodal_model
from support.oracle import PROSE, assert_mostly_close, mean_kl, reference_logits
from support.tiny import SMOLLM2, save_model

import forerun

IDS = random.Random(0).choices(range(3, 259), k=70)


def logits_of(source, ids=IDS, quant="none", **options):
    with forerun.load(source, quant=quant, **options) as model:
        return model.logits(ids)


def assert_like_peft(folder, base, adapter, adapted, **options):
    expected = reference_logits(adapted, IDS)
    assert mean_kl(expected, reference_logits(base, IDS)) > 0.02
    assert_mostly_close(expected, logits_of(folder, lora=adapter, **options))


DENSE = "llama", "gemma3", "phi3", "granite", "granite4", "gpt2", "gemma4-e2b"


@pytest.mark.parametrize(
    "family", [*DENSE, "qwen3_5", "qwen3_5_moe", "lfm2", "gemma4-a4b", "qwen4_exp"]
)
def test_every_linear_layer(tmp_path, block_folders, family):
    base = family_model(family)
    adapted = save_adapter(tmp_path, base)
    assert_like_peft(block_folders(family), base, tmp_path, adapted)


PATTERNS = {
    "rank_pattern": {"v_proj": 33, "^model.layers.1.mlp.down_proj": 1, "proj": 2},
    "alpha_pattern": {r"layers\.0\.mlp\..*": 20, "q_proj": 2.5},
}
ENDS = {"target_modules": ["embed_tokens", "lm_head"]}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", PATTERNS),
        ("llama", PATTERNS | {"use_rslora": True, "std": 0.05}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {"dtype": torch.bfloat16, "init_lora_weights": "gaussian", "lora_dropout": 0.5}),
        ("llama", ENDS),
        ("llama-linear", ENDS),  # its head is tied
        ("llama-linear", {"target_modules": ["lm_head"]}),
        ("llama-linear", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gemma3", {"target_modules": ["embed_tokens"], "r": 150, "lora_alpha": 150}),
        ("granite", ENDS | {"std": 0.2}),
    ],
)
def test_pefts_settings(tmp_path, block_folders, family, config):
    base = family_model(family)
    adapted = save_adapter(tmp_path, base, **config)
    assert_like_peft(block_folders(family), base, tmp_path, adapted)


@pytest.mark.parametrize("case", [MULTIMODAL[3], MULTIMODAL[5]], ids=lambda case: case[0])
def test_a_multimodal_checkpoint_with_an_untrained_tower(tmp_path, case):
    base = multimodal_model(*case)
    folder, adapter = save_model(tmp_path / "base", base), tmp_path / "adapter"
    adapted = save_adapter(adapter, base)
    with pytest.raises(forerun.ModelError, match="an adapter on the vision tower"):
        forerun.load(folder, lora=adapter, mmproj=False)

    tensors = load_file(file := adapter / "adapter_model.safetensors")
    for name, tensor in tensors.items():
        if "language_model" not in name and "lora_B" in name:
            tensor.zero_()
    save_file(tensors, file)
    assert_like_peft(folder, base, adapter, adapted, mmproj=False)
    # As transformers 4 named them.
    older = {
        k.replace("model.language_model", "language_model.model"): v for k, v in tensors.items()
    }
    save_file(older, file)
    assert_like_peft(folder, base, adapter, adapted, mmproj=False)


def test_a_real_model_in_float_and_quantised(tmp_path, smollm2, smollm2_reference):
    ids = smollm2.tokenizer.encode(PROSE)[:64]
    targets = sorted({name.rpartition(".")[2] for name in linear_names(smollm2_reference)})
    config = {"r": 16, "lora_alpha": 32, "std": 0.05, "target_modules": targets}
    expected = reference_logits(save_adapter(tmp_path, smollm2_reference, **config), ids)
    plain = smollm2.logits(ids)
    assert mean_kl(expected, plain) > 0.1
    assert mean_kl(expected, logits_of(SMOLLM2, ids, lora=tmp_path)) < 2e-5

    with forerun.load(SMOLLM2, lora={"tuned": tmp_path}) as model:
        rounding = mean_kl(reference_logits(smollm2_reference, ids), plain)
        assert mean_kl(expected, model.logits(ids, lora="tuned")) < 2 * rounding
        np.testing.assert_array_equal(model.logits(ids), plain)
        # In each layer, A has 34 bytes for 32 weights and B has two for each.
        inputs, outputs = 6 * 576 + 1536, 3 * 576 + 2 * 192 + 2 * 1536
        extra = 30 * 16 * (inputs * 34 // 32 + outputs * 2)
        assert model.info.weight_bytes == smollm2.info.weight_bytes + extra
