"""Granite 4 without Mamba layers: a Granite under other names. In GGUF it is a Granite."""

from dataclasses import replace

from forerun._models import hf_keys
from forerun._models.config import Config
from forerun._models.families import granite, granitemoe
from forerun._models.family import Family
from forerun._models.model_config import ModelConfig


def _read_hf(config: Config) -> ModelConfig:
    kinds = config.items("layer_types", str) if "layer_types" in config else ["mamba"]
    if set(kinds) - {"attention", hf_keys.FULL}:
        raise config.unsupported("Mamba layers")
    has_rope = config.text("position_embedding_type", "nope") == "rope"
    if config.count("num_local_experts", 0, least=0):
        return granitemoe.with_experts(granite.read_hf(config, has_rope), config)
    dense = replace(config, renamed={"intermediate_size": "shared_intermediate_size"})
    return granite.read_hf(dense, has_rope)


_MOE = granitemoe.FAMILY.hf

FAMILY = Family(
    "granitemoehybrid",
    replace(
        _MOE,
        model_types=("granitemoehybrid",),
        read=_read_hf,
        defaults={**_MOE.defaults, "shared_intermediate_size": 1024},
        tensors={
            **_MOE.tensors,
            **dict.fromkeys(("gate", "up"), granitemoe.SHARED_IN),
            "down": granitemoe.SHARED_OUT,
        },
    ),
    granite.FAMILY.gguf,
)
