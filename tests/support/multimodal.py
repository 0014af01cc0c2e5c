"""Tiny multimodal checkpoints, of which only the text model is run."""

import json

import torch
import transformers

from support.families import ALL_CASES

_TEXT = {"vocab_size": 259, "hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 6, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [3, 3, 2]}, "head_dim": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 1, "intermediate_size": 8}
_VISION = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 16}
_VISION |= {"num_attention_heads": 1}
MULTIMODAL = [
    ("qwen2_5_vl", _MROPE, _QWEN_VISION),
    ("qwen3_vl", _MROPE, _QWEN_VISION),
    ("qwen3_vl_moe", _MROPE | _EXPERTS, _QWEN_VISION),
    ("qwen3_5", ALL_CASES["qwen3_5"][1], _QWEN_VISION),
    ("gemma4", ALL_CASES["gemma4-e2b"][1], _VISION | {"num_key_value_heads": 1}),
    ("mistral3", {"model_type": "mistral", "sliding_window": None}, _VISION),
    ("mistral3", {"model_type": "ministral3", **ALL_CASES["ministral3"][1]}, _VISION),
]


def multimodal_model(model_type, text, vision):
    parts = json.loads(json.dumps({"text_config": _TEXT | text, "vision_config": vision}))
    config = transformers.AutoConfig.for_model(model_type, **parts)
    torch.manual_seed(0)
    build = transformers.AutoModelForImageTextToText.from_config
    whole = build(config, attn_implementation="eager").eval()
    for parameter in whole.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    return whole
