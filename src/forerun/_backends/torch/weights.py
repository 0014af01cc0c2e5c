"""Puts a network's weights on the device, nearly all in one float type."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from forerun._backends.torch.parts import parts_of
from forerun._errors import ModelError, SettingError
from forerun._formats.tensors import FLOAT_TYPES
from forerun._models.network import Network
from forerun._models.ops import AttentionParams, ConvolutionParams, DeltaRuleParams, Routing
from forerun._models.tables import can_map
from forerun._models.weight import Weight
from forerun._progress import progress_bar

FORMATS = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

_PIECE_WEIGHTS = 1 << 22  # converted at a time, so that host memory does not grow with a matrix


def held_types(network: Network, dtype: torch.dtype) -> dict[Weight, torch.dtype]:
    """For each weight that is loaded. Routers, sinks and recurrences work in float32."""
    exact: set[Weight | None] = {weight for weight in _all(network) if weight.use == "router"}
    exact.update(params.sinks for params in parts_of(network, AttentionParams))
    for routing in parts_of(network, Routing):
        exact |= {routing.choice_bias, routing.expert_scales}
    for convolution in parts_of(network, ConvolutionParams):
        exact |= {convolution.weight, convolution.bias}
    for rule in parts_of(network, DeltaRuleParams):
        exact |= {rule.rates, rule.time_step_bias}
    loaded = (weight for weight in _all(network) if not can_map(weight))
    return {weight: torch.float32 if weight in exact else dtype for weight in loaded}


def _all(network: Network) -> list[Weight]:
    return [*network.weights, *(network.draft_head.held if network.draft_head else ())]


def held_bytes(types: Mapping[Weight, torch.dtype]) -> int:
    return sum(weight.size * dtype.itemsize for weight, dtype in types.items())


def weight_formats(types: Mapping[Weight, torch.dtype]) -> dict[str, int]:
    """How many parameters each format has."""
    counts: Counter[str] = Counter()
    for weight, dtype in types.items():
        counts[FORMATS[dtype]] += weight.size
    return dict(counts.most_common())


def load_weights(
    network: Network, place: torch.device, dtype: torch.dtype, progress: bool
) -> dict[str, Tensor]:
    """By name. Projections that share an input are stacked, under the name of the first.

    A draft head may use the end of a stack alone, so each of its weights names the rest from there.
    """
    types, weights = held_types(network, dtype), dict[str, Tensor]()
    of_head = set(network.draft_head.weights if network.draft_head else ())
    with progress_bar("loading", held_bytes(types), shown=progress) as advance:
        for stack in (stack for stack in stacks(network) if stack[0] in types):
            rest = load_stack(stack, place, types[stack[0]], advance)
            for weight in stack if stack[0] in of_head else stack[:1]:
                weights[weight.name], rest = rest, rest[weight.shape[0] :]
    return weights


def conversion_notes(types: Mapping[Weight, torch.dtype]) -> list[str]:
    """Notes on the matrices that are converted from the file's type."""
    kinds = Counter((w.stored.type, FORMATS[dtype]) for w, dtype in types.items() if w.shape[1:])
    notes = []
    for (stored, held), count in kinds.items():
        if stored not in FLOAT_TYPES:
            notes.append(
                f"{count} {stored} tensors are widened to {held}; only the native backend runs "
                "quantised weights as they are"
            )
        elif held not in ("f32", stored.lower()):
            notes.append(f"{count} {stored} tensors are rounded to {held}")
    return notes


def stacks(network: Network) -> Iterator[Sequence[Weight]]:
    together = network.stacks + (network.draft_head.stacks if network.draft_head else ())
    groups = [[linear.weight for linear in linears] for linears in together]
    groups += [[linear.bias for linear in linears if linear.bias] for linears in together]
    stacked = {weight for group in groups for weight in group}
    yield from filter(None, groups)
    yield from ([weight] for weight in _all(network) if weight not in stacked)


def load_stack(
    stack: Sequence[Weight],
    place: torch.device,
    dtype: torch.dtype,
    advance: Callable[[int], object] = lambda size: None,
) -> Tensor:
    stack = [matrix for weight in stack for matrix in weight.matrices()]
    heights = [weight.shape[0] for weight in stack]
    whole = torch.empty((sum(heights), *stack[0].shape[1:]), dtype=dtype, device=place)
    for weight, part in zip(stack, whole.split(heights), strict=True):  # type: ignore[no-untyped-call]
        rows = weight.shape[0]
        step = rows if weight.rearranged else max(1, _PIECE_WEIGHTS * rows // weight.size)
        for start in range(0, rows, step):
            values = weight.floats(start, min(rows, start + step))
            _require_fit(weight, float(np.maximum(values.max(), -values.min())), dtype)
            part[start : start + step].copy_(torch.from_numpy(values))
            advance(values.size * dtype.itemsize)
    return whole


def _require_fit(weight: Weight, largest: float, dtype: torch.dtype) -> None:
    tensor = f"tensor {weight.stored.name} in {weight.stored.path}"
    if not np.isfinite(largest):
        raise ModelError(
            f"{tensor} holds NaN or infinite weights; download or convert the model again"
        )
    if largest > torch.finfo(dtype).max:
        raise SettingError(
            f'{tensor} holds {largest:g}, too much for {FORMATS[dtype]}; use dtype="float32"'
        )
