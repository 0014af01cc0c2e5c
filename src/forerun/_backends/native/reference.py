"""The native backend's logits for a small network, as a check on another backend."""

import numpy as np
from numpy.typing import NDArray

from forerun import _native
from forerun._backends.native.backend import choose_instruction_set
from forerun._backends.native.packing import pack
from forerun._backends.native.plans import new_caches, record_forward
from forerun._backends.native.threads import start_threads
from forerun._backends.native.weights import (
    MappedWeights,
    PackedWeights,
    choose_formats,
    packed_size,
)
from forerun._backends.protocol import Logits, Span
from forerun._cache.recurrence import NO_STATE
from forerun._formats.packed import anonymous_memory
from forerun._models.network import Network
from forerun._models.tables import MappedTable


class _InMemory(PackedWeights):
    """The cache of packed weights is for whole models, so nothing is written there."""

    def __init__(self, network: Network, team: _native.Team) -> None:
        MappedWeights.__init__(self)
        self.formats = choose_formats(network, "auto")
        self.tables = {w: MappedTable(w) for w in network.weights if w not in self.formats}
        for weight, format in self.formats.items():
            memory = anonymous_memory(packed_size(weight, format))
            for matrix in weight.matrices():
                for piece in pack(matrix, format, team):
                    memory.write(piece)
            self.views[weight] = memoryview(memory)


def reference_logits(network: Network, tokens: list[int], threads: int) -> NDArray[np.float32]:
    """(tokens, vocab_size)."""
    team, groups, size = start_threads(threads), network.cache_groups, network.state_size
    pages = -(-len(tokens) // _native.PAGE_TOKENS)
    states = memoryview(anonymous_memory(4 * size)).cast("f", [1, size]) if size else None
    caches = new_caches(groups, [pages] * len(groups))
    plan = _native.Plan(choose_instruction_set(), team, caches, states)
    record_forward(plan, network, _InMemory(network, team))
    tables = [list(range(pages))] * len(groups)
    span = Span(tables, 0, tokens, Logits(len(tokens)), state=0 if size else NO_STATE)
    (outcome,) = plan.run([span]) or []
    logits = np.empty((len(tokens), network.config.vocab_size), np.float32)
    plan.copy_results(_native.RowSet.logits, outcome.first_output, logits)
    return logits
