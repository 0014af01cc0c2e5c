"""Qwen2 and Qwen2.5: biases on Q, K and V, and an optional window in the later layers."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.config import Config
from forerun._models.family import Family, GgufForm, HfForm
from forerun._models.model_config import ModelConfig


def read_with(config: Config, attention: AttentionConfig) -> ModelConfig:
    def slides(layers: int) -> list[bool]:
        first = config.count("max_window_layers", 0, least=0)
        return [layer >= first for layer in range(layers)]

    return hf_keys.dense_model(
        config,
        attention,
        hf_keys.mlp(config),
        hf_keys.slides(config, slides),
        window=hf_keys.window(config, optional=True),
    )


def _read_hf(config: Config) -> ModelConfig:
    attention = hf_keys.attention(config, hf_keys.rope(config))
    return read_with(config, replace(attention, qkv_bias=True))


FAMILY = Family(
    "qwen2",
    HfForm(
        model_types=("qwen2",),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 32,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "max_window_layers": 28,
        },
    ),
    GgufForm(
        architecture="qwen2", read=gguf_keys.plain_model, features={"untied_head", "qkv_bias"}
    ),
)
