"""The headers of safetensors files, single or sharded.

The safetensors library is not used: it returns arrays, and NumPy has no bfloat16. Packing needs
only the tensors' offsets.
"""

import json
import math
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import damaged, read_json, truncated
from forerun._formats.handles import ModelFiles
from forerun._formats.scaled import join_fp8, join_mxfp4
from forerun._formats.tensors import (
    FLOAT_TYPES,
    RAW_E4M3,
    RAW_TYPES,
    StoredTensor,
    require_apart,
    stored_bytes,
)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LARGEST_HEADER = 100_000_000  # the format's own limit


def shard_names(index: Path) -> list[str]:
    return sorted(set(_weight_map(index, ModelFiles()).values()))


def _weight_map(index: Path, files: ModelFiles) -> dict[str, str]:
    weight_map = read_json(index, files).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise damaged(index, "it has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or Path(name).name != name or not name.isprintable():
            raise damaged(index, f"{name!r} is not the name of a file beside it")
    return weight_map


def read_folder(folder: Path, files: ModelFiles | None = None) -> dict[str, StoredTensor]:
    """A quantised tensor comes joined with its scales."""
    files = files or ModelFiles()
    tensors = join_mxfp4(_read_shards(folder, files))
    if any(tensor.type == RAW_E4M3 for tensor in tensors.values()):
        config = read_json(folder / "config.json", files, optional=True)
        if "quantization_config" not in config and isinstance(config.get("text_config"), dict):
            config = config["text_config"]
        return join_fp8(tensors, config.get("quantization_config"))
    return tensors


def _read_shards(folder: Path, files: ModelFiles) -> dict[str, StoredTensor]:
    if files.exists(folder / SINGLE) and (folder / SINGLE).exists():  # not a broken link
        return read_header(folder / SINGLE, files)
    if files.exists(folder / INDEX):
        places, tensors = _weight_map(folder / INDEX, files), {}
        for shard in sorted(set(places.values())):
            for name, tensor in read_header(folder / shard, files).items():
                # If several shards have the tensor, the index says which one counts.
                if name not in tensors or places.get(name) == shard:
                    tensors[name] = tensor
        return tensors
    if any(folder.glob("pytorch_model*.bin")):
        raise ModelError(
            f"{folder} has only pickled weights, which can run code and are never loaded; "
            "use a safetensors or GGUF copy of the model"
        )
    raise ModelError(f"{folder} has no {SINGLE} or {INDEX}; download or copy the model again")


def read_header(path: Path, files: ModelFiles | None = None) -> dict[str, StoredTensor]:
    file = (files or ModelFiles()).open(path)
    size, length = file.size, int.from_bytes(file.read(0, 8), "little")
    if length > _LARGEST_HEADER:
        raise damaged(path, "it does not start like a safetensors file")
    if 8 + length > size:
        raise truncated(path, size, 8 + length)
    try:
        header = json.loads(file.read(8, length))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise damaged(path, "its header is not a JSON object")
    header.pop("__metadata__", None)

    tensors, needed = {}, 0
    for name, entry in header.items():
        match entry:
            case {
                "dtype": str(type),
                "shape": [*shape],
                "data_offsets": [int(start), int(end)],
            } if len(shape) <= 8 and all(map(_is_count, [*shape, start, end, end - start])):
                # The prefix keeps other types from passing as GGUF's.
                type = type if type in FLOAT_TYPES else f"safetensors {type}"
                sized = type in FLOAT_TYPES + RAW_TYPES
                if sized and end - start != stored_bytes(type, math.prod(shape)):
                    raise damaged(path, f"the size of tensor {name} does not fit its shape")
                tensors[name] = StoredTensor(name, file, 8 + length + start, type, tuple(shape))
                needed = max(needed, 8 + length + end)
            case _:
                raise damaged(path, f"the entry of tensor {name} is malformed")
    if needed > size:
        raise truncated(path, size, needed)
    require_apart(tensors.values())
    return tensors


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63
