"""GGUF files with random weights in the shapes of published models, kept in build/gguf."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.ggufs import FOLDER, llama_cpp_source, quantise
from forerun._formats.gguf import read_gguf
from forerun._formats.tensors import StoredTensor
from forerun._models.blocks.base import WeightSpec
from forerun._models.families import gguf_family
from forerun._models.from_gguf import config_from_metadata
from forerun._models.network import build_network
from forerun._models.weight import Weight

PUBLISHED = Path(__file__).parents[1] / "tests/models/published"
Type = gguf.GGMLQuantizationType

_VOCABULARIES = {"gemma4": "gemma-4"}  # of llama.cpp's tests; any other is Qwen's, padded
_NO_ENDING = ("ssm_a", ".scale")
_POOL_WEIGHTS = 1 << 22
_GEMMA_FACTORS = [1.0] * 64 + [1e30] * 192


class Asked:
    """Stands in for a file's tensors, and notes what a network asks of them."""

    def __init__(self) -> None:
        self.specs: list[WeightSpec] = []

    def weight(self, spec: WeightSpec) -> Weight:
        if not (spec.half and spec.half[1]):
            self.specs.append(spec)
        rows = spec.shape[0] * (spec.experts or 1) // (2 if spec.half else 1)
        stored: Any = StoredTensor(spec.role, None, 0, "F32", spec.shape)  # type: ignore[arg-type]
        return Weight(spec.role, stored, (rows, *spec.shape[1:]))

    def integers(self, role: str, layer: int | None, count: int) -> tuple[int, ...]:
        return (1,) * count

    def excuse(self, role: str, layer: int | None) -> None:
        pass


def shaped_file(name: str, kind: str) -> Path:
    """`kind` is a type of llama.cpp's quantiser; or MXFP4, for experts of that type beside Q8_0."""
    path = FOLDER / f"{name}-random-{kind}.gguf"
    if not path.exists():
        print(f"Making {path.name}", file=sys.stderr)
        partial = path.with_suffix(".written")
        _write(partial, json.loads((PUBLISHED / f"{name}.json").read_text()), kind == "MXFP4")
        partial.replace(path) if kind == "MXFP4" else quantise(partial, path, kind)
        partial.unlink(missing_ok=True)
    return path


def _write(path: Path, facts: dict[str, Any], mxfp4: bool) -> None:
    architecture, size = facts["gguf"]["general.architecture"], facts["tokens"]
    metadata = {key: value for key, value in facts["gguf"].items() if key.startswith(architecture)}
    for key in facts.get("truncated", {}):  # the pattern of sliding windows
        kinds = facts["config"]["text_config"]["layer_types"]
        metadata[key] = [kind == "sliding_attention" for kind in kinds]
    tensors = _tensors(architecture, metadata, size)

    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (metadata | _vocabulary(architecture, size)).items():
        if isinstance(value, list):
            writer.add_array(key, value)
        else:
            add = {bool: "bool", int: "uint32", float: "float32", str: "string"}[type(value)]
            getattr(writer, f"add_{add}")(key, value)
    types = {name: _type(name, shape, mxfp4) for name, shape in tensors.items()}
    for name, shape in tensors.items():
        weights, size = gguf.GGML_QUANT_SIZES[types[name]]
        count = math.prod(shape) // weights * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), count, types[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    values = random.normal(0, 0.02, (_POOL_WEIGHTS // 32, 32)).astype(np.float32)
    pools = {type: gguf.quantize(values, type) for type in set(types.values())}
    for name, shape in tensors.items():
        if name == "rope_freqs.weight":
            data = np.array(_GEMMA_FACTORS, np.float32)
        elif len(shape) == 1:
            centre = -1 if name.endswith("ssm_a") else 0 if name.endswith("bias") else 1
            data = random.normal(centre, 0.02, shape).astype(np.float32)
        else:  # blocks drawn from a pool, since rounding 20 billion weights would take an hour
            pool = pools[types[name]]
            data = pool[random.integers(0, len(pool), math.prod(shape) // 32, np.int32)]
        writer.write_tensor_data(data)
    writer.close()


def _tensors(architecture: str, metadata: dict[str, Any], size: int) -> dict[str, tuple[int, ...]]:
    family = gguf_family(architecture)
    assert family
    known: dict[str, tuple[int, ...]] = {"token_embd.weight": (size,)}
    if architecture == "gpt-oss":
        known |= dict.fromkeys(("output.weight", "blk.0.attn_q.bias", "blk.0.attn_output.bias"), ())
    config, asked = config_from_metadata(family.gguf, Path(), metadata, known, {}), Asked()
    build_network(family.name, config, config.max_positions, asked)
    tensors = {"rope_freqs.weight": (len(_GEMMA_FACTORS),)} if architecture == "gemma4" else {}
    for spec in asked.specs:
        name = family.gguf.tensors[spec.role].format(spec.layer)
        name += "" if name.endswith(_NO_ENDING) else f".{spec.kind}"
        tensors[name] = (spec.experts, *spec.shape) if spec.experts else spec.shape
    return tensors


def _type(name: str, shape: tuple[int, ...], mxfp4: bool) -> Type:
    if len(shape) == 1 or name.endswith(".bias") or "gate_inp" in name or "conv" in name:
        return Type.F32
    return Type.F16 if not mxfp4 else Type.MXFP4 if "_exps" in name else Type.Q8_0


def _vocabulary(architecture: str, size: int) -> dict[str, Any]:
    name = _VOCABULARIES.get(architecture, "qwen35")
    metadata = read_gguf(llama_cpp_source() / f"models/ggml-vocab-{name}.gguf").metadata
    own = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.")}
    unused = range(len(own["tokenizer.ggml.tokens"]), size)
    own["tokenizer.ggml.tokens"] += [f"[PAD{number}]" for number in unused]
    own["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * len(unused)
    return own
