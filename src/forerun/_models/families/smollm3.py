"""SmolLM3: a Llama in which every fourth layer has no rope."""

from forerun._models import gguf_keys, hf_keys
from forerun._models.config import Config
from forerun._models.families import llama
from forerun._models.family import Family, GgufForm, GgufHeader, HfForm
from forerun._models.model_config import ModelConfig, all_but_every

_NO_ROPE_EVERY = 4


def _read_hf(config: Config) -> ModelConfig:
    layers = hf_keys.layer_count(config)
    if "no_rope_layers" in config:
        rotates = config.flags("no_rope_layers", layers)  # despite its name, 1 means rope
    else:
        nth = config.count("no_rope_layer_interval", _NO_ROPE_EVERY, least=0)
        rotates = all_but_every(nth, layers)
    return hf_keys.dense_model(
        config,
        *llama.hf_blocks(config),
        hf_keys.slides(config, lambda layers: [not rotate for rotate in rotates]),
        window=hf_keys.window(config, optional=True),
        rotates=rotates,
    )


def _read_gguf(header: GgufHeader) -> ModelConfig:
    attention, mlp = gguf_keys.attention(header, gguf_keys.rope(header)), gguf_keys.mlp(header)
    return gguf_keys.dense_model(header, attention, mlp, no_rope_every=_NO_ROPE_EVERY)


FAMILY = Family(
    "smollm3",
    HfForm(
        model_types=("smollm3",),
        read=_read_hf,
        defaults={
            "max_position_embeddings": 32768,
            "num_key_value_heads": 4,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "use_sliding_window": False,
        },
    ),
    GgufForm(
        architecture="smollm3",
        read=_read_gguf,
        features={"untied_head", "head_dim"},
        interleaved=True,
    ),
)
