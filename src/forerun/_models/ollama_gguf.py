"""GGUF files that ollama's own converter wrote, read as if llama.cpp's had written them.

They hold the encoders for pictures and sound too, and have some keys and names of their own. The
differences are those that ollama mends when it hands such a file to llama.cpp.
"""

import base64
import dataclasses

from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile
from forerun._models.families import all_families, gguf_family
from forerun._models.family import Family
from forerun._models.ollama_form import OllamaForm, OllamaHeader, lacks_split_rule

_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
_HEAD = "mtp."
_DENSE = "dense.0.weight"  # the first layer after the pooling
_FINAL_NORM = "output_norm.weight"
UNUSED_ENCODER = "the encoder for pictures or sound in its file is not used"
_UNUSED_HEAD = "the draft head in its file is not used"
_TOKENIZER = "tokenizer.ggml."
END_TOKENS = f"{_TOKENIZER}eos_token_ids"
_CHARSMAP = f"{_TOKENIZER}precompiled_charsmap"
_OWN_KEYS = (
    END_TOKENS,
    f"{_TOKENIZER}add_padding_token",
    f"{_TOKENIZER}add_unknown_token",
    ".mm.tokens_per_image",
    ".rope.local.freq_base",
    ".rope.scaling.beta_fast",
    ".rope.mrope_interleaved",
    ".ssm.v_head_reordered",
)
# Ollama's key -> llama.cpp's, after the architecture's name.
_KEYS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def as_llama_cpp(file: GgufFile) -> tuple[GgufFile, list[str]]:
    """With notes on what is left out. Any other file comes back as it is."""
    written = file.metadata.get("general.architecture")
    if not isinstance(written, str):
        return file, []
    forms = [family.gguf for family in all_families()]
    name = next((f.architecture for f in forms if f.ollama.architecture == written), written)
    if name == written and not _is_ollamas(file):
        return file, []
    family, prefix = gguf_family(name), f"{written}."
    form = family.gguf.ollama if family else OllamaForm()
    own = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
    # It writes an empty value for what a config lacks.
    own = {k: v for k, v in own.items() if not (k.startswith("rope.") and v in (0, "", "default"))}
    header = OllamaHeader(
        file,
        {_KEYS[key]: value for key, value in own.items() if key in _KEYS} | own,
        {key: value for key, value in file.metadata.items() if not key.startswith(prefix)},
        {k: v for k, v in file.tensors.items() if not k.startswith((*_ENCODERS, _HEAD))},
    )
    if size := header.columns(".ffn_down_exps.weight"):
        header.own.setdefault("expert_feed_forward_length", size)
    if header.lacks_split_rule and form.split_rule:
        header.general[f"{_TOKENIZER}pre"] = form.split_rule
    if _has_text_charsmap(file):
        header.general[_CHARSMAP] = _decoded(file)
    form.mend(header)
    if family and _DENSE in header.tensors:
        name = _as_encoder(family, header) or name
    metadata = header.general | {f"{name}.{key}": value for key, value in header.own.items()}
    notes = [
        note
        for note, starts in ((UNUSED_ENCODER, _ENCODERS), (_UNUSED_HEAD, _HEAD))
        if any(tensor.startswith(starts) for tensor in file.tensors)
    ]
    return GgufFile(file.path, metadata | {"general.architecture": name}, header.tensors), notes


def _as_encoder(family: Family, header: OllamaHeader) -> str | None:
    """The architecture of an embedding model that it writes as the language model it came from."""
    from forerun._models.families.encoders import ENCODERS

    for encoder in ENCODERS:
        if encoder.gguf_dense and set(encoder.family.hf.model_types) <= set(family.hf.model_types):
            header.rename("dense.0.", "dense_2.")
            header.rename("dense.1.", "dense_3.")
            if norm := header.tensors.pop("norm.weight", None):
                header.tensors[_FINAL_NORM] = dataclasses.replace(norm, name=_FINAL_NORM)
            header.own.pop("attention.sliding_window_pattern", None)  # as ollama itself does
            header.general.pop("tokenizer.chat_template", None)
            return encoder.family.gguf.architecture
    return None


def _has_text_charsmap(file: GgufFile) -> bool:
    """Some of its embedding models have it in base64, as a list of characters."""
    table = file.metadata.get(_CHARSMAP)
    return isinstance(table, list) and bool(table) and isinstance(table[0], str)


def _decoded(file: GgufFile) -> list[int]:
    try:
        return list(base64.b64decode("".join(file.metadata[_CHARSMAP]), validate=True))
    except ValueError:
        raise damaged(file.path, f"its {_CHARSMAP} is not base64") from None


def _is_ollamas(file: GgufFile) -> bool:
    return (
        lacks_split_rule(file.metadata)
        or _has_text_charsmap(file)
        or _DENSE in file.tensors
        or any(key.endswith(_OWN_KEYS) for key in file.metadata)
        or any(name.startswith(_ENCODERS) for name in file.tensors)
    )
