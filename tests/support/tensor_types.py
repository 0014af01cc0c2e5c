"""GGUF's quantised types: random blocks of each, and their values according to gguf and ggml."""

import ctypes
import functools
import math
from pathlib import Path

import gguf
import numpy as np
import pytest

# The native format that holds each type, and where a block has whole 16-bit scales.
_TYPES = {
    "Q1_0": ("q2", [0]),
    "Q2_0": ("q2", [0]),
    "Q4_0": ("q4", [0]),
    "Q4_1": ("q4_1", [0, 2]),
    "Q5_0": ("q5", [0]),
    "Q5_1": ("q5_1", [0, 2]),
    "Q8_0": ("q8", [0]),
    "Q2_K": ("q2k", [80, 82]),
    "Q3_K": ("q3k", [108]),
    "Q4_K": ("q4k", [0, 2]),
    "Q5_K": ("q5k", [0, 2]),
    "Q6_K": ("q6k", [208]),
    "IQ1_S": ("iq1_s", [0]),
    "IQ1_M": ("iq1_m", []),
    "IQ2_XXS": ("iq2_xxs", [0]),
    "IQ2_XS": ("iq2", [0]),
    "IQ2_S": ("iq2", [0]),
    "IQ3_XXS": ("iq3_xxs", [0]),
    "IQ3_S": ("iq3_s", [0]),
    "IQ4_NL": ("iq4_nl", [0]),
    "IQ4_XS": ("iq4_xs", [0]),
    "TQ1_0": ("q2", [52]),
    "TQ2_0": ("q2", [64]),
    "MXFP4": ("mxfp4", []),
    "NVFP4": ("nvfp4", []),
}
FORMATS = {name: format for name, (format, _) in _TYPES.items()}
SCALES = {name: scales for name, (_, scales) in _TYPES.items()}
# The types that the gguf library cannot dequantise: ggml's number, and a block's items and bytes.
_NEWER = {"Q1_0": (41, 128, 18), "Q2_0": (42, 64, 18), "F8_E4M3": (43, 1, 1)}


def cases(names):
    """Those that need llama.cpp are slow, since only the whole suite installs it."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name in _NEWER)) for name in names]


def _described(name):
    if name in _NEWER:
        return _NEWER[name]
    kind = gguf.GGMLQuantizationType[name]
    return kind.value, *gguf.GGML_QUANT_SIZES[kind]


def _set_scales(blocks, name, *scales):
    scales = [np.broadcast_to(scale, len(blocks)) for scale in scales]
    if name == "MXFP4":
        blocks[:, 0] = 127 + np.round(np.log2(np.abs(scales[0])))
    elif name == "NVFP4":
        exponent = np.clip(7 + np.round(np.log2(np.abs(scales[0]))), 0, 15).astype(np.uint8)
        blocks[:, :4] = blocks[:, :4] & 7 | exponent[:, None] << 3
    elif name == "IQ1_M":
        nibbles = scales[0].astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    for at, scale in zip(SCALES[name], scales, strict=False):
        blocks[:, at : at + 2] = scale.astype("<f2").view(np.uint8).reshape(-1, 2)


def random_blocks(name, count, random):
    """Random bits for `count` weights, with finite scales of either sign; a row for each block."""
    _, elements, size = _described(name)
    blocks = random.integers(0, 256, (count // elements, size), np.uint8)
    if name != "NVFP4":  # all its steps are finite
        _set_scales(blocks, name, *random.normal(size=(2, len(blocks))))
    return blocks


def random_rows(name, shape, spread, random):
    """A matrix whose weights are centred on zero, with about this standard deviation."""
    blocks = random_blocks(name, math.prod(shape), random)

    def values(*scales):
        _set_scales(blocks, name, *scales)
        return dequantize(blocks, name)

    # A second scale sets the minimum. Without one, signs centre the weights.
    has_minimum = len(SCALES[name]) == 2
    minimum = -values(1, 0).mean() / values(0, 1).mean() if has_minimum else 0
    scale = spread / values(1, minimum).std() * random.uniform(0.5, 1.5, len(blocks))
    scale *= 1 if has_minimum else random.choice([-1, 1], len(blocks))
    _set_scales(blocks, name, scale, scale * minimum)
    return blocks.reshape(shape[0], -1)


def dequantize(blocks, name):
    if name in _NEWER:
        return ggml_dequantize(blocks, name)
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])


@functools.cache
def _ggml():
    import llama_cpp

    return ctypes.CDLL(min((Path(llama_cpp.__file__).parent / "lib").glob("libggml-base*")))


def ggml_dequantize(blocks, name):
    _, elements, size = _described(name)
    blocks = np.ascontiguousarray(blocks)
    values = np.empty(blocks.size // size * elements, np.float32)
    function = getattr(_ggml(), f"dequantize_row_{name.lower().replace('_k', '_K')}")
    function(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values.reshape(*blocks.shape[:-1], -1)


def ggml_quantize(weights, name):
    """By llama.cpp's quantiser, with every column equally important."""
    number, elements, size = _described(name)
    blocks = np.zeros((weights.size // elements, size), np.uint8)
    sizes = map(ctypes.c_int64, (0, *weights.shape))
    importance = np.ones(weights.shape[1], np.float32)
    _ggml().ggml_quantize_chunk(number, weights.ctypes, blocks.ctypes, *sizes, importance.ctypes)
    return blocks
