"""A tiny model of each family, with every switch of its config moved off its default."""

import copy

import torch

from support.tiny import random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 150}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING, FULL, LINEAR_ATTENTION = "sliding_attention", "full_attention", "linear_attention"


def longrope(pairs):
    return {
        "rope_type": "longrope",
        "short_factor": [1 + pair / 8 for pair in range(pairs)],
        "long_factor": [2.0 + pair for pair in range(pairs)],
    }


def _rope(scaling=None, base=500.0):
    return {"rope_parameters": (scaling or {"rope_type": "default"}) | {"rope_theta": base}}


# Widths are whole blocks of 32, so that these can also be quantised.
_SIZES = {"hidden_size": 96, "intermediate_size": 160}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 37}
_PHI = {"original_max_position_embeddings": 200, "partial_rotary_factor": 0.75}

# Name -> model_type and config. GGUF can express all of these.
CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, **_rope(LLAMA3)}),
    "llama-linear": ("llama", {"head_dim": 32, "tie_word_embeddings": True, **_rope(LINEAR)}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32, **_rope()}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, **_rope(YARN)}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, **_rope(YARN)}),
    "qwen3": ("qwen3", {"head_dim": 32, "rms_norm_eps": 0.01, **_rope()}),
    "gemma2": (
        "gemma2",
        _GEMMA
        | {"num_hidden_layers": 3, "attn_logit_softcapping": 5.0, "final_logit_softcapping": 7.0},
    ),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_parameters": {
                FULL: LINEAR | {"rope_theta": 3000.0},
                SLIDING: {"rope_type": "default", "rope_theta": 200.0},
            },
        },
    ),
    "phi3": ("phi3", {"sliding_window": 50, **_rope()}),
    "phi4-mini": ("phi3", {**_PHI, "tie_word_embeddings": True, **_rope(longrope(6))}),
    "granite": (
        "granite",
        {
            "attention_multiplier": 0.1,
            "embedding_multiplier": 3.0,
            "residual_multiplier": 0.4,
            "logits_scaling": 2.0,
        },
    ),
    "gpt2": ("gpt2", {"n_ctx": 600, "layer_norm_epsilon": 0.01}),
}

_GRANITE = CASES["granite"][1]
_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 32}
_DELTA = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR_ATTENTION, LINEAR_ATTENTION, FULL, LINEAR_ATTENTION],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    **_rope({"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}),
}
_LFM2 = {"num_hidden_layers": 4, "layer_types": ["conv", "conv", FULL, "conv"], "norm_eps": 0.01}
_GEMMA4 = {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL, SLIDING, FULL],
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 37,
    "final_logit_softcapping": 7.0,
}
_PER_LAYER = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 259}
_SAME_KV = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}

# Families that are read from GGUF, but not written as it.
BLOCK_CASES = {
    "granitemoe": ("granitemoe", _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3}),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 2, "head_dim": 32, "sliding_window": 37}
        | _rope(YARN | {"truncate": False}),
    ),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
    "gemma4-e2b": (
        "gemma4_text",
        _GEMMA4 | _PER_LAYER | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ),
    "gemma4-12b": ("gemma4_unified_text", _GEMMA4 | _SAME_KV),
    "gemma4-a4b": (
        "gemma4_text",
        _GEMMA4
        | _SAME_KV
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "qwen4_exp": (
        "qwen4_exp_text",
        _DELTA
        | _SHARED
        | {"hc_count": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
        | {"indexer_n_heads": 6, "indexer_kv_heads": 1, "indexer_head_dim": 32}
        | {"indexer_budget": 40, "indexer_compress_ratio": 4}
        | {"ple_layer_ids": [2], "heads_per_ngram": 3, "ngram_vocab_size_base": 100}
        | {"split_ngram_parts": 4},
    ),
}
CASES |= {
    "granite4": (
        "granitemoehybrid",
        _GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 160}
        | {"mamba_n_heads": 3},
    ),
    "ministral3": (
        "ministral3",
        {"head_dim": 32}
        | _rope(YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.4}),
    ),
}
ALL_CASES = CASES | BLOCK_CASES


def family_model(name, **overrides):
    model_type, config = ALL_CASES[name]
    config = copy.deepcopy(_SIZES | config | overrides)
    if "vocab_size_per_layer_input" in config:
        config["vocab_size_per_layer_input"] = config.get("vocab_size", 259)
    model = random_model(model_type=model_type, **config)
    with torch.no_grad():
        for key, tensor in model.state_dict().items():
            if key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
                tensor.uniform_(0.6, 1.4)
            elif key.endswith("expert_bias"):
                tensor.normal_(std=0.3)
            elif key.endswith("A_log"):
                tensor -= 3  # so that a state lasts for many tokens
            elif model_type == "gpt_oss" and key.endswith(("q_proj.weight", "router.weight")):
                tensor *= 0.2  # or every rounding would be magnified, and sinks would not matter
            elif model_type.startswith("gemma4") and key.endswith("q_norm.weight"):
                tensor *= 0.3  # its scores are not divided by the root of the head's size
    return model
