"""Which format holds each stored type, and how a weight gets into a format."""

from collections import Counter
from collections.abc import Iterator

from forerun import _native
from forerun._errors import ModelError
from forerun._formats.tensors import FLOAT_TYPES
from forerun._models.weight import Weight
from forerun._native import Format

_PIECE_WEIGHTS = 1 << 21  # packed at a time, so that memory does not grow with a matrix

# The format that holds each stored type exactly.
_EXACT = {source.name: _native.exact_format(source) for source in _native.Source}


def kept_format(stored: str) -> Format:
    """The format for a tensor of this type that is to stay as its file has it."""
    return _EXACT.get(stored, Format.q8)


def is_exact(weight: Weight, format: Format) -> bool:
    """Whether this is the format that holds the weight's stored type exactly."""
    return _EXACT.get(weight.stored.type) is format


def conversion_notes(formats: dict[Weight, Format]) -> list[str]:
    """Notes on the quantised tensors that are converted from the file's type."""
    changed = Counter(
        (weight.stored.type, format.name)
        for weight, format in formats.items()
        if weight.stored.type not in FLOAT_TYPES and not is_exact(weight, format)
    )
    return [
        f"{count} {stored} tensors are {'rounded again' if to == 'q4' else 'widened'} to {to}"
        for (stored, to), count in changed.items()
    ]


def not_finite(weight: Weight) -> ModelError:
    return ModelError(
        f"tensor {weight.stored.name} in {weight.stored.path} holds NaN, infinite or huge weights; "
        "download or convert the model again"
    )


def pack(weight: Weight, format: Format, team: _native.Team) -> Iterator[bytes | bytearray]:
    if len(weight.shape) == 1:
        yield weight.floats().tobytes()
        return
    rows, columns = weight.shape
    panels = max(1, _PIECE_WEIGHTS // columns // _native.PANEL_ROWS)
    step = rows if weight.rearranged else panels * _native.PANEL_ROWS
    source = _native.Source.__members__.get(weight.stored.type)
    if source and not _native.can_pack(source, format):
        source = None  # convert to float32 first
    for start in range(0, rows, step):
        stop = min(rows, start + step)
        data = weight.rows(start, stop) if source else weight.floats(start, stop).tobytes()
        out = bytearray(_native.packed_bytes(format, stop - start, columns))
        kind = source or _native.Source.F32
        if not _native.pack(team, data, kind, stop - start, columns, format, out):
            raise not_finite(weight)
        yield out
