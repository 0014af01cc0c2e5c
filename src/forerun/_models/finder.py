"""Finds the tensor that plays each role, and checks that it fits."""

import itertools
import math
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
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
    """A name has {} for the layer, and * if it stands for numbered pieces, such as experts."""

    place: Path
    tensors: Mapping[str, StoredTensor]
    names: Sequence[Mapping[str, str]]  # by role. The first name that the file has counts
    transposed: bool = False
    interleaved: bool = False
    alternating_experts: bool = False
    norm_addends: Mapping[str, float] = field(default_factory=dict)  # by role
    prefix: str = ""  # of the weights' names, to tell a draft head's from its model's
    _excused: set[str] = field(default_factory=set)

    def network(
        self, family: str, config: ModelConfig, context: int, must_use: Collection[str]
    ) -> Network:
        """Refuses a tensor in `must_use` that no block uses: without it the logits are wrong."""
        network = build_network(family, config, context, self)
        self.require_used(network.weights, must_use, f"a {family} model")
        return network

    def require_used(self, weights: Iterable[Weight], must_use: Collection[str], user: str) -> None:
        used = {piece.name for weight in weights for piece in weight.pieces}
        if unused := sorted(set(must_use) - used - self._excused):
            raise ModelError(
                f"{self.place} has the tensor {unused[0]}, which is not supported in {user} "
                f"with this config; {_REMEDY}"
            )

    def weight(self, spec: WeightSpec) -> Weight:
        name = self._name(spec.role, spec.kind, spec.layer)
        pieces, count = self._pieces(name), spec.experts or 1
        fused = [role for role in spec.siblings if self._name(role, spec.kind, spec.layer) == name]
        sizes = [spec.siblings[role] for role in fused] or [spec.shape[0]]
        index, rows = fused.index(spec.role) if fused else 0, sum(sizes)
        first_row, runs = sum(sizes[:index]), None
        if spec.experts and len(sizes) > 1:
            runs = (1, len(sizes)) if self.alternating_experts else (sizes[index], rows)
            first_row = index * runs[0]

        shape = (count * spec.shape[0], *spec.shape[1:])
        transposed = False
        if spec.use == "table":
            shape = self._table_shape(pieces, spec)
        elif "*" in name:
            self._pieces(name.replace("*", str(count - 1)))
            del pieces[count:]
            for piece in pieces:
                _require_shape(piece, (rows, *spec.shape[1:]))
        else:
            expected = ((count,) if spec.experts else ()) + (rows, *spec.shape[1:])
            if transposed := self._is_transposed(spec, pieces[0], expected):
                expected = (*expected[:-2], expected[-1], expected[-2])
            _require_shape(pieces[0], expected)

        own = spec.role
        if spec.half:
            own, which, run = spec.half
            first_row, runs = first_row + which * run, (run, 2 * run)
            shape = (shape[0] // 2, *shape[1:])
        if spec.flat or len(shape) == 1:
            shape = (math.prod(shape),)
        if len(shape) == 1 and pieces[0].type not in FLOAT_TYPES:
            raise ModelError(
                f"tensor {name} in {pieces[0].path} is a quantised vector; convert it again"
            )
        layer = "" if spec.layer is None else f"layers.{spec.layer}."
        return Weight(
            f"{self.prefix}{layer}{own}.{spec.kind}",
            pieces[0],
            shape,
            first_row=first_row,
            transposed=transposed,
            interleaved_heads=spec.rope_heads if self.interleaved else 0,
            addend=self.norm_addends.get(spec.role, 0.0) if spec.kind == "weight" else 0.0,
            runs=runs,
            experts=spec.experts if len(shape) == 2 else 0,
            more=tuple(pieces[1:]),
            use=spec.use,
        )

    def integers(self, role: str, layer: int | None, count: int) -> tuple[int, ...]:
        stored = self._tensor(self._name(role, "weight", layer))
        data = stored.file.read(stored.offset, 8 * count)
        if not stored.type.endswith("I64") or stored.shape != (count,) or len(data) < 8 * count:
            raise ModelError(
                f"tensor {stored.name} in {stored.path} is not {count} 64-bit integers; {_REMEDY}"
            )
        self._excused.add(stored.name)
        return struct.unpack(f"<{count}q", data)

    def excuse(self, role: str, layer: int | None) -> None:
        if role in self.names[0]:
            self._excused.update(self._name(role, kind, layer) for kind in ("weight", "bias"))

    def _name(self, role: str, kind: str, layer: int | None) -> str:
        """The one that the file has; or else the usual one."""
        stems = [names[role].format(layer) for names in self.names if role in names]
        # A parameter that is no module's weight or bias has no such ending.
        endings = (".weight", "") if kind == "weight" else (".bias", "_bias")
        options = [stem + ending for stem in stems for ending in endings]
        return next((n for n in options if n.replace("*", "0") in self.tensors), options[0])

    def _tensor(self, name: str) -> StoredTensor:
        if name not in self.tensors:
            raise ModelError(
                f"{self.place} has no tensor {name}, which its config calls for; {_REMEDY}"
            )
        return self.tensors[name]

    def _pieces(self, name: str) -> list[StoredTensor]:
        pieces = [self._tensor(name.replace("*", "0"))]
        if "*" in name:
            later = (name.replace("*", str(number)) for number in itertools.count(1))
            pieces += map(self._tensor, itertools.takewhile(self.tensors.__contains__, later))
        for piece in pieces:
            piece.require_readable()
            if piece.type != pieces[0].type:
                raise ModelError(
                    f"tensors {pieces[0].name} and {piece.name} in {self.place} have different "
                    "types, which is not supported; convert the model again"
                )
        return pieces

    def _is_transposed(
        self, spec: WeightSpec, stored: StoredTensor, expected: tuple[int, ...]
    ) -> bool:
        if spec.layer is None or spec.flat or len(spec.shape) < 2 or stored.type not in FLOAT_TYPES:
            return False
        if not spec.experts:
            return self.transposed
        # transformers has saved the experts of one family both ways.
        swapped = (expected[0], expected[2], expected[1])
        return self.alternating_experts or stored.shape == swapped != expected

    def _table_shape(self, pieces: list[StoredTensor], spec: WeightSpec) -> tuple[int, ...]:
        """A table may have more rows than are asked for."""
        each = pieces[0].shape[0] if pieces[0].shape else 0
        for piece in pieces[:-1]:
            _require_shape(piece, (each, spec.shape[1]))
        before, last = each * (len(pieces) - 1), pieces[-1].shape[0] if pieces[-1].shape else 0
        rows = max(min(last, each), spec.shape[0] - before)
        _require_shape(pieces[-1], (rows, spec.shape[1]))
        return before + rows, spec.shape[1]


def _require_shape(stored: StoredTensor, shape: tuple[int, ...]) -> None:
    """Axes of length 1 do not count: converters drop them."""
    if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1] or not stored.shape:
        raise ModelError(
            f"tensor {stored.name} in {stored.path} has shape {list(stored.shape)}, but the config "
            f"calls for {list(shape)}; {_REMEDY}"
        )
