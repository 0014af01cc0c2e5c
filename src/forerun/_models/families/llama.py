"""Llama 2 and 3, SmolLM2, and the text model of SmolVLM."""

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config
from forerun._models.family import Family, GgufForm, HfForm
from forerun._models.model_config import ModelConfig
from forerun._models.ollama_form import OllamaForm, OllamaHeader

_LLAMA3_END = 128009, "<|eot_id|>"


def hf_blocks(config: Config) -> tuple[AttentionConfig, MlpConfig]:
    attention = hf_keys.attention(config, hf_keys.rope(config), bias=config.flag("attention_bias"))
    return attention, hf_keys.mlp(config, bias=config.flag("mlp_bias"))


def _read_hf(config: Config) -> ModelConfig:
    return hf_keys.dense_model(config, *hf_blocks(config))


def _mend_ollamas(header: OllamaHeader) -> None:
    tokens, (id, end) = header.general.get("tokenizer.ggml.tokens"), _LLAMA3_END
    if header.lacks_split_rule and isinstance(tokens, list) and tokens[id : id + 1] == [end]:
        header.general["tokenizer.ggml.pre"] = "llama-bpe"


FAMILY = Family(
    "llama",
    HfForm(model_types=("llama", "idefics3", "smolvlm"), read=_read_hf),
    GgufForm(
        architecture="llama",
        ollama=OllamaForm(mend=_mend_ollamas),
        read=gguf_keys.plain_model,
        features={"untied_head", "head_dim", "rope_factors", "longrope"}
        | {"qkv_bias", "output_bias", "mlp_bias"},
        interleaved=True,
    ),
)
