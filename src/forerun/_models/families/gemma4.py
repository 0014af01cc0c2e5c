"""Gemma 4's text model. Its full layers have larger heads than those that slide.

E2B and E4B have an embedding for each layer, and their later layers borrow keys and values. The
larger sizes use their keys as values in full layers. 26B-A4B has experts beside each MLP.
"""

from collections.abc import Sequence
from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.blocks.mlp_and_experts import MlpAndExpertsConfig
from forerun._models.blocks.per_layer import (
    LayerScaleConfig,
    PerLayerEmbeddingConfig,
    PerLayerInputConfig,
)
from forerun._models.config import Config
from forerun._models.families import gemma2
from forerun._models.family import GGUF_TENSORS, Family, GgufForm, GgufHeader, HfForm
from forerun._models.hf_keys import FULL, SLIDING
from forerun._models.model_config import ModelConfig, all_but_every
from forerun._models.ollama_form import OllamaForm, OllamaHeader
from forerun._models.rope import USUAL_BASE, RopeConfig, read_base

# What the files of its draft heads call themselves.
ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
ASSISTANT_ARCHITECTURE = "gemma4-assistant"

_FULL_EVERY = 6
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _assemble(
    config: Config,
    model: ModelConfig,
    attentions: Sequence[AttentionConfig],
    mlps: Sequence[MlpConfig],
    experts: ExpertsConfig | None,
    borrowers_key: str,
    per_layer_size: int,
) -> ModelConfig:
    count, norm = len(attentions), mlps[0].norm
    owners = count - config.count(borrowers_key, 0, least=0, most=count - 1)
    # A layer borrows from the last one of its kind that has its own.
    lenders = {attention.window: number for number, attention in enumerate(attentions[:owners])}
    layers: list[tuple[BlockConfig, ...]] = []
    for number, (attention, mlp) in enumerate(zip(attentions, mlps, strict=True)):
        attention = replace(attention, scale=1.0, qk_norm=True, value_norm=True, post_norm=True)
        if not attention.window:  # only the layers that slide see the rest of a picture
            attention = replace(attention, ahead=0)
        if number >= owners:
            lender = lenders.get(attention.window)
            if lender is None or attentions[lender].head_dim != attention.head_dim:
                raise config.invalid(borrowers_key, "small enough to leave a layer of each kind")
            attention = replace(attention, lender=lender)
        mlp = replace(mlp, post_norm=True)
        blocks: list[BlockConfig] = [attention, mlp]
        if experts:
            own = replace(experts, activation=mlp.activation, expert_scales=True)
            blocks[1] = MlpAndExpertsConfig(mlp, own)
        if per_layer_size:
            size, activation = per_layer_size, mlp.activation
            blocks.append(PerLayerInputConfig(size=size, norm=norm, activation=activation))
        layers.append((*blocks, LayerScaleConfig()))
    if per_layer_size:
        embedding = PerLayerEmbeddingConfig(
            vocab_size=model.vocab_size, layers=count, size=per_layer_size, norm=norm
        )
        layers[0] = (embedding, *layers[0])
    return gemma2.finished(replace(model, layers=tuple(layers)), config)


def _of_layer(config: Config, number: int, slides: bool) -> Config:
    """The config with this layer's own sizes."""
    if "per_layer_config" in config:
        section = config.section("per_layer_config")
        key = next((k for k in section.values if k.isdecimal() and int(k) == number), "")
        own = dict(section.section(key).values)
        if others := own.keys() - {"head_dim", "num_key_value_heads"}:
            raise config.unsupported(f"{min(others)} in per_layer_config")
    elif slides:
        own = {}
    else:
        own = {"head_dim": config.count("global_head_dim", 512)}
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return config.with_values({**config.values, **own})


