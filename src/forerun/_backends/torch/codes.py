"""Quantised weights on the host, in one shape for all types: a code each, and a scale a group.

A weight is scale * levels[code] + zero. Only the scales are parsed here. The codes follow from the
weights themselves, which `to_floats` gives for every type.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun._formats.tensors import BLOCKS, to_floats

Array = NDArray[Any]


class Codes(NamedTuple):
    codes: Tensor  # uint8 (rows, columns)
    scales: Tensor  # float32 (rows, groups)
    zeros: Tensor  # likewise


class Coding(NamedTuple):
    levels: Sequence[int]  # ascending, and within int8
    group: int
    has_zeros: bool = False
    halves: bool = False  # whether float16 holds its scales exactly

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def even(self) -> bool:
        """Whether a level is just the first plus its code."""
        return isinstance(self.levels, range)


def _half(blocks: Array, at: int = 0) -> Array:
    return blocks[:, at : at + 2].copy().view("<f2").astype(np.float32)


def _fields(words: Array, bits: int, count: int, axis: int = 2) -> Array:
    """Each word's fields, from the lowest. With axis 1, all words' first fields come first."""
    fields = np.stack([words >> bits * n & (1 << bits) - 1 for n in range(count)], axis)
    return fields.reshape(len(words), -1).astype(np.float32)


def _words(blocks: Array, start: int, stop: int, size: int) -> Array:
    return blocks[:, start:stop].copy().view(f"<u{size}")


def _six_bits(blocks: Array, at: int) -> Array:
    """The eight scales (at 4) or minimums (at 8) of Q4_K and Q5_K."""
    first, last = blocks[:, at : at + 4], blocks[:, 12:16] >> at - 4 & 15
    return np.concatenate([first & 63, last | first >> 6 << 4], 1).astype(np.float32)


def _q3_k(blocks: Array) -> Array:
    low, high = _fields(blocks[:, 96:104], 4, 2, 1), _fields(blocks[:, 104:108], 2, 4, 1)
    return np.asarray(_half(blocks, 108) * (low + 16 * high - 32))


def _iq4_xs(blocks: Array) -> Array:
    low, high = _fields(blocks[:, 4:8], 4, 2), _fields(blocks[:, 2:4], 2, 4)
    return np.asarray(_half(blocks) * (low + 16 * high - 32))


def _iq1_m(blocks: Array) -> Array:
    words = _words(blocks, 48, 56, 2)
    spread = (words >> 12 << np.arange(0, 16, 4, dtype=np.uint16)).sum(1, np.uint16, keepdims=True)
    return _odd(spread.view(np.float16).astype(np.float32), _fields(words, 3, 4), 8)


def _odd(scale: Array, steps: Array, unit: int) -> Array:
    return np.asarray(scale * (2 * steps.astype(np.float32) + 1) / unit)


def _nvfp4(blocks: Array) -> Array:
    steps = to_floats((blocks[:, :4] & 127).tobytes(), "F8_E4M3")
    return np.nan_to_num(steps).reshape(-1, 4) / 2


def _signed(*sizes: int) -> tuple[int, ...]:
    return tuple(sorted({*sizes, *(-size for size in sizes)}))


def _centred(bits: int) -> range:
    return range(-(1 << bits - 1), 1 << bits - 1)


_FP4, _IQ2, _IQ1 = _signed(0, 1, 2, 3, 4, 6, 8, 12), _signed(8, 25, 43), _signed(1, 7, 9)
_IQ3 = _signed(4, 12, 20, 28, 36, 44, 52, 62)
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TERNARY = Coding(range(-1, 3), 32, halves=True)

# For each type: its coding, and the scales of its blocks, of shape (blocks, scales in a block).
_TYPES: dict[str, tuple[Coding, Callable[[Array], Array]]] = {
    "Q1_0": (Coding((-1, 1), 32, halves=True), _half),
    "Q2_0": (_TERNARY, _half),
    "TQ1_0": (_TERNARY, lambda b: _half(b, 52)),
    "TQ2_0": (_TERNARY, lambda b: _half(b, 64)),
    "Q4_0": (Coding(_centred(4), 32, halves=True), _half),
    "Q5_0": (Coding(_centred(5), 32, halves=True), _half),
    "Q8_0": (Coding(_centred(8), 32, halves=True), _half),
    "Q4_1": (Coding(_centred(4), 32, True), _half),
    "Q5_1": (Coding(_centred(5), 32, True), _half),
    "Q2_K": (Coding(_centred(2), 16, True), lambda b: _half(b, 80) * (b[:, :16] & 15)),
    "Q3_K": (Coding(_centred(3), 16), _q3_k),
    "Q4_K": (Coding(_centred(4), 32, True), lambda b: _half(b) * _six_bits(b, 4)),
    "Q5_K": (Coding(_centred(5), 32, True), lambda b: _half(b) * _six_bits(b, 4)),
    "Q6_K": (Coding(_centred(6), 16), lambda b: _half(b, 208) * b[:, 192:208].view(np.int8)),
    "IQ1_S": (Coding(_IQ1, 32), lambda b: _odd(_half(b), b[:, 35::2] >> 4 & 7, 8)),
    "IQ1_M": (Coding(_IQ1, 16), _iq1_m),
    "IQ2_XXS": (Coding(_IQ2, 32), lambda b: _odd(_half(b), b[:, 9::8] >> 4, 8)),
    "IQ2_XS": (Coding(_IQ2, 16), lambda b: _odd(_half(b), _fields(b[:, 66:], 4, 2), 8)),
    "IQ2_S": (Coding(_IQ2, 16), lambda b: _odd(_half(b), _fields(b[:, 74:], 4, 2), 8)),
    "IQ3_XXS": (Coding(_IQ3, 32), lambda b: _odd(_half(b), b[:, 69::4] >> 4, 4)),
    "IQ3_S": (
        Coding(_signed(*range(1, 16, 2)), 32),
        lambda b: _odd(_half(b), _fields(b[:, 106:], 4, 2), 1),
    ),
    "IQ4_NL": (Coding(_IQ4, 32, halves=True), _half),
    "IQ4_XS": (Coding(_IQ4, 32), _iq4_xs),
    "MXFP4": (Coding(_FP4, 32), lambda b: np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128)),
    "NVFP4": (Coding(_FP4, 16), _nvfp4),
    "NVFP4_SCALED": (Coding(_FP4, 16), lambda b: _nvfp4(b[:, 4:]) * b[:, :4].copy().view("<f4")),
}
# For the types with zeros: the weight whose code is 0.
_LEAST: dict[str, Callable[[Array], Array]] = {
    "Q4_1": lambda b: _half(b, 2),
    "Q5_1": lambda b: _half(b, 2),
    "Q2_K": lambda b: -_half(b, 82) * (b[:, :16] >> 4),
    "Q4_K": lambda b: -_half(b, 2) * _six_bits(b, 8),
    "Q5_K": lambda b: -_half(b, 2) * _six_bits(b, 8),
}
CODINGS = {type: coding for type, (coding, _) in _TYPES.items()}


def rounding(bits: int, group: int) -> Coding:
    """For `round_to`. 4 bits span a group's range, and 8 bits lie evenly around 0."""
    return Coding(_centred(bits), group, has_zeros=bits == 4)


