"""The memory behind the recurrent states, on the device, and the commit that moves them on."""

from collections.abc import Mapping

import torch
from torch import Tensor

from forerun._backends.torch.delta_rule import advance, for_value_heads
from forerun._backends.torch.layers import runs
from forerun._backends.torch.layout import FIRST_STATE, ZERO_STATE, LineColumn
from forerun._backends.torch.parts import parts_of
from forerun._models.heads.mtp import MtpLayers
from forerun._models.network import Network
from forerun._models.ops import ConvolutionParams, DeltaRuleParams, NgramParams


class States:
    """Each operation's part is a tensor of its own, which is known by the part's offset.

    A convolution's part is its latest inputs, the oldest first, and it logs each row's input. So
    does an n-gram table, whose input is the token plus 1. The delta rule logs each row's keys,
    updates and decays.
    """

    def __init__(self, network: Network, count: int, place: torch.device) -> None:
        shapes: dict[int, tuple[int, ...]] = {}
        for convolution in parts_of(network, ConvolutionParams):
            if length := (convolution.taps - 1) * convolution.dilation:
                shapes[convolution.state.offset] = length, convolution.state.size // length
        for ngrams in parts_of(network, NgramParams):
            shapes[ngrams.state.offset] = ngrams.state.size, 1
        for mtp in parts_of(network, MtpLayers):
            shapes[mtp.last_state.offset] = 1, mtp.last_state.size
        self.reach = max((shape[0] for shape in shapes.values()), default=0)  # the most inputs
        widths = {offset: shape[1] for offset, shape in shapes.items()}
        self._rules = {rule.state.offset: rule for rule in parts_of(network, DeltaRuleParams)}
        for offset, rule in self._rules.items():
            shapes[offset] = rule.value_heads, rule.key_dim, rule.value_dim
            widths[offset] = sum(_logged_widths(rule))

        self.log_widths = dict(sorted(widths.items()))  # a row of the log has each part's columns
        self.log_width = sum(widths.values())
        # Left uninitialised, so that on the CPU only the slots in use take memory.
        self.parts = {
            offset: torch.empty((FIRST_STATE + count, *shape), dtype=torch.float32, device=place)
            for offset, shape in shapes.items()
        }
        for part in self.parts.values():
            part[ZERO_STATE] = 0

    def copy(self, source: int, target: int) -> None:
        for part in self.parts.values():
            part[FIRST_STATE + target] = part[FIRST_STATE + source]

    def read(self, offset: int, lines: Tensor) -> Tensor:
        return self.parts[offset].index_select(0, lines[:, LineColumn.OLD_STATE])

    def commit(
        self, lines: Tensor, stays: Tensor, log: Tensor, after_lead: Mapping[int, Tensor]
    ) -> None:
        """Replays the rows of each line's tail that stay. `log` is (lines, tail, log_width)."""
        # From here on the path's rows come first, in their order, and the others are zeros.
        stays, order = stays.int().sort(dim=1, descending=True, stable=True)
        log = torch.where(stays[..., None] > 0, take_rows(log, order), 0.0)
        lengths, targets = stays.sum(1, keepdim=True), lines[:, LineColumn.NEW_STATE]
        logs = log.split_with_sizes(list(self.log_widths.values()), 2)
        for offset, rows in zip(self.log_widths, logs, strict=True):
            state = after_lead[offset] if after_lead else self.read(offset, lines)
            if rule := self._rules.get(offset):
                keys, updates, decays = rows.split_with_sizes(_logged_widths(rule), 2)
                keys = for_value_heads(runs(keys, rule.key_dim), rule)
                updates = runs(updates, rule.value_dim).transpose(1, 2)
                state = advance(state, keys, updates, decays.mT[..., None])
            else:
                state = slide(state, rows, lengths)
            self.parts[offset].index_copy_(0, targets, state)


def slide(history: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    """The latest inputs after a chain of each line's first rows. `counts` is (lines, 1)."""
    places = counts + torch.arange(history.shape[1], device=rows.device)
    return take_rows(torch.cat([history, rows], 1), places)


def take_rows(x: Tensor, places: Tensor) -> Tensor:
    """At [line, i]: x[line, places[line, i]]."""
    return x.gather(1, places[..., None].expand(-1, -1, x.shape[2]))


def _logged_widths(rule: DeltaRuleParams) -> list[int]:
    return [rule.key_heads * rule.key_dim, rule.value_heads * rule.value_dim, rule.value_heads]
