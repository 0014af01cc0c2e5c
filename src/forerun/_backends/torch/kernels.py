"""PyTorch's packed matrix operations, and where each is worth using.

The 4-bit one computes with the weights (code - 8) * scale + zero, in groups along the inputs. The
8-bit one has a scale for each row. Both take their scales in the type of the inputs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

PANEL_ROWS = 64  # every device lays out this many rows together, or a divisor of it
MOST_OUTPUTS = 1 << 18  # for one call: a CUDA grid has room for 65,535 tiles of 8 rows


class Places(NamedTuple):
    """Within a packed panel, a code is nibble number rows[row] + columns[column]."""

    rows: Tensor
    columns: Tensor


class Kernels:
    """This base class is the CPU's."""

    has_int8 = True
    most_rows = 32  # with more inputs, widening the matrix and multiplying that is faster
    free_rows = 1  # so many inputs cost no more than one

    def __init__(self, place: torch.device) -> None:
        self.place = place

    def pack(self, codes: Tensor) -> Tensor:
        """From uint8 (rows, columns) on the host to (rows, words), in the device's own order."""
        return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 2)

    def multiply(self, x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
        """`scales` is (groups, rows, 2), with the zeros. All must be contiguous."""
        return torch._weight_int4pack_mm_for_cpu(x, packed, group, scales)

    def places(self, columns: int) -> Places:
        """The order is private, and differs even between CPUs. So it is found by packing."""
        numbers = torch.arange(PANEL_ROWS * columns).view(PANEL_ROWS, columns)
        sources = torch.zeros_like(numbers).flatten()
        for shift in range(0, numbers.numel().bit_length(), 4):
            packed = self.pack((numbers >> shift & 15).to(torch.uint8)).cpu().view(torch.uint8)
            sources |= torch.stack([packed & 15, packed >> 4], 2).flatten().long() << shift
        places = sources.argsort().view_as(numbers).int()
        by_row, by_column = places[:, 0].clone(), places[0] - places[0, 0]
        return Places(by_row.to(self.place), by_column.to(self.place))


class GpuKernels(Kernels):
    def pack(self, codes: Tensor) -> Tensor:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).contiguous().to(self.place)
        packed = torch._convert_weight_to_int4pack(pairs, _inner_tiles(codes.shape[1]))
        return packed.view(len(codes), -1)

    def multiply(self, x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
        tiles = _inner_tiles(x.shape[1])
        tiled = packed.view(-1, x.shape[1] // (16 * tiles), 32, tiles // 2)
        return torch._weight_int4pack_mm(x, tiled, group, scales)


class CudaKernels(GpuKernels):
    # Its 8-bit operation sums each result in one thread. Two 4-bit halves use the tensor cores.
    has_int8 = False
    most_rows = 256
    free_rows = 16


def _inner_tiles(columns: int) -> int:
    """Tiles of 16 columns that are loaded at once."""
    return next(tiles for tiles in (8, 4, 2) if columns % (16 * tiles) == 0)


def kernels_for(place: torch.device, dtype: torch.dtype) -> Kernels | None:
    """None if the device has no fast ones for this type."""
    if place.type == "cpu":  # x86 has vector code only for bfloat16
        return Kernels(place) if dtype == torch.bfloat16 else None
    if place.type == "mps":
        return GpuKernels(place)
    # ROCm has them on a few data-centre cards only, and numbers its capabilities otherwise.
    if place.type != "cuda" or torch.version.hip:
        return None
    ampere = torch.cuda.get_device_capability(place) >= (8, 0)
    return CudaKernels(place) if ampere and dtype == torch.bfloat16 else None
