"""Tensors as they lie in files."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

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
    "Q4_0": (32, 18),
    "Q4_1": (32, 20),
    "Q5_0": (32, 22),
    "Q5_1": (32, 24),
    "Q8_0": (32, 34),
    "IQ4_NL": (32, 18),
    "Q2_K": (256, 84),
    "Q3_K": (256, 110),
    "Q4_K": (256, 144),
    "Q5_K": (256, 176),
    "Q6_K": (256, 210),
    "IQ4_XS": (256, 136),
}


def stored_bytes(type: str, elements: int) -> int:
    block_elements, block_bytes = BLOCKS[type]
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

    def require_readable(self) -> None:
        if self.type not in BLOCKS:
            raise ModelError(
                f"tensor {self.name} in {self.path} has type {self.type}, which is not supported; "
                f"use a file with one of {', '.join(BLOCKS)}"
            )

    def read(self, start: int, stop: int) -> bytes:
        """Rows [start, stop), counted over all axes but the last. In a vector, each item is one."""
        row = stored_bytes(self.type, self.shape[-1] if self.shape[1:] else 1)
        self.file.settle()
        return self.file.read(self.offset + start * row, (stop - start) * row)


def require_apart(tensors: Iterable[StoredTensor]) -> None:
    """Refuses overlapping tensors, which would let a small file ask for any amount of memory."""
    filled = [tensor for tensor in tensors if tensor.type in BLOCKS and 0 not in tensor.shape]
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
    import gguf

    with np.errstate(all="ignore"):  # weights that are not finite are reported where they are used
        blocks = np.frombuffer(data, np.uint8).reshape(-1, BLOCKS[type][1])
        floats = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type])
    return np.asarray(floats, np.float32).reshape(-1)
