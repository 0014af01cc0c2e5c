"""Reads the keys of config.json that many families share, as transformers 4 or 5 writes them."""

import math
from collections.abc import Callable

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig, NormConfig
from forerun._models.blocks.experts import MOST_EXPERTS, ExpertsConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config
from forerun._models.model_config import ModelConfig, dense_layers
from forerun._models.ops import Activation
from forerun._models.rope import RopeConfig, rope_from_parameters

SLIDING, FULL = "sliding_attention", "full_attention"

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
}


def dense_model(
    config: Config,
    attention: AttentionConfig,
    mlp: BlockConfig,
    slides: list[bool] | None = None,
    *,
    window: int | None = None,
    local_rope: RopeConfig | None = None,
    rotates: list[bool] | None = None,
) -> ModelConfig:
    """Attention and an MLP in each layer; see `dense_layers`. By default, all layers slide."""
    slides = slides or [True] * layer_count(config)
    return ModelConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=_max_positions(config),
        layers=dense_layers(
            attention, mlp, slides, window=window, local_rope=local_rope, rotates=rotates
        ),
        final_norm=attention.norm,
        rope=attention.rope,
        tied_head=config.flag("tie_word_embeddings"),
    )


def layer_count(config: Config) -> int:
    return config.count("num_hidden_layers", most=4096)


def norm(config: Config) -> NormConfig:
    return NormConfig(config.number("rms_norm_eps", 1e-6))


def attention(config: Config, rope: RopeConfig | None, *, bias: bool = False) -> AttentionConfig:
    heads = config.count("num_attention_heads")
    return AttentionConfig(
        num_heads=heads,
        num_kv_heads=config.count("num_key_value_heads", heads),
        head_dim=_head_dim(config),
        scale=1 / math.sqrt(_head_dim(config)),
        norm=norm(config),
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
    )


def hidden_act(config: Config, usual: str = "silu") -> Activation:
    if (name := config.text("hidden_act", usual)) not in _ACTIVATIONS:
        raise config.unsupported(f"the activation {name!r}")
    return _ACTIVATIONS[name]


def mlp(
    config: Config, *, bias: bool = False, activation: str = "silu", size: int | None = None
) -> MlpConfig:
    """`activation` and `size` are used if the config has none."""
    kind, size = hidden_act(config, activation), config.count("intermediate_size", size)
    return MlpConfig(intermediate_size=size, norm=norm(config), activation=kind, bias=bias)


def experts(config: Config, size: int) -> ExpertsConfig:
    key = "num_local_experts" if "num_local_experts" in config else "num_experts"
    return ExpertsConfig(
        count=config.count(key, most=MOST_EXPERTS),
        used=config.count("num_experts_per_tok"),
        intermediate_size=size,
        norm=norm(config),
        activation=hidden_act(config),
        normalized=config.flag("norm_topk_prob", True),
    )


def stacked_experts(place: str) -> dict[str, str]:
    """The names under which transformers 5 holds all the experts of a layer."""
    first = dict.fromkeys(("expert_gate", "expert_up"), f"{place}.gate_up_proj")
    return first | {"expert_down": f"{place}.down_proj"}


def window(config: Config, *, optional: bool = False) -> int | None:
    """`optional` is for the families that have the switch `use_sliding_window`."""
    used = not optional or config.flag("use_sliding_window", True)
    given = used and "sliding_window" in config
    return config.count("sliding_window", most=1 << 32) if given else None


def slides(config: Config, otherwise: Callable[[int], list[bool]]) -> list[bool]:
    """Whether each layer slides. Without `layer_types`, `otherwise` gets the number of layers."""
    if "layer_types" not in config:
        return otherwise(layer_count(config))
    return [kind == SLIDING for kind in layer_types(config, SLIDING, FULL)]


def layer_types(config: Config, *known: str) -> list[str]:
    kinds = config.items("layer_types", str, layer_count(config))
    if others := set(kinds) - set(known):
        raise config.unsupported(f"layers of type {min(others)!r}")
    return kinds


def rope(config: Config, *, partial: bool = False) -> RopeConfig:
    """The rope of a model that has only one. With `partial`, it may turn only part of a head."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if FULL in new or SLIDING in new:
        raise config.unsupported("rope_parameters for each layer type, in a family with one rope")
    parameters = old if old.values else new
    if (key := "original_max_position_embeddings") in config:
        parameters = parameters.with_values({**parameters.values, key: config.count(key)})
    base = config.number("rope_theta") if "rope_theta" in config else None
    return read_rope(config, parameters, base, partial=partial)


def read_rope(
    config: Config, parameters: Config, base: float | None, *, partial: bool = False
) -> RopeConfig:
    """`parameters` is a section of the config. `base` is used if that section has none."""
    # transformers 4 keeps these two outside the section.
    values = {"rope_theta": base, "partial_rotary_factor": config.get("partial_rotary_factor")}
    values |= {key: value for key, value in parameters.values.items() if value is not None}
    if "short_factor" in values and values.get("rope_type", values.get("type")) == "yarn":
        values["rope_type"] = "longrope"  # some early configs give it the wrong name
    parameters = parameters.with_values(values)
    share, head_dim = parameters.number("partial_rotary_factor", 1.0), _head_dim(config)
    if values.get("rope_type") == "proportional":  # whole heads, of which the slow pairs are still
        share = 1
    if share != 1 and not partial:
        kind = parameters.text("rope_type", parameters.text("type", "default"))
        raise config.unsupported(
            f"a partial_rotary_factor with the rope_type {kind!r}, in this family"
        )
    dimensions = int(head_dim * share)
    if dimensions % 2 or not 0 < dimensions <= head_dim:
        raise parameters.invalid("partial_rotary_factor", "an even share of a head")
    return rope_from_parameters(parameters, dimensions, _max_positions(config))


def _max_positions(config: Config) -> int:
    return config.count("max_position_embeddings", 2048)


def _head_dim(config: Config) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads")
    if (head_dim := config.count("head_dim", usual, most=4096)) % 2:
        raise config.invalid("head_dim", f"even, not {head_dim}")
    return head_dim
