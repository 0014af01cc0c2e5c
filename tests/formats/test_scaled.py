"""Tensors that are joined with their scales: MXFP4 and FP8 safetensors, and GGUF's factors."""

import json
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support.mutations import gguf_bytes
from support.tensor_types import cases, dequantize, random_blocks
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from forerun import ModelError, _native
from forerun._backends.native.packing import conversion_notes
from forerun._formats.gguf import read_gguf
from forerun._formats.safetensors import INDEX, SINGLE, read_folder
from forerun._formats.scaled import can_read_quantization
from forerun._formats.tensors import to_floats
from forerun._models.weight import Weight


def some_bytes(*shape, low=0, high=256):
    return torch.from_numpy(np.random.default_rng(0).integers(low, high, shape, np.uint8))


def eight_bit_floats(*shape):
    codes = some_bytes(*shape)
    return torch.where(codes % 128 == 127, 0, codes).view(torch.float8_e4m3fn)


def assert_reads_as(tensor, expected):
    assert tensor.shape == expected.shape
    rows = expected.reshape(-1, expected.shape[-1])
    for start, stop in (0, len(rows)), (3, len(rows) - 2), (len(rows) - 1, len(rows)), (2, 2):
        data = tensor.read(start, stop)
        assert (start < stop) == bool(data)
        if data:
            assert np.array_equal(to_floats(data, tensor.type), rows[start:stop].ravel())


def test_mxfp4_has_transformers_values_even_across_shards(tmp_path):
    blocks, scales = some_bytes(3, 10, 5, 16), some_bytes(3, 10, 5, low=100, high=140)
    save_file({"up_blocks": blocks, "up_bias": torch.ones(3)}, tmp_path / "a")
    save_file({"up_scales": scales}, tmp_path / "b")
    places = {"up_blocks": "a", "up_bias": "a", "up_scales": "b"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    tensors = read_folder(tmp_path)
    assert set(tensors) == {"up", "up_bias"}
    assert tensors["up"].type == "MXFP4"
    assert [part.path.name for part in tensors["up"].parts] == ["a", "b"]
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)
    assert_reads_as(tensors["up"], expected.numpy())


@pytest.mark.parametrize(
    ("shape", "scale_shape", "configured", "block"),
    [
        ((9, 40), (), None, (9, 40)),
        ((9, 40), (1,), None, (9, 40)),
        ((9, 40), (9, 1), None, (1, 40)),
        ((192, 300), (2, 3), None, (128, 128)),
        ((10, 40), (3, 3), [4, 16], (4, 16)),
        ((3, 10, 40), (3, 3, 3), [4, 16], (4, 16)),
        ((3, 10, 40), (3,), None, (10, 40)),
        ((3, 10, 40), (3, 1, 1), None, (10, 40)),
    ],
)
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, torch.uint8])
def test_fp8_is_multiplied_by_its_scales(tmp_path, shape, scale_shape, configured, block, kind):
    codes, scales = eight_bit_floats(*shape), some_bytes(*scale_shape, low=110, high=130).to(kind)
    tensors = {"q.weight": codes, "q.weight_scale_inv": scales, "q.activation_scale": torch.ones(1)}
    save_file(tensors, tmp_path / SINGLE)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": configured}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    factors = (scales.float() - 127).exp2() if kind == torch.uint8 else scales.float()
    factors = factors.reshape(*shape[:-2], -(-shape[-2] // block[0]), -1)
    factors = factors.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    (tensor,) = read_folder(tmp_path).values()
    assert (tensor.name, tensor.type) == ("q.weight", "F32")
    assert_reads_as(tensor, (codes.float() * factors[..., : shape[-2], : shape[-1]]).numpy())
    formats = {Weight("q", tensor, shape): _native.Format.q8}
    assert conversion_notes(formats) == ["1 F8_E4M3 tensors are rounded again to q8"]


@pytest.mark.parametrize(
    "tensors",
    [
        {"x_blocks": some_bytes(2, 3, 16), "x_scales": some_bytes(2, 4)},
        {"x_blocks": some_bytes(2, 0, 16), "x_scales": some_bytes(2, 0)},
        {"x_blocks": some_bytes(16), "x_scales": some_bytes()},
        {"x": eight_bit_floats(8, 8), "x_scale_inv": torch.ones(2, 2)},
        {"x": eight_bit_floats(8, 8), "x_scale_inv": torch.ones(1, 1, 1)},
        {"x": eight_bit_floats(8, 8), "x_scale_inv": torch.ones(0)},
        {"x": eight_bit_floats(8, 8), "x_scale_inv": torch.ones(1, dtype=torch.int32)},
        {"x": eight_bit_floats(2, 8, 8), "x_scale_inv": torch.ones(3)},
        {"x": eight_bit_floats(8), "x_scale_inv": torch.ones(1)},
    ],
)
def test_scales_that_do_not_fit_are_refused(tmp_path, tensors):
    save_file(tensors, tmp_path / SINGLE)
    with pytest.raises(ModelError, match=r"damaged: the scales x_scale.* do not fit x"):
        read_folder(tmp_path)


def test_bytes_must_fill_their_shape_and_lie_apart(tmp_path):
    def entry(size, start, end):
        return {"dtype": "U8", "shape": [size], "data_offsets": [start, end]}

    for message, entries in {
        "size of tensor x does not fit": {"x": entry(99, 0, 8)},
        "x and y overlap": {"x": entry(8, 0, 8), "y": entry(8, 4, 12)},
    }.items():
        header = json.dumps(entries).encode()
        (tmp_path / SINGLE).write_bytes(struct.pack("<Q", len(header)) + header + bytes(16))
        with pytest.raises(ModelError, match=message):
            read_folder(tmp_path)


def test_fp8_without_scales_is_refused_by_name(tmp_path):
    save_file({"x": eight_bit_floats(8, 8)}, tmp_path / SINGLE)
    with pytest.raises(ModelError, match="type safetensors F8_E4M3"):
        read_folder(tmp_path)["x"].require_readable()


def test_which_quantization_configs_can_be_read():
    fp8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    blocks = fp8 | {"fmt": "e4m3", "weight_block_size": [128, 128]}
    assert all(map(can_read_quantization, [fp8, blocks, {"quant_method": "mxfp4"}]))
    others = [{"quant_method": "awq"}, {"bits": 4}, {"quant_method": []}, "fp8", None]
    others += [fp8 | {"fmt": "e5m2"}, fp8 | {"weight_block_size": [0, 128]}]
    assert not any(map(can_read_quantization, others))


@pytest.mark.parametrize("name", cases(["NVFP4", "F8_E4M3"]))
@pytest.mark.parametrize("factors", [[0.3], [0.1, 0.7, 3.3]])
def test_a_gguf_stack_takes_in_its_factors(tmp_path, name, factors):
    number = {"NVFP4": 40, "F8_E4M3": 43}[name]
    if name == "NVFP4":
        codes = random_blocks(name, 3 * 8 * 128, np.random.default_rng(0))
    else:
        codes = eight_bit_floats(3 * 8 * 128).view(torch.uint8).numpy()
    entries = [("x.weight", [128, 8, 3], number, 0), ("x.scale", [len(factors)], 0, codes.size)]
    data = codes.tobytes() + struct.pack(f"<{len(factors)}f", *factors)
    (path := tmp_path / "m.gguf").write_bytes(gguf_bytes([], entries, data))
    (tensor,) = read_gguf(path).tensors.values()
    values = dequantize(codes, name).reshape(3, 8, 128)
    assert_reads_as(tensor, values * np.float32(factors)[:, None, None])
