"""Quantised tensors whose scales a file stores as tensors of their own, each joined into one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from forerun._formats.files import damaged
from forerun._formats.tensors import (
    BLOCKS,
    FLOAT_TYPES,
    RAW_E4M3,
    RAW_E8M0,
    RAW_U8,
    SCALED,
    StoredTensor,
    to_floats,
)

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

_FP8_SCALES = ("_scale_inv", "_scale")  # despite the name, both are factors
# These scale activations and caches to 8-bit floats, which are never used here.
_INPUT_SCALES = (".input_scale", ".activation_scale", "_activation_scale")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")


@dataclass(frozen=True)
class _Joined(StoredTensor):
    codes: StoredTensor  # as a matrix
    scales: StoredTensor  # likewise

    @property
    def parts(self) -> tuple[StoredTensor, ...]:
        return self.codes, self.scales

    def _scales(self, rows: "NDArray[np.int64]") -> "NDArray[np.float32]":
        """These rows of the scales, which are in ascending order."""
        import numpy as np

        data = self.scales.read(int(rows[0]), int(rows[-1]) + 1)
        if self.scales.type in FLOAT_TYPES:
            values = to_floats(data, self.scales.type)
        else:
            exponents = np.frombuffer(data, np.uint8).astype(np.int32) - 127
            with np.errstate(over="ignore"):
                values = np.ldexp(np.float32(1), exponents)
        return np.asarray(values.reshape(-1, self.scales.shape[1])[rows - rows[0]], np.float32)


@dataclass(frozen=True)
class _Mxfp4(_Joined):
    """Reads as GGUF's MXFP4."""

    def read(self, start: int, stop: int) -> bytes:
        import numpy as np

        # Here a byte holds columns 2i and 2i + 1 of its block. In GGUF it holds i and i + 16.
        first, second = np.frombuffer(self.codes.read(start, stop), "<u8").reshape(-1, 2).T
        low = np.uint64(0x0F0F0F0F0F0F0F0F)
        even = ((first & low) | (second & low) << 4).view(np.uint8)
        odd = ((first >> 4 & low) | (second & ~low)).view(np.uint8)
        blocks = np.empty(len(first), [("exponent", "u1"), ("nibbles", "V16")])
        blocks["exponent"] = np.frombuffer(self.scales.read(start, stop), np.uint8)
        blocks["nibbles"] = (odd.astype("<u2") << 8 | even).view("V16")
        return blocks.tobytes()


