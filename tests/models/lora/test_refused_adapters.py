"""What an adapter may have that is not implemented, or does not fit. None of it is ignored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapters import save_adapter
from support.families import family_model
from support.tiny import edit_json, random_model, save_model

import forerun
from forerun import ModelError, SettingError

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
LAYER = "base_model.model.model.layers.0."
A, B = (f"{LAYER}self_attn.q_proj.lora_{letter}.weight" for letter in "AB")


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tiny_reference):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(folder, tiny_reference, target_modules=["q_proj", "embed_tokens"])
    return folder


@pytest.fixture
def folder(tmp_path, saved):
    return shutil.copytree(saved, tmp_path / "adapter")


def assert_refused(base, adapter, words):
    with pytest.raises(ModelError, match=words):
        forerun.load(base, lora=adapter)


@pytest.mark.parametrize(
    ("family", "config", "words"),
    [
        ("llama", {"use_dora": True}, r"DoRA \(use_dora\).*merge it"),
        ("llama", {"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ("llama", {"trainable_token_indices": [4]}, "trainable tokens"),
        ("llama", {"bias": "lora_only"}, "trained biases"),
        ("llama", {"lora_bias": True}, "trained biases"),
        ("llama", {"init_lora_weights": "pissa"}, "'pissa'.*path_initial_model"),
        ("llama", {"init_lora_weights": "olora"}, "'olora'"),
        ("qwen3_moe", {"target_parameters": ["experts.down_proj"]}, "on experts"),
        ("gpt2", {"target_modules": ["wpe"]}, "no linear layer.*wpe"),
    ],
)
def test_pefts_variants(tmp_path, block_folders, family, config, words):
    save_adapter(tmp_path, family_model(family), **config)
    assert_refused(block_folders(family), tmp_path, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": None}, "peft_type .* is missing"),
        ({"use_tomorrows": True}, r"unknown variant of LoRA \(use_tomorrows\)"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "replicated layers"),
        ({"init_lora_weights": []}, "init_lora_weights"),
        ({"r": 4}, "has rank 5, but adapter_config.json calls for 4"),
        ({"r": "5"}, "r in .* must be a whole number"),
        ({"lora_alpha": float("nan")}, "lora_alpha in .* must be a positive number"),
        ({"rank_pattern": {"q_proj(": 5}}, "rank_pattern in .* regular expressions"),
        ({"alpha_pattern": {"q_proj": "big"}}, "alpha_pattern.q_proj in"),
        ({"alpha_pattern": {"q_proj": None}}, "alpha_pattern.q_proj in"),
        ({"alpha_pattern": ["q_proj"]}, "alpha_pattern in .* an object"),
    ],
)
def test_bad_configs(tiny_folder, folder, changes, words):
    edit_json(folder / CONFIG, **changes)
    assert_refused(tiny_folder, folder, words)


def test_a_key_from_another_tool_gets_a_note(tiny_folder, folder):
    edit_json(folder / CONFIG, lorap_lr_ratio=16.0, lora_dtype=None)
    with forerun.load(tiny_folder, lora=folder) as model:
        (note,) = model.info.notes
    assert note.endswith("not known, and not used: 'lorap_lr_ratio'")


def pair(module):
    return {
        f"{module}.lora_A.weight": torch.ones(5, 72),
        f"{module}.lora_B.weight": torch.ones(9, 5),
    }


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({B: None}, "no lora_b for model.layers.0.self_attn.q_proj"),
        ({A: torch.ones(4, 72)}, r"has shape \[4, 72\], but the model calls for \[5, 72\]"),
        ({A: torch.ones(5, 72, dtype=torch.float64)}, "type safetensors F64.*save it in float32"),
        ({A: torch.ones(5, 72, 1)}, "no matrices"),
        ({A: torch.ones(0, 72)}, "is empty"),
        ({B: torch.full((72, 5), torch.nan)}, "lora_B.weight .* NaN"),
        ({B: torch.full((72, 5), 1e6)}, "lora_B.weight .* huge"),
        ({A.removeprefix("base_model.model."): torch.ones(5, 72)}, "under two names"),
        ({f"{LAYER}input_layernorm.weight": torch.ones(72)}, "fully trained tensor.*layernorm"),
        ({f"{LAYER}self_attn.q_proj.lora_magnitude_vector": torch.ones(72)}, "magnitude_vector"),
        (pair(f"{LAYER}mlp.experts.3.up_proj"), "an adapter on experts"),
        (pair("base_model.model.model.layers.2.mlp.up_proj"), "does not fit.*layers.2.mlp"),
        ({"base_model.model.lm_head.weight": torch.ones(261, 72)}, "vocabulary of 261 tokens"),
    ],
)
def test_bad_tensors(tiny_folder, folder, changes, words):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / WEIGHTS)
    assert_refused(tiny_folder, folder, words)


def test_the_saved_copy_of_the_embedding_has_to_be_the_models(tmp_path, tiny_reference, folder):
    base = save_model(tmp_path / "base", tiny_reference)
    forerun.load(base, lora=folder).close()
    other = random_model()
    other.model.embed_tokens.weight.data[200] *= 1.2
    assert_refused(save_model(base, other), folder, "differs from the model's own at token 200")


def test_an_adapter_for_another_model(block_folders, folder):
    edit_json(folder / CONFIG, base_model_name_or_path="maker/model")
    assert_refused(block_folders("qwen3"), folder, "does not fit this qwen3 model.*'maker/model'")
    assert_refused(block_folders("gpt2"), folder, "does not fit this gpt2 model")


def test_missing_damaged_and_pickled_files(tiny_folder, folder):
    data = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(data[:-9])
    assert_refused(tiny_folder, folder, WEIGHTS)
    save_file({}, folder / WEIGHTS)
    assert_refused(tiny_folder, folder, "changes none of the model's matrices")
    (folder / WEIGHTS).unlink()
    assert_refused(tiny_folder, folder, f"{WEIGHTS} is missing")
    (folder / "adapter_model.bin").write_bytes(b"\x80\x04")
    assert_refused(tiny_folder, folder, "pickled weights.*safe_serialization=True")
    (folder / CONFIG).write_text(json.dumps([]))
    assert_refused(tiny_folder, folder, CONFIG)


def test_the_other_backends_refuse(tiny_folder, saved):
    with pytest.raises(SettingError, match="lora runs only on the native backend"):
        forerun.load(tiny_folder, lora=saved, backend="torch")
    program = Path(__file__).parents[2] / "compatibility/data/exports/plain.onnx"
    with pytest.raises(SettingError, match="lora runs only on the native backend"):
        forerun.load(program, lora=saved)
