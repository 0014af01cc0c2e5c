"""Puts a network's weights on the device, in the forms that a plan gives them."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from forerun._backends.torch.forms import FORMATS, WeightPlan, all_weights
from forerun._backends.torch.kernels import PANEL_ROWS
from forerun._backends.torch.matrix import Dense, Held, Joined, Matrix
from forerun._backends.torch.packing import Packer, Piece
from forerun._errors import ModelError, SettingError
from forerun._formats.tensors import to_floats
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._progress import progress_bar

_PIECE_WEIGHTS = 1 << 22  # converted at a time, so that host memory does not grow with a matrix


def place_weights(plan: WeightPlan, progress: bool) -> Held:
    """By name. Projections that share an input are stacked, under the name of the first.

    A draft head may use the end of a stack alone, so each of its weights names the rest from there.
    """
    network, packer = plan.network, Packer(plan.place, plan.dtype, plan.kernels)
    of_head = set(network.draft_head.weights if network.draft_head else ())
    held: dict[str, Tensor | Matrix | Joined] = {}

    def load(run: Sequence[Weight]) -> Tensor | Matrix:
        form = plan.forms[run[0]]
        if form.kind == "dense":
            return load_stack(run, plan.place, form.dtype, advance)
        rows = sum(weight.shape[0] for weight in run)
        packed = packer.pack(_pieces(run, plan.dtype), form, rows, run[0].shape[1])
        advance(sum(map(form.bytes, run)))
        return packed

    total = sum(form.bytes(weight) for weight, form in plan.forms.items())
    with progress_bar("loading", total, shown=progress) as advance:
        for stack in (stack for stack in stacks(network) if stack[0] in plan.forms):
            if stack[0] not in of_head:
                held[stack[0].name] = _joined([load(run) for run in plan.runs(stack)])
            elif len(plan.runs(stack)) == 1 and plan.forms[stack[0]].kind == "dense":
                rest = load_stack(stack, plan.place, plan.forms[stack[0]].dtype, advance)
                for weight in stack:
                    held[weight.name], rest = rest, rest[weight.shape[0] :]
            else:
                parts = [load([weight]) for weight in stack]
                held |= {weight.name: _joined(parts[n:]) for n, weight in enumerate(stack)}
    return held


def _joined(parts: Sequence[Tensor | Matrix]) -> Tensor | Matrix | Joined:
    if len(parts) == 1:
        return parts[0]
    return Joined([Dense(part) if isinstance(part, Tensor) else part for part in parts])


def _pieces(run: Sequence[Weight], dtype: torch.dtype) -> Iterator[Piece]:
    for weight in (matrix for each in run for matrix in each.matrices()):
        (rows, columns), type = weight.shape, weight.stored.type
        step = rows if weight.rearranged else max(1, _PIECE_WEIGHTS // columns)
        step += -step % PANEL_ROWS
        for start in range(0, rows, step):
            data = weight.rows(start, min(rows, start + step))
            values = to_floats(data, type).reshape(-1, columns)
            _require_fit(weight, float(np.maximum(values.max(), -values.min())), dtype)
            yield type, data, torch.from_numpy(values)


def stacks(network: Network) -> Iterator[Sequence[Weight]]:
    together = network.stacks + (network.draft_head.stacks if network.draft_head else ())
    groups = [[linear.weight for linear in linears] for linears in together]
    groups += [[linear.bias for linear in linears if linear.bias] for linears in together]
    stacked = {weight for group in groups for weight in group}
    yield from filter(None, groups)
    yield from ([weight] for weight in all_weights(network) if weight not in stacked)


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
