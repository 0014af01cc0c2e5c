"""Tiny models whose bytes depend on no library's version and on no processor.

Configs, GGUF metadata and tensor shapes are stored. Values are integers from SHAKE-128 of the
tensor's name, times a power of two.
"""

import hashlib
import json
import math
from pathlib import Path

import gguf
import numpy as np
from support.byte_tokens import byte_tokenizer

DATA = Path(__file__).parent / "data"
MODELS = json.loads((DATA / "logits/models.json").read_text())

# GGUF type -> where a block has its float16 scales, and the power of two that sizes them.
BLOCK_SCALES = {
    "Q4_0": ([0], -6),
    "Q5_0": ([0], -7),
    "Q8_0": ([0], -10),
    "Q4_K": ([0, 2], -12),
    "Q5_K": ([0, 2], -13),
    "Q6_K": ([208], -14),
    "Q4_1": ([0, 2], -7),
    "Q3_K": ([108], -9),
}


def integers(name, count, dtype):
    size = count * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype)


def values(name, shape):
    """Within 0.5 of zero, or of one for a norm's weights."""
    centre = float(len(shape) == 1 and name.endswith("weight"))
    return (integers(name, math.prod(shape), "<i2") / 2**16 + centre).astype("<f4").reshape(shape)


def _floats(name, shape, kind):
    floats = values(name, shape)
    if kind == "BF16":
        return (floats.view("<u4") >> 16).astype("<u2")
    return floats.astype({"F32": "<f4", "F16": "<f2"}[kind])


def _blocks(name, shape, kind, places, power):
    """Any bytes are a valid block, once its scales are finite."""
    elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    count = math.prod(shape) // elements
    blocks = integers(name, count * size, "u1").reshape(count, size).copy()
    for at in places:
        scales = integers(f"{name} {at}", count, "i1") * 2.0 ** (power - 6)
        blocks[:, at : at + 2] = scales.astype("<f2").view("u1").reshape(count, 2)
    return blocks.reshape(shape[0], -1)


def write_folder(folder, name, kind="F32"):
    byte_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(MODELS[name]["config"]))
    tensors = sorted(MODELS[name]["tensors"].items())
    arrays = {tensor: (kind, _floats(tensor, shape, kind)) for tensor, shape in tensors}
    write_safetensors(folder / "model.safetensors", arrays)
    return folder


def write_safetensors(path, arrays):
    """`arrays` maps each name to a stored type and an array."""
    header, data = {}, b""
    for tensor, (kind, array) in arrays.items():
        start, data = len(data), data + array.tobytes()
        header[tensor] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_gguf(folder, name, kinds, scales=BLOCK_SCALES):
    """The matrices take their types from `kinds` in turn."""
    tokenizer, metadata = byte_tokenizer(folder), dict(MODELS[name]["gguf_metadata"])
    writer = gguf.GGUFWriter(folder / "model.gguf", metadata.pop("general.architecture")[0])
    for key, (value, *types) in metadata.items():
        writer.add_key_value(key, value, *(gguf.GGUFValueType[type] for type in types))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    # The file needs one merge, so the last byte gives way to its result.
    writer.add_token_list([*map(tokenizer.id_to_token, range(258)), "ab"])
    writer.add_token_types([3] * 3 + [1] * 256)
    writer.add_token_merges(["a b"])
    writer.add_eos_token_id(2)
    matrices = 0
    for tensor, shape in sorted(MODELS[name]["gguf_tensors"].items()):
        kind = "F32"
        if len(shape) == 2:
            kind, matrices = kinds[matrices % len(kinds)], matrices + 1
        if kind in scales:
            data = _blocks(tensor, shape, kind, *scales[kind])
        else:
            data = _floats(tensor, shape, kind)
        writer.add_tensor(tensor, data, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"
