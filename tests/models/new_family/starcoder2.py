"""StarCoder2, as all that has to be written for a new dense family."""

from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.family import HF_TENSORS, Family, GgufForm, HfForm


def _read_hf(config):
    norm, bias = replace(hf_keys.norm(config), centred=True), config.flag("use_bias", True)
    attention = replace(hf_keys.attention(config, hf_keys.rope(config), bias=bias), norm=norm)
    mlp = replace(hf_keys.mlp(config, bias=bias), norm=norm, gated=False)
    return hf_keys.dense_model(config, attention, mlp, window=hf_keys.window(config))


def _read_gguf(header):
    attention = gguf_keys.attention(header, gguf_keys.rope(header), centred=True)
    mlp = replace(gguf_keys.mlp(header, centred=True), activation="gelu_tanh", gated=False)
    return gguf_keys.dense_model(header, attention, mlp)


FAMILY = Family(
    "starcoder2",
    HfForm(
        model_types=("starcoder2",),
        read=_read_hf,
        defaults={"tie_word_embeddings": True},
        renamed={"rms_norm_eps": "norm_epsilon"},
        tensors=HF_TENSORS | {"up": "layers.{}.mlp.c_fc", "down": "layers.{}.mlp.c_proj"},
    ),
    GgufForm(
        architecture="starcoder2",
        read=_read_gguf,
        features={"untied_head", "qkv_bias", "output_bias", "mlp_bias"},
    ),
)
