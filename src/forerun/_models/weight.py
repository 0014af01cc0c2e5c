"""One weight as the forward pass wants it, however its file arranges it."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forerun._formats.tensors import StoredTensor, to_floats

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector, or a matrix of shape (outputs, inputs). Weights compare by identity."""

    name: str  # its role, such as "layers.3.query.weight"
    stored: StoredTensor = field(repr=False)
    shape: tuple[int, ...]
    first_row: int = 0  # within a fused tensor
    transposed: bool = False  # stored as (inputs, outputs); float types only
    interleaved_heads: int = 0  # the head count, if rope's pairs are stored side by side; else 0
    addend: float = 0.0  # vectors only: some families store a norm's weight minus one

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def recipe(self) -> str:
        """All that decides its values, apart from the file's content."""
        stored = self.stored
        arrangement = self.first_row, self.transposed, self.interleaved_heads, self.addend
        return repr((self.name, stored.name, stored.type, self.shape, arrangement))

    @property
    def rearranged(self) -> bool:
        """Whether reading any rows means reading them all."""
        return self.transposed or self.interleaved_heads > 0

    def rows(self, start: int, stop: int) -> bytes:
        """Rows [start, stop), in the stored type."""
        stored, first, count = self.stored, self.first_row, self.shape[0]
        if not self.rearranged:
            return stored.read(first + start, first + stop)
        import numpy as np

        if self.transposed:
            data = np.frombuffer(stored.read(0, stored.shape[0]), np.uint8)
            rows = data.reshape(*stored.shape, -1).swapaxes(0, 1)[first : first + count]
        else:
            data = np.frombuffer(stored.read(first, first + count), np.uint8)
            pairs = count // self.interleaved_heads // 2
            rows = data.reshape(self.interleaved_heads, pairs, 2, -1).swapaxes(1, 2)
            rows = rows.reshape(count, -1)
        return rows[start:stop].tobytes()

    def floats(self, start: int = 0, stop: int | None = None) -> "NDArray[np.float32]":
        data = self.rows(start, self.shape[0] if stop is None else stop)
        values = to_floats(data, self.stored.type).reshape(-1, *self.shape[1:])
        if self.addend:
            values += self.addend
        return values
