"""Embedding models and picture encoders as ollama stores them, against transformers."""

import base64

import numpy as np
import pytest
from support.converter import convert_all
from support.encoders import EMBEDDERS, TEXTS, assert_same_vectors, sentence_transformer
from support.gguf_metadata import write_values
from support.inner_encoders import write_as_ollama
from support.stores import pull
from support.tiny import spaced_tokenizer
from support.trained_tokenizers import trained_bpe
from support.vision import encoded, expected_rows, picture, relative_error, save_vision_model

import forerun
from forerun._formats.gguf import read_gguf

TOKENIZER = "tokenizer.ggml."


@pytest.fixture
def pulled(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))

    def pulled(path, **layers):
        pull(tmp_path / "store", "m/latest", model=path, **layers)
        return "ollama:m"

    return pulled


def contents(path):
    """Of a float32 file, as `write_values` takes them."""
    file = read_gguf(path)
    metadata = {key: value for key, value in file.metadata.items() if value != []}
    tensors = {
        name: np.fromfile(path, "<f4", np.prod(each.shape), offset=each.offset).reshape(each.shape)
        for name, each in file.tensors.items()
    }
    return metadata.pop("general.architecture"), metadata, tensors


def assert_sees(source, reference, folder, name, notes=(), **options):
    image = picture(56, 40)
    rows = encoded(source, image, quant="none", **options)
    assert relative_error(expected_rows(reference, folder, name, image), rows) < 2e-3
    with forerun.load(source, **options) as model:
        assert ("vision" in model.info.capabilities, model.info.notes) == (True, list(notes))


@pytest.mark.parametrize("name", ["gemma3", "qwen3_vl"])
def test_a_picture_encoder_within_the_models_file(name, pulled, tmp_path):
    reference = save_vision_model(folder := tmp_path / "m", name, trained_bpe)
    assert_sees(pulled(write_as_ollama(tmp_path / "m.gguf", folder)), reference, folder, name)


@pytest.mark.slow
def test_picture_encoders_of_the_latest_families(pulled, tmp_path):
    qwen, gemma = tmp_path / "qwen3_5", tmp_path / "gemma"
    reference = save_vision_model(qwen, "qwen3_5", trained_bpe)
    other = save_vision_model(gemma, "gemma4-e2b", spaced_tokenizer)
    convert_all([qwen, gemma, f"{gemma}::--mmproj"])
    path = write_as_ollama(tmp_path / "q.gguf", qwen, contents(qwen.with_suffix(".gguf")))
    assert_sees(pulled(path), reference, qwen, "qwen3_5")

    # Its converter gives these tensors llama.cpp's names.
    name, metadata, tensors = contents(gemma.with_suffix(".gguf"))
    _, keys, more = contents(*tmp_path.glob("*mmproj*.gguf"))
    sizes = "block_count", "embedding_length", "feed_forward_length", "attention.head_count"
    for key in (*sizes, "patch_size", "attention.layer_norm_epsilon"):
        metadata[f"{name}.vision.{key}"] = keys[f"clip.vision.{key}"]
    tensors |= more | {"a.blk.0.attn_q.weight": np.ones((4, 4)), "v.clamp_data": np.ones(60)}
    source = pulled(write_values(tmp_path / "g.gguf", name, metadata, tensors))
    notes = ["the encoder for sound in its file is not used"]
    assert_sees(source, other, gemma, "gemma4-e2b", notes, image_max_tokens=70)


def as_gemma3(name, metadata, tensors):
    """With the chat model's architecture, and other names for what follows its layers."""
    metadata = {key.replace(f"{name}.", "gemma3."): value for key, value in metadata.items()}
    metadata = {key: value for key, value in metadata.items() if ".dense_" not in key}
    metadata["gemma3.attention.causal"] = False
    names = {"dense_2": "dense.0", "dense_3": "dense.1", "output_norm": "norm"}
    for old, new in names.items():
        tensors[f"{new}.weight"] = tensors.pop(f"{old}.weight")
    return "gemma3", metadata, tensors


def with_text_charsmap(name, metadata, tensors):
    key = f"{TOKENIZER}precompiled_charsmap"
    text = base64.b64encode(bytes(byte & 0xFF for byte in metadata[key])).decode()
    return name, metadata | {key: list(text)}, tensors


def without_later_keys(name, metadata, tensors):
    """Its library's oldest files say only which tokens begin and end a text."""
    kept = "model", "tokens", "token_type", "token_type_count", "unknown_token_id"
    metadata = {
        key: value
        for key, value in metadata.items()
        if not key.startswith(TOKENIZER) or key.removeprefix(TOKENIZER) in kept
    }
    ends = {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "seperator_token_id": 3}
    return name, metadata | {TOKENIZER + key: id for key, id in ends.items()}, tensors


@pytest.mark.slow
def test_embedding_models(pulled, tmp_path):
    forms = {
        "bert": without_later_keys,
        "nomic": without_later_keys,
        "xlm_roberta": with_text_charsmap,
        "embedding_gemma": as_gemma3,
        "qwen3_embedding": lambda *file: file,
    }
    flag = "--sentence-transformers-dense-modules"
    convert_all([f"{EMBEDDERS[name](tmp_path / name)}::{flag}" for name in forms])
    for name, form in forms.items():
        path = write_values(tmp_path / "m.gguf", *form(*contents(tmp_path / f"{name}{flag}.gguf")))
        with forerun.load(pulled(path, template="{{ .Prompt }}"), quant="none") as model:
            assert_same_vectors(
                model.embed(TEXTS), sentence_transformer(tmp_path / name).encode(TEXTS)
            )
            assert model.info.notes == []
