"""Adapters and bases in either format, whose rows are then in different orders."""

import os
import random

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file
from support import stores
from support.adapters import convert_adapters, linear_names, save_adapter
from support.converter import convert_all
from support.families import family_model
from support.gguf_files import write_gguf
from support.gguf_metadata import gguf_contents, write_values
from support.oracle import PROSE, assert_mostly_close, mean_kl, reference_logits
from support.tiny import byte_tokenizer, random_model, save_model, spaced_tokenizer
from support.trained_tokenizers import SIZE, trained_bpe, trained_sentencepiece

import forerun
from forerun import ModelError, SettingError
from forerun._cli import main

IDS = random.Random(0).choices(range(3, 259), k=70)


def logits_of(source, ids=IDS, quant="none", **options):
    with forerun.load(source, quant=quant, **options) as model:
        return model.logits(ids)


def write_adapter(path, folder, architecture="llama", factor=1.0, more=None, **keys):
    """A tiny Llama's adapter, as llama.cpp's converter writes it."""
    writer = gguf.GGUFWriter(path, architecture)
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 7.0} | keys
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, values in load_file(folder / "adapter_model.safetensors").items():
        module, _, part = name.removeprefix("base_model.model.").partition(".lora_")
        if "B" in part and module.endswith(("q_proj", "k_proj")):
            values = values.reshape(-1, 2, 8, 5).swapaxes(1, 2).reshape(values.shape)
        if part == "embedding_A":
            values = np.ascontiguousarray(values.T)
        if part:
            letter, values = ("b", values * factor) if "B" in part else ("a", values)
            writer.add_tensor(f"{names.get_name(module)}.weight.lora_{letter}", values)
    for name, values in (more or {}).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A folder with `base`, `F32.gguf`, `Q4_0.gguf`, `peft` and `lora.gguf`; and peft's logits."""
    root = tmp_path_factory.mktemp("llama")
    base = random_model(vocab_size=260, hidden_size=96, intermediate_size=160)
    save_model(root / "base", base)
    for kind in "F32", "Q4_0":
        write_gguf(root / f"{kind}.gguf", base, byte_tokenizer(root / "base"), kind)
    targets = [*linear_names(base), "embed_tokens", "lm_head"]
    adapted = save_adapter(root / "peft", base, target_modules=targets)
    write_adapter(root / "lora.gguf", root / "peft")
    return root, reference_logits(adapted, IDS)


@pytest.mark.parametrize("base", ["base", "F32.gguf"])
@pytest.mark.parametrize("adapter", ["peft", "lora.gguf"])
def test_either_format_on_either(llama, base, adapter):
    root, expected = llama
    assert_mostly_close(expected, logits_of(root / base, lora=root / adapter))


@pytest.mark.parametrize("family", ["gpt2", "phi3"])
def test_pefts_fused_tensors_on_a_gguf_base(tmp_path, family):
    base = family_model(family, vocab_size=SIZE)
    trained_bpe(tmp_path / "base")
    path = write_values(tmp_path / "a.gguf", *gguf_contents(save_model(tmp_path / "base", base)))
    expected = reference_logits(save_adapter(tmp_path / "peft", base), IDS[:45])
    assert_mostly_close(expected, logits_of(path, IDS[:45], lora=tmp_path / "peft"))


def test_on_quantised_weights_it_is_as_on_their_values(llama):
    root, _ = llama
    exact = logits_of(root / "Q4_0.gguf", lora=root / "peft")
    quick = logits_of(root / "Q4_0.gguf", quant="auto", lora=root / "peft")
    plain = (logits_of(root / "Q4_0.gguf", quant=quant) for quant in ("none", "auto"))
    assert mean_kl(exact, quick) < 2 * mean_kl(*plain)
    again = logits_of(root / "Q4_0.gguf", quant="auto", lora=root / "lora.gguf")
    np.testing.assert_array_equal(again, quick)


def test_without_alpha_the_scale_is_one(tmp_path, llama):
    root, expected = llama
    keys = {"factor": 7 / 5, "adapter.lora.alpha": 0.0}
    path = write_adapter(tmp_path / "a.gguf", root / "peft", **keys)
    assert_mostly_close(expected, logits_of(root / "base", lora=path))


