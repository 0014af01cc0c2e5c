"""The text model of Qwen3-VL. For text, its multimodal rope is Qwen3's rope."""

from dataclasses import replace

from forerun._models import gguf_keys
from forerun._models.families import qwen3
from forerun._models.family import Family
from forerun._models.ollama_form import OllamaForm

FAMILY = Family(
    "qwen3_vl",
    replace(
        qwen3.FAMILY.hf,
        model_types=("qwen3_vl_text", "qwen3_vl"),
        defaults={**qwen3.FAMILY.hf.defaults, "max_position_embeddings": 128000, "rope_theta": 5e5},
    ),
    replace(
        qwen3.FAMILY.gguf,
        architecture="qwen3vl",
        ollama=OllamaForm(split_rule="qwen2"),
        write=gguf_keys.write_sections,
    ),
)
