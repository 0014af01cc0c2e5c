"""The gated delta rule, for many rows at once.

Row i adds outer(k_i, u_i) to the decayed state, where its update u_i depends linearly on those of
its ancestors. So one triangular solve gives the updates of a whole chain or tree, and the state
after any path is the state before it plus a sum over that path.

Everything is float32, and heads come before rows: (..., value heads, rows, width).
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from forerun._backends.torch.layout import SCAN_CHUNK
from forerun._models.ops import DeltaRuleParams


class Rows(NamedTuple):
    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor  # of width 1
    decays: Tensor  # logarithms, of width 1. A row with 0 in both of these changes no state


def unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def for_value_heads(x: Tensor, params: DeltaRuleParams) -> Tensor:
    """From (lines, rows, key heads, key_dim) to (lines, value heads, rows, key_dim)."""
    x, times = x.transpose(1, 2), params.value_heads // params.key_heads
    if params.tiled:
        return x.repeat(1, times, 1, 1)
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def run_tree(state: Tensor, rows: Rows, ancestry: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's result and update. `ancestry` (lines, 1, rows, rows) includes the row itself."""
    return _Chunk.of(rows, ancestry).run(state)


def run_chain(state: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """Each row's result, and the state after the last."""
    count = rows.keys.shape[2]
    padded = (functional.pad(x, (0, 0, 0, -count % SCAN_CHUNK)) for x in rows)
    rows = Rows(*(x.reshape(*x.shape[:2], -1, SCAN_CHUNK, x.shape[3]) for x in padded))
    chunks = _Chunk.of(rows, state.new_ones(SCAN_CHUNK, SCAN_CHUNK, dtype=torch.bool).tril())
    keys, remains = _at_the_end(rows.keys, rows.decays)
    results = []
    for n in range(keys.shape[2]):
        result, updates = _Chunk(*(x[:, :, n] for x in chunks)).run(state)
        state = torch.addcmul(keys[:, :, n].mT @ updates, state, remains[:, :, n])
        results.append(result)
    return torch.cat(results, 2)[:, :, :count], state


def advance(state: Tensor, keys: Tensor, updates: Tensor, decays: Tensor) -> Tensor:
    """The state after a path whose updates are known."""
    keys, remains = _at_the_end(keys, decays)
    return torch.addcmul(keys.mT @ updates, state, remains)


class _Chunk(NamedTuple):
    """What can be computed for some rows without knowing the state before them."""

    updates: Tensor  # if that state were zero
    keys: Tensor  # times the state, this is what to take off those
    queries: Tensor  # times the state, this is its part of the results
    scores: Tensor  # times the updates, this is the rest

    @staticmethod
    def of(rows: Rows, ancestry: Tensor) -> "_Chunk":
        queries, keys, values, betas, decays = rows
        on_path = torch.where(ancestry, decays.mT, 0.0)
        from_start, later = on_path.sum(-1, keepdim=True).exp(), _later(decays)
        # Each stretch is summed by itself: a difference of two long sums would lose its digits.
        between = torch.where(ancestry, (on_path @ later).exp(), 0.0)
        solved = betas * torch.cat([values, keys * from_start], -1)
        if keys.shape[-2] > 1:
            overlaps = betas * between * (keys @ keys.mT) * later
            solved = torch.linalg.solve_triangular(
                overlaps, solved, upper=False, unitriangular=True
            )
        width, scores = values.shape[-1], between * (queries @ keys.mT)
        return _Chunk(solved[..., :width], solved[..., width:], queries * from_start, scores)

    def run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        updates = self.updates - self.keys @ state
        return self.queries @ state + self.scores @ updates, updates


def _later(decays: Tensor) -> Tensor:
    """At [i, j]: 1 if row i comes after row j."""
    places = torch.arange(decays.shape[-2], device=decays.device)
    return (places[:, None] > places).float()


def _at_the_end(keys: Tensor, decays: Tensor) -> tuple[Tensor, Tensor]:
    """How much is left after a chain's last row: of each key, and of the state before the chain."""
    return keys * (decays.mT @ _later(decays)).mT.exp(), decays.sum(-2, keepdim=True).exp()
