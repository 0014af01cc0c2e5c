"""Queues one pass on the device: the model, the sampler, then the commit to the caches."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun._backends.protocol import HiddenStates, Span
from forerun._backends.torch.cache import commit
from forerun._backends.torch.device import Device
from forerun._backends.torch.layout import (
    MOST_FIXED_ROWS,
    SINK_CELL,
    LineColumn,
    OutputColumn,
    PassShape,
    RowColumn,
    bucket,
    lay_out,
    lay_out_ancestors,
    lay_out_masks,
    lay_out_prefill,
)
from forerun._backends.torch.ops import Batch, Pending, Transformer
from forerun._backends.torch.recurrence import tail_of
from forerun._backends.torch.sampler import TensorSampler
from forerun._backends.torch.slots import sampler_of
from forerun._backends.torch.states import take_rows
from forerun._backends.torch.tables import Tables
from forerun._backends.torch.views import sees
from forerun._errors import SettingError


class Stages(NamedTuple):
    """Which stages of the sampler a pass needs, for at least one of its lines."""

    masks: bool
    draws: bool
    filters: bool


class Inputs(NamedTuple):
    batch: Batch
    settings: Tensor
    masks: Tensor | None


class Results(NamedTuple):
    # Logits or hidden states, of shape (lines, outputs, width). The next pass may overwrite them.
    outputs: Tensor
    samples: Tensor | None  # int32 (lines, 2, sampled): tokens, and whether each is kept
    sampling_began: Any  # from Device.mark


class Runner:
    """A pass of fixed shape uses only buffers that never move, so the device can replay it."""

    def __init__(
        self, device: Device, model: Transformer, sampler: TensorSampler, tables: Tables
    ) -> None:
        self._device, self._model, self._sampler, self._tables = device, model, sampler, tables
        self._vocab_size = model.network.config.vocab_size
        self._last_samples = sampler.ids.new_zeros(sampler.counts.shape[0])  # by slot
        self._compiled = False
        self._fixed_model: Callable[..., tuple[Tensor, Pending]] = model.run
        self._fixed_sample: Callable[..., Tensor] = _sample
        self._buffers: dict[tuple[str, tuple[int, ...]], Tensor] = {}
        # Passes of every fixed shape leave their large results at the start of these buffers.
        self._logits = sampler.counts.new_empty(MOST_FIXED_ROWS * self._vocab_size)
        self._fresh = [
            cache.keys.new_empty(cache.fresh_sizes(MOST_FIXED_ROWS)).flatten()
            for cache in model.caches
        ]
        self._log = sampler.counts.new_empty(MOST_FIXED_ROWS * model.states.log_width)
        width = model.network.config.hidden_size if model.network.draft_head else 0
        self._hidden_states = sampler.counts.new_empty(MOST_FIXED_ROWS * width)
        # For a draft head: the hidden state that gave each slot's last token.
        self.last_states = sampler.counts.new_zeros(len(self._last_samples), width)

    def compile(self, max_autotune: bool) -> None:
        """Compiles for all fixed shapes now: one line or many, each with one row or many."""
        options: dict[str, Any] = {
            "fullgraph": True,
            "dynamic": False,  # apart from the sizes that _flexible marks
            "mode": "max-autotune-no-cudagraphs" if max_autotune else None,
            # A kernel may still be specialised on a size, and going over the limit is an error.
            "recompile_limit": 64,
            "isolate_recompiles": True,  # other models have their own allowance
        }
        self._compiled = True
        try:
            self._fixed_model = torch.compile(self._model.run, **options)
            self._fixed_sample = torch.compile(_sample, **options)
            for lines, rows in _variants(self._model.gathered_rows):
                self.run([], bucket(lines, rows, rows), None)
        except torch._dynamo.exc.TorchDynamoException as error:
            inner = getattr(error, "inner_exception", error)
            if isinstance(inner, torch.OutOfMemoryError):
                raise inner from None
            cause = f"{type(inner).__name__}: {inner}".splitlines()[0]
            raise SettingError(
                f"torch.compile failed ({cause}); it needs a C++ compiler, and Triton for CUDA: "
                "install those, or leave compile out"
            ) from error

    def run(
        self, spans: Sequence[Span], shape: PassShape, between_layers: Callable[[], None] | None
    ) -> Results:
        """`between_layers` may raise, and the pass has then changed nothing."""
        samplers = list(filter(None, map(sampler_of, spans)))
        everything = self._compiled and shape.fixed  # so that new settings never recompile
        stages = Stages(
            everything or any(span.sample and span.sample.masks for span in spans),
            everything or any(sampler.draws for sampler in samplers),
            everything or any(sampler.filters for sampler in samplers),
        )
        layout = lay_out(spans, shape, [cache.window for cache in self._model.caches])
        masks = lay_out_masks(spans, shape, self._vocab_size) if stages.masks else None
        found = self._tables.look_up(layout, self._last_samples, self._model.states, self._device)
        reach = self._model.states.reach
        batch = Batch(
            self._upload("lines", layout.lines, shape),
            self._upload("rows", layout.rows, shape),
            self._upload("outputs", layout.outputs, shape),
            [self._upload(f"table {i}", table, shape) for i, table in enumerate(layout.tables)],
            self._upload("ancestors", lay_out_ancestors(layout, reach), shape) if reach else None,
            {name: self._upload(name, array, shape) for name, array in found.items()},
            layout.tail,
            shape.fixed,
            lay_out_prefill(spans, shape) if shape.prefill else None,
        )
        inputs = Inputs(
            batch,
            self._upload("settings", layout.settings, shape),
            None if masks is None else self._upload("masks", masks, shape),
        )
        if shape.fixed:
            return self._run_fixed(inputs, shape, stages)
        states = isinstance(spans[0].want, HiddenStates)  # such a span has a pass to itself
        outputs, pending = self._model.run(batch, self._last_samples, between_layers, states)
        if not shape.sampled:
            self._commit(batch, pending, None)
            return Results(outputs, None, None)
        began = self._device.mark()
        samples = self._conclude(_sample, outputs[:, : shape.sampled], pending, inputs, stages)
        return Results(outputs, samples, began)

    def _run_fixed(self, inputs: Inputs, shape: PassShape, stages: Stages) -> Results:
        logits = _front(self._logits, shape.lines, shape.rows, self._vocab_size)
        fresh = [
            _front(buffer, *cache.fresh_sizes(shape.lines * shape.rows))
            for buffer, cache in zip(self._fresh, self._model.caches, strict=True)
        ]
        log = _front(self._log, shape.lines, shape.rows, self._model.states.log_width)
        states = _front(self._hidden_states, shape.lines, shape.rows, self.last_states.shape[1])
        pending = Pending(
            fresh, log if log.numel() else None, {}, states if states.numel() else None
        )
        batch = inputs.batch
        samples = self._buffer("samples", (shape.lines, 2, shape.rows), torch.int32)

        def run_model() -> None:
            self._flexible(batch.rows, batch.outputs, *batch.tables, *batch.looked_up.values())
            if batch.ancestors is not None:
                self._flexible(batch.ancestors)
            self._flexible(batch.lines, sizes=1)
            outputs, made = self._fixed_model(batch, self._last_samples)
            logits.copy_(outputs)
            for buffer, rows in zip(fresh, made.fresh, strict=True):
                buffer.copy_(rows)
            if made.log is not None:
                log.copy_(made.log)
            if made.hidden_states is not None:
                states.copy_(made.hidden_states)

        def conclude() -> None:
            samples.copy_(self._conclude(self._sample_fixed, logits, pending, inputs, stages))

        self._device.repeat(shape, run_model)
        began = self._device.mark()
        self._device.repeat((shape, stages), conclude)
        return Results(logits, samples.clone(), began)

    def _conclude(
        self,
        sample: Callable[..., Tensor],
        logits: Tensor,
        pending: Pending,
        inputs: Inputs,
        stages: Stages,
    ) -> Tensor:
        batch = inputs.batch
        slots = batch.lines[:, LineColumn.SAMPLER].clone()
        tensors = batch.rows, batch.outputs, inputs.settings, inputs.masks
        samples = sample(self._sampler, logits, slots, *tensors, stages.draws, stages.filters)
        tokens, kept = samples[:, 0], samples[:, 1] > 0
        self._sampler.count(slots, tokens, kept)
        # The first sample is enough: a step with a draft is read by the host before the next.
        self._last_samples.index_copy_(0, slots, tokens[:, 0].clamp(min=0))
        if pending.hidden_states is not None:
            last = (kept * torch.arange(kept.shape[1], device=kept.device)).amax(1, keepdim=True)
            self.last_states.index_copy_(0, slots, take_rows(pending.hidden_states, last)[:, 0])
        self._commit(batch, pending, kept.gather(1, batch.rows[..., RowColumn.NEEDS]))
        return samples.int()

    def _commit(self, batch: Batch, pending: Pending, accepted: Tensor | None) -> None:
        """`accepted` is (lines, rows), and false for the guesses that were wrong."""
        cells = batch.rows[..., RowColumn.CELLS :]
        if accepted is not None:
            cells = torch.where(accepted[..., None], cells, SINK_CELL)
        commit(self._model.caches, cells, pending.fresh)
        if pending.log is not None:
            places = torch.arange(batch.rows.shape[1], device=cells.device)
            stays = places < batch.lines[:, LineColumn.STORABLE, None]
            stays = stays if accepted is None else stays & accepted
            stays = tail_of(stays[..., None], batch.lines, batch.tail)[..., 0]
            self._model.states.commit(batch.lines, stays, pending.log, pending.after_lead)

    def _sample_fixed(
        self, sampler: TensorSampler, logits: Tensor, slots: Tensor, *more: Any
    ) -> Tensor:
        rows, outputs, settings, masks, *switches = more
        self._flexible(logits, rows, outputs, masks)
        self._flexible(slots, settings, sizes=1)
        return self._fixed_sample(sampler, logits, slots, rows, outputs, settings, masks, *switches)

    def _flexible(self, *tensors: Tensor, sizes: int = 2) -> None:
        """Marks the first `sizes` dimensions dynamic, so one compilation fits many buckets."""
        for tensor in tensors if self._compiled else ():
            torch._dynamo.maybe_mark_dynamic(tensor, list(range(sizes)))

    def _upload(self, name: str, array: NDArray[Any], shape: PassShape) -> Tensor:
        if not shape.fixed:
            return self._device.upload(array)
        dtype = getattr(torch, array.dtype.name)
        return self._device.upload(array, self._buffer(name, array.shape, dtype))

    def _buffer(self, name: str, sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (name, sizes) not in self._buffers:
            self._buffers[name, sizes] = torch.empty(sizes, dtype=dtype, device=self._device.place)
        return self._buffers[name, sizes]


def _variants(gathered_rows: int) -> list[tuple[int, int]]:
    """Lines and rows for each graph that is compiled. Experts run one way or another by rows."""
    many = max(4, 1 << gathered_rows.bit_length())
    shapes = [(1, 1), (4, 1), (1, 8), (4, 8)]
    if gathered_rows:
        shapes += [(2, 1), (1, 2), (2, 2), (many, 1), (1, many), (2, many // 2)]
    kinds = {(n > 1, rows > 1, n * rows > gathered_rows): (n, rows) for n, rows in shapes}
    return list(kinds.values())


def _front(buffer: Tensor, *sizes: int) -> Tensor:
    return buffer[: math.prod(sizes)].view(sizes)


def _sample(
    sampler: TensorSampler,
    logits: Tensor,
    slots: Tensor,
    rows: Tensor,
    outputs: Tensor,
    settings: Tensor,
    masks: Tensor | None,
    draws: bool,
    filters: bool,
) -> Tensor:
    """(lines, 2, sampled): each row's token, and whether the row is on the accepted path."""
    outputs = outputs[:, : logits.shape[1]]
    keys = outputs[..., OutputColumn.KEY :] if draws else None
    if logits.shape[1] == 1:
        tokens = sampler(logits, slots, settings, keys, masks, None, filters)
        return torch.stack([tokens, torch.ones_like(tokens)], 1)
    rows = rows.gather(1, outputs[..., OutputColumn.ROW, None].expand(-1, -1, rows.shape[2]))
    guesses, acceptable = (
        rows[..., RowColumn.TOKEN].clamp(min=0),
        outputs[..., OutputColumn.ACCEPTABLE] > 0,
    )
    ancestry = sees(rows[..., RowColumn.ENTER], rows[..., RowColumn.LEAVE])
    # The root is no guess, and the padding of a short line repeats it.
    paths = ancestry & (rows[..., RowColumn.NEEDS] > 0)[:, None]
    tokens = sampler(logits, slots, settings, keys, masks, (guesses, paths), filters)
    right = acceptable & (tokens.gather(1, outputs[..., OutputColumn.PARENT]) == guesses)
    is_root = torch.arange(logits.shape[1], device=logits.device) == 0
    kept = is_root | (right & ~(paths & ~right[:, None]).any(-1))
    return torch.stack([tokens, kept.long()], 1)
