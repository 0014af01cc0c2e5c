"""A blueprint from config.json, in the layout of transformers 4 or 5."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.files import read_json
from forerun._models.blueprint import Blueprint
from forerun._models.config import Config
from forerun._models.families import FAMILIES, OWN_KEYS, Family, all_but_every
from forerun._models.rope import Rotation, rotation_from_config

_ACTIVATIONS = dict.fromkeys(("silu", "swish"), "silu") | dict.fromkeys(
    ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh"), "gelu_tanh"
)
_REFUSED = (
    "quantization_config",
    "quantization",
    "use_bidirectional_attention",
    "per_layer_config",
    "num_local_experts",
)
_SLIDING, _FULL = "sliding_attention", "full_attention"


def blueprint_from_folder(folder: Path) -> Blueprint:
    whole = Config(folder / "config.json", read_json(folder / "config.json"))
    family = _family(whole)
    config = _text_config(whole, family)
    for key in (*_REFUSED, *family.refused):
        if config.get(key) or whole.get(key):
            raise config.unsupported(key)
    if not config.flag("is_causal", True):
        raise config.unsupported("attention in both directions (is_causal)")

    fields = _fields(config, family)
    layers = config.count("num_hidden_layers", most=4096)
    length = config.count("max_position_embeddings", 2048)
    rotates = _rotates(config, family, layers)
    rotation, local_rotation = _rotations(config, family, fields["head_dim"], length)
    windowed = config.flag("use_sliding_window", True) and "sliding_window" in config
    return Blueprint(
        config=config,
        family=family,
        length=length,
        rotation=rotation,
        local_rotation=local_rotation,
        window=config.count("sliding_window", most=1 << 32) if windowed else None,
        rotates=rotates,
        slides=_slides(config, family, rotates),
        fields=fields,
    )


def _family(config: Config) -> Family:
    model_type = config.text("model_type")
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    raise ModelError(
        f"{config.path} is of the family {model_type!r}, which is not supported; "
        f"use one of {', '.join(family.name for family in FAMILIES)}"
    )


def _text_config(whole: Config, family: Family) -> Config:
    """The language model's part of a config, with the family's defaults and only its keys."""
    config, values = whole, dict(whole.values)
    if "text_config" in whole:
        config = whole.section("text_config")
        outer = {
            key: values[key] for key in ("tie_word_embeddings", "eos_token_id") if key in whole
        }
        values = {**config.values, **outer}
    ignored = OWN_KEYS - {*family.defaults, *family.refused}
    given = {key: value for key, value in values.items() if key not in ignored}
    # A null in the file overrides a default: it turns a window or a cap off.
    return replace(config, values={**family.defaults, **given}, renamed=family.renamed)


def _fields(config: Config, family: Family) -> dict[str, Any]:
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_dim = config.count("head_dim", width // heads, most=4096)
    if head_dim % 2:
        raise config.invalid("head_dim", f"even, not {head_dim}")
    scale = config.number("query_pre_attn_scalar", head_dim) ** -0.5
    scale = config.number("attention_multiplier", scale)
    gated = family.switches.get("gated", True)
    fields = {
        "vocab_size": config.count("vocab_size"),
        "hidden_size": width,
        "intermediate_size": config.count("intermediate_size", None if gated else 4 * width),
        "heads": heads,
        "kv_heads": config.count("num_key_value_heads", heads),
        "head_dim": head_dim,
        "tied_head": config.flag("tie_word_embeddings"),
        "norm_epsilon": config.number("rms_norm_eps", 1e-6),
        "attention_scale": scale if config.flag("scale_attn_weights", True) else 1.0,
        "embedding_scale": config.number("embedding_multiplier", 1.0),
        "residual_scale": config.number("residual_multiplier", 1.0),
        "logit_scale": 1 / config.number("logits_scaling", 1.0),
        "attention_cap": config.optional_number("attn_logit_softcapping"),
        "logit_cap": config.optional_number("final_logit_softcapping"),
    }
    if config.flag("attention_bias"):
        fields |= {"qkv_bias": True, "output_bias": True}
    if config.flag("mlp_bias"):
        fields |= {"mlp_bias": True}
    if "hidden_act" in config:
        if (activation := config.text("hidden_act")) not in _ACTIVATIONS:
            raise config.unsupported(f"the activation {activation!r}")
        return fields | {"activation": _ACTIVATIONS[activation]}
    return fields


def _rotates(config: Config, family: Family, layers: int) -> list[bool]:
    if "no_rope_layers" in config:
        return config.flags("no_rope_layers", layers)  # despite its name, 1 means rope
    nth = config.count("no_rope_layer_interval", family.unrotated_every, least=0)
    return all_but_every(nth, layers)


def _slides(config: Config, family: Family, rotates: Sequence[bool]) -> list[bool]:
    layers = len(rotates)
    if "layer_types" in config:
        kinds = config.items("layer_types", str, layers)
        if others := set(kinds) - {_SLIDING, _FULL}:
            raise config.unsupported(f"layers of type {min(others)!r}")
        return [kind == _SLIDING for kind in kinds]
    if family.unrotated_every:
        return [not rotated for rotated in rotates]
    if family.global_every:
        return all_but_every(config.count("sliding_window_pattern", family.global_every), layers)
    first = config.count("max_window_layers", 0, least=0)
    return [layer >= first for layer in range(layers)]


def _rotations(
    config: Config, family: Family, head_dim: int, length: int
) -> tuple[Rotation | None, Rotation | None]:
    """For the layers that see everything, and for those that slide if theirs differs."""
    if family.learned_positions:
        return None, None

    def read(parameters: Config, base: Any) -> Rotation:
        # transformers 4 keeps these beside the rope's own keys.
        values = {"rope_theta": base, "partial_rotary_factor": config.get("partial_rotary_factor")}
        values |= {key: value for key, value in parameters.values.items() if value is not None}
        if (key := "original_max_position_embeddings") in config and not family.local_base:
            values[key] = config.count(key)
        if "short_factor" in values and values.get("rope_type", values.get("type")) == "yarn":
            values["rope_type"] = "longrope"  # as some early Phi-3 configs have it
        parameters = parameters.with_values(values)
        share = parameters.number("partial_rotary_factor", 1.0)
        if share != 1 and "partial_rotary_factor" not in family.defaults:
            raise config.unsupported(f"a partial_rotary_factor in a {family.name} model")
        dimensions = int(head_dim * share)
        if dimensions % 2 or not 0 < dimensions <= head_dim:
            raise parameters.invalid("partial_rotary_factor", "an even share of a head")
        return rotation_from_config(parameters, dimensions, length)

    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    base = config.number("rope_theta") if "rope_theta" in config else None
    if family.local_base:
        full = new.section(_FULL)
        if new.values.keys() - {_FULL, _SLIDING}:
            raise config.invalid("rope_parameters", f"an object with {_FULL} and {_SLIDING}")
        local_base = config.number("rope_local_base_freq", family.local_base)
        usual = read(old.with_values({**full.values, **old.values}) if old.values else full, base)
        return usual, read(new.section(_SLIDING), local_base)
    if _FULL in new or _SLIDING in new:
        raise config.unsupported(f"rope_parameters for each layer type in a {family.name} model")
    return read(old if old.values else new, base), None
