"""The forward pass's operations on tensors of shape (lines, rows, width), apart from the cache.

A line is one sequence of the batch, and a row is one token. The torch backend and the exported
programs differ only in where keys and values are kept.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from forerun._models.blocks.attention import Attention
from forerun._models.network import Network
from forerun._models.ops import Activation, AttentionParams, Linear, Norm
from forerun._models.rope import Rope
from forerun._models.weight import Weight


class Rotary:
    """The distinct ropes of a model, as tensors."""

    def __init__(self, network: Network, place: torch.device | None = None) -> None:
        layers = [block.params for block in network.blocks if isinstance(block, Attention)]
        kinds = [(params.rope, params.cache.spec.head_dim) for params in layers]
        distinct = list(dict.fromkeys(kinds))
        self.of_layer = [distinct.index(kind) for kind in kinds]  # indexed by cache number
        self.turns = [_turns(*kind).to(place) for kind in distinct]


class TensorOps(ABC):
    """The operations of one forward pass.

    `weights` are by name. Projections that share an input are stacked, under the name of the first.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        rotary: Rotary,
        tokens: Tensor,
        positions: Tensor,
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._rope_of_layer = weights, rotary.of_layer
        self._tokens, self._positions = tokens, positions
        self._outputs_only = False  # set by select_rows: from then on only output rows go on
        self._rotations = []  # for each rope: cosines and sines, (lines, rows, 1, head_dim)
        for turns in rotary.turns:
            angles = positions[..., None, None] * turns[0]
            cosines, sines = angles.cos() * turns[1], angles.sin() * turns[2]
            self._rotations.append((cosines.to(dtype), sines.to(dtype)))

    @abstractmethod
    def _mix(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Stores the keys and values, and attends. Each input is (lines, rows, heads, head_dim)."""

    @abstractmethod
    def _of_outputs(self, x: Tensor) -> Tensor:
        """Selects the output rows of `x`."""

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Tensor:
        x = self._look_up(self._tokens, table)
        if scale != 1:
            x = x * scale
        return x if positions is None else x + self._look_up(self._positions, positions)

    def project(self, x: Tensor, norm: Norm, linears: Sequence[Linear]) -> Sequence[Tensor]:
        stacked = self._linear(self._norm(x, norm), linears[0])
        return stacked.split_with_sizes([linear.weight.shape[0] for linear in linears], -1)

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        params: AttentionParams,
        selection: None = None,
    ) -> Tensor:
        cosines, sines = self._rotations[self._rope_of_layer[params.cache.number]]
        keys = self._heads(keys, params.key_norm, params.rope, cosines, sines)
        if self._outputs_only:
            cosines = self._of_outputs(cosines.flatten(2))[:, :, None]
            sines = self._of_outputs(sines.flatten(2))[:, :, None]
        queries = self._heads(queries, params.query_norm, params.rope, cosines, sines)
        return self._mix(queries, keys, values.reshape(keys.shape), params)

    def ffn_up(
        self, x: Tensor, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Tensor:
        parts = self.project(x, norm, [up] if gate is None else [gate, up])
        if activation == "silu":
            active = functional.silu(parts[0])
        elif activation == "gelu_tanh":
            active = functional.gelu(parts[0], approximate="tanh")
        else:
            assert_never(activation)
        return active if gate is None else active * parts[1]

    def linear_residual(
        self, residual: Tensor, x: Tensor, linear: Linear, norm: Norm | None, scale: float
    ) -> Tensor:
        x = self._linear(x, linear)
        if scale != 1:
            x = x * scale
        return residual + (x if norm is None else self._norm(x, norm))

    def select_rows(self, x: Tensor) -> Tensor:
        self._outputs_only = True
        return self._of_outputs(x)

    def lm_head(
        self, x: Tensor, norm: Norm, linear: Linear, scale: float, cap: float | None
    ) -> Tensor:
        logits = self._linear(self._norm(x, norm), linear).float()
        if scale != 1:
            logits = logits * scale
        return logits if cap is None else (logits / cap).tanh() * cap

    def hidden_states(self, x: Tensor, norm: Norm) -> Tensor:
        return self._norm(x, norm).float()

    def _look_up(self, ids: Tensor, table: Weight) -> Tensor:
        return functional.embedding(ids, self._weights[table.name])

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        return functional.linear(x, self._weights[linear.weight.name], self._bias(linear))

    def _bias(self, owner: Linear | Norm) -> Tensor | None:
        return None if owner.bias is None else self._weights[owner.bias.name]

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        weight, bias = self._weights[norm.weight.name], self._bias(norm)
        if norm.centred:
            return functional.layer_norm(x, weight.shape, weight, bias, norm.epsilon)
        x = functional.rms_norm(x, list(weight.shape), weight, norm.epsilon)
        return x if bias is None else x + bias

    def _heads(
        self, x: Tensor, norm: Norm | None, rope: Rope, cosines: Tensor, sines: Tensor
    ) -> Tensor:
        """Reshapes to (lines, rows, heads, head_dim), then applies the norm and rope."""
        head_dim = cosines.shape[-1]
        x = x.reshape(x.shape[0], x.shape[1], x.shape[2] // head_dim, head_dim)
        if norm is not None:
            x = self._norm(x, norm)
        pairs = len(rope.frequencies)
        if not pairs:
            return x
        halves = [x[..., pairs : 2 * pairs], x[..., :pairs]]
        partners = torch.cat(
            halves if 2 * pairs == head_dim else [*halves, x[..., 2 * pairs :]], -1
        )
        return torch.addcmul(x * cosines, partners, sines)


def grouped_mask(visible: Tensor, gqa: int, dtype: torch.dtype) -> Tensor:
    """Turns bool (lines, rows, keys) into the additive mask that `grouped_attention` takes.

    `gqa` is the number of query heads for each KV head.
    """
    mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
    return mask[:, :, None].repeat(1, 1, gqa, 1).flatten(1, 2)[:, None]


def grouped_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
    params: AttentionParams,
    fused: bool,
) -> Tensor:
    """Queries: (lines, rows, heads, head_dim). Keys and values: (lines, kv_heads, keys, head_dim).

    Query heads that share a KV head are passed as extra rows, so no kernel needs to support GQA.
    """
    (lines, rows, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
    width = heads // kv_heads * head_dim
    queries = queries.reshape(lines, rows, kv_heads, width).transpose(1, 2)
    queries = queries.reshape(lines, kv_heads, -1, head_dim)
    if fused and params.cap is None:  # no fused kernel has soft-capping
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=params.scale
        )
    else:
        scores = (queries @ keys.mT).float() * (params.scale / (params.cap or 1))
        if params.cap:
            scores = scores.tanh() * params.cap
        mixed = (scores + mask).softmax(-1).to(values.dtype) @ values
    return mixed.reshape(lines, kv_heads, rows, width).transpose(1, 2).flatten(2)


def _turns(rope: Rope, head_dim: int) -> Tensor:
    """For each dimension of a head: its frequency, and the factors of its cosine and its sine."""
    pairs, size = len(rope.frequencies), rope.magnitude
    still = head_dim - 2 * pairs
    table = [
        [*rope.frequencies, *rope.frequencies] + [0.0] * still,
        [size] * 2 * pairs + [1.0] * still,
        [-size] * pairs + [size] * pairs + [0.0] * still,
    ]
    return torch.tensor(table, dtype=torch.float32)
