"""Routing, and three ways to send rows through their experts.

A pass of fixed shape cannot ask which experts were chosen. With few rows it copies out each row's
experts, and with many it runs them all. Any other pass asks, and runs each chosen expert once.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from forerun._backends.torch.device import Device
from forerun._backends.torch.layers import activated, plus, scaled
from forerun._backends.torch.layout import MOST_FIXED_ROWS
from forerun._backends.torch.matrix import Held, Matrix, matrix, tensor
from forerun._models.ops import ExpertsParams, Linear, Routing

_COPY_COST = 3  # a weight that is copied out is read, written and read again


def gathered_rows(params: ExpertsParams) -> int:
    """Up to this many rows, copying out their experts moves less memory than running them all."""
    most = params.gate.weight.experts // (_COPY_COST * params.routing.used)
    return min(max(1, most), MOST_FIXED_ROWS // 2)


def route(scores: Tensor, routing: Routing, held: Held) -> tuple[Tensor, Tensor]:
    """Each row's experts, and their float32 weights. Both are (rows, used)."""
    shares = scores.sigmoid() if routing.sigmoid else scores.softmax(-1)
    merits = shares if routing.sigmoid else scores
    if routing.choice_bias is not None:
        merits = merits + tensor(held, routing.choice_bias.name)
    # topk would break ties in no fixed way.
    chosen = merits.sort(dim=-1, descending=True, stable=True).indices[:, : routing.used]
    shares = shares.gather(1, chosen)
    if routing.normalized:
        shares = shares / (shares.sum(-1, keepdim=True) + (1e-6 if routing.sigmoid else 0.0))
    if routing.expert_scales is not None:
        shares = shares * tensor(held, routing.expert_scales.name)[chosen]
    return chosen, scaled(shares, routing.scale)


class ExpertMlps:
    """Each way takes x (rows, width) and chosen (rows, used), and gives (rows, used, width)."""

    def __init__(self, params: ExpertsParams, held: Held) -> None:
        self._params, self._held, self._count = params, held, params.gate.weight.experts

    def gathered(self, x: Tensor, chosen: Tensor) -> Tensor:
        experts = chosen.flatten()

        def apply(inputs: Tensor, linear: Linear) -> Tensor:
            copied = self._matrices(linear).experts(experts, self._count)
            return copied.each_times(inputs[:, None])[:, 0]

        pairs = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)
        return self._mlp(pairs, experts, apply).view(*chosen.shape, -1)

    def of_all(self, x: Tensor, chosen: Tensor) -> Tensor:
        def apply(inputs: Tensor, linear: Linear) -> Tensor:
            matrices = self._matrices(linear)
            if inputs.dim() == 2:
                return matrices.all_times(inputs, self._count)
            return matrices.each_times(inputs)

        results = self._mlp(x, torch.arange(self._count, device=x.device)[:, None], apply)
        return results[chosen, torch.arange(x.shape[0], device=x.device)[:, None]]

    def by_expert(self, x: Tensor, chosen: Tensor, device: Device) -> Tensor:
        """Waits for the device once."""
        experts, order = chosen.flatten().sort()
        numbers, counts = np.unique(device.download(experts), return_counts=True)

        def apply(inputs: Tensor, linear: Linear) -> Tensor:
            matrices, buckets = self._matrices(linear), inputs.split_with_sizes(counts.tolist())
            pairs = zip(numbers.tolist(), buckets, strict=True)
            return torch.cat([matrices.expert(n, self._count).times(rows) for n, rows in pairs])

        results = self._mlp(x.index_select(0, order // chosen.shape[1]), experts, apply)
        return torch.empty_like(results).index_copy_(0, order, results).view(*chosen.shape, -1)

    def _matrices(self, linear: Linear) -> Matrix:
        return matrix(self._held, linear.weight.name)

    def _mlp(self, x: Tensor, experts: Tensor, apply: Callable[[Tensor, Linear], Tensor]) -> Tensor:
        """`apply` multiplies by the matrices, and `experts` says whose each row of that is."""

        def project(inputs: Tensor, linear: Linear) -> Tensor:
            bias = None
            if linear.bias is not None:
                bias = tensor(self._held, linear.bias.name).view(self._count, -1)[experts]
            return plus(bias, apply(inputs, linear))

        params = self._params
        gate, up = project(x, params.gate), project(x, params.up)
        if params.clamp is None:
            return project(activated(gate, params.activation) * up, params.down)
        alpha, limit = params.clamp
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return project(gate * (alpha * gate).sigmoid() * (up + 1), params.down)
