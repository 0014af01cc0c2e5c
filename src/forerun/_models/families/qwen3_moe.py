"""Qwen3 with experts, such as 30B-A3B and Qwen3-Coder."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families import qwen3
from forerun._models.family import Family, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, with_feed_forward


def read_hf(config: Config) -> ModelConfig:
    # If there is a window, every layer has it.
    model = qwen3.read_hf(config.with_values({**config.values, "max_window_layers": 0}))
    experts = hf_keys.experts(config, config.count("moe_intermediate_size"))
    step = config.count("decoder_sparse_step", 1)
    dense = config.items("mlp_only_layers", int) if "mlp_only_layers" in config else []
    sparse = [n not in dense and (n + 1) % step == 0 for n in range(len(model.layers))]
    return with_feed_forward(model, [experts if flag else None for flag in sparse])


def _read_gguf(header: GgufHeader) -> ModelConfig:
    model, experts = qwen3.read_gguf(header.without("expert_count")), gguf_keys.experts(header)
    return with_feed_forward(model, gguf_keys.where_routed(header, experts))


FAMILY = Family(
    "qwen3_moe",
    HfForm(
        model_types=("qwen3_moe",),
        read=read_hf,
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "use_sliding_window": False,
            "sliding_window": 4096,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "norm_topk_prob": False,
        },
        accepted=("num_local_experts",),
    ),
    replace(qwen3.FAMILY.gguf, architecture="qwen3moe", read=_read_gguf),
)
