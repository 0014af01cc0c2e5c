"""GGUF files as they come: in every tensor type, and split into parts."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from support.gguf_files import write_gguf
from support.gguf_parts import rewrite_gguf, split_gguf
from support.oracle import mean_kl, reference_logits
from support.tensor_types import FORMATS, cases, dequantize, random_rows
from support.tiny import byte_tokenizer, random_model

import forerun
from forerun._formats.gguf_names import gguf_models

IDS = np.random.default_rng(0).integers(0, 259, 80).tolist()
WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 260}
WIDE |= {"num_attention_heads": 4, "tie_word_embeddings": False}
SPREAD = 0.08

# The library cannot write Q2_0. Q4_0 and Q8_0 are in the tests of loading.
TYPES = [name for name in FORMATS if name not in ("Q2_0", "Q4_0", "Q8_0")]
# How many times its size in the file a type takes, where that is worth a note.
GROWTH = {"Q1_0": 2, "Q2_K": 1.19, "IQ1_S": 1.48, "IQ1_M": 2.04, "IQ2_XXS": 1.61, "IQ2_XS": 1.54}
GROWTH |= {"IQ2_S": 1.39, "IQ3_XXS": 1.41, "IQ3_S": 1.25, "TQ1_0": 1.33, "TQ2_0": 1.09}
GROWTH |= {"NVFP4": 1.11}


def take_weights(reference, path):
    """Gives the transformers model the file's weights, as the gguf library dequantises them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, reference.config.num_hidden_layers)
    for name, parameter in reference.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = dequantize(tensor.data, tensor.tensor_type.name)
        if scale := stored.get(tensor.name.replace(".weight", ".scale")):
            values = values * scale.data
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, reference.config.head_dim // 2, 2, 256).swapaxes(1, 2)
        parameter.data = torch.tensor(values.reshape(parameter.shape))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("wide"), random_model(**WIDE)
    return write_gguf(folder / "wide.gguf", model, byte_tokenizer(folder))


@pytest.mark.parametrize("name", cases([*TYPES, "BF16"]))
def test_a_type_gives_the_logits_of_its_dequantised_weights(wide, tmp_path, name):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(1)

    def convert(tensor):
        if tensor.data.ndim == 1:
            return tensor.data, tensor.tensor_type
        if name == "BF16":
            return gguf.quantize(tensor.data * (SPREAD / 0.3), kind), kind
        return random_rows(name, tensor.data.shape, SPREAD, random), kind

    path, reference = rewrite_gguf(wide, tmp_path / "m.gguf", convert), random_model(**WIDE)
    take_weights(reference, path)
    expected = reference_logits(reference, IDS)
    assert mean_kl(expected, np.zeros_like(expected)) > 0.5  # the logits say something

    with forerun.load(path, quant="none") as model:
        assert mean_kl(expected, model.logits(IDS)) < 1e-5
    with forerun.load(path, backend="torch") as model:
        assert mean_kl(expected, model.logits(IDS)) < 1e-5
    with forerun.load(path) as model:  # activations are rounded to 8 bits here
        assert mean_kl(expected, model.logits(IDS)) < 3e-3
        format = "q8" if name in ("BF16", "Q4_1") else FORMATS[name]
        assert set(model.info.weight_formats) == {format, "f32"}
        notes = ["16 Q4_1 tensors are widened to q8"] * (name == "Q4_1")
        if name in GROWTH:
            growth = f"{GROWTH[name]:.2f} times their size in the file"
            notes = [f"16 {name} tensors take {growth}, with no loss"]
        assert model.info.notes == notes
        if name in FORMATS and name != "Q4_1":
            size = sum(tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors)
            assert model.info.weight_bytes == pytest.approx(GROWTH.get(name, 1) * size, rel=0.06)


def test_nvfp4_takes_in_the_scales_of_its_tensors(wide, tmp_path):
    random, source = np.random.default_rng(1), gguf.GGUFReader(wide)
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    for key, field in source.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in source.tensors:
        if tensor.data.ndim == 1 or not tensor.name.startswith("blk."):
            writer.add_tensor(tensor.name, tensor.data * 0.3)
            continue
        rows = random_rows("NVFP4", tensor.data.shape, 50, random)
        writer.add_tensor(tensor.name, rows, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
        for kind in (".scale", ".input_scale"):
            scale = random.uniform(0.001, 0.004, 1).astype(np.float32)
            writer.add_tensor(tensor.name.replace(".weight", kind), scale)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    take_weights(reference := random_model(**WIDE), path)
    expected = reference_logits(reference, IDS)
    for options, most in ({}, 3e-3), ({"quant": "none"}, 1e-5), ({"backend": "torch"}, 1e-5):
        with forerun.load(path, **options) as model:
            assert mean_kl(expected, model.logits(IDS)) < most
            assert options or "nvfp4" in model.info.weight_formats


def logits(source):
    with forerun.load(source) as model:
        return model.logits(IDS)


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_a_split_model_by_any_part_or_by_its_folder(wide, tmp_path, small_first_shard):
    parts = split_gguf(wide, tmp_path / "m.gguf", 8, small_first_shard=small_first_shard)
    assert len(parts) == 3 + small_first_shard
    for stray in ("mmproj-m.gguf", "._m.gguf", "imatrix.gguf"):
        (tmp_path / stray).write_bytes(b"x")
    expected = logits(wide)
    for source in (parts[0], parts[-1], tmp_path):
        assert np.array_equal(logits(source), expected)


def cut(path):
    path.write_bytes(path.read_bytes()[:-99])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda parts: parts[1].unlink(), r"00002-of-00003\.gguf is missing"),
        (lambda parts: parts[0].unlink(), r"00001-of-00003\.gguf is missing"),
        (lambda parts: cut(parts[2]), r"00003-of-00003\.gguf is truncated"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "is not part 3 of the 3"),
    ],
)
def test_a_split_model_with_a_bad_part(wide, tmp_path, spoil, message):
    spoil(split_gguf(wide, tmp_path / "m.gguf", 8))
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(tmp_path)


def test_a_part_that_was_renamed(wide, tmp_path):
    path = split_gguf(wide, tmp_path / "m.gguf", 8)[0].rename(tmp_path / "model.gguf")
    with pytest.raises(forerun.ModelError, match=r"one of 3 parts.*NAME-00001-of-00003"):
        forerun.load(path)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("Q4_K_M", ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"]),
        ("m-Q4_K_M-00001-of-00002.gguf", ["Q4_K_M/m-Q4_K_M-00001-of-00002.gguf"]),
        ("f16", ["m.F16.GGUF"]),
        ("Q4_K", []),
        ("Q4_0", ["m-q4_0-imatrix-Q4_0.gguf"]),
    ],
)
def test_what_a_selector_picks(selector, expected):
    names = [f"Q4_K_M/m-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
    names += ["m.F16.GGUF", "m-BF16.gguf", "mmproj-F16.gguf", "m-IQ4_0.gguf", "Q4_K_M.md"]
    assert gguf_models([*names, "m-q4_0-imatrix-Q4_0.gguf"], selector) == expected