def stored_codes(data: bytes, type: str, values: Tensor) -> Codes:
    """Of whole rows, without loss. `values` are their weights."""
    (coding, read_scales), (elements, size) = _TYPES[type], BLOCKS[type]
    blocks = np.frombuffer(data, np.uint8).reshape(-1, size)

    def by_group(array: Array) -> Tensor:
        repeated = array.repeat(elements // coding.group // array.shape[1], 1)
        return torch.from_numpy(repeated).view(len(values), -1)

    scales = by_group(read_scales(blocks))
    zeros = torch.zeros_like(scales)
    if coding.has_zeros:
        zeros = by_group(_LEAST[type](blocks)) - coding.levels[0] * scales
    return _nearest(values, coding, scales, zeros)


def round_to(values: Tensor, coding: Coding, dtype: torch.dtype) -> Codes:
    """To nearest, with scales and zeros that `dtype` holds exactly."""
    least, most = values.view(len(values), -1, coding.group).aminmax(dim=2)
    if coding.has_zeros:
        scales = (most - least) / (len(coding.levels) - 1)
        zeros = least - coding.levels[0] * scales
    else:
        scales, zeros = most.maximum(-least) / coding.levels[-1], torch.zeros_like(most)
    # Rounded upwards, since a scale that is too small would clip the largest weights.
    held = scales.to(dtype)
    held = torch.where(held < scales, held.nextafter(held.new_tensor(torch.inf)), held)
    return _nearest(values, coding, held.float(), zeros.to(dtype).float())


def _nearest(values: Tensor, coding: Coding, scales: Tensor, zeros: Tensor) -> Codes:
    first, last = coding.levels[0], coding.levels[-1]
    steps = values.view(*scales.shape, -1) - zeros[..., None]
    steps /= torch.where(scales == 0, 1.0, scales)[..., None]
    codes = steps.round_().clamp_(first, last).sub_(first).to(torch.uint8).flatten(1)
    if not coding.even:
        numbers = np.searchsorted(coding.levels, np.arange(first, last + 1)).astype(np.uint8)
        codes = torch.from_numpy(numbers[codes.numpy()])
    return Codes(codes, scales, zeros)
