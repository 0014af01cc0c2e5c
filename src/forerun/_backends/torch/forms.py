"""Chooses the form in which a device holds each weight, from the files' headers alone."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch

from forerun._backends.torch.codes import CODINGS, Coding, rounding
from forerun._backends.torch.kernels import PANEL_ROWS, Kernels, kernels_for
from forerun._backends.torch.packed import piece_weights
from forerun._backends.torch.parts import parts_of
from forerun._formats.tensors import BLOCKS, FLOAT_TYPES, SCALED, stored_bytes
from forerun._models.network import Network
from forerun._models.ops import AttentionParams, ConvolutionParams, DeltaRuleParams, Routing
from forerun._models.tables import can_map
from forerun._models.weight import Weight
from forerun._settings.options import Quant

FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

_GROUP = 32
# Tried in turn: types with at least so many bits may grow to suit a kernel, if the weights then
# take at most this share of the free memory.
_GROWTH = (0, 0.7), (5, 0.9), (8, math.inf)
_NOTED_GROWTH = 1.15
_MOST_GROWTH = 1.4  # of a Q4_K_M file


class Form(NamedTuple):
    """`digits` is 8 bits as two columns for the 4-bit kernel. `coded` needs no kernel."""

    kind: Literal["dense", "coded", "int4", "int8", "digits"]
    name: str  # as `info` shows it
    dtype: torch.dtype  # of the weights if dense, and otherwise of the scales
    coding: Coding = Coding((), 1)
    rounded: bool = False  # if not, the codes are the file's

    @property
    def has_kernel(self) -> bool:
        return self.kind not in ("dense", "coded")

    def padded(self, rows: int) -> int:
        return rows + -rows % PANEL_ROWS if self.has_kernel else rows

    def bytes(self, weight: Weight) -> int:
        if self.kind == "dense":
            return weight.size * self.dtype.itemsize
        size = self.padded(weight.shape[0]) * weight.shape[1]
        bits = {"coded": self.coding.bits, "int4": 4}.get(self.kind, 8)
        floats = 1 + (self.kind in ("int4", "digits") or self.coding.has_zeros)
        return size * bits // 8 + size // self.coding.group * floats * self.dtype.itemsize


@dataclass(frozen=True)
class WeightPlan:
    network: Network
    place: torch.device
    dtype: torch.dtype
    kernels: Kernels | None
    forms: dict[Weight, Form]  # for each weight that is loaded, also a draft head's

    @property
    def bytes(self) -> int:
        """Of all tensors on the device, with the small tables that matrices share."""
        forms = self.forms.items()
        widths = {(f.kind, w.shape[1]) for w, f in forms if f.kind in ("int4", "digits")}
        levels = {f.coding.levels for _, f in forms if f.kind == "coded" and not f.coding.even}
        shared = sum(map(len, levels)) * self.dtype.itemsize
        for kind, width in widths:
            shared += 4 * (PANEL_ROWS + width)
            shared += (4 * width + 2 * self.dtype.itemsize) * (kind == "digits")
        return shared + sum(form.bytes(weight) for weight, form in forms)

    @property
    def working_bytes(self) -> int:
        """About the most that a pass holds of copied experts and widened weights."""

        def working(weight: Weight, form: Form) -> int:
            piece = max(piece_weights(self.place), weight.size // (weight.experts or weight.size))
            copied = form.bytes(weight) // 3 if weight.experts else 0
            return copied + min(weight.size, piece) * (8 + self.dtype.itemsize)

        return max((working(w, f) for w, f in self.forms.items() if f.kind != "dense"), default=0)

    @property
    def formats(self) -> dict[str, int]:
        """How many of the model's own parameters each format has."""
        counts: Counter[str] = Counter()
        for weight, form in self._own():
            counts[form.name] += weight.size
        return dict(counts.most_common())

    @property
    def mostly_widened(self) -> bool:
        """Whether most of its matrices have no kernel, and so are widened in every pass."""
        sizes = [(w.size, f.kind) for w, f in self._own() if not _only_looked_up(w, self.network)]
        return 2 * sum(size for size, kind in sizes if kind == "coded") > sum(s for s, _ in sizes)

    @property
    def notes(self) -> list[str]:
        """On the matrices whose values change, that grow much, or that are slow."""
        kinds: dict[tuple[str, str], list[tuple[Weight, Form]]] = {}
        for weight, form in self._own():
            if weight.shape[1:]:
                type = SCALED.get(weight.stored.type, weight.stored.type)
                kinds.setdefault((type, _change(type, form)), []).append((weight, form))
        notes = []
        for (type, change), members in kinds.items():
            stored = sum(stored_bytes(type, weight.size) for weight, _ in members)
            growth = sum(form.bytes(weight) for weight, form in members) / stored
            grows = growth > _NOTED_GROWTH and members[0][1].kind != "dense"
            facts = change, f"take {growth:.2f} times their size in the file" * grows
            if any(facts):
                notes.append(f"{len(members)} {type} tensors {', and '.join(filter(None, facts))}")
        return notes + self._on_speed()

    def runs(self, stack: Sequence[Weight]) -> list[list[Weight]]:
        """The parts of a stack that can each be one matrix."""
        runs = [[stack[0]]]
        for before, weight in itertools.pairwise(stack):
            form, rows = self.forms[before], before.shape[0]
            if self.forms[weight] != form or form.padded(rows) > rows:
                runs.append([])
            runs[-1].append(weight)
        return runs

    def _own(self) -> Iterator[tuple[Weight, Form]]:
        return ((w, self.forms[w]) for w in self.network.weights if w in self.forms)

    def _on_speed(self) -> list[str]:
        slow = [
            w for w, f in self._own() if f.kind == "coded" and not _only_looked_up(w, self.network)
        ]
        if not slow:
            return []
        if self.kernels:
            why = "the packed kernels would need too much memory, or other shapes"
        else:
            why = f"this device has no fast packed kernels for {FORMATS[self.dtype]}"
        return [
            f"{len(slow)} quantised tensors are widened in every pass, which is slow: {why}; "
            'quant="none" widens them once, in more memory'
        ]


