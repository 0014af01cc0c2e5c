"""The operations that have a recurrent state, in one pass.

A pass only reads the states. It logs what the rows of each line's tail would add to them, and the
commit replays the accepted ones. So a draft costs no state for each of its rows.
"""

import torch
from torch import Tensor

from forerun._backends.torch.delta_rule import Rows, for_value_heads, run_chain, run_tree, unit
from forerun._backends.torch.layers import activated, plus, runs
from forerun._backends.torch.layout import LineColumn, RowColumn
from forerun._backends.torch.states import States, slide, take_rows
from forerun._backends.torch.views import sees
from forerun._models.ops import ConvolutionParams, DeltaRuleParams


def tail_of(x: Tensor, lines: Tensor, tail: int | None) -> Tensor:
    """Of (lines, rows, width), each line's tail. Beyond the pass's rows, it is zeros."""
    if tail is None:
        return x
    places = lines[:, LineColumn.LEAD, None] + torch.arange(tail, device=x.device)
    return take_rows(x, places.clamp(max=x.shape[1] - 1)) * (places < x.shape[1])[..., None]


class RecurrentPass:
    """Inputs and results are float32 (lines, rows, width). For lead and tail, see Layout."""

    def __init__(
        self,
        states: States,
        lines: Tensor,
        rows: Tensor,
        ancestors: Tensor | None,
        tail: int | None,
    ) -> None:
        self._states, self._lines, self._tail = states, lines, tail
        self._leads, self._ancestors = lines[:, LineColumn.LEAD, None], ancestors
        self._places = torch.arange(rows.shape[1], device=rows.device)
        branches = self._of_tail(rows)
        self._ancestry = sees(branches[..., RowColumn.ENTER], branches[..., RowColumn.LEAVE])
        self._logs: dict[int, Tensor] = {}
        self.after_lead: dict[int, Tensor] = {}  # each part's state; empty in a short pass

    def log(self) -> Tensor:
        return torch.cat([self._logs[offset] for offset in self._states.log_widths], 2)

    def remember(self, x: Tensor, offset: int) -> Tensor:
        """For a part that holds the latest inputs. Returns those from before the pass."""
        history = self._states.read(offset, self._lines)
        self._logs[offset] = self._of_tail(x)
        if self._tail is not None:
            self.after_lead[offset] = slide(history, x, self._leads)
        return history

    def delay(self, x: Tensor, offset: int) -> Tensor:
        assert self._ancestors is not None
        return take_rows(torch.cat([self.remember(x, offset), x], 1), self._ancestors[..., 0] + 1)

    def convolve(
        self, x: Tensor, params: ConvolutionParams, weight: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        inputs, reach = [x], (params.taps - 1) * params.dilation
        if reach:
            assert self._ancestors is not None
            known = torch.cat([self.remember(x, params.state.offset), x], 1)
            places = self._ancestors + reach
            earlier = range(reach - 1, -1, -params.dilation)
            inputs = [*(take_rows(known, places[..., n]) for n in earlier), x]
        window = torch.stack(inputs, 2)
        mixed = (
            window.mean(2) if weight is None else (window * weight.view(-1, params.taps).T).sum(2)
        )
        return activated(plus(bias, mixed), params.activation)

    def delta_rule(
        self, qkv: Tensor, betas: Tensor, decays: Tensor, params: DeltaRuleParams
    ) -> Tensor:
        """`betas` are after the sigmoid, and `decays` are logarithms."""
        offset, lead = params.state.offset, None
        state = self._states.read(offset, self._lines)
        if self._tail is not None:
            in_lead = (self._places < self._leads)[..., None]
            lead, state = run_chain(state, _rows(qkv, betas * in_lead, decays * in_lead, params)[0])
            self.after_lead[offset] = state
        decays = self._of_tail(decays)
        rows, keys = _rows(self._of_tail(qkv), self._of_tail(betas), decays, params)
        results, updates = map(_by_row, run_tree(state, rows, self._ancestry[:, None]))
        self._logs[offset] = torch.cat([keys.flatten(2), updates, decays], 2)
        if lead is None:
            return results
        places = (self._places - self._leads).clamp(0, results.shape[1] - 1)
        return torch.where(in_lead, _by_row(lead), take_rows(results, places))

    def _of_tail(self, x: Tensor) -> Tensor:
        return tail_of(x, self._lines, self._tail)


def _rows(
    qkv: Tensor, betas: Tensor, decays: Tensor, params: DeltaRuleParams
) -> tuple[Rows, Tensor]:
    """Also returns the keys as they are logged: once for each key head."""
    size = params.key_heads * params.key_dim
    queries = unit(runs(qkv[..., :size], params.key_dim)) * params.key_dim**-0.5
    keys = unit(runs(qkv[..., size : 2 * size], params.key_dim))
    rows = Rows(
        for_value_heads(queries, params),
        for_value_heads(keys, params),
        runs(qkv[..., 2 * size :], params.value_dim).transpose(1, 2),
        betas.mT[..., None],
        decays.mT[..., None],
    )
    return rows, keys


def _by_row(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)
