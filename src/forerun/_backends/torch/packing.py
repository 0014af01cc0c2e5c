"""Brings quantised matrices to the device in their forms, a piece at a time."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.codes import Codes, round_to, stored_codes
from forerun._backends.torch.forms import Form
from forerun._backends.torch.kernels import Kernels
from forerun._backends.torch.packed import Coded, Int4, Int8, Nibbles, Quantised, planes

Piece = tuple[str, bytes, Tensor]  # some rows: their stored type, their bytes and their weights


class Packer:
    """It keeps the small tables that matrices share."""

    def __init__(self, place: torch.device, dtype: torch.dtype, kernels: Kernels | None) -> None:
        self._place, self._dtype, self._kernels = place, dtype, kernels
        self._nibbles: dict[tuple[str, int], Nibbles] = {}
        self._levels: dict[Sequence[int], Tensor] = {}

    def pack(self, pieces: Iterable[Piece], form: Form, rows: int, inputs: int) -> Quantised:
        """For a form with a kernel, all pieces but the last have whole panels."""
        tensors: list[Tensor] = []
        start, height = 0, form.padded(rows)
        for type, data, values in pieces:
            if form.rounded:
                codes = round_to(values, form.coding, form.dtype)
            else:
                codes = stored_codes(data, type, values)
            parts = self._encode(codes, form)
            tensors = tensors or [self._room(part, height) for part in parts]
            for whole, part in zip(tensors, parts, strict=True):
                whole[start : start + len(part)].copy_(part)
            start += len(values)
        return self._matrix(tensors, form, rows if rows < height else None, inputs)

    def _room(self, part: Tensor, height: int) -> Tensor:
        if part.dim() == 3:  # the 4-bit kernel's scales
            sizes = part.shape[1], height, 2
            return part.new_empty(sizes, device=self._place).transpose(0, 1)
        return part.new_empty((height, *part.shape[1:]), device=self._place)

    def _encode(self, coded: Codes, form: Form) -> list[Tensor]:
        coding, (rows, _) = form.coding, coded.codes.shape
        codes, scales, zeros = (
            functional.pad(x, (0, 0, 0, form.padded(rows) - rows)) for x in coded
        )

        def held(floats: Tensor) -> Tensor:
            # The weights fit the type, but a group of zeros may have any scale.
            most = torch.finfo(form.dtype).max
            return floats.clamp(-most, most).to(form.dtype)

        if form.kind == "coded":
            floats = [scales, zeros] if coding.has_zeros else [scales]
            return [*_in_planes(codes, coding.bits), *map(held, floats)]
        if form.kind == "int8":
            return [(codes ^ 128).view(torch.int8), held(scales[:, 0])]
        # The level 0 gets the code that the kernel takes for 0, or the nearest that leaves room.
        centre = 8 if form.kind == "int4" else min(17 * 8, 255 - coding.levels[-1])
        if coding.even:
            codes = codes + (centre + coding.levels[0])
        else:
            codes = (torch.tensor(coding.levels) + centre).to(torch.uint8)[codes.int()]
        if form.kind == "digits":
            codes = torch.stack([codes >> 4, codes & 15], 2).flatten(1)
            zeros = (zeros + (17 * 8 - centre) * scales) / 17
        assert self._kernels
        return [self._kernels.pack(codes), held(torch.stack([scales, zeros], 2))]

    def _matrix(
        self, tensors: list[Tensor], form: Form, outputs: int | None, inputs: int
    ) -> Quantised:
        if form.kind == "coded":
            levels = form.coding.levels
            if not form.coding.even and levels not in self._levels:
                self._levels[levels] = self._floats(levels)
            return Coded(tensors, inputs, self._dtype, form.coding, self._levels.get(levels))
        assert self._kernels
        if form.kind == "int8":
            return Int8(tensors, outputs, inputs, self._kernels)
        if (key := (form.kind, inputs)) not in self._nibbles:
            digits = self._floats((16, 1)) if form.kind == "digits" else None
            places = self._kernels.places(inputs if digits is None else 2 * inputs)
            self._nibbles[key] = Nibbles(self._kernels, places, digits)
        return Int4(tensors, outputs, inputs, self._nibbles[key])

    def _floats(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor(numbers, dtype=self._dtype, device=self._place)


def _in_planes(codes: Tensor, bits: int) -> list[Tensor]:
    packed = []
    for width in planes(bits):
        first, *others = (codes & (1 << width) - 1).chunk(8 // width, 1)
        for number, columns in enumerate(others, 1):
            first = first | columns << width * number
        packed.append(first)
        codes = codes >> width % 8
    return packed
