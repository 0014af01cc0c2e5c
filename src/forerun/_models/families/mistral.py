"""Mistral and Ministral: a Llama with a sliding window. In GGUF they are Llamas."""

from forerun._models import hf_keys
from forerun._models.config import Config
from forerun._models.families import llama
from forerun._models.family import Family, HfForm
from forerun._models.model_config import ModelConfig


def _read_hf(config: Config) -> ModelConfig:
    return hf_keys.dense_model(
        config,
        hf_keys.attention(config, hf_keys.rope(config)),
        hf_keys.mlp(config),
        hf_keys.slides(config, lambda layers: [True] * layers),
        window=hf_keys.window(config),
    )


FAMILY = Family(
    "mistral",
    HfForm(
        model_types=("mistral", "ministral"),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
        },
    ),
    llama.FAMILY.gguf,
)
