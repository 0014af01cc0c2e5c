"""GPT-2: LayerNorm, learned positions, biases everywhere and an MLP without a gate."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.family import (
    GGUF_FUSED_QKV,
    GGUF_TENSORS,
    QKV,
    Family,
    GgufForm,
    GgufHeader,
    HfForm,
)
from forerun._models.model_config import ModelConfig


def _read_hf(config: Config) -> ModelConfig:
    norm = replace(hf_keys.norm(config), centred=True)
    attention = hf_keys.attention(config, None, bias=True)
    scale = attention.scale if config.flag("scale_attn_weights", True) else 1.0
    size = 4 * config.count("hidden_size")
    mlp = hf_keys.mlp(config, bias=True, activation="gelu_new", size=size)
    model = hf_keys.dense_model(
        config, replace(attention, norm=norm, scale=scale), replace(mlp, norm=norm, gated=False)
    )
    return replace(model, learned_positions=True)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    attention = gguf_keys.attention(header, None, centred=True)
    mlp = replace(gguf_keys.mlp(header, centred=True), activation="gelu_tanh", gated=False)
    return replace(gguf_keys.dense_model(header, attention, mlp), learned_positions=True)


FAMILY = Family(
    "gpt2",
    HfForm(
        model_types=("gpt2",),
        read=_read_hf,
        defaults={
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
        },
        renamed={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "num_key_value_heads": "n_head",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        refused=("scale_attn_by_inverse_layer_idx", "add_cross_attention"),
        tensors={
            "embedding": "wte",
            "positions": "wpe",
            "attention_norm": "h.{}.ln_1",
            **dict.fromkeys(QKV, "h.{}.attn.c_attn"),
            "output": "h.{}.attn.c_proj",
            "mlp_norm": "h.{}.ln_2",
            "up": "h.{}.mlp.c_fc",
            "down": "h.{}.mlp.c_proj",
            "final_norm": "ln_f",
        },
        transposed=True,
    ),
    GgufForm(
        architecture="gpt2",
        read=_read_gguf,
        features={"untied_head", "qkv_bias", "output_bias", "mlp_bias"},
        tensors=GGUF_TENSORS | GGUF_FUSED_QKV,
    ),
)
