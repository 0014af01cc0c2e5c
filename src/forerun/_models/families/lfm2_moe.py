"""LFM2 with experts after its first layers, routed by sigmoids and a bias."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families import lfm2
from forerun._models.families.lfm2 import FEED_FORWARD
from forerun._models.family import Family, GgufHeader
from forerun._models.model_config import ModelConfig, with_feed_forward
from forerun._models.ollama_form import OllamaForm


def _read_hf(config: Config) -> ModelConfig:
    model = lfm2.read_hf(config, config.count("intermediate_size"))
    experts = replace(
        hf_keys.experts(config.without("hidden_act"), config.count("moe_intermediate_size")),
        sigmoid=True,
        choice_bias=config.flag("use_expert_bias"),
        weight_scale=config.number("routed_scaling_factor", 1.0),
    )
    dense = config.count("num_dense_layers", least=0)
    sparse = [number >= dense for number in range(len(model.layers))]
    return with_feed_forward(model, [experts if flag else None for flag in sparse])


def _read_gguf(header: GgufHeader) -> ModelConfig:
    biased = any(name.endswith("exp_probs_b.bias") for name in header.shapes)
    experts = replace(gguf_keys.experts(header), choice_bias=biased)
    model = lfm2.read_gguf(header.without("expert_count"))
    return with_feed_forward(model, gguf_keys.where_routed(header, experts))


FAMILY = Family(
    "lfm2_moe",
    replace(
        lfm2.FAMILY.hf,
        model_types=("lfm2_moe",),
        read=_read_hf,
        defaults=lfm2.DEFAULTS
        | {
            "moe_intermediate_size": 1792,
            "num_dense_layers": 2,
            "num_experts": 32,
            "num_experts_per_tok": 4,
            "use_expert_bias": True,
        },
        tensors={
            **lfm2.FAMILY.hf.tensors,
            "router": FEED_FORWARD + "gate",
            "choice": FEED_FORWARD + "expert",
            "expert_gate": FEED_FORWARD + "experts.*.w1",
            "expert_up": FEED_FORWARD + "experts.*.w3",
            "expert_down": FEED_FORWARD + "experts.*.w2",
        },
        other_tensors=(hf_keys.stacked_experts(FEED_FORWARD + "experts"),),
    ),
    replace(
        lfm2.FAMILY.gguf,
        architecture="lfm2moe",
        ollama=OllamaForm(split_rule="lfm2"),
        read=_read_gguf,
    ),
)
