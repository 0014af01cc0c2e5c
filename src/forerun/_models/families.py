"""Model families as data: their switches, their config keys and what they call their tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# Role -> name, with {} for the layer. Roles with the same name are stacked in one fused tensor.
# Names in safetensors files are given without the prefix of the whole model, such as "model.".
_LLAMA_TENSORS = {
    "embedding": "embed_tokens",
    "attention_norm": "layers.{}.input_layernorm",
    "query": "layers.{}.self_attn.q_proj",
    "key": "layers.{}.self_attn.k_proj",
    "value": "layers.{}.self_attn.v_proj",
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
    "output": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    "gate": "layers.{}.mlp.gate_proj",
    "up": "layers.{}.mlp.up_proj",
    "down": "layers.{}.mlp.down_proj",
    "final_norm": "norm",
}

GGUF_TENSORS = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "attention_norm": "blk.{}.attn_norm",
    "query": "blk.{}.attn_q",
    "key": "blk.{}.attn_k",
    "value": "blk.{}.attn_v",
    "query_norm": "blk.{}.attn_q_norm",
    "key_norm": "blk.{}.attn_k_norm",
    "output": "blk.{}.attn_output",
    "attention_post_norm": "blk.{}.post_attention_norm",
    "mlp_norm": "blk.{}.ffn_norm",
    "gate": "blk.{}.ffn_gate",
    "up": "blk.{}.ffn_up",
    "down": "blk.{}.ffn_down",
    "mlp_post_norm": "blk.{}.post_ffw_norm",
    "final_norm": "output_norm",
    "head": "output",
}
QKV = ("query", "key", "value")
GGUF_FUSED_QKV = dict.fromkeys(QKV, "blk.{}.attn_qkv")


@dataclass(frozen=True)
class GgufForm:
    """A family as llama.cpp knows it."""

    architecture: str
    # What llama.cpp reads for it beyond the sizes, out of: untied_head head_dim qkv_bias
    # output_bias mlp_bias windows attention_cap logit_cap scales rope_factors longrope
    features: frozenset[str]
    tensors: Mapping[str, str] = field(default_factory=lambda: GGUF_TENSORS)
    interleaved: bool = False  # rope's pairs are side by side in the query and key matrices
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent metadata
    # No key gives Gemma's attention scale. With this many layers, it goes by width / heads.
    layers_of_27b: int = 0


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # in config.json
    gguf: GgufForm
    # What config.json means by leaving a key out, where that is not what it means for Llama.
    # A key of OWN_KEYS counts only if it is here, as transformers reads it only for some families.
    defaults: Mapping[str, Any]
    renamed: Mapping[str, str] = field(default_factory=dict)  # Llama's key -> this family's
    refused: tuple[str, ...] = ()  # keys that must be off
    switches: Mapping[str, Any] = field(default_factory=dict)  # fields of Architecture
    tensors: Mapping[str, str] = field(default_factory=lambda: _LLAMA_TENSORS)
    transposed: bool = False  # the layers' matrices are stored as (inputs, outputs)
    gain_addend: float = 0.0  # for the norms in safetensors; GGUF files have it added
    scales_embedding: bool = False  # by the square root of the width
    learned_positions: bool = False  # instead of rope
    global_every: int = 0  # every nth layer has no window
    unrotated_every: int = 0  # every nth layer has no rope
    local_base: float | None = None  # layers with a window have an unscaled rope of their own


# fmt: off
OWN_KEYS = frozenset({
    "attention_bias", "mlp_bias", "sliding_window", "use_sliding_window", "max_window_layers",
    "layer_types", "sliding_window_pattern", "no_rope_layers", "no_rope_layer_interval",
    "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping",
    "attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling",
    "scale_attn_weights",
})
# fmt: on


def _features(names: str) -> frozenset[str]:
    return frozenset(names.split())


_LLAMA_GGUF = GgufForm(
    "llama",
    _features("untied_head head_dim qkv_bias output_bias mlp_bias rope_factors longrope"),
    interleaved=True,
)
_BIASES = {"attention_bias": False, "mlp_bias": False}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "layer_types": None,
}
# A multimodal config leaves out whatever has its usual value, sizes included.
_GEMMA = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_GEMMA2 = Family(
    name="gemma2",
    model_types=("gemma2",),
    gguf=GgufForm(
        "gemma2",
        _features("head_dim windows attention_cap logit_cap"),
        defaults={
            "attention.sliding_window": 4096,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        layers_of_27b=46,
    ),
    defaults=_GEMMA | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    renamed={"hidden_act": "hidden_activation"},
    switches={"activation": "gelu_tanh", "post_norms": True},
    tensors=_LLAMA_TENSORS
    | {
        "attention_post_norm": "layers.{}.post_attention_layernorm",
        "mlp_norm": "layers.{}.pre_feedforward_layernorm",
        "mlp_post_norm": "layers.{}.post_feedforward_layernorm",
    },
    gain_addend=1.0,
    scales_embedding=True,
    global_every=2,
)

FAMILIES = (
    Family(name="llama", model_types=("llama",), gguf=_LLAMA_GGUF, defaults=_BIASES),
    Family(
        name="mistral",
        model_types=("mistral", "ministral"),
        gguf=_LLAMA_GGUF,
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "sliding_window": 4096,
            "layer_types": None,
        },
    ),
    Family(
        name="smollm3",
        model_types=("smollm3",),
        gguf=GgufForm("smollm3", _features("untied_head head_dim"), interleaved=True),
        defaults=_BIASES
        | {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        }
        | dict.fromkeys(
            ("sliding_window", "layer_types", "no_rope_layers", "no_rope_layer_interval")
        ),
        unrotated_every=4,
    ),
    Family(
        name="qwen2",
        model_types=("qwen2",),
        gguf=GgufForm("qwen2", _features("untied_head qkv_bias")),
        defaults=_QWEN,
        switches={"qkv_bias": True},
    ),
    Family(
        name="qwen3",
        model_types=("qwen3",),
        gguf=GgufForm("qwen3", _features("untied_head head_dim")),
        defaults=_QWEN | {"head_dim": 128, "attention_bias": False},
        switches={"head_norms": True},
    ),
    _GEMMA2,
    replace(
        _GEMMA2,
        name="gemma3",
        model_types=("gemma3_text", "gemma3"),
        gguf=GgufForm(
            "gemma3", _features("untied_head head_dim windows logit_cap"), layers_of_27b=62
        ),
        defaults=_GEMMA
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6}
        | dict.fromkeys(("sliding_window_pattern", "final_logit_softcapping")),
        refused=("attn_logit_softcapping",),
        switches={**_GEMMA2.switches, "head_norms": True},
        global_every=6,
        local_base=10000.0,
    ),
    Family(
        name="phi3",
        model_types=("phi3",),
        gguf=GgufForm(
            "phi3",
            _features("untied_head windows longrope"),
            GGUF_TENSORS | GGUF_FUSED_QKV | {"gate": GGUF_TENSORS["up"]},
        ),
        defaults={
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "partial_rotary_factor": 1.0,
            "sliding_window": None,
        },
        tensors=_LLAMA_TENSORS
        | dict.fromkeys(QKV, "layers.{}.self_attn.qkv_proj")
        | dict.fromkeys(("gate", "up"), "layers.{}.mlp.gate_up_proj"),
    ),
    Family(
        name="granite",
        model_types=("granite",),
        gguf=GgufForm("granite", _LLAMA_GGUF.features | {"scales"}, interleaved=True),
        defaults=_BIASES
        | dict.fromkeys(("attention_multiplier", "embedding_multiplier"), 1.0)
        | dict.fromkeys(("residual_multiplier", "logits_scaling"), 1.0),
    ),
    Family(
        name="gpt2",
        model_types=("gpt2",),
        gguf=GgufForm(
            "gpt2",
            _features("untied_head qkv_bias output_bias mlp_bias"),
            GGUF_TENSORS | GGUF_FUSED_QKV,
        ),
        defaults={
            "vocab_size": 50257,
            "n_positions": 1024,
            "n_embd": 768,
            "n_layer": 12,
            "n_head": 12,
            "layer_norm_epsilon": 1e-5,
            "tie_word_embeddings": True,
            "scale_attn_weights": True,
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
        switches={"activation": "gelu_tanh", "gated": False, "layer_norm": True}
        | dict.fromkeys(("qkv_bias", "output_bias", "mlp_bias"), True),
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
        learned_positions=True,
    ),
)


def all_but_every(nth: int, layers: int) -> list[bool]:
    """A flag for each layer, which is off for every nth; with 0, for none."""
    return [not nth or (layer + 1) % nth != 0 for layer in range(layers)]
