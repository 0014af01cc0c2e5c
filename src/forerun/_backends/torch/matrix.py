"""What a pass asks of a matrix of weights, whichever form the device holds it in."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional


class Matrix(ABC):
    """Of shape (outputs, inputs). A layer's experts are one matrix, each below the one before."""

    dtype: torch.dtype  # of inputs and results

    @abstractmethod
    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """From (..., inputs) to (..., outputs)."""

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """The weights of these outputs, of shape (*ids.shape, inputs)."""

    @abstractmethod
    def expert(self, number: int, count: int) -> "Matrix":
        """One of its `count` experts, without a copy."""

    @abstractmethod
    def experts(self, numbers: Tensor, count: int) -> "Matrix":
        """A copy of these experts, in the same form."""

    @abstractmethod
    def each_times(self, x: Tensor) -> Tensor:
        """From (experts, rows, inputs) to (experts, rows, an expert's outputs)."""

    def all_times(self, x: Tensor, count: int) -> Tensor:
        """Like `each_times`, when all experts get the same (rows, inputs)."""
        return self.each_times(x.expand(count, -1, -1))


class Dense(Matrix):
    def __init__(self, weights: Tensor) -> None:
        self._weights, self.dtype = weights, weights.dtype

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, self._weights, bias)

    def rows(self, ids: Tensor) -> Tensor:
        return functional.embedding(ids, self._weights)

    def expert(self, number: int, count: int) -> Matrix:
        return Dense(self._stacked(count)[number])

    def experts(self, numbers: Tensor, count: int) -> Matrix:
        return Dense(self._stacked(count).index_select(0, numbers).flatten(0, 1))

    def each_times(self, x: Tensor) -> Tensor:
        return torch.bmm(x, self._stacked(x.shape[0]).mT)

    def _stacked(self, count: int) -> Tensor:
        return self._weights.view(count, -1, self._weights.shape[1])


class Joined:
    """Projections that share an input, but differ in form or do not fill whole panels."""

    def __init__(self, parts: Sequence[Matrix]) -> None:
        self.parts, self.dtype = tuple(parts), parts[0].dtype

    def times(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product = torch.cat([part.times(x) for part in self.parts], -1)
        return product if bias is None else product + bias


Held = Mapping[str, Tensor | Matrix | Joined]  # a model's weights by name; floats are plain tensors


def projection(held: Held, name: str) -> Matrix | Joined:
    found = held[name]
    return Dense(found) if isinstance(found, Tensor) else found


def matrix(held: Held, name: str) -> Matrix:
    """For a weight that is in no stack."""
    found = projection(held, name)
    assert isinstance(found, Matrix)
    return found


def tensor(held: Held, name: str) -> Tensor:
    """For a weight that is never quantised."""
    found = held[name]
    assert isinstance(found, Tensor)
    return found
