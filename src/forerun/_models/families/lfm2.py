"""LFM2 and LFM2.5: short convolutions in most layers, and attention in the others."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.short_conv import PROJECTIONS, ShortConvConfig
from forerun._models.config import Config
from forerun._models.family import GGUF_TENSORS, HF_TENSORS, Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, with_mixers
from forerun._models.ollama_form import OllamaForm, OllamaHeader

FEED_FORWARD = "layers.{}.feed_forward."


def _mlp_size(config: Config) -> int:
    size = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    size = 2 * size // 3
    if "block_ffn_dim_multiplier" not in config:
        return size
    size = int(config.number("block_ffn_dim_multiplier") * size)
    return size + -size % config.count("block_multiple_of")


def read_hf(config: Config, mlp_size: int) -> ModelConfig:
    attention = replace(hf_keys.attention(config, hf_keys.rope(config)), qk_norm=True)
    mlp = hf_keys.mlp(config.without("intermediate_size", "hidden_act"), size=mlp_size)
    model = hf_keys.dense_model(config, attention, mlp)
    layers = range(len(model.layers))
    if "layer_types" in config:
        attends = [kind != "conv" for kind in hf_keys.layer_types(config, "conv", hf_keys.FULL)]
    else:
        listed = config.items("full_attn_idxs", int) if "full_attn_idxs" in config else layers
        attends = [number in listed for number in layers]
    conv = ShortConvConfig(
        taps=config.count("conv_L_cache", most=64), norm=mlp.norm, bias=config.flag("conv_bias")
    )
    model = replace(model, tied_head=config.flag("tie_embedding", model.tied_head))
    return with_mixers(model, [None if flag else conv for flag in attends])


def read_gguf(header: GgufHeader) -> ModelConfig:
    config, key = header.config, "attention.head_count_kv"
    kv_heads = config.counts(key, gguf_keys.layer_count(header), least=0)  # 0 in a convolution
    header = header._replace(config=config.with_value(key, [n for n in kv_heads if n] or 1))
    attention = replace(gguf_keys.attention(header, gguf_keys.rope(header)), qk_norm=True)
    model = gguf_keys.dense_model(header, attention, gguf_keys.mlp(header))
    conv = ShortConvConfig(
        taps=config.count("shortconv.l_cache", most=64),
        norm=attention.norm,
        bias=any(name.endswith("shortconv.conv.bias") for name in header.shapes),
    )
    return with_mixers(model, [None if heads else conv for heads in kv_heads])


DEFAULTS = {
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
}


def _mend_ollamas(header: OllamaHeader) -> None:
    if size := header.columns(".ffn_down.weight"):  # the key has the size before its adjustment
        header.own["feed_forward_length"] = size


FAMILY = Family(
    "lfm2",
    HfForm(
        model_types=("lfm2", "lfm2_vl"),
        read=lambda config: read_hf(config, _mlp_size(config)),
        defaults=DEFAULTS
        | {
            "block_auto_adjust_ff_dim": True,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 256,
        },
        renamed={"rms_norm_eps": "norm_eps"},
        tensors=HF_TENSORS
        | dict.fromkeys(PROJECTIONS, "layers.{}.conv.in_proj")
        | {
            "attention_norm": "layers.{}.operator_norm",
            "query_norm": "layers.{}.self_attn.q_layernorm",
            "key_norm": "layers.{}.self_attn.k_layernorm",
            "output": "layers.{}.self_attn.out_proj",
            "conv": "layers.{}.conv.conv",
            "conv_output": "layers.{}.conv.out_proj",
            "mlp_norm": "layers.{}.ffn_norm",
            "gate": FEED_FORWARD + "w1",
            "up": FEED_FORWARD + "w3",
            "down": FEED_FORWARD + "w2",
            "final_norm": "embedding_norm",
        },
    ),
    GgufForm(
        architecture="lfm2",
        ollama=OllamaForm(split_rule="lfm2", mend=_mend_ollamas),
        read=read_gguf,
        tensors=GGUF_TENSORS
        | dict.fromkeys(PROJECTIONS, "blk.{}.shortconv.in_proj")
        | {"conv": "blk.{}.shortconv.conv", "conv_output": "blk.{}.shortconv.out_proj"},
        other_tensors=({"final_norm": "token_embd_norm"},),
    ),
)
