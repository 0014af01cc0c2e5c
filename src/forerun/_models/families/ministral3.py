"""Ministral 3: a Mistral whose queries grow past its original length.

Mistral Small 3 has the same wrapper and GGUF architecture, around a plain Mistral.
"""

from dataclasses import replace
from typing import Any

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.config import Config
from forerun._models.families import llama
from forerun._models.family import Family, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm
from forerun._models.ops import Temperature

_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _temperature(config: Config, scale_key: str, length_key: str) -> Temperature | None:
    scale = config.optional_number(scale_key)
    return Temperature(scale, config.count(length_key)) if scale else None


def _read_hf(config: Config) -> ModelConfig:
    section = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    temperature = _temperature(section, "llama_4_scaling_beta", "original_max_position_embeddings")
    attention = replace(hf_keys.attention(config, hf_keys.rope(config)), temperature=temperature)
    window = hf_keys.window(config)
    return hf_keys.dense_model(config, attention, hf_keys.mlp(config), window=window)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    keys = "attention.temperature_scale", "rope.scaling.original_context_length"
    attention = gguf_keys.attention(header, gguf_keys.rope(header))
    attention = replace(attention, temperature=_temperature(header.config, *keys))
    return gguf_keys.dense_model(header, attention, gguf_keys.mlp(header))


def _write_gguf(model: ModelConfig) -> dict[str, Any]:
    temperature = model.blocks(AttentionConfig)[0].temperature
    return {"attention.temperature_scale": temperature.scale if temperature else None}


FAMILY = Family(
    "ministral3",
    HfForm(
        model_types=("ministral3", "mistral3"),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 262144,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "rms_norm_eps": 1e-5,
            "rope_parameters": _ROPE,
        },
    ),
    replace(
        llama.FAMILY.gguf,
        architecture="mistral3",
        ollama=OllamaForm(split_rule="tekken"),
        read=_read_gguf,
        write=_write_gguf,
        features={"untied_head", "head_dim"},
    ),
)
