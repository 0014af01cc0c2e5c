"""A checkpoint from a GGUF file."""

from pathlib import Path

from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor, to_floats
from forerun._models.blueprint import Blueprint
from forerun._models.checkpoint import Checkpoint, sampling_defaults
from forerun._models.config import Config
from forerun._models.families import GGUF_FUSED_QKV
from forerun._models.finder import Finder
from forerun._models.from_metadata import (
    FACTORS,
    LONG_FACTORS,
    SHORT_FACTORS,
    blueprint_from_metadata,
)

SAMPLING_PREFIX = "general.sampling."
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_ROPE_TENSORS = (FACTORS, SHORT_FACTORS, LONG_FACTORS)


def open_gguf(path: Path, context: int | None) -> Checkpoint:
    file = read_gguf(path)
    blueprint = blueprint_from_gguf(file)
    form = blueprint.family.gguf
    names = dict(form.tensors)
    if "blk.0.attn_qkv.weight" in file.tensors:
        names |= GGUF_FUSED_QKV
    architecture = blueprint.architecture(context)
    finder = Finder(architecture, path, file.tensors, names, interleaved=form.interleaved)
    network = finder.network(file.tensors.keys() - set(_ROPE_TENSORS))
    sampling = sampling_defaults(Config(path, file.metadata, SAMPLING_PREFIX), SAMPLING_KEYS)
    return Checkpoint(network, file, frozenset(), sampling)


def blueprint_from_gguf(file: GgufFile) -> Blueprint:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    factors = {name: _factors(file.tensors[name]) for name in _ROPE_TENSORS if name in shapes}
    return blueprint_from_metadata(file.path, file.metadata, shapes, factors)


def _factors(stored: StoredTensor) -> list[float]:
    if len(stored.shape) != 1 or stored.shape[0] > 4096 or stored.type not in FLOAT_TYPES:
        raise damaged(stored.path, f"{stored.name} is not a short vector of floats")
    return list(map(float, to_floats(stored.read(0, stored.shape[0]), stored.type)))
