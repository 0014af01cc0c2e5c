"""Qwen3.5, 3.6 and 3.8: the gated delta rule in three layers of four, and gated attention."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys, mrope
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig
from forerun._models.blocks.delta_rule import DeltaRuleConfig
from forerun._models.config import Config
from forerun._models.family import GGUF_TENSORS, HF_TENSORS, Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, all_but_every, with_mixers
from forerun._models.ollama_form import OllamaForm, OllamaHeader

_LINEAR = "linear_attention"
_FULL_EVERY = 4
_SECTIONS = [11, 11, 10]
_HF = "layers.{}.linear_attn."


def hf_mixers(config: Config) -> tuple[AttentionConfig, DeltaRuleConfig]:
    rope = hf_keys.rope(config, partial=True)
    attention = hf_keys.attention(config, rope, bias=config.flag("attention_bias"))
    return replace(attention, qk_norm=True, gated=True), DeltaRuleConfig(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=config.count("linear_num_value_heads"),
        key_dim=config.count("linear_key_head_dim", most=4096),
        value_dim=config.count("linear_value_head_dim", most=4096),
        taps=config.count("linear_conv_kernel_dim", most=64),
        norm=attention.norm,
        activation=hf_keys.hidden_act(config),
    )


def hf_recurrent(config: Config, *others: str) -> list[bool]:
    """Whether each layer has the delta rule. `others` are further names of attention."""
    if "layer_types" in config:
        return [t == _LINEAR for t in hf_keys.layer_types(config, _LINEAR, hf_keys.FULL, *others)]
    nth = config.count("full_attention_interval", _FULL_EVERY)
    return all_but_every(nth, hf_keys.layer_count(config))


def read_hf(config: Config, feed_forward: BlockConfig) -> ModelConfig:
    attention, delta_rule = hf_mixers(config)
    model = hf_keys.dense_model(config, attention, feed_forward)
    model = mrope.with_hf_sections(model, config, _SECTIONS)
    return with_mixers(model, [delta_rule if flag else None for flag in hf_recurrent(config)])


def gguf_mixers(header: GgufHeader) -> tuple[AttentionConfig, DeltaRuleConfig]:
    config, attention = header.config, gguf_keys.attention(header, gguf_keys.rope(header))
    heads = config.count("ssm.time_step_rank")
    return replace(attention, qk_norm=True, gated=True), DeltaRuleConfig(
        key_heads=config.count("ssm.group_count"),
        value_heads=heads,
        key_dim=config.count("ssm.state_size", most=4096),
        value_dim=config.count("ssm.inner_size", least=heads) // heads,
        taps=config.count("ssm.conv_kernel", most=64),
        norm=attention.norm,
        converted=True,
    )


def gguf_recurrent(header: GgufHeader) -> list[bool]:
    config, layers = header.config, gguf_keys.layer_count(header)
    if "attention.recurrent_layers" in config:
        return config.flags("attention.recurrent_layers", config.count("block_count"))[:layers]
    return all_but_every(config.count("full_attention_interval", _FULL_EVERY), layers)


def read_gguf(header: GgufHeader, feed_forward: BlockConfig) -> ModelConfig:
    attention, delta_rule = gguf_mixers(header)
    model = gguf_keys.dense_model(header, attention, feed_forward)
    model = mrope.with_gguf_sections(model, header.config, _SECTIONS)
    return with_mixers(model, [delta_rule if flag else None for flag in gguf_recurrent(header)])


def _mend_ollamas(header: OllamaHeader) -> None:
    own = header.own
    has_groups = own.get("ssm.group_count") != own.get("ssm.time_step_rank")
    if has_groups and not own.get("ssm.v_head_reordered", True):
        raise header.refuse("the delta rule's heads in their first order")
    heads = own.get("attention.head_count_kv")
    if isinstance(heads, list) and any(heads):  # 0 in a layer with the delta rule
        own["attention.head_count_kv"] = [count for count in heads if count]
        own.setdefault("attention.recurrent_layers", [not count for count in heads])
    header.rename(".ssm_dt$", ".ssm_dt.bias")


FAMILY = Family(
    "qwen3_5",
    HfForm(
        model_types=("qwen3_5_text", "qwen3_5"),
        read=lambda config: read_hf(config, hf_keys.mlp(config)),
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "partial_rotary_factor": 0.25,
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
        },
        tensors=HF_TENSORS
        | {
            "delta_qkv": _HF + "in_proj_qkv",
            "delta_gate": _HF + "in_proj_z",
            "beta": _HF + "in_proj_b",
            "alpha": _HF + "in_proj_a",
            "conv": _HF + "conv1d",
            "rates": _HF + "A_log",
            "time_step": _HF + "dt",
            "delta_norm": _HF + "norm",
            "delta_output": _HF + "out_proj",
        },
        norm_addend=1.0,
        plain_norms=("delta_norm",),
    ),
    GgufForm(
        architecture="qwen35",
        ollama=OllamaForm(split_rule="qwen35", mend=_mend_ollamas),
        read=lambda header: read_gguf(header, gguf_keys.mlp(header)),
        tensors=GGUF_TENSORS
        | {
            "mlp_norm": "blk.{}.post_attention_norm",
            "delta_qkv": "blk.{}.attn_qkv",
            "delta_gate": "blk.{}.attn_gate",
            "beta": "blk.{}.ssm_beta",
            "alpha": "blk.{}.ssm_alpha",
            "conv": "blk.{}.ssm_conv1d",
            "rates": "blk.{}.ssm_a",
            "time_step": "blk.{}.ssm_dt",
            "delta_norm": "blk.{}.ssm_norm",
            "delta_output": "blk.{}.ssm_out",
        },
        other_tensors=(
            dict.fromkeys(("delta_qkv", "delta_gate"), "blk.{}.attn_qkv_gate")
            | dict.fromkeys(("beta", "alpha"), "blk.{}.ssm_beta_alpha"),
        ),
    ),
    has_mtp=True,
)
