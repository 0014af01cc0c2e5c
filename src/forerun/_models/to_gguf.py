"""A checkpoint in GGUF's terms: the inverse of from_gguf.py.

Only what llama.cpp reads for the family is written. The result is read back and compared, so a
model that llama.cpp would compute differently is refused.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

from forerun._errors import ModelError
from forerun._models.architecture import Architecture
from forerun._models.blueprint import Blueprint
from forerun._models.checkpoint import Checkpoint
from forerun._models.families import all_but_every
from forerun._models.from_config import blueprint_from_folder
from forerun._models.from_gguf import SAMPLING_KEYS, SAMPLING_PREFIX, blueprint_from_gguf
from forerun._models.from_metadata import (
    BIASES,
    FACTORS,
    LONG_FACTORS,
    SHORT_FACTORS,
    blueprint_from_metadata,
    epsilon_key,
)
from forerun._models.rope import Rotation, yarn_magnitude
from forerun._models.weight import Weight


class GgufTensor(NamedTuple):
    name: str  # such as "blk.0.attn_qkv.weight"
    weights: list[Weight]  # their rows, stacked in this order, make the tensor
    interleaved_heads: int


def gguf_metadata(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The architecture's name, and the values of whole keys such as "llama.block_count".

    A value is a str, an int (to be written as UINT32), a float (FLOAT32) or a list of bool.
    general.architecture, general.name, general.file_type and the tokenizer are left to the writer.
    It describes the whole model, whatever context it was opened with. Raises ModelError, with the
    feature's name, if GGUF cannot express the model.
    """
    blueprint, a = _blueprint(checkpoint), checkpoint.network.architecture
    name = blueprint.family.gguf.architecture
    metadata = {f"{name}.{key}": value for key, value in _hyperparameters(blueprint, a).items()}
    for setting, value in checkpoint.sampling.items():
        if setting in SAMPLING_KEYS and value is not None:
            number = int(value) if setting == "top_k" else float(value)
            metadata[SAMPLING_PREFIX + SAMPLING_KEYS[setting]] = number
    _require_faithful(checkpoint, blueprint, metadata | {"general.architecture": name})
    return name, metadata


def gguf_tensors(checkpoint: Checkpoint) -> list[GgufTensor]:
    """Every tensor but those of gguf_vectors, as (name, weights, interleaved_heads).

    Take the values from Weight.floats() or, for a matrix, Weight.rows(): they undo the source's
    arrangement. Only a fused tensor has several weights. If interleaved_heads is h > 0, the rows
    (or a bias's items) are then to be reordered so that rope's pairs lie side by side:
    `x.reshape(h, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)`.
    Vectors and position_embd.weight must be F32. A tied head has no output.weight.
    """
    form, a = _blueprint(checkpoint).family.gguf, checkpoint.network.architecture
    heads = {"query": a.heads, "key": a.kv_heads} if form.interleaved else {}
    tensors: dict[str, GgufTensor] = {}
    for weight in checkpoint.network.weights:  # the order of use is the order of stacking
        *layer, part, ending = weight.name.removeprefix("layers.").split(".")
        name = f"{form.tensors[part].format(*layer)}.{ending}"
        tensors.setdefault(name, GgufTensor(name, [], heads.get(part, 0))).weights.append(weight)
    return list(tensors.values())


def gguf_vectors(checkpoint: Checkpoint) -> dict[str, list[float]]:
    """The F32 vectors that are no weights, by tensor name: the factors of a scaled rope."""
    blueprint = _blueprint(checkpoint)
    rotation, features = blueprint.rotation, blueprint.family.gguf.features
    if rotation and rotation.long_divisors and "longrope" in features:
        return {LONG_FACTORS: [*rotation.long_divisors], SHORT_FACTORS: [*rotation.divisors]}
    if rotation and rotation.divisors and "rope_factors" in features:
        return {FACTORS: [*rotation.divisors]}
    return {}


def _blueprint(checkpoint: Checkpoint) -> Blueprint:
    files = checkpoint.files
    return blueprint_from_folder(files) if isinstance(files, Path) else blueprint_from_gguf(files)


