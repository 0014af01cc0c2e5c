"""A pass over the paged cache and the recurrent states.

A pass only reads those. It returns what its rows would add to them, and the caller commits that
once it knows which rows are kept. So a draft needs no scratch space.
"""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.attention import Rotary, grouped_attention, grouped_mask
from forerun._backends.torch.cache import KvCache
from forerun._backends.torch.causal import CausalAttention
from forerun._backends.torch.device import Device
from forerun._backends.torch.experts import ExpertMlps, gathered_rows, route
from forerun._backends.torch.layers import TensorOps, plus, scaled
from forerun._backends.torch.layout import LineColumn, OutputColumn, Prefill, RowColumn
from forerun._backends.torch.matrix import Held
from forerun._backends.torch.parts import parts_of
from forerun._backends.torch.recurrence import RecurrentPass
from forerun._backends.torch.states import States, take_rows
from forerun._backends.torch.views import GroupView, choose_blocks, sees, selected
from forerun._models.caches import StatePart
from forerun._models.forward import forward_with_head, logits
from forerun._models.network import Network
from forerun._models.ops import (
    AttentionParams,
    ConvolutionParams,
    DeltaRuleParams,
    ExpertsParams,
    IndexerParams,
    NgramParams,
    Norm,
)
from forerun._models.weight import Weight


class Batch(NamedTuple):
    """A Layout, on the device."""

    lines: Tensor
    rows: Tensor
    outputs: Tensor
    tables: list[Tensor]
    ancestors: Tensor | None  # from lay_out_ancestors, if anything looks back
    looked_up: dict[str, Tensor]  # from Tables.look_up
    tail: int | None
    fixed: bool  # then the host must not wait for any value
    prefill: Prefill | None = None  # without it, the pass reads the cache in place


class Pending(NamedTuple):
    """What a pass leaves to be committed."""

    fresh: list[Tensor]  # each group's new keys and values
    log: Tensor | None  # for the recurrent states, if there are any
    after_lead: dict[int, Tensor]
    hidden_states: Tensor | None = None  # of the outputs, if a draft head will want them


class Transformer:
    """The state that all passes share: weights, caches and rope tables."""

    def __init__(
        self,
        network: Network,
        weights: Held,
        caches: list[KvCache],
        states: States,
        device: Device,
    ) -> None:
        self.network, self.weights, self.device = network, weights, device
        self.caches, self.states, self.rotary = caches, states, Rotary(network, device.place)
        self.causal = CausalAttention(device)
        self.gathered_rows = min(map(gathered_rows, parts_of(network, ExpertsParams)), default=0)

    def with_rotary(self, rotary: Rotary) -> "Transformer":
        other = copy.copy(self)
        other.rotary = rotary
        return other

    def run(
        self,
        batch: Batch,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None = None,
        hidden_states: bool = False,
    ) -> tuple[Tensor, Pending]:
        """Returns the outputs' logits or hidden states."""
        ops = PagedOps(self, batch, last_samples, between_layers)
        network, x = self.network, forward_with_head(ops, self.network)
        for_head = None if network.draft_head is None else ops.hidden_states(x, network.final_norm)
        x = ops.hidden_states(x, network.final_norm) if hidden_states else logits(ops, network, x)
        return x, ops.pending(for_head)


