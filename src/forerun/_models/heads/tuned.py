"""The head that `forerun tune` makes: its layers, and its file. docs/draft-heads.md has the format.

Loads come through here, so nothing in this file imports NumPy.
"""

import hashlib
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from forerun._errors import ModelError
from forerun._formats.handles import ModelFile, ModelFiles
from forerun._formats.packed import cache_folder
from forerun._formats.safetensors import read_header
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor
from forerun._models.draft_head import DraftHead, HeadOps
from forerun._models.network import Network
from forerun._models.ops import Linear, Norm, Value
from forerun._models.weight import Weight

FORMAT, VERSION = "forerun-head", 1
EPSILON = 1e-6  # of the blocks' norms


class _Block(NamedTuple):
    norm: Norm
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class TunedLayers:
    embedding: Weight  # the model's
    input: Linear
    blocks: tuple[_Block, ...]
    output: Linear
    carry: Weight  # one number: how much of the given state goes straight into the next

    def run(self, ops: HeadOps[Value], states: Value) -> tuple[Value, Value]:
        tokens = ops.embed(self.embedding, 1.0, None), ops.embed_previous(self.embedding, 1.0)
        x = ops.linear_residual(None, ops.join(states, *tokens), self.input, None, 1.0)
        for block in self.blocks:
            inner = ops.ffn_up(x, block.norm, block.gate, block.up, "silu")
            x = ops.linear_residual(x, inner, block.down, None, 1.0)
        state = ops.linear_residual(ops.scale(states, self.carry), x, self.output, None, 1.0)
        return state, state

    def follow(self, ops: HeadOps[Value], states: Value) -> None:
        """It has no cache."""


def fingerprint(network: Network) -> str:
    """Tells models apart by their sizes and a few norms, which quantisation leaves as they are."""
    config = network.config
    digest = hashlib.sha256(struct.pack("<2q", config.hidden_size, len(network.layers)))
    norms = [
        weight
        for weight in network.weights
        if weight.shape == (config.hidden_size,) and weight.name.endswith("norm.weight")
    ]
    for weight in norms[:2] + norms[2:][-2:]:
        digest.update(_as_float32(weight))
    return digest.hexdigest()[:32]


def _as_float32(weight: Weight) -> bytes:
    data, count = weight.rows(0, weight.size), weight.size
    if weight.stored.type == "BF16":
        halves = struct.unpack(f"<{count}H", data)
        data = struct.pack(f"<{count}I", *(half << 16 for half in halves))
    elif weight.stored.type not in FLOAT_TYPES:
        return data
    values = struct.unpack(f"<{count}{'e' if weight.stored.type == 'F16' else 'f'}", data)
    return struct.pack(f"<{count}f", *(value + weight.addend for value in values))


def tuned_folder() -> Path:
    return cache_folder() / "heads"


def tuned_path(network: Network) -> Path:
    """Where `forerun tune` leaves this model's head. Nothing in that folder is ever evicted."""
    name = f"{fingerprint(network)}-{network.config.vocab_size}.safetensors"
    return tuned_folder() / name


def metadata_for(network: Network) -> dict[str, str]:
    """What a file has to say of itself, to be opened for this model."""
    return {
        "format": FORMAT,
        "version": str(VERSION),
        "fingerprint": fingerprint(network),
        "vocab_size": str(network.config.vocab_size),
    }


def is_tuned(path: Path, files: ModelFiles) -> bool:
    """Whether the file says that it is such a head. It may still be damaged."""
    return path.is_file() and _metadata(files.open(path)).get("format") == FORMAT


def is_newer(path: Path) -> bool:
    """Whether its format is a later release's."""
    with ModelFiles() as files:
        return _version(_metadata(files.open(path))) > VERSION


def _version(metadata: Mapping[str, object]) -> int:
    """0 if there is none."""
    text = metadata.get("version")
    return int(text) if isinstance(text, str) and text.isdecimal() and len(text) < 9 else 0


