"""A head as arrays, and how it gets into its file and back."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun._formats.handles import ModelFiles
from forerun._models.heads.tuned import damaged_head, metadata_for, open_tuned
from forerun._models.network import Network
from forerun._tune.corpus import Indices
from forerun._tune.layers import Tensors

_TYPES = {"<i4": "I32", "<f4": "F32", "<f2": "F16"}


@dataclass(frozen=True)
class Head:
    tensors: Tensors
    short_list: Indices
    sharpness: float = 1.0  # a factor on its logits, which makes its chances come true


def head_bytes(head: Head, network: Network) -> bytes:
    """A safetensors file."""
    arrays: dict[str, NDArray[Any]] = {
        "short_list": head.short_list.astype("<i4"),
        "sharpness": np.array([head.sharpness], "<f4"),
    }
    # The wider types come first, so that all are aligned.
    for name, tensor in sorted(head.tensors.items(), key=lambda item: (item[1].ndim, item[0])):
        arrays[name] = tensor.astype("<f2" if tensor.ndim == 2 else "<f4")
    header: dict[str, object] = {"__metadata__": metadata_for(network)}
    end = 0
    for name, array in arrays.items():
        offsets = end, (end := end + array.nbytes)
        kind = _TYPES[array.dtype.str]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    data = (array.tobytes() for array in arrays.values())
    return b"".join([len(text).to_bytes(8, "little"), text, *data])


def read_head(path: Path, network: Network) -> Head:
    with ModelFiles() as files:
        head = open_tuned(path, network, files)
        tensors = {weight.stored.name: weight.floats() for weight in head.weights}
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise damaged_head(path, "it holds NaN or infinite weights")
    sharpness = head.logit_scale / network.config.logit_scale
    return Head(tensors, np.array(head.short_list), sharpness)
