"""Gemma 2: norms after each block too, soft caps, and a window in every other layer."""

import math
from dataclasses import replace
from typing import Any

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config
from forerun._models.family import HF_TENSORS, Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, all_but_every
from forerun._models.ollama_form import OllamaForm, OllamaHeader
from forerun._models.rope import RopeConfig

_FULL_EVERY = 2
# A multimodal config leaves out whatever has its usual value, sizes included.
DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
# For ollama's files, which have none. There is no system role: such a message opens the first turn.
_TEMPLATE = (
    "{{ bos_token }}"
    "{% set opening = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for message in messages[1 if opening else 0:] %}"
    "{% if message.role != ('user' if loop.index is odd else 'assistant') %}"
    "{{ raise_exception('the user and the assistant have to take turns') }}"
    "{% endif %}"
    "{{ '<start_of_turn>' + ('user' if loop.index is odd else 'model') + '\\n' }}"
    "{{ (opening if loop.first else '') + message.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)


def hf_blocks(config: Config, rope: RopeConfig) -> tuple[AttentionConfig, MlpConfig]:
    attention = hf_keys.attention(config, rope, bias=config.flag("attention_bias"))
    attention = replace(
        attention,
        scale=1 / math.sqrt(config.number("query_pre_attn_scalar", attention.head_dim)),
        cap=config.optional_number("attn_logit_softcapping"),
        post_norm=True,
    )
    return attention, replace(hf_keys.mlp(config, activation="gelu_new"), post_norm=True)


def gguf_blocks(header: GgufHeader, layers_of_27b: int) -> tuple[AttentionConfig, MlpConfig]:
    attention, config = gguf_keys.attention(header, gguf_keys.rope(header)), header.config
    # No key gives the attention's scale, and the 27B's differs. llama.cpp knows it by its depth.
    is_27b = gguf_keys.layer_count(header) == layers_of_27b
    if is_27b and not config.optional_number("attention.scale"):
        scale = 1 / math.sqrt(config.count("embedding_length") / attention.num_heads)
        attention = replace(attention, scale=scale)
    mlp = replace(gguf_keys.mlp(header), activation="gelu_tanh", post_norm=True)
    return replace(attention, post_norm=True), mlp


def finished(model: ModelConfig, config: Config) -> ModelConfig:
    """Both kinds of file have the same key for the cap."""
    cap = config.optional_number("final_logit_softcapping")
    return replace(model, embedding_scale=math.sqrt(model.hidden_size), logit_cap=cap)


def _read_hf(config: Config) -> ModelConfig:
    attention, mlp = hf_blocks(config, hf_keys.rope(config))
    slides = hf_keys.slides(config, lambda layers: all_but_every(_FULL_EVERY, layers))
    model = hf_keys.dense_model(config, attention, mlp, slides, window=hf_keys.window(config))
    return finished(model, config)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    attention, mlp = gguf_blocks(header, layers_of_27b=46)
    model = gguf_keys.dense_model(header, attention, mlp, full_every=_FULL_EVERY)
    return finished(model, header.config)


def _write_gguf(model: ModelConfig) -> dict[str, Any]:
    return gguf_keys.write_window(model, _FULL_EVERY) | {
        "attn_logit_softcapping": model.blocks(AttentionConfig)[0].cap,
        "final_logit_softcapping": model.logit_cap,
    }


_CAPS = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}


def mend_ollamas(header: OllamaHeader) -> None:
    header.general.setdefault("tokenizer.ggml.add_space_prefix", False)
    header.general.setdefault("tokenizer.chat_template", _TEMPLATE)


FAMILY = Family(
    "gemma2",
    HfForm(
        model_types=("gemma2",),
        read=_read_hf,
        defaults=DEFAULTS | _CAPS,
        renamed={"hidden_act": "hidden_activation"},
        tensors=HF_TENSORS
        | {
            "attention_post_norm": "layers.{}.post_attention_layernorm",
            "mlp_norm": "layers.{}.pre_feedforward_layernorm",
            "mlp_post_norm": "layers.{}.post_feedforward_layernorm",
        },
        norm_addend=1.0,
    ),
    GgufForm(
        architecture="gemma2",
        ollama=OllamaForm(mend=mend_ollamas),
        read=_read_gguf,
        write=_write_gguf,
        features={"head_dim"},
        defaults={"attention.sliding_window": 4096, **_CAPS},
    ),
)
