"""Shampoo on one side for matrices, which is Muon with a stale whitener; Adam for the rest."""

import numpy as np

from forerun._tune.corpus import Floats

_MOMENTUM = 0.9
_DECAY = 0.1  # of the weights, for each unit of the learning rate
_DAMPING = 0.02  # of the mean eigenvalue. With less, a stale whitener makes wild steps
_LONGEST = 3.0  # the most that a step's largest singular value may be over a typical one
_REFRESH = 16  # steps between two eigendecompositions


class MatrixSteps:
    """Changes a weight in place."""

    def __init__(self, weight: Floats) -> None:
        self._weight, self._momentum = weight, np.zeros_like(weight)
        self._tall = weight.shape[0] > weight.shape[1]
        self._gram = self._whitener = np.zeros((min(weight.shape),) * 2, np.float32)
        self._steps = 0

    def take(self, gradient: Floats, rate: float) -> None:
        """The gradient is used up."""
        self._momentum += gradient
        self._momentum *= _MOMENTUM
        gradient += self._momentum  # Nesterov's
        if self._steps < 4 or self._steps % 4 == 0:
            wide = gradient.T if self._tall else gradient
            self._gram = 0.7 * self._gram + wide @ wide.T
        if self._steps in (1, 3, 8) or self._steps % _REFRESH == 0:
            values, vectors = np.linalg.eigh(self._gram)
            values = np.maximum(values, 0) + _DAMPING * values.mean() + 1e-20
            self._whitener = (vectors / np.sqrt(values)) @ vectors.T
        self._steps += 1
        step = gradient @ self._whitener if self._tall else self._whitener @ gradient
        # As large as an orthogonal matrix, but for its shape. A gradient of low rank would then go
        # too far in its few directions, and make the next one lower still.
        step /= np.linalg.norm(step) / min(step.shape) ** 0.5 + 1e-20
        size = max(1, _spectral_norm(step) / _LONGEST)
        step *= np.float32(rate * (len(step) / min(step.shape)) ** 0.5 / size)
        self._weight *= 1 - rate * _DECAY
        self._weight -= step


def _spectral_norm(matrix: Floats) -> float:
    """By power iteration, which is quickest when one direction stands out."""
    vector = matrix.sum(0)
    for _ in range(2):
        vector = matrix @ (vector / (np.linalg.norm(vector) + 1e-20)) @ matrix
    return float(np.sqrt(np.linalg.norm(vector)))


class VectorSteps:
    """Changes a weight in place."""

    def __init__(self, weight: Floats) -> None:
        self._weight, self._steps = weight, 0
        self._mean, self._square = np.zeros_like(weight), np.zeros_like(weight)

    def take(self, gradient: Floats, rate: float) -> None:
        self._steps += 1
        self._mean += (gradient - self._mean) / min(self._steps, 10)
        self._square += (gradient**2 - self._square) / min(self._steps, 100)
        self._weight -= 0.1 * rate * self._mean / (np.sqrt(self._square) + 1e-20)