def _metadata(file: ModelFile) -> Mapping[str, object]:
    """Empty if there is none to be read."""
    length = int.from_bytes(file.read(0, 8), "little")
    try:
        metadata = json.loads(file.read(8, length) if length < 2**20 else b"")["__metadata__"]
    except (ValueError, RecursionError, TypeError, KeyError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


def open_tuned(path: Path, network: Network, files: ModelFiles) -> DraftHead:
    tensors, config = read_header(path, files), network.config
    _check_metadata(path, _metadata(next(iter(tensors.values())).file) if tensors else {}, network)
    weights: list[Weight] = []

    def rows(name: str) -> int:
        if name not in tensors or not tensors[name].shape or not tensors[name].shape[0]:
            raise damaged_head(path, f"it has no tensor {name}")
        return tensors[name].shape[0]

    def take(name: str, *shape: int) -> Weight:
        rows(name)
        if tensors[name].shape != shape or tensors[name].type not in FLOAT_TYPES:
            raise damaged_head(path, f"tensor {name} should be floats of shape {shape}")
        weights.append(Weight(f"tuned.{name}", tensors.pop(name), shape))
        return weights[-1]

    def linear(name: str, outputs: int, inputs: int, *, bias: bool = False) -> Linear:
        weight = take(f"{name}.weight", outputs, inputs)
        return Linear(weight, take(f"{name}.bias", outputs) if bias else None)

    hidden, width = config.hidden_size, rows("input.weight")
    first, blocks = linear("input", width, 3 * hidden, bias=True), list[_Block]()
    while f"blocks.{len(blocks)}.gate.weight" in tensors:
        name = f"blocks.{len(blocks)}"
        inner = rows(f"{name}.gate.weight")
        norm = Norm(take(f"{name}.norm.weight", width), None, EPSILON, centred=False)
        gate, up = (linear(f"{name}.{part}", inner, width) for part in ("gate", "up"))
        blocks.append(_Block(norm, gate, up, linear(f"{name}.down", width, inner)))
    last, carry = linear("output", hidden, width, bias=True), take("carry", 1)
    rows("short_list")
    short_list = _short_list(tensors.pop("short_list"), config.vocab_size)
    take("sharpness", 1)
    (sharpness,) = struct.unpack("<f", _as_float32(weights.pop()))
    if not 0.01 <= sharpness <= 100:
        raise damaged_head(path, f"its sharpness is {sharpness:g}")
    if tensors:
        raise damaged_head(path, f"it has an unknown tensor, {next(iter(tensors))!a:.80}")
    return DraftHead(
        kind="tuned",
        source=str(path),
        layers=TunedLayers(network.embedding, first, tuple(blocks), last, carry),
        weights=tuple(weights),
        stacks=tuple((block.gate, block.up) for block in blocks),
        output=network.head.weight,
        short_list=short_list,
        logit_scale=config.logit_scale * sharpness,
    )


def _check_metadata(path: Path, metadata: Mapping[str, object], network: Network) -> None:
    if metadata.get("format") != FORMAT:
        raise ModelError(f"{path} is not a head that `forerun tune` wrote; name another file")
    if not (version := _version(metadata)):
        raise damaged_head(path, "it has no format version")
    if version > VERSION:
        raise ModelError(
            f"{path} is a head of format {version}, but this Forerun reads only up to "
            f"{VERSION}; upgrade Forerun, or make a new head with `forerun tune`"
        )
    expected = metadata_for(network)
    if any(metadata.get(key) != expected[key] for key in ("fingerprint", "vocab_size")):
        raise ModelError(
            f"the head {path} was tuned for another model; make one for this model with "
            "`forerun tune`"
        )


def _short_list(tensor: StoredTensor, vocab_size: int) -> tuple[int, ...]:
    count = tensor.shape[0]
    if tensor.type == "safetensors I32" and tensor.shape == (count,) and count <= vocab_size:
        data = tensor.file.read(tensor.offset, 4 * count)
        tokens = struct.unpack_from(f"<{len(data) // 4}i", data)
        if len(set(tokens)) == count and min(tokens) >= 0 and max(tokens) < vocab_size:
            return tokens
    raise damaged_head(tensor.path, "its short_list is not a list of this model's tokens")


def damaged_head(path: Path, problem: str) -> ModelError:
    return ModelError(f"{path} is damaged: {problem}; copy it again, or run `forerun tune`")
