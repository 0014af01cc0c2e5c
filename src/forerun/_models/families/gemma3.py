"""Gemma 3's text model: five windowed layers in six, which have a rope of their own."""

from dataclasses import replace
from typing import Any

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.config import Config
from forerun._models.families import gemma2
from forerun._models.family import Family, GgufForm, GgufHeader
from forerun._models.hf_keys import FULL, SLIDING
from forerun._models.model_config import ModelConfig, all_but_every
from forerun._models.ollama_form import OllamaForm, OllamaHeader
from forerun._models.rope import RopeConfig

_FULL_EVERY = 6
_LOCAL_BASE = 10000.0


def _ropes(config: Config) -> tuple[RopeConfig, RopeConfig]:
    """For the layers that see everything, and for those that slide."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    if new.values.keys() - {FULL, SLIDING}:
        raise config.invalid("rope_parameters", f"an object with {FULL} and {SLIDING}")
    full = new.section(FULL)
    if old.values:
        full = old.with_values({**full.values, **old.values})
    base = config.number("rope_theta") if "rope_theta" in config else None
    local_base = config.number("rope_local_base_freq", _LOCAL_BASE)
    return (
        hf_keys.read_rope(config, full, base),
        hf_keys.read_rope(config, new.section(SLIDING), local_base),
    )


def _read_hf(config: Config) -> ModelConfig:
    def slides(layers: int) -> list[bool]:
        return all_but_every(config.count("sliding_window_pattern", _FULL_EVERY), layers)

    rope, local_rope = _ropes(config)
    attention, mlp = gemma2.hf_blocks(config, rope)
    model = hf_keys.dense_model(
        config,
        replace(attention, qk_norm=True),
        mlp,
        hf_keys.slides(config, slides),
        window=hf_keys.window(config),
        local_rope=local_rope,
    )
    return gemma2.finished(model, config)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    attention, mlp = gemma2.gguf_blocks(header, layers_of_27b=62)
    model = gguf_keys.dense_model(
        header,
        replace(attention, qk_norm=True),
        mlp,
        full_every=_FULL_EVERY,
        local_rope=RopeConfig(_LOCAL_BASE, gguf_keys.rope(header).dimensions),
    )
    return gemma2.finished(model, header.config)


def _write_gguf(model: ModelConfig) -> dict[str, Any]:
    local = next((block.rope for block in model.blocks(AttentionConfig) if block.window), None)
    return {
        "rope.freq_base_swa": local and local.base,
        **gguf_keys.write_window(model, _FULL_EVERY),
        "final_logit_softcapping": model.logit_cap,
    }


def _mend_ollamas(header: OllamaHeader) -> None:
    gemma2.mend_ollamas(header)
    own = header.own
    own.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    own.setdefault("rope.freq_base", 1e6)
    if own.get("block_count") == 26:  # the 1B was given Gemma 2's cap by mistake
        own.pop("final_logit_softcapping", None)
    # The 4B, the 12B and the 27B stretch their rope, which the files leave out.
    is_long = own.get("block_count") in (34, 48, 62) or own.get("context_length") == 131072
    if is_long and own.get("rope.scaling.type") != "yarn":
        own |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    if embedding := header.tensors.get("token_embd.weight"):  # it has no row for the picture token
        for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "scores", "token_type")):
            if isinstance(header.general.get(key), list):
                header.general[key] = header.general[key][: embedding.shape[0]]


FAMILY = Family(
    "gemma3",
    replace(
        gemma2.FAMILY.hf,
        model_types=("gemma3_text", "gemma3"),
        read=_read_hf,
        defaults=gemma2.DEFAULTS
        | {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6},
        refused=("attn_logit_softcapping",),
    ),
    GgufForm(
        architecture="gemma3",
        ollama=OllamaForm(mend=_mend_ollamas),
        read=_read_gguf,
        write=_write_gguf,
        features={"untied_head", "head_dim"},
    ),
)
