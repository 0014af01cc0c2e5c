"""The host's part in looking up tables: it hashes n-grams, and reads rows that stay on disk."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from forerun._backends.torch.device import Device
from forerun._backends.torch.layout import Layout, LineColumn, RowColumn, lay_out_ancestors
from forerun._backends.torch.parts import parts_of
from forerun._backends.torch.states import States
from forerun._formats.tensors import stored_bytes, to_floats
from forerun._models.blocks.ngram_embedding import NgramEmbedding
from forerun._models.network import Network
from forerun._models.ops import NgramParams
from forerun._models.tables import MappedTable, can_map
from forerun._models.weight import Weight


def needs_host(network: Network) -> bool:
    """Whether the host has to know a pass's tokens before it can start the pass."""
    return any(map(can_map, network.weights)) or bool(parts_of(network, NgramEmbedding))


class Tables:
    def __init__(self, network: Network) -> None:
        self._mapped = {w: MappedTable(w) for w in network.weights if can_map(w)}
        self._ngrams = {block.table: block.params for block in parts_of(network, NgramEmbedding)}

    def look_up(
        self, layout: Layout, last_samples: Tensor, states: States, device: Device
    ) -> dict[str, NDArray[Any]]:
        """By name, (lines, rows, width): each table's rows, or their numbers if it was loaded.

        It waits for the device if that has a token that the host needs.
        """
        if not self._mapped and not self._ngrams:
            return {}
        tokens = layout.rows[..., RowColumn.TOKEN]
        if (tokens < 0).any():
            last = device.download(last_samples)[layout.lines[:, LineColumn.SAMPLER]]
            tokens = np.where(tokens < 0, last[:, None], tokens)
        numbers = dict.fromkeys(self._mapped, tokens[..., None])
        for table, params in self._ngrams.items():
            part = device.download(states.parts[params.state.offset])
            history = part[layout.lines[:, LineColumn.OLD_STATE], :, 0].astype(np.int64) - 1
            known, reach = np.concatenate([history, tokens], 1)[:, None], history.shape[1]
            earlier = np.take_along_axis(known, lay_out_ancestors(layout, reach) + reach, 2)
            numbers[table] = _hash(tokens, earlier, params)
        return {
            table.name: self._read(table, wanted) if table in self._mapped else wanted
            for table, wanted in numbers.items()
        }

    def _read(self, table: Weight, numbers: NDArray[np.int64]) -> NDArray[np.float32]:
        mapped, stored = self._mapped[table], table.stored
        mapped.require_unchanged()
        size, each = stored_bytes(stored.type, table.shape[1]), math.prod(stored.shape[:-1])
        places = (divmod(number, each) for number in numbers.ravel().tolist())
        data = b"".join(mapped.views[piece][row * size : (row + 1) * size] for piece, row in places)
        return to_floats(data, stored.type).reshape(*numbers.shape[:2], -1)


def _hash(
    tokens: NDArray[np.int64], earlier: NDArray[np.int64], params: NgramParams
) -> NDArray[np.int64]:
    """(lines, rows, heads). `earlier` has the tokens before each row, latest first; -1 for none."""
    multipliers, sizes, offsets = (np.array(each, np.int64) for each in params.hashing)
    ended = np.logical_or.accumulate((earlier < 0) | (earlier == params.boundary), 2)
    grams = np.concatenate([tokens[..., None], np.where(ended, params.boundary, earlier)], 2)
    hashes = np.bitwise_xor.accumulate(grams * multipliers, 2)[..., 1:]
    return np.asarray(hashes.repeat(len(sizes) // earlier.shape[2], 2) % sizes + offsets)
