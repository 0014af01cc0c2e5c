"""Chooses each weight's format, and maps the packed weights."""

import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from forerun import _native
from forerun._backends.native.adapters import adapter_formats, compare_copy
from forerun._backends.native.packing import is_exact, kept_format, pack
from forerun._formats.handles import ModelFile
from forerun._formats.packed import PackedEntry, is_packed, load_packed
from forerun._formats.tensors import FLOAT_TYPES
from forerun._models.network import Network, files_of
from forerun._models.tables import MappedTable, can_map
from forerun._models.weight import Weight
from forerun._native import Format
from forerun._settings.options import Quant


class Rounding(Protocol):
    """A better way to q4 than rounding each weight to nearest."""

    @property
    def recipe(self) -> str:
        """Whatever decides the result, apart from the weights."""

    def packed(self, weight: Weight) -> bytes | bytearray: ...


class MappedWeights:
    """Weights as views of mapped files."""

    def __init__(self) -> None:
        self.formats: dict[Weight, Format] = {}
        self.views: dict[Weight, memoryview] = {}
        self.tables: dict[Weight, MappedTable] = {}
        self.notes: list[str] = []

    def add(
        self,
        formats: dict[Weight, Format],
        kind: str,
        owners: Sequence[ModelFile],
        team: _native.Team,
        progress: bool,
        copies: Sequence[tuple[Weight, Weight]] = (),
    ) -> None:
        """Packs these into a file of their own, which belongs to the model of `owners`.

        Each pair of `copies` is compared when the file is made, and so not at every load.
        """
        entries = [
            _entry(weight, format, None, functools.partial(_pack_each, weight, format, team))
            for weight, format in formats.items()
        ]
        for pair in copies:
            entries.append(PackedEntry(pair[0].recipe, 0, functools.partial(compare_copy, *pair)))
        sources = files_of([*formats, *(weight for pair in copies for weight in pair)])
        variant = f"{kind}-{_variant(formats)}"
        views, notes = load_packed(sources, variant, entries, progress=progress, owners=owners)
        self.formats = self.formats | formats
        self.views |= zip(formats, views, strict=False)
        self.notes += notes

    def matrix(self, weight: Weight) -> _native.Matrix:
        return _native.Matrix(self.views[weight], self.formats[weight], *_padded(weight))

    def table(self, weight: Weight) -> _native.Table:
        if weight not in self.tables:
            return _native.Table(self.matrix(weight))
        source = _native.Source[weight.stored.type]
        return _native.Table(tuple(self.tables[weight].views), source, weight.shape[1])

    def vector(self, weight: Weight) -> "memoryview[float]":
        return self.views[weight].cast("f")


class PackedWeights(MappedWeights):
    """A network's weights as views of one mapped file."""

    def __init__(
        self,
        network: Network,
        quant: Quant,
        team: _native.Team,
        progress: bool,
        rounding: Rounding | None = None,
    ) -> None:
        def entry(weight: Weight, format: Format) -> PackedEntry:
            if rounding and is_fitted(weight, format):
                return _entry(weight, format, rounding.recipe, lambda: [rounding.packed(weight)])
            return _entry(weight, format, None, functools.partial(_pack_each, weight, format, team))

        self.formats = choose_formats(network, quant)
        entries = [entry(weight, format) for weight, format in self.formats.items()]
        self.recipes = [entry.recipe for entry in entries]  # the model's own, without a head's
        variant = _variant(self.formats)
        views, self.notes = load_packed(network.files, variant, entries, progress=progress)
        self.views = dict(zip(self.formats, views, strict=True))
        self.tables = {weight: MappedTable(weight) for weight in network.weights if _stays(weight)}

    def add_head(self, network: Network, quant: Quant, team: _native.Team, progress: bool) -> None:
        """A draft head is packed apart, so that the model's file serves with any head or none."""
        if head := network.draft_head:
            formats = head_formats(network, quant)
            self.add(formats, f"{head.kind}-head", network.files, team, progress)

    def add_adapters(self, network: Network, team: _native.Team, progress: bool) -> None:
        """Each has a file for each base, since that decides the order of its rows."""
        base = hashlib.sha256(bytes(network.files[0].real_path)).hexdigest()[:16]
        for adapter in network.adapters:
            formats = adapter_formats(adapter, network.embedding, self.formats)
            self.add(formats, f"lora-{base}", files_of(formats), team, progress, adapter.copies)


def has_packed_q4(network: Network, rounding: str) -> bool:
    """Whether the cache holds the q4 weights that the rounding with this recipe would give."""
    formats = choose_formats(network, "q4")
    entries = [
        _entry(w, f, rounding if is_fitted(w, f) else None, list) for w, f in formats.items()
    ]
    return is_packed(network.files, _variant(formats), entries)


