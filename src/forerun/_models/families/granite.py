"""Dense Granite: a Llama with multipliers on its embedding, scores, residuals and logits."""

from dataclasses import replace
from typing import Any

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.config import Config
from forerun._models.families import llama
from forerun._models.family import Family, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig


def read_hf(config: Config, has_rope: bool = True) -> ModelConfig:
    attention, mlp = llama.hf_blocks(config)
    attention = attention if has_rope else replace(attention, rope=None)
    scale = config.number("attention_multiplier", attention.scale)
    residual_scale = config.number("residual_multiplier", 1.0)
    model = hf_keys.dense_model(
        config,
        replace(attention, scale=scale, residual_scale=residual_scale),
        replace(mlp, residual_scale=residual_scale),
    )
    return replace(
        model,
        embedding_scale=config.number("embedding_multiplier", 1.0),
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )


def read_gguf(header: GgufHeader) -> ModelConfig:
    has_rope = header.config.flag("rope.scaling.finetuned", True)  # llama.cpp uses the key so
    attention = gguf_keys.attention(header, gguf_keys.rope(header) if has_rope else None)
    return gguf_keys.dense_model(header, attention, gguf_keys.mlp(header))


def _write_gguf(model: ModelConfig) -> dict[str, Any]:
    attention = model.blocks(AttentionConfig)[0]
    return {
        "attention.scale": attention.scale,
        "rope.scaling.finetuned": None if attention.rope else False,
        "embedding_scale": model.embedding_scale,
        "residual_scale": attention.residual_scale,
        "logit_scale": 1 / model.logit_scale,
    }


FAMILY = Family(
    "granite",
    HfForm(model_types=("granite",), read=read_hf, defaults={"attention_multiplier": 1.0}),
    replace(llama.FAMILY.gguf, architecture="granite", read=read_gguf, write=_write_gguf),
)
