"""The head is fitted to whitened inputs, on which it learns in far fewer steps.

Its file takes them as they are: the change of basis is folded into the first and last layers.
"""

from dataclasses import dataclass

import numpy as np

from forerun._tune.corpus import Floats
from forerun._tune.layers import Tensors

_DAMPING = 2.0  # added to unit variances. It keeps the folded weights fit for 8 bits


class Whitening:
    def __init__(self, sample: Floats) -> None:
        self.mean: Floats = sample.mean(0)
        variances = sample.var(0)
        self.spread: Floats = np.sqrt(variances + 0.01 * np.median(variances) + 1e-8)
        standard = self.standardized(sample)
        covariance = standard.T @ standard / len(sample)
        covariance += _DAMPING * np.eye(len(covariance), dtype=np.float32)
        self.root: Floats = np.linalg.cholesky(covariance / (1 + _DAMPING)).astype(np.float32)
        self.inverse: Floats = np.linalg.inv(self.root).astype(np.float32)

    def standardized(self, rows: Floats) -> Floats:
        return (rows - self.mean) / self.spread

    def whitened(self, standardized: Floats) -> Floats:
        return standardized @ self.inverse.T


@dataclass(frozen=True)
class Basis:
    """In it, inputs are whitened, and carried states and results are standardized."""

    states: Whitening
    embeddings: Whitening

    def fold(self, tensors: Tensors) -> Tensors:
        """From this basis to a file's."""
        states, parts = self.states, self._parts(tensors)
        first = np.hstack([weight @ each.inverse / each.spread for weight, each in parts])
        shift = states.mean * (1 - tensors["carry"])
        return {name: tensor.copy() for name, tensor in tensors.items()} | {
            "input.weight": first,
            "input.bias": tensors["input.bias"] - first @ self._means(),
            "output.weight": tensors["output.weight"] * states.spread[:, None],
            "output.bias": tensors["output.bias"] * states.spread + shift,
        }

    def unfold(self, tensors: Tensors) -> Tensors:
        states, parts = self.states, self._parts(tensors)
        shift = states.mean * (1 - tensors["carry"])
        return {name: tensor.copy() for name, tensor in tensors.items()} | {
            "input.weight": np.hstack([weight * each.spread @ each.root for weight, each in parts]),
            "input.bias": tensors["input.bias"] + tensors["input.weight"] @ self._means(),
            "output.weight": tensors["output.weight"] / states.spread[:, None],
            "output.bias": (tensors["output.bias"] - shift) / states.spread,
        }

    def _parts(self, tensors: Tensors) -> list[tuple[Floats, Whitening]]:
        whitenings = self.states, self.embeddings, self.embeddings
        return list(zip(np.hsplit(tensors["input.weight"], 3), whitenings, strict=True))

    def _means(self) -> Floats:
        return np.concatenate([self.states.mean, self.embeddings.mean, self.embeddings.mean])
