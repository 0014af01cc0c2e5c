"""Which format holds each stored type, and how a weight gets into a format."""

from collections import Counter
from collections.abc import Iterator

from forerun import _native
from forerun._errors import ModelError
from forerun._formats.tensors import FLOAT_TYPES, SCALED, stored_bytes
from forerun._models.weight import Weight
from forerun._native import Format

_PIECE_WEIGHTS = 1 << 21  # packed at a time, so that memory does not grow with a matrix

# The format that holds each stored type exactly.
_EXACT = {source.name: _native.exact_format(source) for source in _native.Source}
del _EXACT["Q4_1"]  # it goes to q8, so that its logits stay those of release 0.1.0
_NOTED_GROWTH = 1.05  # an exact format that is larger than the file by more than this gets a note


def kept_format(stored: str) -> Format:
    """The format for a tensor of this type that is to stay as its file has it."""
    return _EXACT.get(stored, Format.q8)


def is_exact(weight: Weight, format: Format) -> bool:
    """Whether this is the format that holds the weight's stored type exactly."""
    return _EXACT.get(weight.stored.type) is format


def conversion_notes(formats: dict[Weight, Format]) -> list[str]:
    """Notes on the quantised tensors that are converted from the file's type."""
    notes = Counter(filter(None, (_conversion(*choice) for choice in formats.items())))
    return [f"{count} {note}" for note, count in notes.items()]


def _conversion(weight: Weight, format: Format) -> str | None:
    stored, to = weight.stored, format.name
    type = SCALED.get(stored.type, stored.type)
    if stored.parts and type == "F32":
        type = "F8_E4M3"  # safetensors of this type are read as F32
    if type in FLOAT_TYPES:
        return None
    if is_exact(weight, format):
        rows, columns = _native.PANEL_ROWS, 256
        growth = _native.packed_bytes(format, rows, columns) / stored_bytes(type, rows * columns)
        note = f"{type} tensors take {growth:.2f} times their size in the file, with no loss"
        return note if growth > _NOTED_GROWTH else None
    rounded = format is Format.q4 or (format is Format.q8 and type == "F8_E4M3")
    return f"{type} tensors are {'rounded again' if rounded else 'widened'} to {to}"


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
