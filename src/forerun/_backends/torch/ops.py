"""The forward pass's operations on tensors of shape (lines, rows, width).

They change nothing: a pass reads the cache, and returns its rows' keys and values for the caller
to store once it knows which rows are kept. So a draft needs no scratch space.
"""

from collections.abc import Callable, Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.layout import FIRST_CELL, PAGE_TOKENS, ZERO_CELL, Line, Output, Row
from forerun._models.architecture import Activation, Rope
from forerun._models.forward import forward
from forerun._models.network import Attention, Linear, Network, Norm
from forerun._models.weight import Weight


class Transformer:
    """What lasts from pass to pass."""

    def __init__(self, network: Network, weights: dict[str, Tensor], cache: Tensor) -> None:
        self.network, self.weights = network, weights
        self.cache = cache  # (layers, cells, kv_heads of keys and then of values, head_dim)
        a = network.architecture
        self.ropes = list(dict.fromkeys(a.ropes))
        self.rope_of_layer = [self.ropes.index(rope) for rope in a.ropes]
        self.turns = [_turns(rope, a.head_dim).to(cache.device) for rope in self.ropes]

    def run(
        self,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The outputs' logits, and the rows' keys and values, shaped like the cache."""
        ops = _Pass(self, lines, rows, outputs, last_samples, between_layers)
        return forward(ops, self.network), torch.stack(ops.fresh).flatten(1, 2)


def sees(enter: Tensor, leave: Tensor) -> Tensor:
    """At [line, i, j]: whether j is i or one of its ancestors."""
    return (enter[:, None] <= enter[..., None]) & (enter[..., None] < leave[:, None])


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


class _Pass:
    def __init__(
        self,
        model: Transformer,
        lines: Tensor,
        rows: Tensor,
        outputs: Tensor,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None,
    ) -> None:
        self._model, self._weights, self._between_layers = model, model.weights, between_layers
        self.fresh: list[Tensor] = []
        tokens, last = rows[..., Row.TOKEN], last_samples.index_select(0, lines[:, Line.SLOT])
        self._tokens = torch.where(tokens < 0, last[:, None], tokens)
        self._positions = rows[..., Row.POSITION]
        self._output_rows = outputs[..., Output.ROW, None]
        self._outputs_only = False

        # A line's keys are its cached positions, then padding, then its own rows.
        offsets = torch.arange(PAGE_TOKENS, device=rows.device)
        cells = (lines[:, Line.PAGES :, None] * PAGE_TOKENS + offsets + FIRST_CELL).flatten(1)
        columns = torch.arange(cells.shape[1], device=rows.device)
        cached = columns < lines[:, Line.START, None]
        self._cells = torch.where(cached, cells, ZERO_CELL)
        count = rows.shape[1]
        own = sees(rows[..., Row.ENTER], rows[..., Row.LEAVE])
        self._visible = torch.cat([cached[:, None, :-count].expand(-1, count, -1), own], 2)
        before = columns[:-count].expand(rows.shape[0], -1)
        self._key_positions = torch.cat([before, self._positions], 1)
        self._masks: dict[int, Tensor] = {}  # by window

        self._rotations = []  # for each rope: cosines and sines, (lines, rows, 1, head_dim)
        for turns in model.turns:
            angles = self._positions[..., None, None] * turns[0]
            cosines, sines = angles.cos() * turns[1], angles.sin() * turns[2]
            self._rotations.append((cosines.to(model.cache.dtype), sines.to(model.cache.dtype)))

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Tensor:
        x = functional.embedding(self._tokens, self._weights[table.name])
        if scale != 1:
            x = x * scale
        if positions is not None:
            x = x + functional.embedding(self._positions, self._weights[positions.name])
        return x

    def project(self, x: Tensor, norm: Norm, linears: Sequence[Linear]) -> Sequence[Tensor]:
        stacked = self._linear(self._norm(x, norm), linears[0])
        return stacked.split_with_sizes([linear.weight.shape[0] for linear in linears], -1)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, attention: Attention) -> Tensor:
        if self._between_layers is not None:
            self._between_layers()
        a = self._model.network.architecture
        cosines, sines = self._rotations[self._model.rope_of_layer[attention.layer]]
        keys = self._heads(keys, attention.key_norm, attention.rope, cosines, sines)
        if self._outputs_only:
            cosines = self._of_outputs(cosines.flatten(2))[:, :, None]
            sines = self._of_outputs(sines.flatten(2))[:, :, None]
        queries = self._heads(queries, attention.query_norm, attention.rope, cosines, sines)

        fresh = torch.cat([keys, values.reshape(keys.shape)], 2)
        self.fresh.append(fresh)
        known = self._model.cache[attention.layer].index_select(0, self._cells.flatten())
        known = known.view(*self._cells.shape, 2 * a.kv_heads, a.head_dim)
        known[:, -fresh.shape[1] :] = fresh
        keys, values = known.transpose(1, 2).chunk(2, 1)

        # The query heads of a KV head pass as extra rows, which every fused kernel can do.
        lines, count, group = queries.shape[0], queries.shape[1], a.heads // a.kv_heads
        queries = queries.view(lines, count, a.kv_heads, group, a.head_dim).transpose(1, 2)
        queries, mask = queries.flatten(2, 3), self._mask(attention.window, group)
        if attention.cap is None:
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=attention.scale
            )
        else:  # no fused kernel has the cap
            scores = (queries @ keys.mT).float() * (attention.scale / attention.cap)
            mixed = (scores.tanh() * attention.cap + mask).softmax(-1).to(values.dtype) @ values
        return mixed.reshape(lines, a.kv_heads, count, -1).transpose(1, 2).flatten(2)

    def expand(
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

    def add(
        self, stream: Tensor, x: Tensor, linear: Linear, norm: Norm | None, scale: float
    ) -> Tensor:
        x = self._linear(x, linear)
        if scale != 1:
            x = x * scale
        return stream + (x if norm is None else self._norm(x, norm))

    def outputs(self, x: Tensor) -> Tensor:
        if self._positions.shape[1] == 1:
            return x
        self._outputs_only, self._masks = True, {}
        return self._of_outputs(x)

    def head(
        self, x: Tensor, norm: Norm, linear: Linear, scale: float, cap: float | None
    ) -> Tensor:
        logits = self._linear(self._norm(x, norm), linear).float()
        if scale != 1:
            logits = logits * scale
        return logits if cap is None else (logits / cap).tanh() * cap

    def _of_outputs(self, x: Tensor) -> Tensor:
        return x.gather(1, self._output_rows.expand(-1, -1, x.shape[2]))

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        bias = None if linear.bias is None else self._weights[linear.bias.name]
        return functional.linear(x, self._weights[linear.weight.name], bias)

    def _norm(self, x: Tensor, norm: Norm) -> Tensor:
        gain = self._weights[norm.gain.name]
        bias = None if norm.bias is None else self._weights[norm.bias.name]
        if norm.centred:
            return functional.layer_norm(x, gain.shape, gain, bias, norm.epsilon)
        x = functional.rms_norm(x, list(gain.shape), gain, norm.epsilon)
        return x if bias is None else x + bias

    def _heads(
        self, x: Tensor, norm: Norm | None, rope: Rope, cosines: Tensor, sines: Tensor
    ) -> Tensor:
        """As (lines, rows, heads, head_dim), normalised and turned."""
        x = x.reshape(x.shape[0], x.shape[1], -1, cosines.shape[-1])
        if norm is not None:
            x = self._norm(x, norm)
        pairs = len(rope.frequencies)
        if not pairs:
            return x
        partners = torch.cat([x[..., pairs : 2 * pairs], x[..., :pairs], x[..., 2 * pairs :]], -1)
        return torch.addcmul(x * cosines, partners, sines)

    def _mask(self, window: int | None, group: int) -> Tensor:
        """To add to the scores: (lines, 1, queries * group, keys)."""
        window = window or 0
        if window not in self._masks:
            visible = self._visible
            if window:
                distances = self._positions[..., None] - self._key_positions[:, None]
                visible = visible & (distances < window)
            mask = torch.where(visible, 0.0, -torch.inf).to(self._model.cache.dtype)
            if self._outputs_only:
                mask = self._of_outputs(mask)
            self._masks[window] = mask[:, :, None].repeat(1, 1, group, 1).flatten(1, 2)[:, None]
        return self._masks[window]
