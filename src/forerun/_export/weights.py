"""A network's weights as the buffers of a module: floats, or integers with their scales."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from forerun._backends.native.weights import choose_formats
from forerun._backends.torch.weights import load_stack, stacks
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._progress import progress_bar
from forerun._settings.options import Quant

GROUP = 32  # weights that share a scale

# Quantises a matrix. Returns its tensors by name suffix, such as "codes" and "scales". The first
# dimension of each tensor is the matrix's rows.
Quantise = Callable[[Weight, Format], Mapping[str, Tensor]]


def export_formats(network: Network, quant: Quant) -> dict[Weight, Format]:
    """The native backend's choice where that is q4 or q8 in whole groups, and otherwise float32."""

    def settle(weight: Weight, format: Format) -> Format:
        integers = format in (Format.q4, Format.q8) and weight.shape[-1] % GROUP == 0
        return format if integers else Format.f32

    return {w: settle(w, format) for w, format in choose_formats(network, quant).items()}


class Weights(nn.Module):
    def __init__(
        self, network: Network, formats: Mapping[Weight, Format], quantise: Quantise, shown: bool
    ) -> None:
        super().__init__()
        self.formats = {weight.name: format for weight, format in formats.items()}
        tensors: dict[str, Tensor] = {}
        with progress_bar("Reading weights", len(formats), shown=shown, unit="tensor") as done:
            for stack in stacks(network):
                name, format = stack[0].name, formats[stack[0]]
                if format is Format.f32:
                    tensors[name] = load_stack(stack, torch.device("cpu"), torch.float32)
                else:
                    parts = [quantise(weight, format) for weight in stack]
                    for key in parts[0]:
                        tensors[f"{name}.{key}"] = torch.cat([part[key] for part in parts])
                done(len(stack))
        self._names = list(tensors)
        for name, tensor in tensors.items():
            self.register_buffer(name.replace(".", "_"), tensor)

    def by_name(self) -> dict[str, Tensor]:
        """To be called while tracing, when the tracer has swapped in its own buffers."""
        return {name: self.get_buffer(name.replace(".", "_")) for name in self._names}


def split_blocks(rows: NDArray[np.uint8], format: Format) -> tuple[Tensor, Tensor]:
    """From rows of Q4_0 or Q8_0 blocks to int8 (rows, columns) and float32 (rows, groups)."""
    blocks = rows.reshape(len(rows), -1, 2 + (GROUP // 2 if format is Format.q4 else GROUP))
    scales, codes = blocks[..., :2].copy().view(np.float16)[..., 0], blocks[..., 2:]
    if format is Format.q4:
        codes = np.concatenate([codes & 15, codes >> 4], -1) - np.uint8(8)
    integers = np.ascontiguousarray(codes).view(np.int8).reshape(len(rows), -1)
    return torch.from_numpy(integers), torch.from_numpy(scales.astype(np.float32))
