"""A blueprint from GGUF metadata, as llama.cpp's converter writes it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._models.blueprint import Blueprint
from forerun._models.config import Config, is_positive
from forerun._models.families import FAMILIES, Family, all_but_every
from forerun._models.rope import USUAL_BASE, Rotation, Yarn, read_base, yarn_magnitude

# Tensors that divide the rope's frequencies: Llama 3's scaling, and longrope's two sets.
FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
# Architecture's switch -> the tensors that show it.
BIASES = {
    "qkv_bias": ("blk.0.attn_q.bias", "blk.0.attn_qkv.bias"),
    "output_bias": ("blk.0.attn_output.bias",),
    "mlp_bias": ("blk.0.ffn_up.bias",),
}
_REFUSED = (
    "expert_count",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "rope.dimension_sections",
    "rope.scaling.yarn_log_multiplier",
    "deepstack_mapping",
)


def blueprint_from_metadata(
    path: Path,
    metadata: Mapping[str, Any],
    shapes: Mapping[str, tuple[int, ...]],
    factors: Mapping[str, Sequence[float]],
) -> Blueprint:
    """`shapes` has every tensor's, and `factors` the values of those that belong to the rope."""
    family = _family(Config(path, metadata))
    prefix = f"{family.gguf.architecture}."
    defaults = {prefix + key: value for key, value in family.gguf.defaults.items()}
    config = Config(path, {**defaults, **metadata}, prefix)
    for key in _REFUSED:
        if config.get(key):
            raise config.unsupported("a mixture of experts" if key == "expert_count" else key)
    if not config.flag("attention.causal", True):
        raise config.unsupported("attention in both directions (attention.causal)")

    layers, length = config.count("block_count", most=4096), config.count("context_length")
    fields = _fields(config, family, shapes, layers)
    window = config.count("attention.sliding_window", 0, most=1 << 32, least=0)
    rotation = local_rotation = None
    if not family.learned_positions:
        rotation = _rotation(config, family, factors, fields["head_dim"], length)
        local_base = read_base(config, "rope.freq_base_swa", family.local_base or rotation.base)
        unscaled = Rotation(local_base, rotation.dimensions)
        local_rotation = unscaled if family.local_base else replace(rotation, base=local_base)
    rotates = _pattern(config, "attention.rope_pattern", family.unrotated_every, layers)
    if family.name == "granite" and not config.flag("rope.scaling.finetuned", True):
        rotates = [False] * layers  # llama.cpp's way to say that a Granite has no rope
    slides = _pattern(config, "attention.sliding_window_pattern", family.global_every, layers)
    return Blueprint(
        config=config,
        family=family,
        length=length,
        rotation=rotation,
        local_rotation=local_rotation,
        window=window or None,
        rotates=rotates,
        slides=slides if window else [False] * layers,
        fields=fields,
    )


def epsilon_key(family: Family) -> str:
    return f"attention.layer_norm_{'' if family.switches.get('layer_norm') else 'rms_'}epsilon"


def _family(config: Config) -> Family:
    name = config.text("general.architecture")
    for family in FAMILIES:
        if family.gguf.architecture == name:
            return family
    known = dict.fromkeys(family.gguf.architecture for family in FAMILIES)
    raise ModelError(
        f"{config.path} is of the family {name!r}, which is not supported; "
        f"use one of {', '.join(known)}"
    )


def _fields(
    config: Config, family: Family, shapes: Mapping[str, tuple[int, ...]], layers: int
) -> dict[str, Any]:
    width, heads = config.count("embedding_length"), config.count("attention.head_count")
    head_dim = config.count("attention.key_length", width // heads, most=4096)
    if head_dim % 2:
        raise config.invalid("attention.key_length", f"even, not {head_dim}")
    if config.count("attention.value_length", head_dim) != head_dim:
        raise config.unsupported("keys and values of different lengths")
    scaled_by = width / heads if layers == family.gguf.layers_of_27b else head_dim
    rows = shapes.get("token_embd.weight") or (1,)
    return {
        "vocab_size": config.count("vocab_size", rows[0]),
        "hidden_size": width,
        "intermediate_size": config.count("feed_forward_length"),
        "heads": heads,
        "kv_heads": config.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "tied_head": "output.weight" not in shapes,
        "norm_epsilon": config.number(epsilon_key(family)),
        "attention_scale": config.optional_number("attention.scale") or scaled_by**-0.5,
        "embedding_scale": config.optional_number("embedding_scale") or 1.0,
        "residual_scale": config.optional_number("residual_scale") or 1.0,
        "logit_scale": 1 / (config.optional_number("logit_scale") or 1.0),
        "attention_cap": config.optional_number("attn_logit_softcapping"),
        "logit_cap": config.optional_number("final_logit_softcapping"),
        **{switch: any(name in shapes for name in names) for switch, names in BIASES.items()},
    }


def _pattern(config: Config, key: str, usual: int, layers: int) -> list[bool]:
    """The key holds a flag for each layer, or says that every nth layer is the exception."""
    if isinstance(config.get(key), list):
        return config.flags(key, layers)
    return all_but_every(config.count(key, usual, least=0), layers)


def _rotation(
    config: Config,
    family: Family,
    factors: Mapping[str, Sequence[float]],
    head_dim: int,
    length: int,
) -> Rotation:
    dimensions = config.count("rope.dimension_count", head_dim, most=head_dim)
    if dimensions % 2 or (family.gguf.interleaved and dimensions != head_dim):
        raise config.unsupported(f"rope on {dimensions} of a head's {head_dim} dimensions")
    for name, values in factors.items():
        if len(values) != dimensions // 2 or not all(map(is_positive, values)):
            raise config.unsupported(f"a {name} that is not {dimensions // 2} positive numbers")
    kind = config.text("rope.scaling.type", "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise config.unsupported(f"rope scaling of type {kind!r}")
    is_long = kind == "longrope" or SHORT_FACTORS in factors or LONG_FACTORS in factors
    if is_long and factors.keys() != {SHORT_FACTORS, LONG_FACTORS}:
        raise config.unsupported(f"longrope without exactly {SHORT_FACTORS} and {LONG_FACTORS}")

    factor = config.optional_number("rope.scaling.factor")
    factor = factor or config.optional_number("rope.scale_linear")
    rotation = Rotation(
        base=read_base(config, "rope.freq_base", USUAL_BASE),
        dimensions=dimensions,
        factor=factor if factor and kind != "none" else 1.0,
        divisors=tuple(factors.get(SHORT_FACTORS if is_long else FACTORS, ())),
        long_divisors=tuple(factors.get(LONG_FACTORS, ())),
        original=config.count("rope.scaling.original_context_length", length),
        magnitude=config.number("rope.scaling.attn_factor", 1.0),
    )
    if kind != "yarn":
        return rotation
    if config.number("rope.scaling.yarn_ext_factor", 1.0) != 1:
        raise config.unsupported("rope.scaling.yarn_ext_factor")
    yarn = Yarn(
        config.number("rope.scaling.yarn_beta_fast", Yarn.fast),
        config.number("rope.scaling.yarn_beta_slow", Yarn.slow),
        config.flag("rope.scaling.yarn_truncate", Yarn.truncate),
    )
    own = config.number("rope.scaling.yarn_attn_factor", yarn_magnitude(rotation.factor))
    return replace(rotation, yarn=yarn, magnitude=rotation.magnitude * own)
