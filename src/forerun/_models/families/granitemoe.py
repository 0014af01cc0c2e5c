"""Granite MoE: a Granite with experts in place of its MLPs, and in some a shared expert."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families import granite
from forerun._models.family import HF_TENSORS, Family, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, with_feed_forward

_MOE = "layers.{}.block_sparse_moe."
SHARED_IN, SHARED_OUT = "layers.{}.shared_mlp.input_linear", "layers.{}.shared_mlp.output_linear"


def with_experts(model: ModelConfig, config: Config) -> ModelConfig:
    experts = replace(
        hf_keys.experts(config, config.count("intermediate_size")),
        shared_size=config.count("shared_intermediate_size", 0, least=0),
        residual_scale=config.number("residual_multiplier", 1.0),
    )
    return with_feed_forward(model, [experts] * len(model.layers))


def _read_gguf(header: GgufHeader) -> ModelConfig:
    model = granite.read_gguf(header.without("expert_count"))
    if not header.config.get("expert_count"):
        return model
    experts = gguf_keys.experts(header, header.config.count("feed_forward_length"))
    return with_feed_forward(model, [experts] * len(model.layers))


FAMILY = Family(
    "granitemoe",
    HfForm(
        model_types=("granitemoe", "granitemoeshared"),
        read=lambda config: with_experts(granite.read_hf(config), config),
        defaults={"attention_multiplier": 1.0, "num_local_experts": 8, "num_experts_per_tok": 2},
        accepted=("num_local_experts",),
        tensors=HF_TENSORS
        | {"router": _MOE + "router.layer", "expert_down": _MOE + "output_linear"}
        | dict.fromkeys(("expert_gate", "expert_up"), _MOE + "input_linear")
        | {"shared_gate": SHARED_IN, "shared_up": SHARED_IN, "shared_down": SHARED_OUT},
        other_tensors=({"router": _MOE + "router"} | hf_keys.stacked_experts(_MOE + "experts"),),
    ),
    replace(granite.FAMILY.gguf, architecture="granitemoe", read=_read_gguf),
)
