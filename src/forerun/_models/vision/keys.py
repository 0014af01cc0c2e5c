"""Reads the keys and tensor names that several families' towers share."""

import math
from collections.abc import Mapping

from forerun._models import hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import NormConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config
from forerun._models.ops import Activation
from forerun._models.vision.source import VisionSource
from forerun._models.vision.tower import TowerConfig

MMPROJ_TENSORS = {
    "patch": "v.patch_embd",
    "positions": "v.position_embd",
    "attention_norm": "v.blk.{}.ln1",
    "query": "v.blk.{}.attn_q",
    "key": "v.blk.{}.attn_k",
    "value": "v.blk.{}.attn_v",
    "query_norm": "v.blk.{}.attn_q_norm",
    "key_norm": "v.blk.{}.attn_k_norm",
    "output": "v.blk.{}.attn_out",
    "attention_post_norm": "v.blk.{}.attn_post_norm",
    "mlp_norm": "v.blk.{}.ln2",
    "gate": "v.blk.{}.ffn_gate",
    "up": "v.blk.{}.ffn_up",
    "down": "v.blk.{}.ffn_down",
    "mlp_post_norm": "v.blk.{}.ffn_post_norm",
    "final_norm": "v.post_ln",
}


def under(prefix: str, names: Mapping[str, str]) -> dict[str, str]:
    return {role: prefix + name for role, name in names.items()}


def vision_config(source: VisionSource, defaults: Mapping[str, object]) -> Config:
    """That section of config.json, with the family's values for absent keys."""
    config = source.config.section("vision_config")
    return config.with_values({**defaults, **config.values})


def hf_activation(config: Config, key: str = "hidden_act") -> Activation:
    name = config.text(key, "gelu_pytorch_tanh")
    return "gelu" if name == "gelu" else hf_keys.hidden_act(config.with_value("hidden_act", name))


def hf_tower(config: Config) -> TowerConfig:
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return _plain_tower(config, sizes, "layer_norm_eps", hf_activation(config))


def mmproj_tower(config: Config) -> TowerConfig:
    general = Config(config.path, config.values, "clip.")
    if not general.flag("use_gelu") and not general.flag("use_silu"):
        raise config.unsupported("the activation quick_gelu")
    sizes = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    activation: Activation = "gelu_tanh" if general.flag("use_gelu") else "silu"
    return _plain_tower(config, sizes, "attention.layer_norm_epsilon", activation)


def _plain_tower(
    config: Config, sizes: tuple[str, str, str, str], epsilon: str, activation: Activation
) -> TowerConfig:
    """With LayerNorm, biases everywhere and no gate."""
    hidden_size, intermediate_size, layers, heads = map(config.count, sizes)
    head_dim, norm = hidden_size // heads, NormConfig(config.number(epsilon, 1e-6), centred=True)
    if hidden_size % (2 * heads) or head_dim > 4096:
        raise config.invalid(sizes[3], f"a number that splits {hidden_size} into even heads")
    return TowerConfig(
        hidden_size=hidden_size,
        layers=layers,
        attention=AttentionConfig(
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=head_dim,
            scale=1 / math.sqrt(head_dim),
            norm=norm,
            rope=None,
            qkv_bias=True,
            output_bias=True,
        ),
        mlp=MlpConfig(
            intermediate_size=intermediate_size,
            norm=norm,
            activation=activation,
            gated=False,
            bias=True,
        ),
    )


def axial_base(config: Config, default: float) -> float:
    parameters = config.section("rope_parameters")
    if (kind := parameters.text("rope_type", "axial")) not in ("axial", "default"):
        raise config.unsupported(f"a picture encoder with the rope_type {kind!r}")
    return parameters.number("rope_theta", default)
