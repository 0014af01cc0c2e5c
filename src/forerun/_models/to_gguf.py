"""A checkpoint in GGUF's terms: the inverse of from_gguf.py.

Only what llama.cpp reads for the family is written. The result is read back and compared, so a
model that llama.cpp would compute differently is refused.
"""

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

from forerun._errors import ModelError
from forerun._models import gguf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.checkpoint import Checkpoint
from forerun._models.family import GgufForm
from forerun._models.from_gguf import SAMPLING_KEYS, SAMPLING_PREFIX, config_from_metadata
from forerun._models.gguf_keys import FACTORS, LONG_FACTORS, SHORT_FACTORS
from forerun._models.model_config import ModelConfig
from forerun._models.weight import Weight


class GgufTensor(NamedTuple):
    name: str  # such as "blk.0.attn_qkv.weight"
    weights: list[Weight]  # their rows, stacked in this order, make the tensor
    interleaved_heads: int


def gguf_metadata(checkpoint: Checkpoint) -> tuple[str, dict[str, Any]]:
    """The architecture's name, and the values of whole keys such as "llama.block_count".

    A value is a str, an int (to be written as UINT32), a float (FLOAT32) or a list.
    general.architecture, general.name, general.file_type and the tokenizer are left to the writer.
    It describes the whole model, whatever context it was opened with. Raises ModelError, with the
    feature's name, if GGUF cannot express the model.
    """
    form, network = checkpoint.family.gguf, checkpoint.network
    network.require_blocks(("attention", "mlp"), "the GGUF export", "run it from its own files")
    if not form.features:
        raise ModelError(
            f"a {network.family} model cannot be written as GGUF; use llama.cpp's converter"
        )
    values, name = _hyperparameters(form, network.config), form.architecture
    metadata = {f"{name}.{key}": value for key, value in values.items() if value is not None}
    for setting, value in checkpoint.sampling.items():
        if setting in SAMPLING_KEYS and value is not None:
            number = int(value) if setting == "top_k" else float(value)
            metadata[SAMPLING_PREFIX + SAMPLING_KEYS[setting]] = number
    _require_faithful(checkpoint, metadata)
    return name, metadata


def gguf_tensors(checkpoint: Checkpoint) -> list[GgufTensor]:
    """Every tensor but those of gguf_vectors, as (name, weights, interleaved_heads).

    Take the values from Weight.floats() or, for a matrix, Weight.rows(): they undo the source's
    arrangement. Only a fused tensor has several weights. If interleaved_heads is h > 0, the rows
    (or a bias's items) are then to be reordered so that rope's pairs lie side by side:
    `x.reshape(h, 2, -1, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)`.
    Vectors and position_embd.weight must be F32. A tied head has no output.weight.
    """
    form, attention = checkpoint.family.gguf, checkpoint.network.config.blocks(AttentionConfig)[0]
    heads = {"query": attention.num_heads, "key": attention.num_kv_heads}
    tensors: dict[str, GgufTensor] = {}
    for weight in checkpoint.network.weights:  # the order of use is the order of stacking
        *layer, part, ending = weight.name.removeprefix("layers.").split(".")
        name = f"{form.tensors[part].format(*layer)}.{ending}"
        interleaved = heads.get(part, 0) if form.interleaved else 0
        tensors.setdefault(name, GgufTensor(name, [], interleaved)).weights.append(weight)
    return list(tensors.values())


def gguf_vectors(checkpoint: Checkpoint) -> dict[str, list[float]]:
    """The F32 vectors that are not weights, by tensor name: the factors of a scaled rope."""
    rope, features = checkpoint.network.config.rope, checkpoint.family.gguf.features
    if rope and rope.long_divisors and "longrope" in features:
        return {LONG_FACTORS: [*rope.long_divisors], SHORT_FACTORS: [*rope.divisors]}
    if rope and rope.divisors and "rope_factors" in features:
        return {FACTORS: [*rope.divisors]}
    return {}


