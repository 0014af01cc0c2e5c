"""From tokens to hidden states, and from those to a vector or a score.

A text's result has the same bits in any batch: its rows are added one after another, and a
vector's squares are added along its own row, in an order that only its length decides.
"""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._errors import ModelError
from forerun._models.encoder import Batch, EncoderOps, Runner, Stage
from forerun._models.retrieval.encoder import EncoderNetwork
from forerun._models.retrieval.recipe import Input, Pooling, Recipe

Floats = NDArray[np.float32]


class Readout:
    """All that comes after the last hidden states."""

    def __init__(self, recipe: Recipe, runner: Runner) -> None:
        self._recipe, self._runner, layers = recipe, runner, recipe.layers

        def forward(ops: EncoderOps[Any]) -> list[Any]:
            x = ops.supplied(0, layers[0].linear.weight.shape[1])
            for linear, activation in layers:
                x = ops.ffn_up(x, None, None, linear, activation)
            return [x]

        self._stage = Stage(forward)

    def results(self, states: Sequence[Floats], inputs: Sequence[Input]) -> list[Any]:
        """For each input's rows: its vector, its score, or an error."""
        recipe = self._recipe
        pooled = np.empty((len(states), len(recipe.pooling), recipe.hidden_size), np.float32)
        with np.errstate(all="ignore"):
            for rows, input, places in zip(states, inputs, pooled, strict=True):
                for number, mode in enumerate(recipe.pooling):
                    places[number] = _pooled(rows, mode, min(input.unpooled, len(rows) - 1))
            out = pooled.reshape(len(states), -1)
            if recipe.layers:
                (out,) = self._runner.run(self._stage, Batch([len(out)], supplied=out))
            results: list[Any]
            if recipe.use == "rerank":
                results = (out[:, 0] - out[:, 1] if recipe.width > 1 else out[:, 0]).tolist()
            else:
                results = list(shortened(out, recipe.embedding_size, recipe.normalized))
        for row in np.flatnonzero(~np.isfinite(out).all(axis=1)):
            results[row] = ModelError(
                "the model's result is not finite; its weights may be damaged, so download or "
                "convert it again"
            )
        return results


class TextEncoder:
    """Runs one pass of an encoder, and its readout."""

    def __init__(self, network: EncoderNetwork, recipe: Recipe, runner: Runner) -> None:
        self._runner, self._readout = runner, Readout(recipe, runner)
        self._stage = Stage(network.forward, tuple(group.spec for group in network.cache_groups))
        self._first_position, self._types = network.config.first_position, None
        if network.token_types:
            self._types = runner.floats(network.token_types).reshape(-1, recipe.hidden_size)
        widths = {linear.weight.shape[0] for stack in network.stacks for linear in stack}
        self._row_bytes = 4 * (max(widths) + 8 * recipe.hidden_size)
        self.resident_bytes = 0  # about what the buffers of its largest pass take

    def encode(self, inputs: list[Input]) -> list[Any]:
        tokens, lengths, places = array("i"), [], []
        for input in inputs:
            places.append(slice(len(tokens), len(tokens) + len(input.ids)))
            lengths.append(len(input.ids))
            tokens += input.ids
        positions = supplied = None
        if first := self._first_position:
            positions = np.concatenate([np.arange(first, first + length) for length in lengths])
        if self._types is not None:
            supplied = np.repeat(self._types[:1], len(tokens), axis=0)
            for input, place in zip(inputs, places, strict=True):
                if input.second_type is not None and len(self._types) > 1:
                    supplied[place][input.second_type :] = self._types[1]
        self.resident_bytes = max(self.resident_bytes, len(tokens) * self._row_bytes)
        (states,) = self._runner.run(self._stage, Batch(lengths, tokens, positions, supplied))
        return self._readout.results([states[place] for place in places], inputs)


def shortened(vectors: Floats, size: int | None, normalized: bool) -> Floats:
    """The first dimensions of a vector, or of each of several."""
    kept = np.ascontiguousarray(vectors[..., :size])
    if not normalized:
        return kept
    lengths = np.sqrt(np.square(kept).sum(axis=-1, keepdims=True))
    unit: Floats = kept / np.maximum(lengths, np.float32(1e-12))
    return unit


def _pooled(rows: Floats, mode: Pooling, first: int) -> Any:
    kept = rows[first:]
    match mode:
        case "cls":
            return kept[0]
        case "lasttoken":
            return kept[-1]
        case "max":
            return kept.max(axis=0)
        case "mean":
            return np.add.reduce(kept) / len(kept)
        case "mean_sqrt_len_tokens":
            return np.add.reduce(kept) / np.sqrt(np.float32(len(kept)))
        case "weightedmean":
            weights = np.arange(first + 1, len(rows) + 1, dtype=np.float32)
            return np.add.reduce(kept * weights[:, None]) / weights.sum()
