"""The text model of Qwen2-VL and Qwen2.5-VL. For text, their multimodal rope is Qwen2's rope."""

from dataclasses import replace

from forerun._models import gguf_keys
from forerun._models.families import qwen2
from forerun._models.family import Family
from forerun._models.ollama_form import OllamaForm

FAMILY = Family(
    "qwen2_5_vl",
    replace(
        qwen2.FAMILY.hf,
        model_types=("qwen2_5_vl_text", "qwen2_5_vl", "qwen2_vl_text", "qwen2_vl"),
        defaults={
            **qwen2.FAMILY.hf.defaults,
            "num_key_value_heads": 8,
            "max_window_layers": 80,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
        },
    ),
    replace(
        qwen2.FAMILY.gguf,
        architecture="qwen2vl",
        ollama=OllamaForm(architecture="qwen25vl", split_rule="qwen2"),
        write=gguf_keys.write_sections,
    ),
)
