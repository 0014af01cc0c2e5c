"""Qwen3.5 and 3.6 with experts, and a gated shared one."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.config import Config
from forerun._models.families import qwen3_5
from forerun._models.family import Family, GgufHeader


def hf_experts(config: Config) -> ExpertsConfig:
    experts = hf_keys.experts(config, config.count("moe_intermediate_size"))
    size = config.count("shared_expert_intermediate_size")
    return replace(experts, shared_size=size, shared_gated=True)


def gguf_experts(header: GgufHeader) -> ExpertsConfig:
    size = header.config.count("expert_shared_feed_forward_length")
    return replace(gguf_keys.experts(header), shared_size=size, shared_gated=True)


FAMILY = Family(
    "qwen3_5_moe",
    replace(
        qwen3_5.FAMILY.hf,
        model_types=("qwen3_5_moe_text", "qwen3_5_moe"),
        read=lambda config: qwen3_5.read_hf(config, hf_experts(config.without("norm_topk_prob"))),
        defaults={
            **qwen3_5.FAMILY.hf.defaults,
            "num_key_value_heads": 2,
            "moe_intermediate_size": 512,
            "shared_expert_intermediate_size": 512,
            "num_experts": 256,
            "num_experts_per_tok": 8,
        },
    ),
    replace(
        qwen3_5.FAMILY.gguf,
        architecture="qwen35moe",
        read=lambda header: qwen3_5.read_gguf(header.without("expert_count"), gguf_experts(header)),
    ),
    has_mtp=True,
)
