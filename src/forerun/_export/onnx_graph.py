"""The graph of an .onnx export, as a module. docs/export.md describes its inputs and outputs."""

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.nn import functional

from forerun._backends.exported.onnx import NEXT
from forerun._backends.torch.attention import Rotary, grouped_attention, grouped_mask
from forerun._export.ops import ProgramOps
from forerun._export.sampler import CountingSampler, example_inputs
from forerun._export.weights import GROUP, Weights
from forerun._models.forward import forward, logits
from forerun._models.network import Network
from forerun._models.ops import AttentionParams, Linear
from forerun._models.weight import Weight
from forerun._native import Format


class Graph(nn.Module):
    def __init__(self, network: Network, weights: Weights, include_sampler: bool) -> None:
        super().__init__()
        vocab_size, context = network.config.vocab_size, network.context
        self.network, self.weights, self.rotary = network, weights, Rotary(network)
        self.sampler = CountingSampler(vocab_size) if include_sampler else None

        rows, seen, outputs = (Dim(name, min=1) for name in ("rows", "seen", "output_rows"))
        # For each input, in order: an example to trace with, and its dynamic dimensions.
        self.examples: dict[str, tuple[Tensor, dict[int, Dim]]] = {
            name: (torch.zeros(3, dtype=torch.int64), {0: rows})
            for name in ("tokens", "positions", "cells")
        }
        self.examples["attention_mask"] = torch.ones(3, 5, dtype=torch.bool), {0: rows, 1: seen}
        self.examples["outputs"] = torch.zeros(2, dtype=torch.int64), {0: outputs}
        state = {
            f"{kind}.{cache.number}": torch.empty(cache.spec.kv_heads, context, cache.spec.head_dim)
            for cache in network.caches
            for kind in ("keys", "values")
        }
        if include_sampler:
            self.examples |= example_inputs(vocab_size, context, 2, outputs)
            state |= {name: torch.zeros(vocab_size) for name in ("counts", "prompted")}
        self.examples |= {name: (example, {}) for name, example in state.items()}
        self._state = list(state)
        self.output_names = ["sampled" if include_sampler else "logits"]
        self.output_names += [NEXT + name for name in state]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.examples, tensors, strict=True))
        state = {name: inputs[name] for name in self._state}
        ops = _OnnxOps(self, inputs, state)
        result = logits(ops, self.network, forward(ops, self.network))[0]
        if self.sampler:
            # The first output follows the history; any others are guesses that come after it.
            outputs = inputs["outputs"]
            cells = inputs["cells"].index_select(0, outputs)
            sees = inputs["attention_mask"].index_select(0, outputs).index_select(1, cells)
            draft = inputs["tokens"].index_select(0, outputs), sees & (outputs != outputs[:1])
            result, state["counts"], state["prompted"] = self.sampler.step(
                result, state["counts"], state["prompted"], inputs, draft
            )
        return result, *state.values()


class _OnnxOps(ProgramOps):
    """Replaces the keys and values in `state` with the updated tensors."""

    def __init__(self, graph: Graph, inputs: dict[str, Tensor], state: dict[str, Tensor]) -> None:
        positions, cells = inputs["positions"], inputs["cells"]
        weights, tokens = graph.weights.by_name(), inputs["tokens"]
        super().__init__(weights, graph.rotary, tokens[None], positions[None], torch.float32)
        self._formats, self._state = graph.weights.formats, state
        self._visible, self._output_rows = inputs["attention_mask"], inputs["outputs"]
        self._places = [  # by cache group
            cells[None, :, None].expand(group.spec.kv_heads, -1, group.spec.head_dim)
            for group in graph.network.cache_groups
        ]
        # Cell i holds position i, unless this pass stores a row with another position there.
        self._seen = torch.arange(self._visible.shape[1])
        self._distances = positions[:, None] - self._seen.scatter(0, cells, positions)
        self._masks: dict[tuple[int | None, int, bool], Tensor] = {}

    def _of_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(1, self._output_rows)

    def _store_and_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        known, places = [], self._places[params.cache.group]
        for kind, fresh in ("keys", keys), ("values", values):
            name = f"{kind}.{params.cache.number}"
            self._state[name] = self._state[name].scatter(1, places, fresh[0].transpose(0, 1))
            known.append(self._state[name].index_select(1, self._seen)[None])
        mask = self._mask(params.cache.spec.window, queries.shape[2] // keys.shape[2])
        return grouped_attention(queries, known[0], known[1], mask, params, fused=False)

    def _mask(self, window: int | None, gqa: int) -> Tensor:
        key = window, gqa, self._outputs_only
        if key not in self._masks:
            visible = (self._visible & (self._distances < window) if window else self._visible)[
                None
            ]
            visible = self._of_outputs(visible) if self._outputs_only else visible
            self._masks[key] = grouped_mask(visible, gqa, torch.float32)
        return self._masks[key]

    def _look_up(self, ids: Tensor, table: Weight) -> Tensor:
        if self._formats[table.name] is Format.f32:
            return super()._look_up(ids, table)
        codes, scales = (self._tensor(f"{table.name}.{key}") for key in ("codes", "scales"))
        groups = codes.index_select(0, ids[0]).float() - 128
        return (groups * scales.index_select(0, ids[0])[..., None]).flatten(1)[None]

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        name, bias = linear.weight.name, self._bias(linear)
        if self._formats[name] is Format.f32:
            # On two dimensions this is a Gemm, which needs no transposed copy of a tied head.
            return functional.linear(x[0], self._tensor(name), bias)[None]
        codes, scales = self._tensor(f"{name}.codes"), self._tensor(f"{name}.scales")
        bits = 4 if self._formats[name] is Format.q4 else 8
        # Accuracy level 4 rounds the inputs to 8 bits in groups, as the native backend does.
        sizes = {"K": x.shape[2], "N": len(codes), "bits": bits, "block_size": GROUP}
        product = torch.onnx.ops.symbolic(
            "com.microsoft::MatMulNBits",
            (x, codes, scales),
            {**sizes, "accuracy_level": 4},
            dtype=x.dtype,
            shape=(1, x.shape[1], len(codes)),
            version=1,
        )
        return product if bias is None else product + bias
