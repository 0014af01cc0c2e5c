"""Chooses the formats of LoRA adapters, and checks their copies of the base's matrices."""

from collections.abc import Iterator, Mapping

from forerun._errors import ModelError
from forerun._formats.tensors import BLOCKS, FLOAT_TYPES
from forerun._models.adapter import Adapter
from forerun._models.exact_math import power
from forerun._models.weight import Weight
from forerun._native import Format

_FLOATS = {"F32": Format.f32, "F16": Format.f16, "BF16": Format.bf16}
_COMPARED = 1 << 21  # weights at a time


def adapter_formats(
    adapter: Adapter, embedding: Weight, base: Mapping[Weight, Format]
) -> dict[Weight, Format]:
    """On a float matrix, the factors stay as they are stored.

    On a quantised one, A is q8 and reads the same rounded input. B has only as many columns as the
    rank, which blocks of 32 would pad, so it takes 16-bit floats.
    """

    def floats(factor: Weight, matrix: Weight) -> Format:
        kept = _FLOATS.get(factor.stored.type, Format.f32)
        return Format.f16 if kept is Format.f32 and is_quantised(matrix) else kept

    def is_quantised(matrix: Weight) -> bool:
        return base[matrix] not in _FLOATS.values()

    formats = {}
    if term := adapter.embedding:
        formats = {term.a: floats(term.a, embedding), term.b: floats(term.b, embedding)}
    for matrix, (a, b, _) in adapter.linears.items():
        formats[a] = Format.q8 if is_quantised(matrix) else floats(a, matrix)
        formats[b] = floats(b, matrix)
    return formats


def compare_copy(copy: Weight, own: Weight) -> Iterator[bytes]:
    """Requires that each row is the model's, but for rounding. As a packed entry, it is empty."""
    import numpy as np

    elements, size = BLOCKS[own.stored.type]
    bits = 8 if own.stored.type in FLOAT_TYPES else min(8 * size / elements, 8)
    tolerance, (rows, columns) = 8 * power(0.5, bits), own.shape
    step = max(1, _COMPARED // columns)
    for start in range(0, rows, step):
        theirs, ours = (each.floats(start, min(rows, start + step)) for each in (copy, own))
        with np.errstate(all="ignore"):
            allowed = tolerance**2 * np.square(theirs).sum(1) + 1e-10 * columns
            alike = np.isfinite(allowed) & (np.square(theirs - ours).sum(1) <= allowed)
        if not alike.all():
            raise ModelError(
                f"tensor {copy.stored.name} in {copy.stored.path} differs from the model's own at "
                f"token {start + alike.argmin()}: the adapter is for another model, or has trained "
                "embeddings, which are not supported; load it with its own base, or merge it"
            )
    yield b""
