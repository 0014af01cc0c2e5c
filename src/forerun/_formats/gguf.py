"""The header of a GGUF file. The gguf library's reader takes seconds on a real vocabulary."""

import array
import math
import reprlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.files import damaged, truncated
from forerun._formats.gguf_names import part_names
from forerun._formats.handles import ModelFile, ModelFiles
from forerun._formats.scaled import join_factors
from forerun._formats.tensors import BLOCKS, StoredTensor, require_apart, stored_bytes

# fmt: off
_TENSOR_TYPES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS",
    24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16", 34: "TQ1_0",
    35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}
_SCALARS = {
    0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d",
}
# fmt: on
_STRING, _ARRAY = 8, 9
_LONGEST_ARRAY = 1 << 22  # several times the largest vocabulary
_LONGEST_STRING = 1 << 26
_LONGEST_NAME = 1 << 10
_MOST_ENTRIES = 1 << 16
_FIRST_READ = 1 << 18
_FIRST_KEYS = 1 << 14  # bytes; converters write general.* before the vocabulary
_PART, _PARTS, _TENSORS_IN_ALL = "split.no", "split.count", "split.tensors.count"


@dataclass(frozen=True)
class GgufFile:
    """A whole model. If it is split, `path` is its first part; each tensor has its own path."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Cursor:
    """Reads the header as it goes. A mapping would crash the process if the file were cut short."""

    def __init__(self, file: ModelFile) -> None:
        self.file, self.path, self.at = file, file.path, 0
        self.data = file.read(0, _FIRST_READ)  # from the file's start

    def reach(self, end: int) -> bytes:
        """The data, which now goes at least this far."""
        if end > self.file.size:
            raise truncated(self.path, self.file.size, end)
        if end > (held := len(self.data)):
            self.data += self.file.read(held, max(end - held, held))
        return self.data

    def take(self, count: int) -> bytes:
        start, self.at = self.at, self.at + count
        return self.reach(self.at)[start : self.at]

    def scalar(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize(code)))[0]

    def count(self, most: int, what: str, code: str = "Q") -> int:
        count: int = self.scalar(code)
        if count > most:
            raise damaged(self.path, f"it claims {count:,} {what}")
        return count

    def string(self, longest: int = _LONGEST_STRING) -> str:
        return self.take(self.count(longest, "bytes in a string")).decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        # A vocabulary is most of a header, so this loop is string() without the calls.
        data, at, size, strings = self.data, self.at, len(self.data), []
        read_length = struct.Struct("<Q").unpack_from
        for _ in range(count):
            start = at + 8
            if start > size:
                size = len(data := self.reach(start))
            at = start + read_length(data, at)[0]
            if at - start > _LONGEST_STRING:
                raise damaged(self.path, f"it claims {at - start:,} bytes in a string")
            if at > size:
                size = len(data := self.reach(at))
            strings.append(data[start:at].decode("utf-8", "replace"))
        self.at = at
        return strings

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.scalar(self._code(kind))
        kind, count = self.scalar("I"), self.count(_LONGEST_ARRAY, "items in an array")
        if kind == _STRING:
            return self.strings(count)
        code = self._code(kind).replace("?", "B")
        return array.array(code, self.take(count * struct.calcsize(code))).tolist()

    def _code(self, kind: int) -> str:
        if kind not in _SCALARS:
            raise damaged(self.path, f"its metadata has a value of unknown type {kind}")
        return _SCALARS[kind]


def read_gguf(path: Path, files: ModelFiles | None = None) -> GgufFile:
    """Given any part of a split model, reads the headers of all its parts."""
    files = files or ModelFiles()
    given = _read_part(files.open(path))
    count = given.metadata.get(_PARTS, 0)
    if not isinstance(count, int):
        raise damaged(path, f"its {_PARTS} is not a whole number")
    if count <= 1:
        return GgufFile(given.path, given.metadata, join_factors(given.tensors))
    paths = [path.with_name(name) for name in part_names(path.name)]
    if len(paths) != count:
        raise ModelError(
            f"{path} is one of {count:,} parts, which are found by their names; "
            f"call them NAME-00001-of-{count:05}.gguf and so on, in one folder"
        )
    return _join([given if part == path else _read_part(files.open(part)) for part in paths])


def gguf_says(path: Path, key: str, value: str, files: ModelFiles) -> bool:
    """Whether a file is GGUF and has this among its first keys. A whole header is slow to read."""
    name, text = (struct.pack("<Q", len(each)) + each.encode() for each in (key, value))
    start = files.open(path).read(0, _FIRST_KEYS)
    return start.startswith(b"GGUF") and name + struct.pack("<I", _STRING) + text in start


def read_gguf_parts(paths: list[Path], files: ModelFiles) -> GgufFile:
    """For a model whose parts are listed in their order, and may have any names."""
    if len(paths) == 1:
        return read_gguf(paths[0], files)
    return _join([_read_part(files.open(path)) for path in paths])


def _join(parts: list[GgufFile]) -> GgufFile:
    first, tensors = parts[0], dict[str, StoredTensor]()
    for number, part in enumerate(parts):
        claims = [part.metadata.get(key) for key in (_PART, _PARTS, _TENSORS_IN_ALL)]
        expected = [number, len(parts), first.metadata.get(_TENSORS_IN_ALL)]
        if claims != expected or not tensors.keys().isdisjoint(part.tensors):
            raise ModelError(
                f"{part.path} is not part {number + 1} of the {len(parts)} of this model; "
                "download or copy the parts again, all from one source"
            )
        tensors |= part.tensors
    if first.metadata.get(_TENSORS_IN_ALL, len(tensors)) != len(tensors):
        raise damaged(first.path, f"its parts hold {len(tensors)} tensors, not as many as it says")
    metadata = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    return GgufFile(first.path, metadata, join_factors(tensors))


def _read_part(file: ModelFile) -> GgufFile:
    cursor, path, size = _Cursor(file), file.path, file.size
    if size < 24 and b"GGUF".startswith(cursor.data[:4]):
        raise truncated(path, size, 24)
    if not cursor.data.startswith(b"GGUF"):
        raise ModelError(f"{path} is not a GGUF file; give a .gguf file or a model's folder")
    cursor.take(4)
    if (version := cursor.scalar("I")) not in (2, 3):
        raise ModelError(
            f"{path} has GGUF version {version}; only little-endian versions 2 and 3 are "
            "supported, so convert the model again"
        )
    tensor_count = cursor.count(_MOST_ENTRIES, "tensors")
    key_count = cursor.count(_MOST_ENTRIES, "metadata entries")
    metadata = {}
    for _ in range(key_count):
        if (key := cursor.string(_LONGEST_NAME)) in metadata:
            raise damaged(path, f"its metadata has {key!r} twice")
        metadata[key] = cursor.value()

    entries = []
    for _ in range(tensor_count):
        name = cursor.string(_LONGEST_NAME)
        shape = [cursor.scalar("Q") for _ in range(cursor.count(4, "dimensions", "I"))]
        code = cursor.scalar("I")
        entries.append((name, shape, _TENSOR_TYPES.get(code, f"number {code}"), cursor.scalar("Q")))

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise damaged(path, f"its alignment, {reprlib.repr(alignment)}, is not a power of two")
    start = -(-cursor.at // alignment) * alignment

    tensors: dict[str, StoredTensor] = {}
    needed = 0
    for name, shape, type, offset in entries:
        if name in tensors or offset % alignment:
            raise damaged(path, f"tensor {name} is repeated or misplaced")
        if not shape or 0 in shape:
            raise damaged(path, f"tensor {name} is empty")
        needed = max(needed, start + offset)
        if type in BLOCKS:
            if shape[0] % BLOCKS[type][0]:
                raise damaged(path, f"the rows of tensor {name} are not whole {type} blocks")
            needed = max(needed, start + offset + stored_bytes(type, math.prod(shape)))
        # GGUF lists the fastest axis first.
        tensors[name] = StoredTensor(name, file, start + offset, type, tuple(reversed(shape)))
    if needed > size:
        raise truncated(path, size, needed)
    require_apart(tensors.values())
    return GgufFile(path, metadata, tensors)
