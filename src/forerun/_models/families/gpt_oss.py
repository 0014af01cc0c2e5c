"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and alternating windows."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.family import GGUF_TENSORS, HF_TENSORS, Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, all_but_every
from forerun._models.ollama_form import OllamaForm, OllamaHeader
from forerun._models.ops import Clamp

_FULL_EVERY = 2
_CLAMP = Clamp(alpha=1.702, limit=7.0)
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}


def _read_hf(config: Config) -> ModelConfig:
    if "rope_scaling" not in config and "rope_parameters" not in config:
        config = config.with_values({**config.values, "rope_scaling": _YARN | {"truncate": False}})
    attention = hf_keys.attention(config, hf_keys.rope(config), bias=config.flag("attention_bias"))
    clamp = Clamp(
        config.number("swiglu_alpha", _CLAMP.alpha), config.number("swiglu_limit", _CLAMP.limit)
    )
    experts = hf_keys.experts(config, config.count("intermediate_size"))
    return hf_keys.dense_model(
        config,
        replace(attention, sinks=True),
        replace(experts, clamp=clamp, bias=True),
        hf_keys.slides(config, lambda layers: all_but_every(_FULL_EVERY, layers)),
        window=hf_keys.window(config),
    )


def _read_gguf(header: GgufHeader) -> ModelConfig:
    attention = replace(gguf_keys.attention(header, gguf_keys.rope(header)), sinks=True)
    experts = replace(gguf_keys.experts(header), clamp=_CLAMP, bias=True)
    header = header.without("expert_count")
    return gguf_keys.dense_model(header, attention, experts, full_every=_FULL_EVERY)


def _mend_ollamas(header: OllamaHeader) -> None:
    if header.columns(".ffn_gate_up_exps.weight"):  # their rows alternate, unlike any other file's
        raise header.refuse("the experts in their first layout")
    header.own.setdefault("rope.scaling.type", "yarn")
    header.own.setdefault("rope.scaling.original_context_length", 4096)
    header.general["tokenizer.ggml.pre"] = "gpt-4o"
    header.rename(".attn_out.", ".attn_output.")
    header.rename(".ffn_norm.", ".post_attention_norm.")


FAMILY = Family(
    "gpt_oss",
    HfForm(
        model_types=("gpt_oss",),
        read=_read_hf,
        defaults={
            "head_dim": 64,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "sliding_window": 128,
            "rms_norm_eps": 1e-5,
            "rope_theta": 150000.0,
            "attention_bias": True,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        accepted=("num_local_experts",),
        tensors=HF_TENSORS | {"router": "layers.{}.mlp.router"},
        alternating_experts=True,
    ),
    GgufForm(
        architecture="gpt-oss",
        ollama=OllamaForm(architecture="gptoss", mend=_mend_ollamas),
        read=_read_gguf,
        # The published config says so, and older files have no key for it.
        defaults={"rope.scaling.yarn_truncate": False},
        tensors=GGUF_TENSORS | {"mlp_norm": "blk.{}.post_attention_norm"},
    ),
)
