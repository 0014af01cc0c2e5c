"""Reads and writes the GGUF metadata that many families share, as llama.cpp's converter has it."""

import math
from dataclasses import replace
from typing import Any

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig, NormConfig
from forerun._models.blocks.experts import MOST_EXPERTS, ExpertsConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config, is_positive
from forerun._models.family import GgufHeader
from forerun._models.model_config import ModelConfig, all_but_every, dense_layers
from forerun._models.rope import USUAL_BASE, RopeConfig, Yarn, read_base, yarn_magnitude

# Tensors that divide the rope's frequencies: Llama 3's scaling, and longrope's two sets.
FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
_STILL = 1e29  # a factor above this is the converter's way to keep a pair from turning
_SOFTMAX, _SIGMOID = 1, 2  # values of expert_gating_func


def plain_model(header: GgufHeader) -> ModelConfig:
    """For a family whose GGUF files say all that there is to know."""
    return dense_model(header, attention(header, rope(header)), mlp(header))


def dense_model(
    header: GgufHeader,
    attention: AttentionConfig,
    mlp: BlockConfig,
    *,
    full_every: int = 0,
    no_rope_every: int = 0,
    local_rope: RopeConfig | None = None,
) -> ModelConfig:
    """Attention and an MLP in each layer.

    Unless the file has patterns of its own, every `full_every`th layer has no window, and every
    `no_rope_every`th has no rope. `local_rope` is for the layers that slide.
    """
    config, count = header.config, layer_count(header)
    if config.get("expert_count"):
        raise config.unsupported("a mixture of experts")
    window = config.count("attention.sliding_window", 0, most=1 << 32, least=0)
    slides = _pattern(config, "attention.sliding_window_pattern", full_every, count)
    if attention.rope:
        local = local_rope or attention.rope
        local_rope = replace(local, base=read_base(config, "rope.freq_base_swa", local.base))
    rows = header.shapes.get("token_embd.weight") or (1,)
    return ModelConfig(
        vocab_size=config.count("vocab_size", rows[0]),
        hidden_size=config.count("embedding_length"),
        max_positions=config.count("context_length"),
        layers=dense_layers(
            attention,
            mlp,
            slides if window else [False] * count,
            window=window,
            local_rope=local_rope,
            rotates=_pattern(config, "attention.rope_pattern", no_rope_every, count),
        ),
        final_norm=attention.norm,
        rope=attention.rope,
        tied_head="output.weight" not in header.shapes,
        embedding_scale=config.optional_number("embedding_scale") or 1.0,
        logit_scale=1 / (config.optional_number("logit_scale") or 1.0),
        logit_cap=config.optional_number("final_logit_softcapping"),
    )


def layer_count(header: GgufHeader) -> int:
    """Without the layers at the end that only predict further tokens."""
    blocks = header.config.count("block_count", most=4096)
    return blocks - header.config.count("nextn_predict_layers", 0, least=0, most=blocks - 1)


def epsilon_key(centred: bool) -> str:
    return "attention.layer_norm_epsilon" if centred else "attention.layer_norm_rms_epsilon"


def attention(
    header: GgufHeader, rope: RopeConfig | None, *, centred: bool = False
) -> AttentionConfig:
    config, shapes = header.config, header.shapes
    heads, head_dim = config.count("attention.head_count"), _head_dim(config)
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=_same_in_all_layers(config, "attention.head_count_kv", heads),
        head_dim=head_dim,
        scale=config.optional_number("attention.scale") or 1 / math.sqrt(head_dim),
        norm=NormConfig(config.number(epsilon_key(centred)), centred),
        rope=rope,
        cap=config.optional_number("attn_logit_softcapping"),
        qkv_bias=any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in shapes),
        output_bias=any(name.endswith(".attn_output.bias") for name in shapes),
        residual_scale=config.optional_number("residual_scale") or 1.0,
    )


def mlp(header: GgufHeader, *, centred: bool = False) -> MlpConfig:
    config = header.config
    return MlpConfig(
        intermediate_size=_same_in_all_layers(config, "feed_forward_length"),
        norm=NormConfig(config.number(epsilon_key(centred)), centred),
        bias="blk.0.ffn_up.bias" in header.shapes,
        residual_scale=config.optional_number("residual_scale") or 1.0,
    )


def experts(header: GgufHeader, size: int | None = None) -> ExpertsConfig:
    """`size` is used if the file has none for experts."""
    config = header.config
    if (gating := config.count("expert_gating_func", _SOFTMAX)) not in (_SOFTMAX, _SIGMOID):
        raise config.unsupported(f"expert_gating_func {gating}")
    if config.count("expert_group_count", 1, least=0) > 1:
        raise config.unsupported("groups of experts")
    return ExpertsConfig(
        count=config.count("expert_count", most=MOST_EXPERTS),
        used=config.count("expert_used_count"),
        intermediate_size=_same_in_all_layers(config, "expert_feed_forward_length", size),
        norm=NormConfig(config.number(epsilon_key(False))),
        sigmoid=gating == _SIGMOID,
        normalized=config.flag("expert_weights_norm", True),
        weight_scale=config.optional_number("expert_weights_scale") or 1.0,
        shared_size=config.count("expert_shared_feed_forward_length", 0, least=0),
        residual_scale=config.optional_number("residual_scale") or 1.0,
    )


