"""Finds the tensor that plays each role, and checks that it fits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor
from forerun._models.architecture import Architecture
from forerun._models.network import Network, build_network
from forerun._models.weight import Weight

_REMEDY = "check that the config and the weights belong together"


@dataclass(frozen=True)
class Finder:
    architecture: Architecture
    place: Path
    tensors: Mapping[str, StoredTensor]
    names: Mapping[str, str]  # by role, with {} for the layer
    transposed: bool = False
    interleaved: bool = False
    gain_addend: float = 0.0

    def network(self, must_use: Collection[str]) -> Network:
        """A tensor in `must_use` that has no role would be arithmetic left out in silence."""
        network = build_network(self.architecture, self._find)
        used = {weight.stored.name for weight in network.weights}
        if unused := sorted(set(must_use) - used):
            raise ModelError(
                f"{self.place} has the tensor {unused[0]}, which is not supported in a "
                f"{self.architecture.family} model with this config; {_REMEDY}"
            )
        return network

    def _find(self, role: str, layer: int | None, shape: tuple[int, ...]) -> Weight:
        part, ending = role.split(".")
        first_row, rows = self._place_in_fused(part) or (0, shape[0])
        transposed = self.transposed and layer is not None and len(shape) == 2
        expected = (shape[1], rows) if transposed else (rows, *shape[1:])
        interleaved = self.interleaved and part in ("query", "key")
        return Weight(
            role if layer is None else f"layers.{layer}.{role}",
            self._stored(f"{self.names[part].format(layer)}.{ending}", expected),
            shape,
            first_row=first_row,
            transposed=transposed,
            interleaved_heads=shape[0] // self.architecture.head_dim if interleaved else 0,
            addend=self.gain_addend if role.endswith("norm.weight") else 0.0,
        )

    def _place_in_fused(self, part: str) -> tuple[int, int] | None:
        """Its first row, and the rows of the whole tensor."""
        a = self.architecture
        kv_rows = a.kv_heads * a.head_dim
        rows = {"query": a.heads * a.head_dim, "key": kv_rows, "value": kv_rows}
        rows |= {"gate": a.intermediate_size, "up": a.intermediate_size}
        stacked = [other for other in rows if self.names.get(other) == self.names[part]]
        if part not in stacked:
            return None
        sizes = [rows[other] for other in stacked]
        return sum(sizes[: stacked.index(part)]), sum(sizes)

    def _stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if name not in self.tensors:
            raise ModelError(
                f"{self.place} has no tensor {name}, which its config calls for; {_REMEDY}"
            )
        stored = self.tensors[name]
        stored.require_readable()
        if stored.shape != shape:
            raise ModelError(
                f"tensor {name} in {stored.path} has shape {list(stored.shape)}, but the config "
                f"calls for {list(shape)}; {_REMEDY}"
            )
        if len(shape) == 1 and stored.type not in FLOAT_TYPES:
            raise ModelError(
                f"tensor {name} in {stored.path} is a quantised vector; convert it again"
            )
        return stored
