"""Phi-3, Phi-3.5 and Phi-4-mini: fused tensors, and a rope that may turn only part of a head."""

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.family import (
    GGUF_FUSED_QKV,
    GGUF_TENSORS,
    HF_TENSORS,
    QKV,
    Family,
    GgufForm,
    HfForm,
)
from forerun._models.model_config import ModelConfig


def _read_hf(config: Config) -> ModelConfig:
    attention, mlp = (
        hf_keys.attention(config, hf_keys.rope(config, partial=True)),
        hf_keys.mlp(config),
    )
    return hf_keys.dense_model(config, attention, mlp, window=hf_keys.window(config))


FAMILY = Family(
    "phi3",
    HfForm(
        model_types=("phi3",),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        tensors=HF_TENSORS
        | dict.fromkeys(QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
    ),
    GgufForm(
        architecture="phi3",
        read=gguf_keys.plain_model,
        write=gguf_keys.write_window,
        features={"untied_head", "longrope"},
        tensors=GGUF_TENSORS | GGUF_FUSED_QKV | {"gate": GGUF_TENSORS["up"]},
        marker_strips_space=lambda marker: marker not in ("<unk>", "<s>", "<|endoftext|>"),
    ),
)
