"""The text model of Qwen3-VL: a Qwen3 with a multimodal rope."""

from dataclasses import replace

from forerun._models import gguf_keys, mrope
from forerun._models.config import Config
from forerun._models.families import qwen3
from forerun._models.family import Family, GgufHeader
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm

SECTIONS = [24, 20, 20]


def _read_hf(config: Config) -> ModelConfig:
    return mrope.with_hf_sections(qwen3.read_hf(config), config, SECTIONS)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    return mrope.with_gguf_sections(qwen3.read_gguf(header), header.config, SECTIONS)


FAMILY = Family(
    "qwen3_vl",
    replace(
        qwen3.FAMILY.hf,
        model_types=("qwen3_vl_text", "qwen3_vl"),
        read=_read_hf,
        defaults={**qwen3.FAMILY.hf.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5},
    ),
    replace(
        qwen3.FAMILY.gguf,
        architecture="qwen3vl",
        ollama=OllamaForm(split_rule="qwen2"),
        read=_read_gguf,
        write=gguf_keys.write_sections,
    ),
)