def _change(type: str, form: Form) -> str:
    if form.kind == "dense":
        if type not in FLOAT_TYPES:
            return f"are widened to {form.name}"
        return "" if form.name in ("f32", type.lower()) else f"are rounded to {form.name}"
    if form.rounded:
        share = "row" if form.kind == "int8" else f"{form.coding.group} weights"
        again, plain = " again" * (type not in FLOAT_TYPES), form.coding.bits == 4
        scales = f"with a scale for each {share}{' and no calibration' * plain}"
        return f"are rounded{again} to {form.name}, {scales}"
    # MXFP4's scales are powers of two.
    if form.dtype == torch.float32 or (form.dtype == torch.float16 and form.coding.halves):
        return ""
    return "" if type == "MXFP4" else f"have their scales rounded to {FORMATS[form.dtype]}"


def plan_weights(
    network: Network, quant: Quant, place: torch.device, dtype: torch.dtype, free: float = math.inf
) -> WeightPlan:
    """`free` is the device's free memory, in bytes."""
    exact, kernels = _in_float32(network), kernels_for(place, dtype)
    # With "q4" these keep 8 bits, since they would cost the most accuracy.
    delicate = {network.embedding, network.positions, network.head.weight}
    delicate.update(network.draft_head.held if network.draft_head else ())

    def choose(weight: Weight, least_bits: int) -> Form:
        if weight in exact:
            return Form("dense", "f32", torch.float32)
        type = weight.stored.type
        if quant == "none" or (quant == "auto" and type in FLOAT_TYPES) or not _can_pack(weight):
            return Form("dense", FORMATS[dtype], dtype)
        stored = CODINGS.get(type)
        rows = weight.shape[0] // weight.experts if weight.experts else 0
        usable = None if _only_looked_up(weight, network) or rows % PANEL_ROWS else kernels
        if quant == "q4" and weight not in delicate:
            return _four_bits(type, stored if stored and _is_int4(stored) else None, usable, dtype)
        if quant == "auto" and stored:
            grows = stored.bits != 4 or not _is_int4(stored)
            if not usable or (grows and stored.bits < least_bits):
                return _coded(type, stored, dtype)
            if _is_int4(stored):
                return _four_bits(type, stored, usable, dtype)
        return _eight_bits(weight, stored, usable, dtype)

    loaded = [weight for weight in all_weights(network) if not can_map(weight)]
    for least_bits, share in _GROWTH:
        plan = WeightPlan(
            network, place, dtype, kernels, {w: choose(w, least_bits) for w in loaded}
        )
        if plan.bytes <= share * free:
            break
    return _within_growth(plan) if quant == "auto" else plan


