"""Rope, masks and attention itself, wherever the keys and values are kept."""

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.parts import parts_of
from forerun._models.network import Network
from forerun._models.ops import AttentionParams, IndexerParams
from forerun._models.rope import Rope

Rotation = tuple[Tensor, Tensor]  # cosines and sines, (lines, rows, 1, head_dim)


class Rotary:
    """The distinct ropes of a model, as tensors."""

    def __init__(self, network: Network, place: torch.device | None = None) -> None:
        users = parts_of(network, AttentionParams) + parts_of(network, IndexerParams)
        kinds: dict[int, tuple[Rope, int]] = {}
        for user in users:  # a cache's first user is the one that writes it
            kinds.setdefault(user.cache.number, (user.rope, user.cache.spec.head_dim))
        distinct = list(dict.fromkeys(kinds.values()))
        self.of_cache = {number: distinct.index(kind) for number, kind in kinds.items()}
        self.turns = [_turns(*kind).to(place) for kind in distinct]

    def at(self, positions: Tensor, number: int, dtype: torch.dtype) -> Rotation:
        """`number` is an index into `turns`."""
        turns = self.turns[number]
        angles = positions[..., None, None] * turns[0]
        return (angles.cos() * turns[1]).to(dtype), (angles.sin() * turns[2]).to(dtype)


def rotate(x: Tensor, rope: Rope, rotation: Rotation) -> Tensor:
    """`x` is (lines, rows, heads, head_dim)."""
    pairs = len(rope.frequencies)
    if not pairs:
        return x
    halves = [x[..., pairs : 2 * pairs], x[..., :pairs]]
    partners = torch.cat(halves if 2 * pairs == x.shape[3] else [*halves, x[..., 2 * pairs :]], -1)
    return torch.addcmul(x * rotation[0], partners, rotation[1])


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
    sinks: Tensor | None = None,
) -> Tensor:
    """Queries: (lines, rows, heads, head_dim). Keys and values: (lines, kv_heads, keys, head_dim).

    Query heads that share a KV head are passed as extra rows, so no kernel needs to support GQA.
    """
    (lines, rows, heads, head_dim), kv_heads = queries.shape, keys.shape[1]
    width = heads // kv_heads * head_dim
    queries = queries.reshape(lines, rows, kv_heads, width).transpose(1, 2)
    queries = queries.reshape(lines, kv_heads, -1, head_dim)
    if fused and params.cap is None and sinks is None:  # no fused kernel has these
        mixed = functional.scaled_dot_product_attention(
            queries, keys, values, mask, scale=params.scale
        )
    else:
        scores = (queries @ keys.mT).float() * (params.scale / (params.cap or 1))
        if params.cap:
            scores = scores.tanh() * params.cap
        scores = scores + mask
        shares = scores.softmax(-1)
        if sinks is not None:
            by_row = sinks.view(kv_heads, -1, 1).repeat(1, rows, 1)
            shares = shares * (scores.logsumexp(-1, keepdim=True) - by_row).sigmoid()
        mixed = shares.to(values.dtype) @ values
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
