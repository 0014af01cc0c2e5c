"""Packed q4 and q8 matrices, back in the row-major blocks of GGUF files."""

import numpy as np
from numpy.typing import NDArray

from forerun._native import PANEL_ROWS, Format


def ggml_rows(packed: memoryview, format: Format, rows: int, columns: int) -> NDArray[np.uint8]:
    """Shape (rows, bytes in a row). The layout of a panel is in native/layout.h."""
    blocks = columns // 32
    units = np.frombuffer(packed, np.uint8).reshape(-(-rows // PANEL_ROWS), blocks, -1)
    scales = units[..., : 2 * PANEL_ROWS].reshape(-1, blocks, PANEL_ROWS, 2).swapaxes(1, 2)
    codes = units[..., 2 * PANEL_ROWS :].reshape(len(units), blocks, -1, PANEL_ROWS, 4)
    codes = codes.transpose(0, 3, 1, 2, 4)  # panel, row, block, group, column
    if format is Format.q4:
        nibbles = np.stack([codes & 15, codes >> 4], axis=-2).reshape(*codes.shape[:3], 2, 16)
        codes = nibbles[..., 0, :] | nibbles[..., 1, :] << 4
    whole = np.concatenate([scales, codes.reshape(*scales.shape[:3], -1)], axis=-1)
    return whole.reshape(len(units) * PANEL_ROWS, -1)[:rows]
