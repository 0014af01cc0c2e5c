"""Finds the tensor that plays each role, and checks that it fits."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor
from forerun._models.blocks.base import WeightSpec
from forerun._models.model_config import ModelConfig
from forerun._models.network import Network, build_network
from forerun._models.weight import Weight

_REMEDY = "check that the config and the weights belong together"


@dataclass(frozen=True)
class Finder:
    place: Path
    tensors: Mapping[str, StoredTensor]
    names: Mapping[str, str]  # by role, with {} for the layer
    transposed: bool = False
    interleaved: bool = False
    norm_addend: float = 0.0

    def network(
        self, family: str, config: ModelConfig, context: int, must_use: Collection[str]
    ) -> Network:
        """Refuses a tensor in `must_use` that no block uses: without it the logits are wrong."""
        network = build_network(family, config, context, self._find)
        used = {weight.stored.name for weight in network.weights}
        if unused := sorted(set(must_use) - used):
            raise ModelError(
                f"{self.place} has the tensor {unused[0]}, which is not supported in a "
                f"{family} model with this config; {_REMEDY}"
            )
        return network

    def _find(self, spec: WeightSpec) -> Weight:
        name, shape = f"{spec.role}.{spec.kind}", spec.shape
        first_row, rows = self._place_in_fused(spec)
        transposed = self.transposed and spec.layer is not None and len(shape) == 2
        expected = (shape[1], rows) if transposed else (rows, *shape[1:])
        return Weight(
            name if spec.layer is None else f"layers.{spec.layer}.{name}",
            self._stored(f"{self.names[spec.role].format(spec.layer)}.{spec.kind}", expected),
            shape,
            first_row=first_row,
            transposed=transposed,
            interleaved_heads=spec.rope_heads if self.interleaved else 0,
            addend=self.norm_addend if name.endswith("norm.weight") else 0.0,
        )

    def _place_in_fused(self, spec: WeightSpec) -> tuple[int, int]:
        """The weight's first row in its stored tensor, and the rows of that whole tensor."""
        fused = [role for role in spec.siblings if self.names[role] == self.names[spec.role]]
        if not fused:
            return 0, spec.shape[0]
        sizes = [spec.siblings[role] for role in fused]
        return sum(sizes[: fused.index(spec.role)]), sum(sizes)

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