def _hyperparameters(blueprint: Blueprint, a: Architecture) -> dict[str, Any]:
    family, features = blueprint.family, blueprint.family.gguf.features
    values: dict[str, Any] = {
        "vocab_size": a.vocab_size,
        "block_count": a.layers,
        "context_length": blueprint.length,
        "embedding_length": a.hidden_size,
        "feed_forward_length": a.intermediate_size,
        "attention.head_count": a.heads,
        "attention.head_count_kv": a.kv_heads,
        epsilon_key(family): a.norm_epsilon,
    }
    if "head_dim" in features:
        values |= {"attention.key_length": a.head_dim, "attention.value_length": a.head_dim}
    if blueprint.rotation:
        values |= _rope(blueprint.rotation)
    if blueprint.local_rotation and family.local_base:
        values["rope.freq_base_swa"] = blueprint.local_rotation.base
    window = blueprint.window if any(blueprint.slides) else None
    if "windows" in features:
        values["attention.sliding_window"] = window or 0
        if window and blueprint.slides != all_but_every(family.global_every, a.layers):
            values["attention.sliding_window_pattern"] = list(blueprint.slides)
    elif window:  # up to the window's length, the model is the same without it
        values["context_length"] = min(window, blueprint.length)
    if "attention_cap" in features and a.attention_cap:
        values["attn_logit_softcapping"] = a.attention_cap
    if "logit_cap" in features and a.logit_cap:
        values["final_logit_softcapping"] = a.logit_cap
    if "scales" in features:
        values["attention.scale"] = a.attention_scale
        values["embedding_scale"] = a.embedding_scale
        values["residual_scale"] = a.residual_scale
        values["logit_scale"] = 1 / a.logit_scale
    return values


def _rope(rotation: Rotation) -> dict[str, Any]:
    values: dict[str, Any] = {"dimension_count": rotation.dimensions, "freq_base": rotation.base}
    if rotation.yarn or rotation.factor != 1:
        values["scaling.type"] = "yarn" if rotation.yarn else "linear"
        values["scaling.factor"] = rotation.factor
    elif rotation.long_divisors:
        values["scaling.type"] = "longrope"
    if rotation.yarn or rotation.long_divisors:
        values["scaling.original_context_length"] = rotation.original
    implied = yarn_magnitude(rotation.factor) if rotation.yarn else 1.0
    if rotation.magnitude != implied:
        values["scaling.attn_factor"] = rotation.magnitude / implied
    return {f"rope.{key}": value for key, value in values.items()}


def _require_faithful(checkpoint: Checkpoint, source: Blueprint, metadata: dict[str, Any]) -> None:
    form, path, a = source.family.gguf, source.config.path, checkpoint.network.architecture

    def refuse(what: str) -> ModelError:
        return ModelError(
            f"{path} cannot be written as GGUF: llama.cpp's {form.architecture} architecture "
            f"cannot express this model's {what}; run it from its own files"
        )

    needs = {switch: getattr(a, switch) for switch in BIASES}
    needs |= {"untied_head": not a.tied_head, "head_dim": a.heads * a.head_dim != a.hidden_size}
    for feature, needed in needs.items():
        if needed and feature not in form.features:
            raise refuse(feature)
    vectors = gguf_vectors(checkpoint)
    if source.rotation and source.rotation.divisors and not vectors:
        raise refuse("rope scaling")
    shapes = {tensor.name: tensor.weights[0].shape for tensor in gguf_tensors(checkpoint)}
    written = blueprint_from_metadata(path, metadata, shapes, vectors)
    for context in {written.contexts[0], written.length}:
        ours, theirs = (dataclasses.asdict(b.architecture(context)) for b in (source, written))
        for field in ours:
            if field not in ("family", "tied_head") and not _close(ours[field], theirs[field]):
                raise refuse(field)


def _close(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return _close(tuple(one.values()), tuple(other.values()))
    if isinstance(one, tuple):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)
