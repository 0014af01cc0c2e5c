"""A checkpoint from a GGUF file, as llama.cpp's converter writes them."""

from dataclasses import replace
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile, read_gguf
from forerun._formats.tensors import to_floats
from forerun._models.architecture import Architecture, Rope
from forerun._models.checkpoint import Checkpoint, find_weight, require_grouping, sampling_defaults
from forerun._models.config import Config, choose_context
from forerun._models.families import FAMILIES, GGUF_TENSORS, Family
from forerun._models.network import build_network
from forerun._models.rope import make_rope, plain_frequencies
from forerun._models.weight import Weight

_ROPE_FACTORS = "rope_freqs.weight"
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def open_gguf(path: Path, context: int | None) -> Checkpoint:
    file = read_gguf(path)
    family = _family(Config(path, file.metadata))
    config = Config(path, file.metadata, f"{family.gguf_architecture}.")
    architecture = _architecture(file, config, family, context)

    def find(role: str, layer: int | None, shape: tuple[int, ...]) -> Weight:
        weight = find_weight(file.tensors, GGUF_TENSORS, path, role, layer, shape)
        if role.startswith(("query.", "key.")):
            return replace(weight, interleaved_heads=shape[0] // architecture.head_dim)
        return weight

    network = build_network(architecture, find)
    used = {_ROPE_FACTORS, *(weight.stored.name for weight in network.weights)}
    if unused := sorted(file.tensors.keys() - used):
        raise config.unsupported(f"the tensor {unused[0]}")
    sampling = sampling_defaults(Config(path, file.metadata, "general.sampling."), _SAMPLING_KEYS)
    return Checkpoint(network, file, frozenset(), sampling)


def _family(config: Config) -> Family:
    name = config.text("general.architecture")
    for family in FAMILIES:
        if family.gguf_architecture == name:
            return family
    raise ModelError(
        f"{config.path} is of the family {name!r}, which is not supported; "
        f"use one of {', '.join(family.gguf_architecture for family in FAMILIES)}"
    )


def _architecture(
    file: GgufFile, config: Config, family: Family, context: int | None
) -> Architecture:
    if config.get("expert_count"):
        raise config.unsupported("a mixture of experts")
    width, heads = config.count("embedding_length"), config.count("attention.head_count")
    kv_heads = config.count("attention.head_count_kv", heads)
    require_grouping(config, heads, kv_heads)
    head_dim = config.count("attention.key_length", width // heads, most=4096)
    if head_dim % 2 or config.count("rope.dimension_count", head_dim) != head_dim:
        raise config.unsupported("rope on part of a head")
    layers = config.count("block_count", most=4096)
    embedding = file.tensors.get("token_embd.weight")
    return Architecture(
        family=family.name,
        vocabulary=config.count("vocab_size", embedding.shape[0] if embedding else 1),
        width=width,
        mlp_width=config.count("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=choose_context(context, config.count("context_length")),
        ropes=(_rope(file, config, head_dim),) * layers,
        windows=(None,) * layers,
        tied_head="output.weight" not in file.tensors,
        norm_epsilon=config.number("attention.layer_norm_rms_epsilon"),
        attention_scale=head_dim**-0.5,
        qkv_bias="blk.0.attn_q.bias" in file.tensors,
        output_bias="blk.0.attn_output.bias" in file.tensors,
        mlp_bias="blk.0.ffn_up.bias" in file.tensors,
    )


def _rope(file: GgufFile, config: Config, dimensions: int) -> Rope:
    frequencies = plain_frequencies(config.number("rope.freq_base", 10000.0), dimensions)
    factors = [1.0] * len(frequencies)
    if (kind := config.text("rope.scaling.type", "linear")) == "linear":
        factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1.0))
        factors = [factor] * len(frequencies)
    elif kind != "none":
        raise config.unsupported(f"rope scaling of type {kind!r}")
    if stored := file.tensors.get(_ROPE_FACTORS):  # Llama 3's scaling, worked out by the converter
        if stored.shape != (len(frequencies),) or stored.type != "F32":
            raise config.unsupported(f"a {_ROPE_FACTORS} of shape {list(stored.shape)}")
        factors = to_floats(stored.read(0, len(frequencies)), stored.type).tolist()
        if not all(factor > 0 for factor in factors):
            raise config.unsupported(f"a {_ROPE_FACTORS} that is not positive")
    return make_rope(f / factor for f, factor in zip(frequencies, factors, strict=True))
