"""A checkpoint from a GGUF file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.handles import ModelFiles
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor, to_floats
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.checkpoint import Checkpoint, only_a_head, sampling_defaults, unknown_family
from forerun._models.config import Config
from forerun._models.families import all_families, gemma4, gguf_family
from forerun._models.family import GGUF_FUSED_EXPERTS, GGUF_FUSED_QKV, Family, GgufForm, GgufHeader
from forerun._models.finder import Finder
from forerun._models.gguf_keys import FACTORS, LONG_FACTORS, SHORT_FACTORS
from forerun._models.model_config import ModelConfig, checked
from forerun._models.ollama_gguf import END_TOKENS, as_llama_cpp
from forerun._models.retrieval import gguf_only_writes

SAMPLING_PREFIX = "general.sampling."
SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_ROPE_TENSORS = (FACTORS, SHORT_FACTORS, LONG_FACTORS)
_REFUSED = ("attention.max_alibi_bias", "attention.clamp_kqv", "deepstack_mapping")


def open_gguf(path: Path, context: int | None, files: ModelFiles | None = None) -> Checkpoint:
    return gguf_checkpoint(read_gguf(path, files), context)


def gguf_checkpoint(file: GgufFile, context: int | None) -> Checkpoint:
    file, notes = as_llama_cpp(file)
    if gguf_only_writes(file):
        checkpoint = _language_model(file, context)
    else:
        from forerun._models.retrieval.from_gguf import retrieval_checkpoint

        checkpoint = retrieval_checkpoint(file, context, _language_model)
    return replace(checkpoint, notes=(*notes, *checkpoint.notes))


def _language_model(file: GgufFile, context: int | None) -> Checkpoint:
    path = file.path
    family, model = config_from_gguf(file)
    if file.metadata.get(f"{family.gguf.architecture}.nextn_predict_layers") and not any(
        name.startswith("blk.0.") for name in file.tensors
    ):
        raise only_a_head(path)
    form = family.gguf
    names = form.tensors, *form.other_tensors, GGUF_FUSED_QKV | GGUF_FUSED_EXPERTS
    finder = Finder(path, file.tensors, names, interleaved=form.interleaved)
    # The layers that only predict further tokens have no bearing on the logits.
    blocks = range(len(model.layers), file.metadata[f"{form.architecture}.block_count"])
    unused = (*_ROPE_TENSORS, *(f"blk.{number}." for number in blocks))
    must_use = [name for name in file.tensors if not name.startswith(unused)]
    network = finder.network(family.name, model, model.choose_context(context), must_use)
    sampling = sampling_defaults(Config(path, file.metadata, SAMPLING_PREFIX), SAMPLING_KEYS)
    ends, suppressed = (
        frozenset(Config(path, file.metadata).token_ids(key))
        for key in (END_TOKENS, "tokenizer.ggml.suppress_tokens")
    )
    return Checkpoint(family, network, file, ends, sampling, suppressed, file.tensors)


def config_from_gguf(file: GgufFile) -> tuple[Family, ModelConfig]:
    name = Config(file.path, file.metadata).text("general.architecture")
    if name == gemma4.ASSISTANT_ARCHITECTURE:
        raise only_a_head(file.path)
    if name == "clip":
        raise ModelError(
            f"{file.path} is an mmproj file, which holds only a model's picture encoder; name the "
            "model's own GGUF file, and give this one as mmproj unless it lies beside it"
        )
    if not (family := gguf_family(name)):
        from forerun._models.families.encoders import ENCODERS

        known = [*all_families(), *(encoder.family for encoder in ENCODERS)]
        raise unknown_family(file.path, name, [each.gguf.architecture for each in known])
    return family, read_form(family.gguf, file, file.metadata)


def read_form(form: GgufForm, file: GgufFile, metadata: Mapping[str, Any]) -> ModelConfig:
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    factors = {name: _factors(file.tensors[name]) for name in _ROPE_TENSORS if name in shapes}
    return config_from_metadata(form, file.path, metadata, shapes, factors)


def config_from_metadata(
    form: GgufForm,
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    rope_factors: Mapping[str, Sequence[float]],
) -> ModelConfig:
    prefix = f"{form.architecture}."
    defaults = {prefix + key: value for key, value in form.defaults.items()}
    config = Config(path, {**defaults, **metadata}, prefix)
    for key in _REFUSED:
        if config.get(key):
            raise config.unsupported(key)
    if not config.flag("attention.causal", True):
        raise config.unsupported("attention in both directions (attention.causal)")
    model = form.read(GgufHeader(config, shapes, rope_factors))
    for block in model.blocks(AttentionConfig) if form.interleaved else ():
        # Loading reorders whole heads, which is right only if all of a head turns.
        if block.rope and (turned := block.rope.dimensions) != block.head_dim:
            raise config.unsupported(f"rope on {turned} of a head's {block.head_dim} dimensions")
    return checked(model, config)


def _factors(stored: StoredTensor) -> list[float]:
    if len(stored.shape) != 1 or stored.shape[0] > 4096 or stored.type not in FLOAT_TYPES:
        raise damaged(stored.path, f"{stored.name} is not a short vector of floats")
    return list(map(float, to_floats(stored.read(0, stored.shape[0]), stored.type)))