def _read_hf(config: Config) -> ModelConfig:
    if config.get("use_bidirectional_attention") not in (None, "vision"):
        raise config.unsupported("attention in both directions (use_bidirectional_attention)")
    slides = hf_keys.slides(config, lambda layers: all_but_every(_FULL_EVERY, layers))
    slides[-1] = False
    attentions = []
    for number, slide in enumerate(slides):
        own = _of_layer(config, number, slide)
        parameters = own.section("rope_parameters").section(SLIDING if slide else FULL)
        rope = hf_keys.read_rope(own, parameters, None)
        attention = hf_keys.attention(own, rope, bias=config.flag("attention_bias"))
        if slide:
            attentions.append(replace(attention, window=config.count("sliding_window")))
        else:
            attentions.append(replace(attention, keys_as_values=config.flag("attention_k_eq_v")))

    mlp = wide = hf_keys.mlp(config, activation="gelu_new")
    if config.flag("use_double_wide_mlp"):
        wide = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
    owners = len(slides) - config.count("num_kv_shared_layers", 0, least=0)
    mlps = [mlp if number < owners else wide for number in range(len(slides))]
    experts = None
    if config.flag("enable_moe_block"):
        size = config.count("moe_intermediate_size", config.get("expert_intermediate_size"))
        experts = hf_keys.experts(config, size)
    model = hf_keys.dense_model(config, attentions[-1], mlp)
    size = config.count("hidden_size_per_layer_input", 0, least=0)
    return _assemble(config, model, attentions, mlps, experts, "num_kv_shared_layers", size)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    config, count = header.config, gguf_keys.layer_count(header)
    heads = config.counts("attention.head_count_kv", count)
    sizes = config.counts("feed_forward_length", count)
    plain = config.with_value("attention.head_count_kv", heads[-1])
    plain_header = header._replace(config=plain.with_value("feed_forward_length", sizes[0]))
    full = gguf_keys.attention(plain_header, gguf_keys.rope(plain_header))
    if (head_dim := config.count("attention.key_length_swa", most=4096)) % 2:
        raise config.invalid("attention.key_length_swa", "even")
    dimensions = config.count("rope.dimension_count_swa", head_dim, most=head_dim)
    sliding = replace(
        full,
        head_dim=head_dim,
        rope=RopeConfig(read_base(config, "rope.freq_base_swa", USUAL_BASE), dimensions // 2 * 2),
        window=config.count("attention.sliding_window"),
    )
    attentions = [
        replace(
            sliding if slide else full,
            num_kv_heads=heads[number],
            keys_as_values=f"blk.{number}.attn_k.weight" in header.shapes
            and f"blk.{number}.attn_v.weight" not in header.shapes,
        )
        for number, slide in enumerate(config.flags("attention.sliding_window_pattern", count))
    ]
    mlp = replace(gguf_keys.mlp(plain_header), activation="gelu_tanh")
    mlps = [replace(mlp, intermediate_size=size) for size in sizes]
    experts = gguf_keys.experts(header) if config.get("expert_count") else None
    model = gguf_keys.dense_model(plain_header.without("expert_count"), full, mlp)
    size = config.count("embedding_length_per_layer_input", 0, least=0)
    return _assemble(config, model, attentions, mlps, experts, "attention.shared_kv_layers", size)


def _mend_ollamas(header: OllamaHeader) -> None:
    header.rename(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")


FAMILY = Family(
    "gemma4",
    HfForm(
        model_types=("gemma4_text", "gemma4"),
        read=_read_hf,
        defaults=gemma2.DEFAULTS
        | {
            "vocab_size": 262144,
            "num_hidden_layers": 30,
            "max_position_embeddings": 131072,
            "sliding_window": 512,
            "hidden_size_per_layer_input": 256,
            "rope_parameters": _ROPES,
        },
        renamed={"hidden_act": "hidden_activation", "num_experts_per_tok": "top_k_experts"},
        accepted=("per_layer_config", "use_bidirectional_attention"),
        tensors={
            **gemma2.FAMILY.hf.tensors,
            **hf_keys.stacked_experts("layers.{}.experts"),
            "router": "layers.{}.router.proj",
            "router_norm": "layers.{}.router.scale",
            "expert_scales": "layers.{}.router.per_expert_scale",
            "dense_post_norm": "layers.{}.post_feedforward_layernorm_1",
            "experts_norm": "layers.{}.pre_feedforward_layernorm_2",
            "experts_post_norm": "layers.{}.post_feedforward_layernorm_2",
            "per_layer_table": "embed_tokens_per_layer",
            "per_layer_projection": "per_layer_model_projection",
            "per_layer_norm": "per_layer_projection_norm",
            "per_layer_gate": "layers.{}.per_layer_input_gate",
            "per_layer_output": "layers.{}.per_layer_projection",
            "per_layer_post_norm": "layers.{}.post_per_layer_input_norm",
            "layer_scale": "layers.{}.layer_scalar",
        },
    ),
    GgufForm(
        architecture="gemma4",
        ollama=OllamaForm(mend=_mend_ollamas),
        read=_read_gguf,
        tensors=GGUF_TENSORS
        | {
            "router_norm": "blk.{}.ffn_gate_inp.scale",
            "expert_scales": "blk.{}.ffn_down_exps.scale",
            "dense_post_norm": "blk.{}.post_ffw_norm_1",
            "experts_norm": "blk.{}.pre_ffw_norm_2",
            "experts_post_norm": "blk.{}.post_ffw_norm_2",
            "per_layer_table": "per_layer_token_embd",
            "per_layer_projection": "per_layer_model_proj",
            "per_layer_norm": "per_layer_proj_norm",
            "per_layer_gate": "blk.{}.inp_gate",
            "per_layer_output": "blk.{}.proj",
            "per_layer_post_norm": "blk.{}.post_norm",
            "layer_scale": "blk.{}.layer_output_scale",
        },
    ),
)
