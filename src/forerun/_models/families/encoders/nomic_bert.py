"""nomic-embed-text: a BERT with a rope, a gated MLP and no biases."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families.encoders import bert
from forerun._models.family import QKV, Family, GgufForm, GgufHeader, HfForm
from forerun._models.retrieval.encoder import EncoderConfig, EncoderFamily

# transformers' key -> the one in the makers' own code. The hub's files have theirs, or both.
_THEIR_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
_TRAINED_POSITIONS = 2048
_THEIR_TENSORS = {
    "embedding": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embedding_norm": "emb_ln",
    **dict.fromkeys(QKV, "encoder.layers.{}.attn.Wqkv"),
    "output": "encoder.layers.{}.attn.out_proj",
    "attention_post_norm": "encoder.layers.{}.norm1",
    "up": "encoder.layers.{}.mlp.fc11",
    "gate": "encoder.layers.{}.mlp.fc12",
    "down": "encoder.layers.{}.mlp.fc2",
    "mlp_post_norm": "encoder.layers.{}.norm2",
}
_TRANSFORMERS_TENSORS = {
    "embedding_norm": "embeddings.LayerNorm",
    **{role: f"layers.{{}}.self_attn.{role[0]}_proj" for role in (*QKV, "output")},
    **{role: f"layers.{{}}.mlp.{role}_proj" for role in ("gate", "up", "down")},
    "attention_post_norm": "layers.{}.post_attention_layernorm",
    "mlp_post_norm": "layers.{}.post_mlp_layernorm",
}


def _read_hf(config: Config) -> EncoderConfig:
    if config.get("moe_every_n_layers"):
        raise config.unsupported("a mixture of experts, as in nomic-embed-text-v2-moe")
    for key, only in ("activation_function", "swiglu"), ("rotary_emb_fraction", 1):
        if config.get(key, only) != only:
            raise config.unsupported(f"{key} {config.get(key)!r}")
    for key, theirs in _THEIR_KEYS.items():
        if theirs in config:
            config = replace(config, renamed={**config.renamed, key: theirs})
    size, multiple = config.count("vocab_size"), config.count("pad_vocab_size_multiple", 1)
    config = _without_dynamic_rope(config.with_value("vocab_size", size + -size % multiple))
    layer = replace(bert.hf_layer(config), rope=hf_keys.rope(config), gated=True, bias=False)
    return bert.hf_model(config, layer)


def _without_dynamic_rope(config: Config) -> Config:
    """That scaling changes nothing up to the trained length, so texts are kept within it."""
    positions = config.count("max_position_embeddings")
    for key in "rope_parameters", "rope_scaling":
        rope = config.section(key)
        if rope.get("rope_type", rope.get("type")) == "dynamic":
            config = config.with_value(key, {"rope_theta": rope.get("rope_theta")})
            config = config.with_value("rotary_scaling_factor", rope.get("factor", 1))
    if "rotary_scaling_factor" in config:
        positions = min(positions, config.count("max_trained_positions", _TRAINED_POSITIONS))
    return config.with_value("max_position_embeddings", positions)


def _read_gguf(header: GgufHeader) -> EncoderConfig:
    rope = gguf_keys.rope(header)
    layer = replace(bert.gguf_layer(header), rope=rope, gated=True, activation="silu")
    return bert.gguf_model(header, layer)


ENCODER = EncoderFamily(
    Family(
        "nomic_bert",
        HfForm(
            model_types=("nomic_bert",),
            read=_read_hf,
            defaults=bert.DEFAULTS
            | {"vocab_size": 30528, "hidden_act": "silu", "rope_theta": 1000.0}
            | {"max_position_embeddings": _TRAINED_POSITIONS},
            refused=(
                *("prenorm", "causal", "parallel_block", "use_rms_norm"),
                *("rotary_emb_interleaved", "rotary_emb_scale_base"),
            ),
            tensors=_THEIR_TENSORS,
            other_tensors=(_TRANSFORMERS_TENSORS,),
        ),
        GgufForm(architecture="nomic-bert", read=_read_gguf, tensors=bert.GGUF_TENSORS),
    ),
    prefixes=("", "nomic_bert.", "bert."),
    classifier=bert.ENCODER.classifier,
)
