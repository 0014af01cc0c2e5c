"""Tensors as they lie in files."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.handles import ModelFile

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

FLOAT_TYPES = ("F32", "F16", "BF16")

# For each type that can be read: the elements in a block, and the block's bytes.
BLOCKS = {
    "F32": (1, 4),
    "F16": (1, 2),
    "BF16": (1, 2),
    "F8_E4M3": (1, 1),
    "Q1_0": (128, 18),
    "Q2_0": (64, 18),
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "IQ1_S": (256, 50),
    "IQ1_M": (256, 56),
    "IQ2_XXS": (256, 66),
    "IQ2_XS": (256, 74),
    "IQ2_S": (256, 82),
    "IQ3_XXS": (256, 98),
    "IQ3_S": (256, 110),
    "IQ4_NL": (32, 18),
    "IQ4_XS": (256, 136),
    "TQ1_0": (256, 54),
    "TQ2_0": (256, 66),
    "MXFP4": (32, 17),
    "NVFP4": (64, 36),
    "NVFP4_SCALED": (64, 40),
    "F8_E4M3_SCALED": (1, 5),
}
# No file has these. A block is a float32 factor, and then a block of the other type (scaled.py).
SCALED = {"NVFP4_SCALED": "NVFP4", "F8_E4M3_SCALED": "F8_E4M3"}

# Safetensors of a byte an element, which are weights only when codes and scales are joined.
RAW_TYPES = RAW_U8, RAW_E4M3, RAW_E8M0 = (
    "safetensors U8",
    "safetensors F8_E4M3",
    "safetensors F8_E8M0",
)
_SIZES = BLOCKS | dict.fromkeys(RAW_TYPES, (1, 1))


def stored_bytes(type: str, elements: int) -> int:
    block_elements, block_bytes = _SIZES[type]
    return elements // block_elements * block_bytes


@dataclass(frozen=True)
class StoredTensor:
    """Row-major. If its type is in BLOCKS, its reader has checked that it lies within the file."""

    name: str
    file: ModelFile
    offset: int
    type: str
    shape: tuple[int, ...]

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def parts(self) -> tuple["StoredTensor", ...]:
        """The tensors that `read` makes it from; none if the file holds it as it is read."""
        return ()

    def require_readable(self) -> None:
        if self.type not in BLOCKS:
            types = ", ".join(type for type in BLOCKS if type not in SCALED)
            raise ModelError(
                f"tensor {self.name} in {self.path} has type {self.type}, which is not supported; "
                f"use a file with one of {types}"
            )

    def read(self, start: int, stop: int) -> bytes:
        """Rows [start, stop), counted over all axes but the last. In a vector, each item is one."""
        row = stored_bytes(self.type, self.shape[-1] if self.shape[1:] else 1)
        self.file.settle()
        return self.file.read(self.offset + start * row, (stop - start) * row)


def require_apart(tensors: Iterable[StoredTensor]) -> None:
    """Refuses overlapping tensors, which would let a small file ask for any amount of memory."""
    filled = [tensor for tensor in tensors if tensor.type in _SIZES and 0 not in tensor.shape]
    for before, after in itertools.pairwise(sorted(filled, key=lambda tensor: tensor.offset)):
        if before.offset + stored_bytes(before.type, math.prod(before.shape)) > after.offset:
            raise damaged(after.path, f"tensors {before.name} and {after.name} overlap")


def to_floats(data: bytes, type: str) -> "NDArray[np.float32]":
    """The elements of some whole blocks, as a new flat array."""
    import numpy as np

    if type == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if type in FLOAT_TYPES:
        return np.frombuffer(data, "<f4" if type == "F32" else "<f2").astype(np.float32)
    blocks = np.frombuffer(data, np.uint8).reshape(-1, BLOCKS[type][1])
    with np.errstate(all="ignore"):  # weights that are not finite are reported where they are used
        return np.asarray(_dequantize(blocks, type), np.float32).reshape(-1)


def _dequantize(blocks: "NDArray[np.uint8]", type: str) -> "NDArray[Any]":
    """A row for each block. The gguf library has all types but the newest."""
    import numpy as np

    if type in SCALED:
        factors = blocks[:, :4].copy().view("<f4")
        return np.asarray(_dequantize(blocks[:, 4:], SCALED[type]) * factors)
    if type == "F8_E4M3":
        # In a half's place, these bits are worth 1/256 as much.
        sizes = (np.arange(128, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * 256
        sizes[127] = np.nan
        return np.concatenate([sizes, -sizes]).take(blocks)
    if type in ("Q1_0", "Q2_0"):
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8)
        integers = 2 * bits - 1 if type == "Q1_0" else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return np.asarray(integers * blocks[:, :2].copy().view("<f2").astype(np.float32))
    import gguf

    # The library takes 16 rows at a time, so short rows would be slow.
    rows = blocks.reshape(-1, math.gcd(len(blocks), 1024) * blocks.shape[1])
    values = gguf.dequantize(rows, gguf.GGMLQuantizationType[type])
    return np.asarray(values).reshape(-1, BLOCKS[type][0])