STACKED = {f"blk.0.ffn_up_exps.weight.lora_{x}": np.ones((4, 5, 96), np.float32) for x in "ab"}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architecture": "qwen2"}, "does not fit this llama model.*'qwen2'"),
        ({"general.type": "model"}, "is not a LoRA adapter"),
        ({"adapter.type": "control_vector"}, "the type 'control_vector'"),
        ({"adapter.alora.invocation_tokens": [3, 4]}, "aLoRA"),
        ({"adapter.lora.alpha": "7"}, "adapter.lora.alpha in"),
        ({"more": {"output_norm.weight": np.ones(96, np.float32)}}, "output_norm.weight"),
        ({"more": STACKED}, "an adapter on experts"),
    ],
)
def test_refusals(tmp_path, llama, changes, words):
    root, _ = llama
    path = write_adapter(tmp_path / "a.gguf", root / "peft", **changes)
    with pytest.raises(ModelError, match=words):
        forerun.load(root / "F32.gguf", lora=path)


def test_gpt2s_converted_adapters_are_refused(tmp_path, llama, block_folders):
    """The converter transposes them like the base's matrices. In a square one no shape shows it."""
    path = write_adapter(tmp_path / "a.gguf", llama[0] / "peft", "gpt2")
    with pytest.raises(ModelError, match=r"transposes.*use the PEFT folder"):
        forerun.load(block_folders("gpt2"), lora=path)


def test_an_ollama_models_own_adapter_is_applied_or_refused(tmp_path, monkeypatch, llama, capsys):
    root, expected = llama
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    stores.pull(tmp_path, "tuned/latest", model=root / "F32.gguf", adapter=root / "lora.gguf")
    assert_mostly_close(expected, logits_of("ollama:tuned"))
    with pytest.raises(SettingError, match="has an adapter of its own"):
        forerun.load("ollama:tuned", lora=root / "peft")
    with pytest.raises(SettingError, match="LoRA adapter, which runs only on the native backend"):
        forerun.load("ollama:tuned", backend="torch")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # a tune sets some variables
    for command in ["export", tmp_path / "a.gguf"], ["export", tmp_path / "a.onnx"], ["tune"]:
        assert main([*map(str, command), "-m", "ollama:tuned"])
        assert "does not support a model with a LoRA adapter" in capsys.readouterr().err
    assert not [*tmp_path.glob("a.*")]


FAMILIES = "llama", "granite4", "phi3", "qwen3_5", "qwen3_5_moe", "lfm2", "gemma4-e2b"


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, expected = tmp_path_factory.mktemp("converted"), {}
    for name in FAMILIES:
        size = SIZE
        if name.startswith("gemma"):
            size = spaced_tokenizer(root / name).get_vocab_size()
        elif name == "phi3":
            trained_sentencepiece(root / name, True)
        else:
            trained_bpe(root / name)
        base = family_model(name, vocab_size=size)
        save_model(root / name, base)
        expected[name] = reference_logits(save_adapter(root / f"{name}-lora", base), IDS)
    convert_all([root / name for name in FAMILIES])
    convert_adapters((root / name, root / f"{name}-lora", "f32") for name in FAMILIES)
    return root, expected


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_files_from_llama_cpps_converters(converted, name):
    root, expected = converted
    for base in name, f"{name}.gguf":
        for adapter in f"{name}-lora", f"{name}-lora-f32.gguf":
            assert_mostly_close(expected[name], logits_of(root / base, lora=root / adapter))


@pytest.mark.slow
def test_as_close_to_peft_as_llama_cpp_on_a_real_model(tmp_path, smollm2, smollm2_reference):
    import llama_cpp

    from benchmarks.ggufs import gguf_file

    ids, path = smollm2.tokenizer.encode(PROSE), gguf_file("135M", "Q4_0")
    adapted = save_adapter(tmp_path / "it", smollm2_reference, r=32, lora_alpha=32, std=0.06)
    expected = reference_logits(adapted, ids)
    smollm2_reference.config.save_pretrained(tmp_path / "base")
    convert_adapters((tmp_path / "base", tmp_path / "it", kind) for kind in ("f16", "q8_0"))
    options = {"n_threads": 1, "n_threads_batch": 1, "logits_all": True, "verbose": False}
    peer = llama_cpp.Llama(str(path), lora_path=str(tmp_path / "it-f16.gguf"), **options)
    peer.eval(ids)
    theirs = mean_kl(expected, np.array(peer.scores[: len(ids)]))
    assert mean_kl(expected, logits_of(path, ids, "auto")) > 1.5 * theirs
    for adapter in "it-f16.gguf", "it-q8_0.gguf":
        ours = logits_of(path, ids, "auto", lora=tmp_path / adapter)
        assert mean_kl(expected, ours) < 1.1 * theirs