@dataclass(frozen=True)
class _Fp8(_Joined):
    """Reads as F32."""

    block: tuple[int, int]  # the rows and columns that share a scale, within one matrix

    def read(self, start: int, stop: int) -> bytes:
        import numpy as np

        if start >= stop:
            return b""
        (rows, columns), (height, width) = self.shape[-2:], self.block
        matrix, row = np.divmod(np.arange(start, stop), rows)
        scales = self._scales(matrix * -(-rows // height) + row // height)
        values = to_floats(self.codes.read(start, stop), "F8_E4M3").reshape(-1, columns)
        with np.errstate(all="ignore"):  # weights that are not finite are reported where used
            values *= scales if width == columns else scales.repeat(width, axis=1)[:, :columns]
        return values.tobytes()


@dataclass(frozen=True)
class _Factored(_Joined):
    """Reads as one of the SCALED types. There is one factor, or one for each matrix of a stack."""

    def read(self, start: int, stop: int) -> bytes:
        import numpy as np

        if start >= stop:
            return b""
        elements, size = BLOCKS[self.codes.type]
        factors = self._scales(np.arange(start, stop) * self.scales.shape[0] // self.codes.shape[0])
        layout = [("factor", "<f4"), ("codes", f"V{size}")]
        blocks = np.empty((stop - start, self.shape[-1] // elements), layout)
        blocks["factor"] = factors
        codes = np.frombuffer(self.codes.read(start, stop), f"V{size}")
        blocks["codes"] = codes.reshape(blocks.shape)
        return blocks.tobytes()


def can_read_quantization(config: object) -> bool:
    """Whether safetensors with this `quantization_config` can be read."""
    if not isinstance(config, Mapping):
        return False
    if config.get("quant_method") == "fp8":
        return config.get("fmt", "e4m3") == "e4m3" and _fp8_block(config) is not None
    return config.get("quant_method") == "mxfp4"


def _fp8_block(config: object) -> tuple[int, int] | None:
    """None if it is malformed."""
    size = config.get("weight_block_size") if isinstance(config, Mapping) else None
    match (128, 128) if size is None else size:
        case [int(height), int(width)] if height > 0 and width > 0:
            return height, width
    return None


def join_mxfp4(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each pair `X_blocks` and `X_scales` of safetensors becomes `X`."""
    joined = dict(tensors)
    for codes in tensors.values():
        name = codes.name.removesuffix("_blocks")
        scales = tensors.get(f"{name}_scales")
        if name in tensors or not scales or not codes.type == scales.type == RAW_U8:
            continue
        if len(scales.shape) < 2 or 0 in scales.shape or codes.shape != (*scales.shape, 16):
            raise _misfit(codes, scales)
        *rows, blocks = scales.shape
        matrices = _as_matrix(codes, 16 * blocks), _as_matrix(scales, blocks)
        shape = (*rows, 32 * blocks)
        joined[name] = _Mxfp4(name, codes.file, codes.offset, "MXFP4", shape, *matrices)
        del joined[codes.name], joined[scales.name]
    return joined


def join_fp8(tensors: Mapping[str, StoredTensor], config: object) -> dict[str, StoredTensor]:
    """Each 8-bit matrix of safetensors takes in its scales. `config` is `quantization_config`."""
    joined = {n: t for n, t in tensors.items() if not n.endswith(_INPUT_SCALES + _CACHE_SCALES)}
    for name, codes in tensors.items():
        scales = next((tensors[name + end] for end in _FP8_SCALES if name + end in tensors), None)
        if name not in joined or codes.type != RAW_E4M3 or not scales:
            continue
        if len(codes.shape) < 2 or 0 in codes.shape:
            raise _misfit(codes, scales)
        *stack, rows, columns = codes.shape
        # The scales of whole matrices, or of rows, need not have the last axes.
        *stacked, down, across = scales.shape + (1,) * (len(codes.shape) - len(scales.shape))
        height, width = _fp8_block(config) or (0, 0)
        block = _share(rows, down, height), _share(columns, across, width)
        known = scales.type in (*FLOAT_TYPES, RAW_U8, RAW_E8M0)
        if stacked != stack or 0 in block or not known:
            raise _misfit(codes, scales)
        matrices = _as_matrix(codes, columns), _as_matrix(scales, across)
        joined[name] = _Fp8(name, codes.file, codes.offset, "F32", codes.shape, *matrices, block)
        joined.pop(scales.name, None)
    return joined


def _share(size: int, scales: int, block: int) -> int:
    """How many items along an axis share a scale; 0 if that many scales do not fit."""
    fitting = (share for share in (size, block, 1) if share and -(-size // share) == scales)
    return next(fitting, 0)


def join_factors(tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Each `X.weight` of a GGUF file, in NVFP4 or 8-bit floats, takes in its `X.scale`."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        stem, type = name.removesuffix(".weight"), f"{codes.type}_SCALED"
        if stem == name or type not in SCALED or len(codes.shape) < 2:
            continue
        joined.pop(f"{stem}.input_scale", None)
        if scales := joined.pop(f"{stem}.scale", None):
            if scales.type not in FLOAT_TYPES or scales.shape not in ((1,), codes.shape[:-2]):
                raise _misfit(codes, scales)
            matrices = _as_matrix(codes, codes.shape[-1]), _as_matrix(scales, 1)
            joined[name] = _Factored(name, codes.file, codes.offset, type, codes.shape, *matrices)
    return joined


def _as_matrix(tensor: StoredTensor, columns: int) -> StoredTensor:
    return replace(tensor, shape=(math.prod(tensor.shape) // columns, columns))


def _misfit(codes: StoredTensor, scales: StoredTensor) -> Exception:
    return damaged(
        scales.path,
        f"the scales {scales.name}, of shape {list(scales.shape)} and type {scales.type}, do not "
        f"fit {codes.name}, of shape {list(codes.shape)}",
    )
