"""A tiny model of each family, with every switch of its config moved off its default."""

from support.tiny import random_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 150}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"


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


def family_model(name, **overrides):
    model_type, config = CASES[name]
    return random_model(model_type=model_type, **(_SIZES | config | overrides))
