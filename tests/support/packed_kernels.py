"""CUDA's and MPS's packed 4-bit operations, imitated on the CPU with their layouts and limits.

The facts are from PyTorch's cuda/int4mm.cu, mps/operations/Quantized.mm and Quantized.metal.
"""

import contextlib

import pytest
import torch

from forerun._backends.torch import forms, kernels


def _cuda_order(rows, columns, tiles):
    """For each nibble of the packed words, from the lowest: the index of its code."""
    sizes = rows // 8, columns // (16 * tiles), 32, tiles // 2, 8
    tile, outer, lane, word, nibble = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
    within = 2 * (lane % 4) + 8 * (nibble % 4) + nibble // 4
    return (8 * tile + lane // 4) * columns + 16 * (outer * tiles + 2 * word) + within


def _mps_order(rows, columns, tiles):
    return torch.arange(rows * columns).view(rows // 8, columns // (16 * tiles), 32, tiles // 2, 8)


def _operations(order):
    shifts = torch.arange(0, 32, 4)

    def convert(pairs, tiles):
        assert pairs.dtype == torch.uint8
        assert pairs.is_contiguous()
        assert tiles in (2, 4, 8)
        assert 2 * pairs.shape[1] % (16 * tiles) == 0
        codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)
        packed = (codes.flatten()[order(*codes.shape, tiles)].long() << shifts).sum(-1).int()
        assert (
            packed.shape
            == torch.ops.aten._convert_weight_to_int4pack(pairs.to("meta"), tiles).shape
        )
        return packed

    def multiply(x, packed, group, scales):
        rows, columns, tiles = 8 * len(packed), x.shape[1], 2 * packed.shape[3]
        assert all(each.is_contiguous() for each in (x, packed, scales))
        assert (x.dim(), packed.dtype, scales.dtype) == (2, torch.int32, x.dtype)
        assert packed.shape[1:3] == (columns // (16 * tiles), 32)
        assert group in (32, 64, 128, 256)
        assert scales.shape == (columns // group, rows, 2)
        codes = (packed[..., None] >> shifts & 15).flatten().float()
        codes = codes[order(rows, columns, tiles).flatten().argsort()].view(rows, -1, group)
        scale, zero = scales.float().permute(2, 1, 0)[..., None]
        weights = ((codes - 8) * scale + zero).to(x.dtype).flatten(1)
        return (x.float() @ weights.float().T).to(x.dtype)

    return convert, multiply


class _CudaForms(kernels.Kernels):
    """CUDA's choices, on the CPU's real 4-bit kernel."""

    has_int8 = kernels.CudaKernels.has_int8
    most_rows, free_rows = kernels.CudaKernels.most_rows, kernels.CudaKernels.free_rows


_KINDS = {
    "none": (lambda place: None, None),
    "cpu": (kernels.Kernels, None),
    "cuda-forms": (_CudaForms, None),
    "cuda-layout": (kernels.CudaKernels, _cuda_order),
    "mps-layout": (kernels.GpuKernels, _mps_order),
}


@contextlib.contextmanager
def kernels_like(kind):
    """Meanwhile, the CPU has these kernels for every dtype. None changes nothing."""
    make, order = _KINDS[kind] if kind else (None, None)
    with pytest.MonkeyPatch.context() as patch:
        if make:
            patch.setattr(forms, "kernels_for", lambda place, dtype: make(place))
        if order:
            convert, multiply = _operations(order)
            patch.setattr(torch, "_convert_weight_to_int4pack", convert)
            patch.setattr(torch, "_weight_int4pack_mm", multiply)
        yield


def held_bytes(holder):
    """The memory of all tensors that it refers to, at any depth."""

    def tensors(each):
        if isinstance(each, torch.Tensor):
            yield each
        elif isinstance(each, dict | tuple):
            for item in each.values() if isinstance(each, dict) else each:
                yield from tensors(item)
        elif hasattr(each, "__dict__"):
            yield from tensors(vars(each))

    storages = (tensor.untyped_storage() for tensor in tensors(holder))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
