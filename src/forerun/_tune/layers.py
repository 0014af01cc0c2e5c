"""The head's layers in NumPy, forwards and backwards. Tensors are named as in its file."""

from typing import NamedTuple

import numpy as np

from forerun._models.heads.tuned import EPSILON
from forerun._tune.corpus import Floats

Tensors = dict[str, Floats]


class Shape(NamedTuple):
    hidden: int  # the model's
    width: int
    inner: int
    blocks: int

    @classmethod
    def for_model(cls, hidden_size: int) -> "Shape":
        """Narrow, since every guess reads all of it, and since the text to learn from is short."""
        width = min(1024, max(64, round(hidden_size / 128) * 64))
        return cls(hidden_size, width, width * 3 // 2, 1)


def random_tensors(shape: Shape, rng: np.random.Generator) -> Tensors:
    def matrix(outputs: int, inputs: int, gain: float) -> Floats:
        return rng.standard_normal((outputs, inputs), np.float32) * np.float32(gain / inputs**0.5)

    hidden, width, inner, blocks = shape
    tensors = {
        "input.weight": matrix(width, 3 * hidden, 0.3),
        "input.bias": np.zeros(width, np.float32),
        "output.weight": matrix(hidden, width, 0.1),
        "output.bias": np.zeros(hidden, np.float32),
        "carry": np.zeros(1, np.float32),
    }
    for number in range(blocks):
        tensors[f"blocks.{number}.norm.weight"] = np.ones(width, np.float32)
        tensors[f"blocks.{number}.gate.weight"] = matrix(inner, width, 1.0)
        tensors[f"blocks.{number}.up.weight"] = matrix(inner, width, 1.0)
        tensors[f"blocks.{number}.down.weight"] = matrix(width, inner, 0.1)
    return tensors


class _Block:
    """One pass through a gated MLP. It keeps what the way back needs."""

    def __init__(self, tensors: Tensors, number: int, x: Floats) -> None:
        self._names = [f"blocks.{number}.{part}.weight" for part in ("norm", "gate", "up", "down")]
        self._weights = norm, gate, up, down = [tensors[name] for name in self._names]
        self._scale = 1 / np.sqrt(_row_dots(x, x) / x.shape[1] + EPSILON)
        self._unit = x * self._scale
        self._normed = self._unit * norm
        gates, self._ups = self._normed @ gate.T, self._normed @ up.T
        self._sigmoid = 0.5 + 0.5 * np.tanh(0.5 * gates)
        self._silu = gates * self._sigmoid
        self._inner = self._silu * self._ups
        self.result: Floats = x + self._inner @ down.T

    def backward(self, slope: Floats, gradients: Tensors) -> Floats:
        norm, gate, up, down = self._weights
        d_inner = slope @ down
        d_ups = d_inner * self._silu
        d_gates = d_inner * self._ups * (self._sigmoid + self._silu * (1 - self._sigmoid))
        d_normed = d_gates @ gate + d_ups @ up
        found = (
            np.einsum("ij,ij->j", d_normed, self._unit),
            d_gates.T @ self._normed,
            d_ups.T @ self._normed,
            slope.T @ self._inner,
        )
        gradients.update(zip(self._names, found, strict=True))
        d_unit = d_normed * norm
        d_unit -= self._unit * (_row_dots(d_unit, self._unit) / slope.shape[1])
        return np.asarray(slope + d_unit * self._scale)


class Pass:
    """`inputs` has a row for each guess: a state, and the embeddings of the last two tokens.

    `result` is the next state. `carried` is the given one, of which a share goes straight there.
    """

    def __init__(self, tensors: Tensors, inputs: Floats, carried: Floats) -> None:
        self._tensors, self._inputs, self._carried = tensors, inputs, carried
        self._blocks: list[_Block] = []
        x = inputs @ tensors["input.weight"].T + tensors["input.bias"]
        while f"blocks.{len(self._blocks)}.gate.weight" in tensors:
            self._blocks.append(_Block(tensors, len(self._blocks), x))
            x = self._blocks[-1].result
        self._last = x
        self.result: Floats = x @ tensors["output.weight"].T
        self.result += tensors["output.bias"]
        self.result += tensors["carry"] * carried

    def gradients(self, slope: Floats) -> Tensors:
        """Of a loss whose gradient in `result` is `slope`."""
        gradients = {
            "output.weight": slope.T @ self._last,
            "output.bias": slope.sum(0),
            "carry": np.vdot(slope, self._carried).reshape(1),
        }
        slope = slope @ self._tensors["output.weight"]
        for block in reversed(self._blocks):
            slope = block.backward(slope, gradients)
        return gradients | {"input.weight": slope.T @ self._inputs, "input.bias": slope.sum(0)}


def _row_dots(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.einsum("ij,ij->i", a, b)[:, None])