def where_routed(header: GgufHeader, experts: ExpertsConfig) -> list[ExpertsConfig | None]:
    """For each layer: the experts, unless it has a dense MLP."""
    first = header.config.count("leading_dense_block_count", 0, least=0)
    return [
        None if number < first or f"blk.{number}.ffn_up.weight" in header.shapes else experts
        for number in range(layer_count(header))
    ]


def rope(header: GgufHeader) -> RopeConfig:
    config, factors = header.config, header.rope_factors
    head_dim = _head_dim(config)
    dimensions = config.count("rope.dimension_count", head_dim, most=head_dim)
    if dimensions % 2:
        raise config.unsupported(f"rope on {dimensions} of a head's {head_dim} dimensions")
    still = sum(value > _STILL for value in factors.get(FACTORS, ()))
    if still:
        factors = {**factors, FACTORS: [*factors[FACTORS][:-still], *[1.0] * still]}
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
    rope = RopeConfig(
        base=read_base(config, "rope.freq_base", USUAL_BASE),
        dimensions=dimensions,
        factor=factor if factor and kind != "none" else 1.0,
        divisors=tuple(factors.get(SHORT_FACTORS if is_long else FACTORS, ())),
        long_divisors=tuple(factors.get(LONG_FACTORS, ())),
        original=config.count(
            "rope.scaling.original_context_length", config.count("context_length")
        ),
        magnitude=config.number("rope.scaling.attn_factor", 1.0),
        still_pairs=still,
    )
    if kind != "yarn":
        return rope
    if config.number("rope.scaling.yarn_ext_factor", 1.0) != 1:
        raise config.unsupported("rope.scaling.yarn_ext_factor")
    yarn = Yarn(
        config.number("rope.scaling.yarn_beta_fast", Yarn.fast),
        config.number("rope.scaling.yarn_beta_slow", Yarn.slow),
        config.flag("rope.scaling.yarn_truncate", Yarn.truncate),
    )
    strength = config.optional_number("rope.scaling.yarn_log_multiplier") or 0.0
    usual = yarn_magnitude(rope.factor) / yarn_magnitude(rope.factor, strength)
    own = config.number("rope.scaling.yarn_attn_factor", usual)
    return replace(rope, yarn=yarn, magnitude=rope.magnitude * own)


def write_window(model: ModelConfig, full_every: int = 0) -> dict[str, Any]:
    """The pattern is written only if it is not the one that `full_every` gives."""
    windows = [block.window for block in model.blocks(AttentionConfig)]
    slides = list(map(bool, windows))
    values: dict[str, Any] = {"attention.sliding_window": max(filter(None, windows), default=0)}
    if any(slides) and slides != all_but_every(full_every, len(slides)):
        values["attention.sliding_window_pattern"] = slides
    return values


def write_sections(model: ModelConfig) -> dict[str, Any]:
    """Of a multimodal rope. If the model's own made no sense, any split will do for text."""
    rope = model.rope
    if rope and rope.axes:
        return {"rope.dimension_sections": [*map(rope.axes.count, range(3)), 0]}
    third = -(-rope.dimensions // 6) if rope else 0
    return {"rope.dimension_sections": [third, third, third, 0]}


def write_rope(rope: RopeConfig) -> dict[str, Any]:
    values: dict[str, Any] = {"dimension_count": rope.dimensions, "freq_base": rope.base}
    if rope.yarn or rope.factor != 1:
        values["scaling.type"] = "yarn" if rope.yarn else "linear"
        values["scaling.factor"] = rope.factor
    elif rope.long_divisors:
        values["scaling.type"] = "longrope"
    if rope.yarn or rope.long_divisors:
        values["scaling.original_context_length"] = rope.original
    implied = yarn_magnitude(rope.factor) if rope.yarn else 1.0
    if rope.magnitude != implied:
        values["scaling.attn_factor"] = rope.magnitude / implied
    return {f"rope.{key}": value for key, value in values.items()}


def _same_in_all_layers(config: Config, key: str, default: int | None = None) -> int:
    """Some converters write a list, with a count for each layer."""
    values = config.get(key)
    if isinstance(values, list) and values:
        if any(value != values[0] for value in values):
            raise config.unsupported(f"a {key} that differs between layers")
        config = config.with_value(key, values[0])
    return config.count(key, default)


def _head_dim(config: Config) -> int:
    usual = config.count("embedding_length") // config.count("attention.head_count")
    if (head_dim := config.count("attention.key_length", usual, most=4096)) % 2:
        raise config.invalid("attention.key_length", f"even, not {head_dim}")
    if config.count("attention.value_length", head_dim) != head_dim:
        raise config.unsupported("keys and values of different lengths")
    return head_dim


def _pattern(config: Config, key: str, usual: int, layers: int) -> list[bool]:
    """The key holds a flag for each layer, or says that every nth layer is the exception."""
    if isinstance(config.get(key), list):
        return config.flags(key, layers)
    return all_but_every(config.count(key, usual, least=0), layers)
