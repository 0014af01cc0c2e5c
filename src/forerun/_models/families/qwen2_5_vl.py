"""The text model of Qwen2-VL and Qwen2.5-VL. For text, their multimodal rope is Qwen2's rope."""

from dataclasses import replace

from forerun._models import gguf_keys, mrope
from forerun._models.config import Config
from forerun._models.families import qwen2
from forerun._models.family import Family, GgufHeader
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm

_SECTIONS = [16, 24, 24]  # kept for an export, which llama.cpp may give pictures


def _read_hf(config: Config) -> ModelConfig:
    model = qwen2.FAMILY.hf.read(config)
    return mrope.with_hf_sections(model, config, _SECTIONS, interleaved=False)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    model = qwen2.FAMILY.gguf.read(header)
    return mrope.with_gguf_sections(model, header.config, _SECTIONS, interleaved=False)


FAMILY = Family(
    "qwen2_5_vl",
    replace(
        qwen2.FAMILY.hf,
        model_types=("qwen2_5_vl_text", "qwen2_5_vl", "qwen2_vl_text", "qwen2_vl"),
        read=_read_hf,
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
        read=_read_gguf,
        write=gguf_keys.write_sections,
    ),
)
