"""One weight as the forward pass wants it, however its file arranges it."""

import hashlib
import itertools
import math
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal

from forerun._formats.tensors import StoredTensor, stored_bytes, to_floats

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# A router is never quantised, and nor is any other weight that has to stay float. A table is too
# large to load, and is read from its file row by row.
Use = Literal["plain", "router", "float", "table"]


@dataclass(frozen=True, eq=False)
class Weight:
    """A vector, or a matrix of shape (outputs, inputs). Weights compare by identity.

    A vector's rows are its items. Stored rows are counted over all axes but the last.
    """

    name: str  # its role, such as "layers.3.query.weight"
    stored: StoredTensor = field(repr=False)
    shape: tuple[int, ...]
    first_row: int = 0  # within a fused tensor
    transposed: bool = False  # the last two axes are stored as (inputs, outputs); float types only
    interleaved_heads: int = 0  # the head count, if rope's pairs are stored side by side; else 0
    addend: float = 0.0  # vectors only: some families store a norm's weight minus one
    runs: tuple[int, int] | None = None  # (length, period), if its rows alternate with another's
    experts: int = 0  # if set, its rows are those of this many matrices
    more: tuple[StoredTensor, ...] = field(default=(), repr=False)  # their rows follow `stored`'s
    use: Use = "plain"
    picked: tuple[int, ...] = field(default=(), repr=False)  # if set, it has only these rows

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def pieces(self) -> tuple[StoredTensor, ...]:
        """All but the last have the same shape."""
        return self.stored, *self.more

    @property
    def recipe(self) -> str:
        """All that decides its values, apart from the file's content."""
        stored = self.stored
        arrangement = self.first_row, self.transposed, self.interleaved_heads, self.addend
        further = (self.runs, self.experts) if self.runs or self.experts else ()
        recipe = repr((self.name, stored.name, stored.type, self.shape, arrangement, *further))
        if self.picked:
            recipe += hashlib.sha256(repr(self.picked).encode()).hexdigest()
        return recipe

    @property
    def rearranged(self) -> bool:
        """Whether reading any rows of a matrix, or of one expert's, means reading them all."""
        return self.transposed or self.interleaved_heads > 0

    def matrices(self) -> list["Weight"]:
        """Each expert's matrix; or just itself."""
        if not self.experts:
            return [self]
        rows = self.shape[0] // self.experts
        firsts = (self._place(number * rows) for number in range(self.experts))
        return [replace(self, shape=(rows, self.shape[1]), first_row=f, experts=0) for f in firsts]

    def rows(self, start: int, stop: int) -> bytes:
        """Rows [start, stop), in the stored type."""
        if self.picked:
            places = enumerate(map(self._place, self.picked[start:stop]))
            runs = ([*run] for _, run in itertools.groupby(places, lambda at: at[1] - at[0]))
            return b"".join(self._read(run[0][1], run[-1][1] + 1) for run in runs)
        if self.interleaved_heads:
            return self._deinterleaved()[start:stop].tobytes()
        first, last = self._place(start), self._place(stop - 1)
        data = self._read(first, last + 1)
        if last - first < stop - start:
            return data
        import numpy as np

        wanted = [self._place(row) - first for row in range(start, stop)]
        return np.frombuffer(data, np.uint8).reshape(last + 1 - first, -1)[wanted].tobytes()

    def floats(self, start: int = 0, stop: int | None = None) -> "NDArray[np.float32]":
        data = self.rows(start, self.shape[0] if stop is None else stop)
        values = to_floats(data, self.stored.type).reshape(-1, *self.shape[1:])
        if self.addend:
            values += self.addend
        return values

    def _place(self, row: int) -> int:
        length, period = self.runs or (1, 1)
        return self.first_row + row // length * period + row % length

    def _deinterleaved(self) -> "NDArray[np.uint8]":
        import numpy as np

        count, heads = self.shape[0], self.interleaved_heads
        data = np.frombuffer(self._read(self.first_row, self.first_row + count), np.uint8)
        return data.reshape(heads, count // heads // 2, 2, -1).swapaxes(1, 2).reshape(count, -1)

    def _read(self, start: int, stop: int) -> bytes:
        """Stored rows, as if the pieces were one tensor with this weight's own last axis."""
        if self.transposed:
            return self._read_transposed(start, stop)
        columns = math.prod(self.shape[1:])
        each = math.prod(self.stored.shape) // columns
        pieces, numbers = self.pieces, range(start // each, -(-stop // each))
        return b"".join(
            _items(
                pieces[n], max(0, start - n * each) * columns, min(each, stop - n * each) * columns
            )
            for n in numbers
        )

    def _read_transposed(self, start: int, stop: int) -> bytes:
        import numpy as np

        inputs, outputs = self.stored.shape[-2:]
        first, end = start // outputs, -(-stop // outputs)  # of the matrices
        data = np.frombuffer(self.stored.read(first * inputs, end * inputs), np.uint8)
        turned = data.reshape(end - first, inputs, outputs, -1).swapaxes(1, 2)
        rows = turned.reshape((end - first) * outputs, -1)
        return rows[start - first * outputs : stop - first * outputs].tobytes()


def _items(stored: StoredTensor, start: int, stop: int) -> bytes:
    """Elements [start, stop) of the flattened tensor."""
    row = stored.shape[-1] if stored.shape[1:] else 1
    data = stored.read(start // row, -(-stop // row))
    skipped = stored_bytes(stored.type, start % row)
    return data[skipped : skipped + stored_bytes(stored.type, stop - start)]
