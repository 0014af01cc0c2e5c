"""Folders and GGUF files in the forms that they come in, and broken ones."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from support.gguf_files import write_gguf
from support.oracle import mean_kl, reference_logits
from support.tiny import byte_tokenizer, chain_model, edit_json, random_model, save_model, user

import forerun

IDS = np.random.default_rng(0).integers(0, 259, 300).tolist()
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3_ROPE |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
BLOCKY = {"hidden_size": 96, "intermediate_size": 160, "vocab_size": 260}


def assert_agrees(source, reference, **options):
    """What remains is the rounding of keys and values to 16 bits."""
    with forerun.load(source, **({"quant": "none"} | options)) as model:
        assert mean_kl(reference_logits(reference, IDS), model.logits(IDS)) < 1e-4


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


@pytest.mark.parametrize(
    "config",
    [
        {"tie_word_embeddings": True},
        {"tie_word_embeddings": False, "num_key_value_heads": 6},
        {"num_key_value_heads": 1, "head_dim": 34, "rms_norm_eps": 0.1},
        {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 1},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}},
    ],
    ids=str,
)
def test_the_llama_family(tmp_path, config):
    reference = random_model(**config)
    assert_agrees(save_model(tmp_path, reference), reference)


@pytest.mark.parametrize(("dtype", "format"), [(torch.bfloat16, "bf16"), (torch.float16, "f16")])
def test_sharded_16_bit_weights(tmp_path, dtype, format):
    reference = random_model()
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(dtype)
    save_model(tmp_path, reference, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_agrees(tmp_path, reference.float())
    assert format in forerun.load(tmp_path, quant="none").info.weight_formats


def test_the_config_layout_of_transformers_4(tmp_path):
    reference = random_model(rope_parameters=LLAMA3_ROPE | {"rope_theta": 500.0})
    save_model(tmp_path, reference)
    old = {
        "rope_parameters": None,
        "head_dim": None,
        "rope_theta": 500,
        "rope_scaling": LLAMA3_ROPE,
    }
    edit_json(tmp_path / "config.json", **old)
    assert_agrees(tmp_path, reference)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_saved_by_windows_editors(folder, tiny_reference, encoding):
    for path in folder.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_agrees(folder, tiny_reference)


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_1"])
def test_gguf(tmp_path, kind):
    reference = random_model(**BLOCKY, attention_bias=True)
    path = write_gguf(tmp_path / "model.gguf", reference, byte_tokenizer(tmp_path / "t"), kind)
    stored = gguf.GGMLQuantizationType[kind]
    for parameter in reference.parameters():
        if parameter.dim() == 2:
            rounded = gguf.dequantize(gguf.quantize(parameter.detach().numpy(), stored), stored)
            parameter.data = torch.tensor(rounded)
    assert_agrees(path, reference)
    with forerun.load(tmp_path) as model:  # a folder with one such file stands for it
        assert mean_kl(reference_logits(reference, IDS), model.logits(IDS)) < 0.1
        assert next(iter(model.info.weight_formats)) == {"Q4_0": "q4", "Q5_0": "q5"}.get(kind, "q8")
        assert model.info.notes == (["16 Q4_1 tensors are widened to q8"] if kind == "Q4_1" else [])
        assert model.tokenizer.decode(model.tokenizer.encode_chat(user("ab"))) == (
            "<|im_start|>user\nab<|im_end|>\n<|im_start|>assistant\n"
        )


@pytest.mark.parametrize(
    "place", ["config.json", "generation_config.json", "tokenizer_config.json"]
)
def test_an_end_token_from_any_file_ends_the_text(tmp_path, place):
    chain_model(tmp_path, [70, 71, 72, 73])
    change = {"eos_token": "f"} if place.startswith("tokenizer") else {"eos_token_id": [200, 72]}
    edit_json(tmp_path / place, **change)
    result = forerun.load(tmp_path).generate([70], temperature=0)
    assert (result.tokens, result.text, result.finish_reason) == ([71, 72], "e", "stop")


def test_sampling_defaults_come_from_the_generation_config(folder, tiny):
    def answer(model, **settings):
        return model.generate("abc", seed=1, max_tokens=30, ignore_eos=True, **settings).tokens

    assert answer(tiny) == answer(tiny, temperature=0.7) != answer(tiny, temperature=3, top_k=9)
    edit_json(folder / "generation_config.json", temperature=3, top_k=9, do_sample=True)
    model = forerun.load(folder, quant="none")
    assert answer(model) == answer(tiny, temperature=3, top_k=9)
    assert answer(model, top_k=0) == answer(tiny, temperature=3)
    edit_json(folder / "generation_config.json", do_sample=False)
    assert answer(forerun.load(folder, quant="none")) == answer(tiny, temperature=0)


def test_a_tokenizer_from_another_source(folder, tiny_folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(forerun.ModelError, match=r"no tokenizer\.json.*tokenizer option"):
        forerun.load(folder)
    assert forerun.load(folder, tokenizer=tiny_folder).tokenizer.encode("ab") == [67, 68]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
BREAKAGES = {
    r"config\.json is missing": lambda f: (f / "config.json").unlink(),
    r"config\.json is not valid JSON": lambda f: cut(f / "config.json", 50),
    r"tokenizer\.json is damaged": lambda f: cut(f / "tokenizer.json", 500),
    r"has no model\.safetensors": lambda f: (f / "model.safetensors").unlink(),
    "only pickled": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "truncated: it has 100,000 bytes": lambda f: cut(f / "model.safetensors", 100_000),
    "truncated: it has 0 bytes": lambda f: cut(f / "model.safetensors", 0),
    r"safetensors is a Git LFS pointer.*git lfs pull": lambda f: (
        f / "model.safetensors"
    ).write_text(LFS),
    r"json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(LFS),
    "family 'mamba'.*llama": config(model_type="mamba"),
    r"gate_proj.*\[100, 72\].*\[128, 72\]": config(intermediate_size=128),
    r"no tensor model\.layers\.2": config(num_hidden_layers=3),
    "num_hidden_layers.*is 1": config(num_hidden_layers=1),
    "hidden_size.*is missing": config(hidden_size=None),
    "vocab_size.*is 'many'": config(vocab_size="many"),
    "6 attention heads.*4 key-value": config(num_key_value_heads=4),
    "activation 'relu2'": config(hidden_act="relu2"),
    "rope scaling of type 'odd'": config(rope_scaling={"type": "odd"}),
    "quantization_config": config(quantization_config={"bits": 4}),
}


@pytest.mark.parametrize("message", BREAKAGES)
def test_a_broken_folder(folder, message):
    BREAKAGES[message](folder)
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(folder)


def test_a_shard_that_is_missing_or_elsewhere(tmp_path):
    save_model(tmp_path, random_model(), max_shard_size="100KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(forerun.ModelError, match=f"{shard.name} is missing"):
        forerun.load(tmp_path)
    index = {"weight_map": {"a": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(forerun.ModelError, match="not the name of a file beside it"):
        forerun.load(tmp_path)


def test_a_broken_gguf(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", random_model(**BLOCKY), byte_tokenizer(tmp_path))
    whole = path.read_bytes()
    for content, message in [
        *((whole[:size], "truncated") for size in (0, 10, 100, 2000, len(whole) - 100)),
        (b"<html>Not found</html>" * 9, "not a GGUF file"),
        (LFS.encode(), "Git LFS pointer"),
        (whole.replace(b"llama", b"bloom"), "family 'bloom'"),
        (whole.replace(b"gpt-2", b"novel"), "rule 'novel'"),
    ]:
        path.write_bytes(content)
        with pytest.raises(forerun.ModelError, match=message):
            forerun.load(path)


def test_weights_that_are_not_numbers(tmp_path):
    reference = random_model()
    reference.model.layers[1].mlp.up_proj.weight.data[3, 4] = float("nan")
    with pytest.raises(forerun.ModelError, match=r"layers\.1\.mlp\.up_proj.*NaN"):
        forerun.load(save_model(tmp_path, reference))


@pytest.mark.parametrize("source", ["./no/such/folder", "absent.gguf", "/a/b", "two words"])
def test_a_path_that_does_not_exist(source):
    with pytest.raises(forerun.ModelError, match="there is no file or folder"):
        forerun.load(source)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quant": "q3"}, "quant must be one of 'auto'"),
        ({"thread": 2}, "unknown option 'thread'; did you mean 'threads'"),
        ({"threads": 0}, "threads must be a whole number from 1"),
        ({"context": 601}, "context is 601.*600 tokens"),
        ({"cache_bytes": 100}, "cache_bytes is 100.*one page"),
        ({"prefix_cache": "no"}, "prefix_cache must be True or False"),
    ],
)
def test_a_bad_option(tiny_folder, options, message):
    with pytest.raises(forerun.SettingError, match=message):
        forerun.load(tiny_folder, **options)


def test_an_instruction_set_that_cannot_run(tiny_folder, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", "mmx")
    with pytest.raises(forerun.SettingError, match=r"FORERUN_ISA is 'mmx'.*portable"):
        forerun.load(tiny_folder)
