"""GGUF files as they come: in every tensor type, and split into parts."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from support.gguf_files import write_gguf
from support.gguf_parts import rewrite_gguf, split_gguf
from support.oracle import mean_kl, reference_logits
from support.tiny import byte_tokenizer, random_model

import forerun
from forerun._formats.gguf_names import gguf_models

IDS = np.random.default_rng(0).integers(0, 259, 80).tolist()
WIDE = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 260}
WIDE |= {"num_attention_heads": 4, "tie_word_embeddings": False}
SPREAD = 0.08

# Where a block has its 16-bit scales, and the format that runs it (q8 means widened).
TYPES = {
    "Q4_1": ([0, 2], "q8"),
    "Q5_0": ([0], "q5"),
    "Q5_1": ([0, 2], "q8"),
    "Q2_K": ([80, 82], "q8"),
    "Q3_K": ([108], "q8"),
    "Q4_K": ([0, 2], "q4k"),
    "Q5_K": ([0, 2], "q5k"),
    "Q6_K": ([208], "q6k"),
    "IQ4_NL": ([0], "q8"),
    "IQ4_XS": ([0], "q8"),
}


def random_blocks(shape, kind, random):
    """Random bits: the library cannot quantise to most types."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (shape[0] * shape[1] // elements, size), np.uint8)

    def set_scales(scales):
        for at, scale in zip(TYPES[kind.name][0], scales, strict=False):
            blocks[:, at : at + 2] = scale.astype("<f2").view(np.uint8).reshape(-1, 2)

    def values(*scales):
        set_scales([np.full(len(blocks), scale) for scale in scales])
        return gguf.dequantize(blocks, kind)

    # A second scale sets the minimum: it is chosen so that the weights are centred on zero.
    has_minimum = len(TYPES[kind.name][0]) == 2
    minimum = -values(1, 0).mean() / values(0, 1).mean() if has_minimum else 0
    scale = SPREAD / values(1, minimum).std() * random.uniform(0.5, 1.5, len(blocks))
    set_scales([scale, scale * minimum])
    return blocks.reshape(shape[0], -1)


def take_weights(reference, path):
    """Gives the transformers model the file's weights, as the gguf library dequantises them."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, reference.config.num_hidden_layers)
    for name, parameter in reference.named_parameters():
        tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
        values = gguf.dequantize(tensor.data, tensor.tensor_type)
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, reference.config.head_dim // 2, 2, 256).swapaxes(1, 2)
        parameter.data = torch.tensor(values.reshape(parameter.shape))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("wide"), random_model(**WIDE)
    return write_gguf(folder / "wide.gguf", model, byte_tokenizer(folder))


@pytest.mark.parametrize("name", [*TYPES, "BF16"])
def test_a_type_gives_the_logits_of_its_dequantised_weights(wide, tmp_path, name):
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(1)

    def convert(tensor):
        if tensor.data.ndim == 1:
            return tensor.data, tensor.tensor_type
        if name == "BF16":
            return gguf.quantize(tensor.data * (SPREAD / 0.3), kind), kind
        return random_blocks(tensor.data.shape, kind, random), kind

    path, reference = rewrite_gguf(wide, tmp_path / "m.gguf", convert), random_model(**WIDE)
    take_weights(reference, path)
    expected = reference_logits(reference, IDS)
    assert mean_kl(expected, np.zeros_like(expected)) > 0.5  # the logits say something

    with forerun.load(path, quant="none") as model:
        assert mean_kl(expected, model.logits(IDS)) < 1e-5
    with forerun.load(path) as model:  # activations are rounded to 8 bits here
        assert mean_kl(expected, model.logits(IDS)) < 3e-3
        format = TYPES[name][1] if name in TYPES else "q8"
        widened = name in TYPES and format == "q8"
        assert set(model.info.weight_formats) == {format, "f32"}
        assert model.info.notes == [f"16 {name} tensors are widened to q8"] * widened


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