def _entry(
    weight: Weight,
    format: Format,
    rounding: str | None,
    produce: Callable[[], Iterable[bytes | bytearray]],
) -> PackedEntry:
    recipe = " ".join(filter(None, [weight.recipe, format.name, rounding]))
    return PackedEntry(recipe, packed_size(weight, format), produce, calibrated=bool(rounding))


def _pack_each(weight: Weight, format: Format, team: _native.Team) -> Iterator[bytes | bytearray]:
    for matrix in weight.matrices():
        yield from pack(matrix, format, team)


def _padded(weight: Weight) -> tuple[int, int]:
    """A matrix's shape, with whole panels for each expert."""
    (rows, columns), experts = weight.shape, weight.experts
    return rows + (experts and experts * (-(rows // experts) % _native.PANEL_ROWS)), columns


def _stays(weight: Weight) -> bool:
    """Whether it is read from the model's own file, and never packed."""
    return can_map(weight) and weight.stored.type in _native.Source.__members__


def _variant(formats: dict[Weight, Format]) -> str:
    """Options that lead to the same formats share a file."""
    return "-".join(sorted({format.name for format in formats.values()}))


def _is_quantised_file(weights: Iterable[Weight]) -> bool:
    # Safetensors with a few quantised tensors, such as gpt-oss's, still have the others to round.
    return any(w.stored.type not in FLOAT_TYPES and not w.stored.parts for w in weights)


def _float_format(stored: str) -> Format:
    return kept_format(stored) if stored in FLOAT_TYPES else Format.f32


def choose_formats(network: Network, quant: Quant) -> dict[Weight, Format]:
    """For all but the tables that stay in their files."""
    quantised_file = _is_quantised_file(network.weights)

    def choose(weight: Weight) -> Format:
        stored = weight.stored.type
        if len(weight.shape) == 1 or weight is network.positions:
            return Format.f32
        if quant == "none" or weight.use == "router":
            return _float_format(stored)
        if quant == "auto" and (quantised_file or stored not in FLOAT_TYPES):
            return kept_format(stored)
        if weight is network.head.weight and network.final_norm and network.final_norm.centred:
            # GPT-2's head has a few huge inputs. In 8 bits the rest of their blocks would be lost.
            return Format.bf16 if stored == "BF16" else Format.f16
        # A 4-bit head alone costs a third as much accuracy as all other matrices together.
        if quant == "q4" and weight not in (network.embedding, network.head.weight):
            return Format.q4
        return Format.q8

    return {weight: choose(weight) for weight in network.weights if not _stays(weight)}


def head_formats(network: Network, quant: Quant) -> dict[Weight, Format]:
    """Only guesses depend on these. The short list is most of what a guess reads, so it is q4."""
    if not (head := network.draft_head):
        return {}

    def choose(weight: Weight) -> Format:
        stored = weight.stored.type
        if len(weight.shape) == 1:
            return Format.f32
        if quant == "none" or weight.use == "router":
            return _float_format(stored)
        if weight in (head.short_rows, head.output) and not head.clusters:
            return Format.q4
        return Format.q8 if stored in FLOAT_TYPES else kept_format(stored)

    return {weight: choose(weight) for weight in head.held}


def encoder_formats(weights: Sequence[Weight], quant: Quant) -> dict[Weight, Format]:
    """q4 needs a language model to calibrate it, so it leaves an encoder as auto does."""
    quantised_file = _is_quantised_file(weights)

    def choose(weight: Weight) -> Format:
        stored = weight.stored.type
        if len(weight.shape) == 1:
            return Format.f32
        if quant == "none" or weight.use == "float":
            return _float_format(stored)
        return kept_format(stored) if quantised_file and quant != "q8" else Format.q8

    return {weight: choose(weight) for weight in weights}


def vision_formats(network: Network, quant: Quant) -> dict[Weight, Format]:
    return encoder_formats(network.vision.weights, quant) if network.vision else {}


def is_fitted(weight: Weight, format: Format) -> bool:
    """Whether packing it takes a `Rounding`."""
    return format is Format.q4 and not is_exact(weight, format)


def packed_size(weight: Weight, format: Format) -> int:
    if len(weight.shape) == 1:
        return 4 * weight.size
    return _native.packed_bytes(format, *_padded(weight))


def weight_bytes(network: Network, quant: Quant) -> int:
    formats = choose_formats(network, quant) | head_formats(network, quant)
    formats |= vision_formats(network, quant)
    for adapter in network.adapters:
        formats |= adapter_formats(adapter, network.embedding, formats)
    return sum(packed_size(*choice) for choice in formats.items())


def parameters_by_format(formats: dict[Weight, Format]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for weight, format in formats.items():
        counts[format.name] += weight.size
    return dict(counts.most_common())