def _hyperparameters(form: GgufForm, model: ModelConfig) -> dict[str, Any]:
    """A key whose value is None is not written."""
    attention = model.blocks(AttentionConfig)[0]
    norm = attention.norm
    values: dict[str, Any] = {
        "vocab_size": model.vocab_size,
        "block_count": len(model.layers),
        "context_length": model.max_positions,
        "embedding_length": model.hidden_size,
        "feed_forward_length": model.blocks(MlpConfig)[0].intermediate_size,
        "attention.head_count": attention.num_heads,
        "attention.head_count_kv": attention.num_kv_heads,
        gguf_keys.epsilon_key(norm.centred): norm.epsilon,
    }
    if "head_dim" in form.features:
        values["attention.key_length"] = values["attention.value_length"] = attention.head_dim
    if model.rope:
        values |= gguf_keys.write_rope(model.rope)
    values |= form.write(model)
    if "attention.sliding_window" not in values:
        # No window is written, so cap the context at it: up to there the window has no effect.
        windows = [block.window for block in model.blocks(AttentionConfig) if block.window]
        values["context_length"] = min([model.max_positions, *windows])
    return values


def _require_faithful(checkpoint: Checkpoint, metadata: dict[str, Any]) -> None:
    form, model, files = checkpoint.family.gguf, checkpoint.network.config, checkpoint.files
    path = files / "config.json" if isinstance(files, Path) else files.path

    def refuse(what: str) -> ModelError:
        return ModelError(
            f"{path} cannot be written as GGUF: llama.cpp's {form.architecture} architecture "
            f"cannot express this model's {what}; run it from its own files"
        )

    attention = model.blocks(AttentionConfig)[0]
    needs = {
        "qkv_bias": attention.qkv_bias,
        "output_bias": attention.output_bias,
        "mlp_bias": model.blocks(MlpConfig)[0].bias,
        "untied_head": not model.tied_head,
        "head_dim": attention.num_heads * attention.head_dim != model.hidden_size,
    }
    for feature, needed in needs.items():
        if needed and feature not in form.features:
            raise refuse(feature)
    vectors = gguf_vectors(checkpoint)
    if model.rope and model.rope.divisors and not vectors:
        raise refuse("rope scaling")
    shapes = {tensor.name: tensor.weights[0].shape for tensor in gguf_tensors(checkpoint)}
    written = config_from_metadata(form, path, metadata, shapes, vectors)
    for context in {written.contexts[0], written.max_positions}:
        ours, theirs = _arithmetic(model, context), _arithmetic(written, context)
        for name in ours:
            if not _close(ours[name], theirs[name]):
                raise refuse(name)


def _arithmetic(model: ModelConfig, context: int) -> dict[str, Any]:
    """Every setting that affects the logits within this context, keyed by its name in errors."""
    attentions, mlps = model.blocks(AttentionConfig), model.blocks(MlpConfig)
    facts: dict[str, Any] = {
        # In text, it makes no difference which axis of a multimodal rope turns a pair.
        "ropes": [dataclasses.replace(block.rope_for(context), axes=()) for block in attentions],
        "windows": [block.window_for(context) for block in attentions],
        "activation": [block.activation for block in mlps],
    }
    for prefix, blocks in ("attention", attentions), ("mlp", mlps):
        for name in vars(blocks[0]):
            if name not in ("rope", "window"):
                facts[f"{prefix}_{name}"] = [getattr(block, name) for block in blocks]
    facts["learned_positions"] = model.learned_positions and model.max_positions
    covered = "layers", "rope", "max_positions", "learned_positions"
    return facts | {name: value for name, value in vars(model).items() if name not in covered}


def _close(one: Any, other: Any) -> bool:
    if dataclasses.is_dataclass(one):
        return _close(list(vars(one).values()), list(vars(other).values()))
    if isinstance(one, tuple | list):
        return len(one) == len(other) and all(map(_close, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other, rel_tol=1e-6)
    return bool(one == other)
