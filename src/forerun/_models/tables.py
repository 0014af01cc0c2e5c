"""Tables that stay in the model's files, and are read from there row by row."""

import math

from forerun._formats.handles import changed
from forerun._formats.tensors import stored_bytes
from forerun._models.weight import Weight


def can_map(weight: Weight) -> bool:
    """A table whose scales are stored apart has to be loaded like any other matrix."""
    return weight.use == "table" and not any(piece.parts for piece in weight.pieces)


class MappedTable:
    """It outlasts the files' handles. `views` has each piece's rows, in the stored type."""

    def __init__(self, weight: Weight) -> None:
        self._files = {piece.file: piece.file.mapped() for piece in weight.pieces}
        self.views = [
            self._files[p.file][p.offset :][: stored_bytes(p.type, math.prod(p.shape))]
            for p in weight.pieces
        ]

    def require_unchanged(self) -> None:
        """For each step. Rows of a rewritten file would be wrong, or crash the process."""
        for file in self._files:
            if file.rewritten:
                raise changed(file.path)
