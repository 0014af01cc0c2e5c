"""The forward pass's operations on tensors of shape (lines, rows, width), apart from the caches.

A line is one sequence of the batch, and a row is one token. The torch backend and the exported
programs share these, and differ in where keys and values are kept.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.attention import Rotary, Rotation, rotate
from forerun._backends.torch.matrix import Held, matrix, projection, tensor
from forerun._models.ops import Activation, AttentionParams, IndexerParams, Linear, Norm
from forerun._models.weight import Weight


class TensorOps(ABC):
    """The operations of one forward pass.

    `weights` are by name. Projections that share an input are stacked, under the name of the first.
    Values have the pass's `dtype`, except for a router's scores, which are float32.
    """

    def __init__(
        self,
        weights: Held,
        rotary: Rotary,
        tokens: Tensor,
        positions: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self.shared: dict[str, Tensor] = {}
        self._weights, self._rotary, self._dtype = weights, rotary, dtype
        self._tokens, self._positions = tokens, positions
        self._outputs_only = False  # set by select_rows: from then on only output rows go on
        self._rotations = [rotary.at(positions, n, dtype) for n in range(len(rotary.turns))]

    @abstractmethod
    def _mix(
        self,
        queries: Tensor,
        fresh: tuple[Tensor, Tensor] | None,
        params: AttentionParams,
        selection: Tensor | None,
    ) -> Tensor:
        """Stores any fresh keys and values, and attends. All are (lines, rows, heads, head_dim)."""

    @abstractmethod
    def _of_outputs(self, x: Tensor) -> Tensor:
        """Selects the output rows of `x`."""

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Tensor:
        x = scaled(self._look_up(self._tokens, table), scale)
        return x if positions is None else x + self._look_up(self._positions, positions)

    def project(
        self, x: Tensor, norm: Norm | None, linears: Sequence[Linear], scale: float = 1.0
    ) -> Sequence[Tensor]:
        if linears[0].weight.use == "router":
            x = x.float()
        stacked = scaled(self._linear(self._norm(x, norm), linears[0]), scale)
        return stacked.split_with_sizes([linear.weight.shape[0] for linear in linears], -1)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        params: AttentionParams,
        selection: Tensor | None = None,
    ) -> Tensor:
        fresh = None if keys is None or values is None else self._fresh(keys, values, params)
        queries = self._query_heads(queries, params)
        if (temperature := params.temperature) is not None:
            positions = self._going_on(self._positions[..., None])
            lengths = torch.div(positions, temperature.length, rounding_mode="floor")
            factors = (lengths.float() + 1).log() * temperature.scale + 1
            queries = queries * _cast(factors[..., None], self._dtype)
        return self._mix(queries, fresh, params, selection)

    def ffn_up(
        self, x: Tensor, norm: Norm | None, gate: Linear | None, up: Linear, activation: Activation
    ) -> Tensor:
        parts = self.project(x, norm, [up] if gate is None else [gate, up])
        return self.activate(parts[0], activation, None if gate is None else parts[1])

    def linear_residual(
        self, residual: Tensor | None, x: Tensor, linear: Linear, norm: Norm | None, scale: float
    ) -> Tensor:
        return plus(residual, self._norm(scaled(self._linear(x, linear), scale), norm))

    def normalize(
        self, x: Tensor, norm: Norm, size: int | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return plus(residual, self._norm(x, norm) if size is None else self._in_runs(x, norm, size))

    def activate(self, x: Tensor, activation: Activation, factor: Tensor | None = None) -> Tensor:
        x = activated(x, activation)
        return _cast(x if factor is None else x * factor, self._dtype)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def scale(self, x: Tensor, factor: Weight) -> Tensor:
        return x * self._tensor(factor.name)

    def columns(self, x: Tensor, start: int, width: int, like: Tensor) -> Tensor:
        return self._going_on(x[..., start : start + width])

    def spread(
        self, streams: Tensor | None, x: Tensor, count: int, weights: Tensor | None, scale: float
    ) -> Tensor:
        copies = x[:, :, None].expand(-1, -1, count, -1)
        copies = copies if weights is None else copies * weights[..., None]
        return plus(streams, scaled(copies, scale).flatten(2))

    def mean_of_streams(self, streams: Tensor, count: int) -> Tensor:
        return runs(streams, streams.shape[2] // count).mean(2)

    def match_streams(self, keys: Tensor, queries: Tensor, count: int) -> Tensor:
        size = keys.shape[2] // count
        dots = runs(keys.float() * queries.float(), size).sum(3) / math.sqrt(size)
        return (dots.sign() * dots.abs().clamp(min=1e-6).sqrt()).to(self._dtype)

    def select_rows(self, x: Tensor) -> Tensor:
        self._outputs_only = True
        return self._of_outputs(x)

    def lm_head(
        self, x: Tensor, norm: Norm | None, linear: Linear, scale: float, cap: float | None
    ) -> Tensor:
        logits = scaled(self._linear(self._norm(x, norm), linear).float(), scale)
        return logits if cap is None else (logits / cap).tanh() * cap

    def hidden_states(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self._norm(x, norm).float()

    def _going_on(self, x: Tensor) -> Tensor:
        """Of all the pass's rows, those that are still computed."""
        return self._of_outputs(x) if self._outputs_only else x

    def _look_up(self, ids: Tensor, table: Weight) -> Tensor:
        return matrix(self._weights, table.name).rows(ids)

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        return projection(self._weights, linear.weight.name).times(x, self._bias(linear))

    def _tensor(self, name: str) -> Tensor:
        return tensor(self._weights, name)

    def _held(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self._tensor(weight.name)

    def _bias(self, owner: Linear | Norm) -> Tensor | None:
        return self._held(owner.bias)

    def _norm(self, x: Tensor, norm: Norm | None) -> Tensor:
        if norm is None:
            return x
        weight, bias = _cast(self._tensor(norm.weight.name), x.dtype), self._bias(norm)
        bias = None if bias is None else _cast(bias, x.dtype)
        if norm.centred:
            return functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)
        return plus(bias, functional.rms_norm(x, list(weight.shape), weight, norm.epsilon))

    def _in_runs(self, x: Tensor, norm: Norm, size: int) -> Tensor:
        x = runs(x, size)
        if norm.weight.shape[0] == size:
            return self._norm(x, norm).flatten(2)
        plain = functional.layer_norm if norm.centred else functional.rms_norm
        x = plain(x, [size], eps=norm.epsilon).flatten(2)
        return plus(self._bias(norm), x * self._tensor(norm.weight.name))

    def _heads(
        self,
        x: Tensor,
        norm: Norm | None,
        params: AttentionParams | IndexerParams,
        rotation: Rotation,
    ) -> Tensor:
        """Reshapes to (lines, rows, heads, head_dim), then applies the norm and rope."""
        return rotate(self._norm(runs(x, params.cache.spec.head_dim), norm), params.rope, rotation)

    def _fresh(
        self, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """The keys and values as the cache takes them."""
        rotation = self._rotations[self._rotary.of_cache[params.cache.number]]
        keys = self._heads(keys, params.key_norm, params, rotation)
        values = values.reshape(keys.shape)
        if params.value_epsilon is not None:
            values = functional.rms_norm(values, [values.shape[3]], None, params.value_epsilon)
        return keys, values

    def _query_heads(self, queries: Tensor, params: AttentionParams | IndexerParams) -> Tensor:
        cosines, sines = self._rotations[self._rotary.of_cache[params.cache.number]]
        if self._outputs_only:
            cosines = self._of_outputs(cosines.flatten(2))[:, :, None]
            sines = self._of_outputs(sines.flatten(2))[:, :, None]
        return self._heads(queries, params.query_norm, params, (cosines, sines))


def activated(x: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return functional.silu(x)
    if activation == "gelu_tanh":
        return functional.gelu(x, approximate="tanh")
    if activation == "gelu":
        return functional.gelu(x)
    if activation == "tanh":
        return x.tanh()
    if activation == "sigmoid":
        return x.sigmoid()
    if activation == "identity":
        return x
    assert_never(activation)


def runs(x: Tensor, size: int) -> Tensor:
    """From (lines, rows, width) to (lines, rows, width // size, size)."""
    return x.reshape(x.shape[0], x.shape[1], x.shape[2] // size, size)


def plus(addend: Tensor | None, x: Tensor) -> Tensor:
    return x if addend is None else addend + x


def scaled(x: Tensor, scale: float) -> Tensor:
    return x if scale == 1 else x * scale


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Unlike `to`, it leaves nothing in a traced graph if the type is right already."""
    return x if x.dtype == dtype else x.to(dtype)
