"""Matrices that stay quantised on the device.

A few rows go through a packed kernel, if the form has one. Otherwise the matrix is widened, a piece
at a time. No choice here depends on a tensor's values, so a pass can be replayed or compiled.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.codes import Coding
from forerun._backends.torch.kernels import MOST_OUTPUTS, PANEL_ROWS, Kernels, Places
from forerun._backends.torch.matrix import Matrix


def piece_weights(place: torch.device) -> int:
    """How many are widened at a time: what a CPU's cache holds, or what keeps a GPU busy."""
    return 1 << 19 if place.type == "cpu" else 1 << 24


class Quantised(Matrix):
    """The first axis of each tensor is the rows, of which some at the end may be padding."""

    def __init__(
        self, tensors: Sequence[Tensor], outputs: int | None, inputs: int, dtype: torch.dtype
    ) -> None:
        self._tensors, self._outputs, self._inputs = tuple(tensors), outputs, inputs
        self.dtype = dtype

    @abstractmethod
    def widened(self) -> Tensor:
        """All its rows, with the padding."""

    @abstractmethod
    def _of(self, tensors: Sequence[Tensor]) -> Self:
        """The same form, with other rows."""

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = self._product(x.reshape(-1, self._inputs))
        if self._outputs is not None:
            product = product[:, : self._outputs].contiguous()
        product = product.view(*x.shape[:-1], product.shape[1])
        return product if bias is None else product + bias

    def rows(self, ids: Tensor) -> Tensor:
        chosen = self._of([each.index_select(0, ids.flatten()) for each in self._tensors])
        return chosen.widened().view(*ids.shape, self._inputs)

    def expert(self, number: int, count: int) -> Self:
        size = self._height // count
        return self._part(number * size, size)

    def experts(self, numbers: Tensor, count: int) -> Self:
        stacked = [torch.unflatten(each, 0, (count, -1)) for each in self._tensors]
        return self._of([each.index_select(0, numbers).flatten(0, 1) for each in stacked])

    def each_times(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.shape[1] == 1:
            return _fused(x, self.widened().view(x.shape[0], -1, self._inputs))[:, None]
        size = self._height // x.shape[0]
        step, products = max(1, piece_weights(x.device) // (size * self._inputs)), []
        for first in range(0, x.shape[0], step):
            matrices = self._part(first * size, step * size).widened().view(-1, size, self._inputs)
            products.append(torch.bmm(x[first : first + step], matrices.mT))
        return _joined(products, 0)

    def all_times(self, x: Tensor, count: int) -> Tensor:
        return torch.unflatten(self._product(x), 1, (count, -1)).transpose(0, 1)

    @property
    def _height(self) -> int:
        return self._tensors[0].shape[0]

    def _part(self, start: int, size: int) -> Self:
        return self._of([each[start : start + size] for each in self._tensors])

    def _pieces(self, size: int) -> list[Self]:
        if self._height <= size:
            return [self]
        return [self._part(start, size) for start in range(0, self._height, size)]

    def _product(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() and x.shape[0] == 1:
            return _fused(x, self.widened())[None]
        size = PANEL_ROWS * max(1, piece_weights(x.device) // (PANEL_ROWS * self._inputs))
        return _joined([functional.linear(x, piece.widened()) for piece in self._pieces(size)], 1)


def planes(bits: int) -> list[int]:
    """Codes are cut into parts of these widths, from their lowest bits, so that bytes are full."""
    return [width for width in (8, 4, 2, 1) if bits & width]


class Coded(Quantised):
    """Any coding, with only ordinary operations. Its tensors: the planes, scales, and any zeros.

    In a plane, a row's bytes hold its first columns in their lowest bits, and so on upwards.
    """

    def __init__(
        self,
        tensors: Sequence[Tensor],
        inputs: int,
        dtype: torch.dtype,
        coding: Coding,
        levels: Tensor | None,
    ) -> None:
        """`levels` are the coding's, if they are uneven."""
        super().__init__(tensors, None, inputs, dtype)
        self._coding, self._levels = coding, levels
        self._planes, self._first = planes(coding.bits), coding.levels[0]

    def widened(self) -> Tensor:
        codes, low = _unpacked(self._tensors[0], self._planes[0]), self._planes[0]
        for width, plane in zip(self._planes[1:], self._tensors[1:], strict=False):
            codes, low = codes | _unpacked(plane, width) << low, low + width
        if self._levels is None:
            levels = codes.to(self.dtype).add_(self._first)
        else:
            levels = self._levels.index_select(0, codes.flatten().int()).view(codes.shape)
        return _scaled(levels, *self._tensors[len(self._planes) :])

    def _of(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(tensors, self._inputs, self.dtype, self._coding, self._levels)


class _WithKernel(Quantised):
    _kernels: Kernels

    @abstractmethod
    def _multiply(self, x: Tensor) -> Tensor: ...

    def each_times(self, x: Tensor) -> Tensor:
        count, rows, compiling = x.shape[0], x.shape[1], torch.compiler.is_compiling()
        if rows == 1 and _at_most(count, self._kernels.free_rows):
            # One call gives every row to every expert, and each keeps its own.
            return self._product(x[:, 0]).view(count, count, -1).diagonal().T[:, None]
        # A graph with a call for each of many experts would take very long to compile.
        if (rows == 1 and _at_most(count, 16)) if compiling else rows <= self._kernels.most_rows:
            return torch.stack([self.expert(n, count)._product(x[n]) for n in range(count)])
        return super().each_times(x)

    def _product(self, x: Tensor) -> Tensor:
        # Compiled passes are short, and one graph serves all their lengths.
        if not torch.compiler.is_compiling() and x.shape[0] > self._kernels.most_rows:
            return super()._product(x)
        return _joined([piece._multiply(x.contiguous()) for piece in self._pieces(MOST_OUTPUTS)], 1)


class Int8(_WithKernel):
    """Its tensors: int8 (rows, inputs), and a scale for each row."""

    def __init__(
        self, tensors: Sequence[Tensor], outputs: int | None, inputs: int, kernels: Kernels
    ) -> None:
        super().__init__(tensors, outputs, inputs, tensors[1].dtype)
        self._kernels = kernels

    def widened(self) -> Tensor:
        return self._tensors[0] * self._tensors[1][:, None]

    def _of(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(tensors, None, self._inputs, self._kernels)

    def _multiply(self, x: Tensor) -> Tensor:
        return torch._weight_int8pack_mm(x, *self._tensors)


class Nibbles(NamedTuple):
    """What matrices of one width in the 4-bit kernel's form have in common."""

    kernels: Kernels
    places: Places
    digits: Tensor | None  # 16 and 1, if each weight takes two columns


class Int4(_WithKernel):
    """Its tensors: packed codes, and (rows, groups, 2) for scales and zeros, with groups outermost.

    An 8-bit weight takes two columns, for its high and low digit. They share their group's scale,
    and the input is given twice: times 16, and as it is.
    """

    def __init__(
        self, tensors: Sequence[Tensor], outputs: int | None, inputs: int, nibbles: Nibbles
    ) -> None:
        super().__init__(tensors, outputs, inputs, tensors[1].dtype)
        self._nibbles, self._kernels = nibbles, nibbles.kernels

    def widened(self) -> Tensor:
        by_row, by_column = self._nibbles.places
        places = (by_row[:, None] + by_column).flatten()
        codes = _nibble(self._panels().index_select(1, places >> 1), places)
        return self._values(codes.view(-1, by_column.shape[0]), self._tensors[1])

    def rows(self, ids: Tensor) -> Tensor:
        (by_row, by_column), flat = self._nibbles.places, ids.flatten()
        places = by_row[flat % PANEL_ROWS, None] + by_column
        codes = _nibble(self._panels()[flat[:, None] // PANEL_ROWS, places >> 1], places)
        return self._values(codes, self._tensors[1][flat]).view(*ids.shape, self._inputs)

    def experts(self, numbers: Tensor, count: int) -> Self:
        packed, scales = self._tensors[0], self._tensors[1].transpose(0, 1)
        packed = torch.unflatten(packed, 0, (count, -1)).index_select(0, numbers).flatten(0, 1)
        scales = torch.unflatten(scales, 1, (count, -1)).index_select(1, numbers).flatten(1, 2)
        return self._of([packed, scales.transpose(0, 1)])

    def _of(self, tensors: Sequence[Tensor]) -> Self:
        return type(self)(tensors, None, self._inputs, self._nibbles)

    def _multiply(self, x: Tensor) -> Tensor:
        if self._nibbles.digits is not None:
            x = (x[..., None] * self._nibbles.digits).flatten(1)
        scales = self._tensors[1].transpose(0, 1).contiguous()  # a copy only for a part
        return self._kernels.multiply(x, self._tensors[0], x.shape[1] // scales.shape[0], scales)

    def _panels(self) -> Tensor:
        packed = self._tensors[0]
        return packed.view(-1, PANEL_ROWS * packed.shape[1]).view(torch.uint8)

    def _values(self, codes: Tensor, scales: Tensor) -> Tensor:
        if self._nibbles.digits is None:
            return _scaled(codes.to(self.dtype).sub_(8), scales[..., 0], scales[..., 1])
        codes = codes[:, ::2] << 4 | codes[:, 1::2]
        return _scaled(codes.to(self.dtype).sub_(17 * 8), scales[..., 0], 17 * scales[..., 1])


def _nibble(pairs: Tensor, places: Tensor) -> Tensor:
    return pairs >> (4 * (places & 1)).to(torch.uint8) & 15


def _unpacked(plane: Tensor, width: int) -> Tensor:
    if width == 8:
        return plane
    shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=plane.device)
    return (plane[:, None] >> shifts[:, None]).flatten(1) & (1 << width) - 1


def _scaled(levels: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Tensor:
    """It may overwrite `levels`. The others are (rows, groups)."""
    groups, scales = (
        torch.unflatten(levels, 1, (scales.shape[1], -1)),
        scales.to(levels.dtype)[..., None],
    )
    if zeros is None:
        return groups.mul_(scales).flatten(1)
    return torch.addcmul(zeros[..., None], groups, scales).flatten(1)


def _fused(x: Tensor, weights: Tensor) -> Tensor:
    """For one row. A compiler makes one kernel of this and the widening, which stores no weight."""
    return (x.float() * weights.float()).sum(-1).to(x.dtype)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _at_most(size: int, most: int) -> bool:
    """While compiling, it is false for a size that may vary, and so causes no second graph."""
    if not torch.compiler.is_compiling():
        return size <= most
    return torch.fx.experimental.symbolic_shapes.has_static_value(size) and size <= most
