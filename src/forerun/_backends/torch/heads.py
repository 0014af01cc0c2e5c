"""Runs a draft head between two steps. It follows native/draft_head.cpp.

A pass commits nothing. So a head with a cache reads a guess's ancestors again, in the guess's line.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from forerun._backends.protocol import Guesses, HeadRow, Span
from forerun._backends.sampling import noise_key
from forerun._backends.torch.attention import Rotary
from forerun._backends.torch.layers import scaled
from forerun._backends.torch.layout import PAGE_TOKENS, PassShape, lay_out
from forerun._backends.torch.matrix import matrix
from forerun._backends.torch.ops import Batch, PagedOps, Transformer
from forerun._backends.torch.readback import download_together
from forerun._backends.torch.sampler import gumbel_noise
from forerun._backends.torch.slots import SlotSampler
from forerun._models.draft_head import DraftHead
from forerun._models.ops import AttentionParams
from forerun._models.weight import Weight

_MOST_RANKED = 64


class _Node(NamedTuple):
    tokens: list[int]  # the text's last, then the guesses up to this one
    given: Tensor  # (tokens, width): the state that goes with each
    state: Tensor  # (1, width): what the head made of the last


class _HeadOps(PagedOps):
    def __init__(self, model: Transformer, batch: Batch, previous: Tensor) -> None:
        super().__init__(model, batch, previous.new_zeros(1), None)
        self._previous = previous

    def embed_previous(self, table: Weight, scale: float) -> Tensor:
        return scaled(self._look_up(self._previous[:, None], table), scale)

    def _mix(
        self,
        queries: Tensor,
        fresh: tuple[Tensor, Tensor] | None,
        params: AttentionParams,
        selection: Tensor | None,
    ) -> Tensor:
        if fresh is None:  # the keys are the model's, which has not read this row's token
            spec, view = params.cache.spec, self._views[params.cache.group]
            nothing = queries.new_zeros(len(queries), 1, spec.kv_heads, spec.head_dim)
            fresh, view.visible[..., -1] = (nothing, nothing), False
        return super()._mix(queries, fresh, params, selection)


class TensorHead:
    def __init__(self, model: Transformer, head: DraftHead, last_states: Tensor) -> None:
        """`last_states` has the hidden state that gave each sampler slot's last token."""
        self._head, self._last_states, self._device = head, last_states, model.device
        # An assistant has ropes of its own, for caches that are the model's.
        alone = Rotary(dataclasses.replace(model.network, layers=()), model.device.place)
        self._model = model.with_rotary(alone)
        self._tokens = self._device.upload(np.array(head.short_list, np.int64))
        self._nodes: list[_Node] = []

    def guess(self, rows: list[HeadRow], count: int) -> list[Guesses]:
        if all(row.parent < 0 for row in rows):
            self._nodes.clear()
        samplers = [row.sampler for row in rows if isinstance(row.sampler, SlotSampler)]
        paths, given = [], []
        for row, sampler in zip(rows, samplers, strict=True):
            parent = self._nodes[row.parent] if row.parent >= 0 else None
            paths.append([*parent.tokens, row.token] if parent else [row.token])
            root = self._last_states[sampler.slot, None]
            given.append(torch.cat([parent.given, parent.state]) if parent else root)
        states, scored = self._run(rows, paths, given)
        self._nodes += map(_Node, paths, given, states[:, None])
        tokens, logits = download_together(self._device, self._best(rows, scored))
        return [
            _ranked(sampler, tokens[i], logits[i], paths[i][1:])[:count]
            for i, sampler in enumerate(samplers)
        ]

    def _run(
        self, rows: list[HeadRow], paths: list[list[int]], given: list[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each line's last state, and its vector to score."""
        if not self._head.has_cache:
            paths, given = [path[-1:] for path in paths], [each[-1:] for each in given]
        length, upload = max(map(len, paths)), self._device.upload
        spare = [0] * (1 + length // PAGE_TOKENS)  # pages that the layout wants, and nothing uses
        spans = [
            Span([table + spare for table in row.tables], row.slot, path)
            for row, path in zip(rows, paths, strict=True)
        ]
        keys = -(-(max(row.slot for row in rows) + length) // PAGE_TOKENS) * PAGE_TOKENS
        windows = [cache.window for cache in self._model.caches]
        layout = lay_out(spans, PassShape(len(spans), length, 1, 0, keys), windows)
        lines, laid, outputs, *tables = map(upload, (*layout[:3], *layout.tables))
        ends = [[row.previous_token for row in rows], [len(path) - 1 for path in paths]]
        previous, last = upload(np.array(ends, np.int64))
        ops = _HeadOps(
            self._model, Batch(lines, laid, outputs, tables, None, {}, None, False), previous
        )
        dtype = self._model.weights[self._head.short_rows.name].dtype
        state, scored = self._head.layers.run(ops, pad_sequence(given, batch_first=True).to(dtype))
        at = torch.arange(len(rows), device=last.device), last
        return state[at].float(), scored[at]

    def _best(self, rows: list[HeadRow], scored: Tensor) -> tuple[Tensor, Tensor]:
        """The likeliest tokens of each line, and their logits."""
        head, weights = self._head, self._model.weights
        logits = matrix(weights, head.short_rows.name).times(scored).float()
        tokens = self._tokens.expand(len(rows), -1)
        if head.clusters:
            scores = matrix(weights, head.clusters.centroids.name).times(scored).float()
            best = scores.topk(head.clusters.used).indices
            shut = torch.full_like(scores, -torch.inf).scatter(1, best, 0.0)
            logits = (logits.view(*scores.shape, -1) + shut[..., None]).flatten(1)
        if not head.lists_all and (most := max(len(row.extra_tokens) for row in rows)):
            padded = [row.extra_tokens + [-1] * (most - len(row.extra_tokens)) for row in rows]
            extra = self._device.upload(np.array(padded, np.int64))
            more = matrix(weights, head.output.name).rows(extra.clamp(min=0))
            more = torch.where(extra < 0, -torch.inf, (more @ scored[..., None])[..., 0].float())
            tokens, logits = torch.cat([tokens, extra], 1), torch.cat([logits, more], 1)
        logits, places = logits.topk(min(_MOST_RANKED, logits.shape[1]))
        logits = scaled(logits, head.logit_scale)
        if cap := head.logit_cap:
            logits = torch.where(logits.isfinite(), (logits / cap).tanh() * cap, logits)
        return tokens.gather(1, places).int(), logits


def _ranked(
    sampler: SlotSampler, tokens: NDArray[np.int32], logits: NDArray[np.float32], path: list[int]
) -> Guesses:
    """As Sampler::rank in native/sampler.cpp. `path` is the guesses after the output."""
    how, finite = sampler.sampling, np.isfinite(logits)
    tokens, logits = tokens[finite], logits[finite]
    if not len(tokens):
        return []
    for token, bias in how.logit_bias:
        logits[tokens == token] += bias
    if sampler.counts:
        counts = (tokens[:, None] == np.array(sampler.output + path)).sum(1)
        factors = np.where(logits > 0, 1 / how.repetition_penalty, how.repetition_penalty)
        logits *= np.where((counts > 0) | np.isin(tokens, sampler.prompt), factors, 1)
        logits -= how.frequency_penalty * counts + how.presence_penalty * (counts > 0)
    if sampler.draws and how.top_k != 1:
        kept = np.argsort(-logits)[: how.top_k or None]
        key = torch.tensor(noise_key(how.noise_seed, sampler.position + len(path)))
        noise = gumbel_noise(torch.from_numpy(tokens[kept]).long(), key).numpy()
        tokens, logits = tokens[kept], logits[kept] + how.temperature * noise
    order, chances = np.argsort(-logits), np.exp(logits - logits.max())
    return list(zip(tokens[order].tolist(), (chances[order] / chances.sum()).tolist(), strict=True))