class PagedOps(TensorOps):
    def __init__(
        self,
        model: Transformer,
        batch: Batch,
        last_samples: Tensor,
        between_layers: Callable[[], None] | None,
    ) -> None:
        lines, rows = batch.lines, batch.rows
        tokens = rows[..., RowColumn.TOKEN]
        last = last_samples.index_select(0, lines[:, LineColumn.SAMPLER])
        tokens = torch.where(tokens < 0, last[:, None], tokens)
        dtype = model.weights[model.network.embedding.name].dtype
        super().__init__(model.weights, model.rotary, tokens, rows[..., RowColumn.POSITION], dtype)
        self._model, self._batch, self._between_layers = model, batch, between_layers

        own = sees(rows[..., RowColumn.ENTER], rows[..., RowColumn.LEAVE])
        own = own | (
            torch.arange(rows.shape[1], device=rows.device) < rows[..., RowColumn.BOUND, None]
        )
        starts, self._slots = lines[:, LineColumn.START], rows[..., RowColumn.SLOT]
        self._views = [
            GroupView(cache, table, starts, self._slots, own)
            for cache, table in zip(model.caches, batch.tables, strict=True)
        ]
        self._masks: dict[tuple[int, int, bool], Tensor] = {}
        self._hiding: dict[tuple[int, bool], Tensor] = {}
        self._recurrent_pass: RecurrentPass | None = None  # most models have no use for one

    @property
    def _recurrent(self) -> RecurrentPass:
        if self._recurrent_pass is None:
            batch, states = self._batch, self._model.states
            self._recurrent_pass = RecurrentPass(
                states, batch.lines, batch.rows, batch.ancestors, batch.tail
            )
        return self._recurrent_pass

    def pending(self, hidden_states: Tensor | None) -> Pending:
        by_layer = ([view.fresh[n] for n in range(len(view.fresh))] for view in self._views)
        halves = ([torch.stack(half) for half in zip(*each, strict=True)] for each in by_layer)
        fresh = [torch.cat(both, 3).flatten(1, 2) for both in halves]
        if not self._model.states.log_width:
            return Pending(fresh, None, {}, hidden_states)
        return Pending(fresh, self._recurrent.log(), self._recurrent.after_lead, hidden_states)

    def look_up(self, table: Weight, scale: float) -> Tensor:
        if table.name in self._weights:
            return self.embed(table, scale, None)
        return scaled(self._batch.looked_up[table.name], scale).to(self._dtype)

    def look_up_ngrams(self, table: Weight, params: NgramParams) -> Tensor:
        self._recurrent.remember((self._tokens[..., None] + 1).float(), params.state.offset)
        found = self._batch.looked_up[table.name]
        if table.name in self._weights:
            return self._look_up(found, table).flatten(2)
        return found.to(self._dtype)

    def select_blocks(self, queries: Tensor, keys: Tensor, params: IndexerParams) -> Tensor:
        first, rotary = self._positions - (params.block_size - 1), self._rotary
        rotation = rotary.at(first, rotary.of_cache[params.cache.number], self._dtype)
        keys = self._heads(keys, params.key_norm, params, rotation)
        view = self._views[params.cache.group]
        view.fresh[params.cache.layer] = keys, keys  # its values are never read
        slots, visible = self._going_on(self._slots[..., None]), self._going_on(view.visible)
        queries, layer = self._query_heads(queries, params), params.cache.layer
        if self._in_place(queries):
            products = view.pages.products(layer, queries, keys)
        else:
            known = view.pages.copy(layer, view.fresh[layer])[:, :1]
            products = queries.transpose(1, 2).float() @ known.float().mT
        return choose_blocks(view, products, slots, visible, params)

    def experts(
        self,
        residual: Tensor | None,
        x: Tensor,
        norm: Norm | None,
        scores: Tensor,
        params: ExpertsParams,
    ) -> Tensor:
        chosen, shares = route(scores.flatten(0, 1), params.routing, self._weights)
        mlps, rows = ExpertMlps(params, self._weights), self._norm(x, norm).flatten(0, 1)
        if not self._batch.fixed:
            results = mlps.by_expert(rows, chosen, self._model.device)
        elif rows.shape[0] <= self._model.gathered_rows:
            results = mlps.gathered(rows, chosen)
        else:
            results = mlps.of_all(rows, chosen)
        return plus(residual, (results * shares[..., None]).sum(1).to(x.dtype).view(x.shape))

    def convolve(self, x: Tensor, params: ConvolutionParams) -> Tensor:
        self._check_in()
        weight, bias = self._held(params.weight), self._held(params.bias)
        return self._recurrent.convolve(x.float(), params, weight, bias).to(x.dtype)

    def delta_rule(
        self, qkv: Tensor, beta: Tensor, alpha: Tensor, params: DeltaRuleParams
    ) -> Tensor:
        rates = self._tensor(params.rates.name)
        steps = functional.softplus(alpha.float() + self._tensor(params.time_step_bias.name))
        decays = steps * (-rates.exp() if params.log_rates else rates)
        mixed = self._recurrent.delta_rule(qkv.float(), beta.float().sigmoid(), decays, params)
        return mixed.to(qkv.dtype)

    def embed_previous(self, table: Weight, scale: float) -> Tensor:
        raise NotImplementedError("only a draft head's pass knows the token before a row")

    def join(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, 2)

    def delay(self, x: Tensor, state: StatePart) -> Tensor:
        return self._recurrent.delay(x.float(), state.offset).to(x.dtype)

    def store(self, keys: Tensor, values: Tensor, params: AttentionParams) -> None:
        fresh = self._fresh(keys, values, params)
        self._views[params.cache.group].fresh[params.cache.layer] = fresh

    def select_rows(self, x: Tensor) -> Tensor:
        return x if self._positions.shape[1] == 1 else super().select_rows(x)

    def _of_outputs(self, x: Tensor) -> Tensor:
        return take_rows(x, self._batch.outputs[..., OutputColumn.ROW])

    def _check_in(self) -> None:
        if self._between_layers is not None:
            self._between_layers()

    def _mix(
        self,
        queries: Tensor,
        fresh: tuple[Tensor, Tensor] | None,
        params: AttentionParams,
        selection: Tensor | None,
    ) -> Tensor:
        self._check_in()
        cache, view = params.cache, self._views[params.cache.group]
        if fresh is not None:
            view.fresh[cache.layer] = fresh
        own, sinks = view.fresh[cache.layer], self._held(params.sinks)
        if self._in_place(queries):
            return view.pages.attend(queries, own, self._hidden(params, selection), params, sinks)
        prefill = self._batch.prefill
        if prefill and selection is None and self._model.causal.suits(prefill, params):
            return self._attend_causally(queries, view, prefill, params)
        keys, values = view.pages.copy(cache.layer, own).chunk(2, 1)
        gqa = queries.shape[2] // cache.spec.kv_heads
        if selection is None:
            mask = self._mask(cache.group, gqa)
        else:
            mask = grouped_mask(self._visible(view, params, selection), gqa, self._dtype)
        return grouped_attention(queries, keys, values, mask, params, fused=True, sinks=sinks)

    def _in_place(self, queries: Tensor) -> bool:
        """A prefill's last layers mostly have one row left, and are then like a decode step's."""
        return self._batch.prefill is None or queries.shape[1] == 1

    def _visible(
        self, view: GroupView, params: AttentionParams, selection: Tensor | None
    ) -> Tensor:
        visible = self._going_on(view.visible)
        if selection is None:
            return visible
        slots = self._going_on(self._slots[..., None])
        return visible & selected(view, selection, slots, params.block_size)

    def _hidden(self, params: AttentionParams, selection: Tensor | None) -> Tensor:
        group = params.cache.group
        if selection is not None:
            return ~self._visible(self._views[group], params, selection)[:, None]
        if (key := (group, self._outputs_only)) not in self._hiding:
            self._hiding[key] = ~self._going_on(self._views[group].visible)[:, None]
        return self._hiding[key]

    def _attend_causally(
        self, queries: Tensor, view: GroupView, prefill: Prefill, params: AttentionParams
    ) -> Tensor:
        if self._outputs_only:  # a causal kernel knows a row by its place
            places = self._batch.outputs[..., OutputColumn.ROW, None, None].expand_as(queries)
            empty = queries.new_zeros(*self._slots.shape, *queries.shape[2:])
            queries = empty.scatter_(1, places, queries)
        own = view.fresh[params.cache.layer]
        return self._going_on(self._model.causal.attend(queries, own, view.pages, prefill, params))

    def _mask(self, group: int, gqa: int) -> Tensor:
        if (key := (group, gqa, self._outputs_only)) not in self._masks:
            visible = self._going_on(self._views[group].visible)
            self._masks[key] = grouped_mask(visible, gqa, self._dtype)
        return self._masks[key]
