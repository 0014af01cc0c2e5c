"""A checkpoint from a folder in the layout of transformers 4 or 5."""

import functools
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._formats.safetensors import read_folder
from forerun._models.architecture import Architecture
from forerun._models.checkpoint import Checkpoint, find_weight, require_grouping, sampling_defaults
from forerun._models.config import Config, choose_context
from forerun._models.families import FAMILIES, Family
from forerun._models.network import build_network
from forerun._models.rope import scaled_rope

_SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def open_folder(folder: Path, context: int | None) -> Checkpoint:
    config = Config(folder / "config.json", read_json(folder / "config.json"))
    family = _family(config)
    architecture = _architecture(config, family, context)
    tensors = read_folder(folder)
    if f"{family.tensors['query'].format(architecture.layers)}.weight" in tensors:
        raise config.invalid("num_hidden_layers", "the number of layers in the weights")
    find = functools.partial(find_weight, tensors, family.tensors, folder)

    path = folder / "generation_config.json"
    generation = Config(path, read_json(path, optional=True))
    sampling = sampling_defaults(generation, {key: key for key in _SAMPLING_KEYS})
    if not generation.flag("do_sample", True):
        sampling["temperature"] = 0.0
    ends = config.token_ids("eos_token_id") | generation.token_ids("eos_token_id")
    return Checkpoint(build_network(architecture, find), folder, frozenset(ends), sampling)


def _family(config: Config) -> Family:
    model_type = config.text("model_type")
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    raise ModelError(
        f"{config.path} is of the family {model_type!r}, which is not supported; "
        f"use one of {', '.join(family.model_type for family in FAMILIES)}"
    )


def _architecture(config: Config, family: Family, context: int | None) -> Architecture:
    if config.get("quantization_config"):
        raise config.unsupported("a quantization_config")
    if (activation := config.text("hidden_act", "silu")) not in ("silu", "swish"):
        raise config.unsupported(f"the activation {activation!r}")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    require_grouping(config, heads, kv_heads)
    head_dim = config.count("head_dim", width // heads, most=4096)
    if head_dim % 2:
        raise config.invalid("head_dim", "even")
    layers = config.count("num_hidden_layers", most=4096)
    parameters = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    base = parameters.number("rope_theta", config.number("rope_theta", 10000.0))
    return Architecture(
        family=family.name,
        vocabulary=config.count("vocab_size"),
        width=width,
        mlp_width=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=choose_context(context, config.count("max_position_embeddings", 2048)),
        ropes=(scaled_rope(parameters, base, head_dim),) * layers,
        windows=(None,) * layers,
        tied_head=config.flag("tie_word_embeddings"),
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        attention_scale=head_dim**-0.5,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp_bias=config.flag("mlp_bias"),
    )
