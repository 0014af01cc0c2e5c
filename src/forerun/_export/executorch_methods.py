"""The methods of a .pte export, as modules. docs/export.md describes their inputs and outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from forerun._backends.exported.program import SamplerInputs
from forerun._backends.torch.attention import Rotary, grouped_attention, grouped_mask
from forerun._export.ops import ProgramOps
from forerun._export.sampler import CountingSampler
from forerun._export.weights import GROUP, Weights
from forerun._models.forward import forward, logits
from forerun._models.network import Network
from forerun._models.ops import AttentionParams, Linear
from forerun._models.weight import Weight
from forerun._native import Format

# This many of a pass's last rows get logits: enough for a chain of guesses, yet cheap in prefill.
_OUTPUT_ROWS = 24


class ForwardMethod(nn.Module):
    def __init__(self, network: Network, weights: Weights) -> None:
        super().__init__()
        self.network, self.weights, self.rotary = network, weights, Rotary(network)
        for cache in network.caches:
            for kind in "keys", "values":
                cells = torch.zeros(1, network.context, cache.spec.kv_heads, cache.spec.head_dim)
                self.register_buffer(f"{kind}_{cache.number}", cells)

    def forward(self, tokens: Tensor, input_pos: Tensor) -> Tensor:
        ops = _ExecuTorchOps(self, tokens, input_pos)
        return logits(ops, self.network, forward(ops, self.network))


class SampleMethod(CountingSampler):
    counts: Tensor
    prompted: Tensor

    def __init__(self, vocab_size: int) -> None:
        super().__init__(vocab_size)
        self.register_buffer("counts", torch.zeros(vocab_size))
        self.register_buffer("prompted", torch.zeros(vocab_size))

    def forward(self, logits: Tensor, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(SamplerInputs._fields, tensors, strict=True))
        token, counts, prompted = self.step(logits, self.counts, self.prompted, inputs)
        self.counts.copy_(counts)
        self.prompted.copy_(prompted)
        return token


class _ExecuTorchOps(ProgramOps):
    """ExecuTorch's own operations write the cache in place, and attend to its filled part only."""

    def __init__(self, model: ForwardMethod, tokens: Tensor, input_pos: Tensor) -> None:
        rows, context = tokens.shape[1], model.network.context
        positions = (input_pos + torch.arange(rows))[None]
        super().__init__(model.weights.by_name(), model.rotary, tokens, positions, torch.float32)
        self._model, self._formats = model, model.weights.formats
        self._start = input_pos[0].item()
        self._end = self._start + rows
        for promise in self._start >= 0, self._start < context, self._end <= context:
            torch._check(promise)  # type: ignore[no-untyped-call]
        outputs = torch.sym_min(rows, _OUTPUT_ROWS)  # type: ignore[no-untyped-call]
        self._output_rows = torch.arange(outputs) + (rows - outputs)
        self._masks: dict[tuple[int | None, bool, int], Tensor] = {}

    def _of_outputs(self, x: Tensor) -> Tensor:
        return x.index_select(1, self._output_rows)

    def _store_and_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        caches = [
            self._model.get_buffer(f"{kind}_{params.cache.number}") for kind in ("keys", "values")
        ]
        for fresh, cache in zip((keys, values), caches, strict=True):
            torch.ops.llama.update_cache(fresh, cache, self._start)
        context, window = caches[0].shape[1], params.cache.spec.window
        if params.cap is not None:  # the fused operation has no soft-capping
            gqa = queries.shape[2] // keys.shape[2]
            keys, values = (cache.transpose(1, 2) for cache in caches)
            mask = self._mask(window, context, gqa)
            return grouped_attention(queries, keys, values, mask, params, fused=False)
        causal = window is None or window >= context
        start = self._end - queries.shape[1] if causal else 0
        visible = None if causal else self._mask(window, context, 0)
        mixed: Tensor = torch.ops.llama.custom_sdpa(
            queries, *caches, start, visible, is_causal=causal, scale=params.scale
        )
        return mixed.flatten(2)

    def _mask(self, window: int | None, context: int, gqa: int) -> Tensor:
        """The mask for `grouped_attention`, or if `gqa` is 0, one of shape (rows, context)."""
        key = window, self._outputs_only, gqa
        if key not in self._masks:
            positions = self._of_outputs(self._positions) if self._outputs_only else self._positions
            distances = positions[..., None] - torch.arange(context)
            visible = (distances >= 0) & (distances < (window or context))
            mask = grouped_mask(visible, gqa or 1, torch.float32)
            self._masks[key] = mask if gqa else mask[0, 0]
        return self._masks[key]

    def _look_up(self, ids: Tensor, table: Weight) -> Tensor:
        if self._formats[table.name] is Format.f32:
            return super()._look_up(ids, table)
        codes, scales = (self._tensor(f"{table.name}.{key}") for key in ("table", "table_scales"))
        rows: Tensor = torch.ops.quantized_decomposed.embedding_byte.dtype(
            codes, scales, None, -128, 127, ids, dtype=torch.float32
        )
        return rows

    def _linear(self, x: Tensor, linear: Linear) -> Tensor:
        """XNNPACK fuses this pattern into one integer matrix multiplication."""
        name, ops = linear.weight.name, torch.ops.quantized_decomposed
        if self._formats[name] is Format.f32:
            return super()._linear(x, linear)
        held = [self._tensor(f"{name}.{key}") for key in ("codes", "scales", "zeros")]
        if self._formats[name] is Format.q4:
            matrix = ops.dequantize_per_channel_group(
                *held, -8, 7, torch.int8, GROUP, torch.float32
            )
        else:
            matrix = ops.dequantize_per_channel(*held, 0, -127, 127, torch.int8)
        rounding = (
            *ops.choose_qparams.tensor(x, -128, 127, 2.0**-23, torch.int8),
            -128,
            127,
            torch.int8,
        )
        x = ops.dequantize_per_tensor.tensor(
            ops.quantize_per_tensor.tensor(x, *rounding), *rounding
        )
        return functional.linear(x, matrix, self._bias(linear))
