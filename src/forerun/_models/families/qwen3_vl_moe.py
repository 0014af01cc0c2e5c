"""The text model of Qwen3-VL with experts."""

from dataclasses import replace

from forerun._models import mrope
from forerun._models.config import Config
from forerun._models.families import qwen3_moe
from forerun._models.families.qwen3_vl import SECTIONS
from forerun._models.family import Family, GgufHeader
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm


def _read_hf(config: Config) -> ModelConfig:
    model = qwen3_moe.read_hf(config.without("norm_topk_prob", "sliding_window"))
    return mrope.with_hf_sections(model, config, SECTIONS)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    return mrope.with_gguf_sections(qwen3_moe.FAMILY.gguf.read(header), header.config, SECTIONS)


FAMILY = Family(
    "qwen3_vl_moe",
    replace(
        qwen3_moe.FAMILY.hf,
        model_types=("qwen3_vl_moe_text", "qwen3_vl_moe"),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 128000,
            "num_key_value_heads": 16,
            "rope_theta": 5e5,
            "moe_intermediate_size": 1408,
            "num_experts": 60,
            "num_experts_per_tok": 4,
        },
    ),
    replace(
        qwen3_moe.FAMILY.gguf,
        architecture="qwen3vlmoe",
        ollama=OllamaForm(split_rule="qwen2"),
        read=_read_gguf,
    ),
)