def _within_growth(plan: WeightPlan) -> WeightPlan:
    """Where rows are no multiple of 256, a Q4_K_M file has Q5_0, which a kernel needs in 8 bits.

    If that grows the file too much, the fewest such matrices that mend it keep their codes.
    """
    forms, own = dict(plan.forms), [w for w in plan.network.weights if w in plan.forms]
    stored = sum(stored_bytes(weight.stored.type, weight.size) for weight in own)
    only_own = replace(plan, forms={weight: forms[weight] for weight in own})
    excess, coded = (
        only_own.bytes - _MOST_GROWTH * stored,
        _coded("Q5_0", CODINGS["Q5_0"], plan.dtype),
    )
    for weight in sorted(own, key=lambda each: -each.size):
        is_stand_in = weight.stored.type == "Q5_0" and weight.shape[-1] % BLOCKS["Q4_K"][0]
        if excess > 0 and is_stand_in and forms[weight].has_kernel:
            excess -= forms[weight].bytes(weight) - coded.bytes(weight)
            forms[weight] = coded
    return plan if excess > 0 else replace(plan, forms=forms)


def _coded(type: str, stored: Coding, dtype: torch.dtype) -> Form:
    scales = torch.float16 if stored.halves and dtype == torch.float32 else dtype
    return Form("coded", SCALED.get(type, type).lower(), scales, stored)


def _four_bits(
    type: str, stored: Coding | None, kernels: Kernels | None, dtype: torch.dtype
) -> Form:
    if stored and not kernels:
        return _coded(type, stored, dtype)
    coding = stored or rounding(4, _GROUP)
    return Form("int4" if kernels else "coded", "int4", dtype, coding, not stored)


def _eight_bits(
    weight: Weight, stored: Coding | None, kernels: Kernels | None, dtype: torch.dtype
) -> Form:
    if not kernels:
        if stored and stored.bits == 8:
            return _coded(weight.stored.type, stored, dtype)
        return Form("coded", "int8", dtype, rounding(8, _GROUP), True)
    if kernels.has_int8:
        return Form("int8", "int8", dtype, rounding(8, weight.shape[1]), True)
    group = _GROUP if weight.shape[1] % (2 * _GROUP) else 2 * _GROUP
    # With their own groups, 5-bit types would take a Q4_K_M file past 1.4 times its size.
    if stored and stored.group == _GROUP and (stored.bits != 5 or group == _GROUP):
        return Form("digits", "int8", dtype, stored)
    return Form("digits", "int8", dtype, rounding(8, group), True)


def _is_int4(coding: Coding) -> bool:
    return coding.group == _GROUP and coding.levels[0] >= -8 and coding.levels[-1] < 8


def _can_pack(weight: Weight) -> bool:
    block = max(_GROUP, BLOCKS[weight.stored.type][0])
    return len(weight.shape) == 2 and weight.shape[1] % block == 0 and weight.use != "float"


def _only_looked_up(weight: Weight, network: Network) -> bool:
    is_table = weight.use == "table" or weight in (network.embedding, network.positions)
    return is_table and weight is not network.head.weight


def _in_float32(network: Network) -> set[Weight | None]:
    """Routers, sinks and recurrences work in float32."""
    exact: set[Weight | None] = {w for w in all_weights(network) if w.use == "router"}
    exact.update(params.sinks for params in parts_of(network, AttentionParams))
    for routing in parts_of(network, Routing):
        exact |= {routing.choice_bias, routing.expert_scales}
    for convolution in parts_of(network, ConvolutionParams):
        exact |= {convolution.weight, convolution.bias}
    for rule in parts_of(network, DeltaRuleParams):
        exact |= {rule.rates, rule.time_step_bias}
    return exact


def all_weights(network: Network) -> list[Weight]:
    return [*network.weights, *(network.draft_head.held if network.draft_head else ())]
