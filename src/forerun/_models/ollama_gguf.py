"""GGUF files that ollama's own converter wrote, read as if llama.cpp's had written them.

They hold the encoders for pictures and sound too, and have some keys and names of their own. The
differences are those that ollama mends when it hands such a file to llama.cpp.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from forerun._errors import ModelError
from forerun._formats.gguf import GgufFile
from forerun._formats.tensors import StoredTensor

_ARCHITECTURES = {"gptoss": "gpt-oss", "qwen25vl": "qwen2vl"}
_ENCODERS = ("v.", "a.", "mm.", "model.vision_tower.")
_HEAD = "mtp."
_TOKENIZER, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
END_TOKENS = f"{_TOKENIZER}eos_token_ids"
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
# The converter writes "default" for a rule that it does not know.
_SPLIT_RULES = {
    "gpt-oss": "gpt-4o",
    "lfm2": "lfm2",
    "lfm2moe": "lfm2",
    "mistral3": "tekken",
    "qwen2vl": "qwen2",
    "qwen3vl": "qwen2",
    "qwen3vlmoe": "qwen2",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
}
_LLAMA3_END = 128009, "<|eot_id|>"
# Gemma has no system role: such a message opens the first turn.
_GEMMA_TEMPLATE = (
    "{{ bos_token }}"
    "{% set opening = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
    "{% for message in messages[1 if opening else 0:] %}"
    "{% if message.role != ('user' if loop.index is odd else 'assistant') %}"
    "{{ raise_exception('the user and the assistant have to take turns') }}"
    "{% endif %}"
    "{{ '<start_of_turn>' + ('user' if loop.index is odd else 'model') + '\\n' }}"
    "{{ (opening if loop.first else '') + message.content | trim + '<end_of_turn>\\n' }}"
    "{% endfor %}"
    "{{ '<start_of_turn>model\\n' if add_generation_prompt else '' }}"
)


@dataclasses.dataclass
class _Header:
    """One that is being mended."""

    file: GgufFile
    own: dict[str, Any]  # the architecture's metadata, without its prefix
    general: dict[str, Any]  # the rest
    tensors: dict[str, StoredTensor]

    def rename(self, old: str, new: str) -> None:
        """`old` is any part of a name. With a $, it is its end."""
        renamed = (
            dataclasses.replace(tensor, name=f"{name}$".replace(old, new).removesuffix("$"))
            for name, tensor in self.tensors.items()
        )
        self.tensors = {tensor.name: tensor for tensor in renamed}

    def columns(self, ending: str) -> int | None:
        found = (each.shape[-1] for name, each in self.tensors.items() if name.endswith(ending))
        return next(found, None)

    def refuse(self, what: str) -> ModelError:
        return ModelError(
            f"{self.file.path} is ollama's conversion with {what}, which is not supported; pull "
            "it again with a current ollama, or use a GGUF file from Hugging Face"
        )


def as_llama_cpp(file: GgufFile) -> tuple[GgufFile, list[str]]:
    """With notes on what is left out. Any other file comes back as it is."""
    written = file.metadata.get("general.architecture")
    if not isinstance(written, str) or not _is_ollamas(file, written):
        return file, []
    name, prefix = _ARCHITECTURES.get(written, written), f"{written}."
    own = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
    # It writes an empty value for what a config lacks.
    own = {k: v for k, v in own.items() if not (k.startswith("rope.") and v in (0, "", "default"))}
    header = _Header(
        file,
        {_KEYS[key]: value for key, value in own.items() if key in _KEYS} | own,
        {key: value for key, value in file.metadata.items() if not key.startswith(prefix)},
        {k: v for k, v in file.tensors.items() if not k.startswith((*_ENCODERS, _HEAD))},
    )
    if size := header.columns(".ffn_down_exps.weight"):
        header.own.setdefault("expert_feed_forward_length", size)
    if _lacks_split_rule(file) and (rule := _split_rule(file, name)):
        header.general[f"{_TOKENIZER}pre"] = rule
    if mend := _MENDS.get(name):
        mend(header)
    metadata = header.general | {f"{name}.{key}": value for key, value in header.own.items()}
    notes = [
        f"the {what} in its file is not used"
        for what, starts in (("encoder for pictures or sound", _ENCODERS), ("draft head", _HEAD))
        if any(tensor.startswith(starts) for tensor in file.tensors)
    ]
    return GgufFile(file.path, metadata | {"general.architecture": name}, header.tensors), notes


def _is_ollamas(file: GgufFile, architecture: str) -> bool:
    return (
        architecture in _ARCHITECTURES
        or _lacks_split_rule(file)
        or any(key.endswith(_OWN_KEYS) for key in file.metadata)
        or any(name.startswith(_ENCODERS) for name in file.tensors)
    )


def _lacks_split_rule(file: GgufFile) -> bool:
    kind, rule = (file.metadata.get(_TOKENIZER + key) for key in ("model", "pre"))
    return kind == "gpt2" and rule in (None, "", "default")


def _split_rule(file: GgufFile, architecture: str) -> str | None:
    tokens, (id, end) = file.metadata.get(f"{_TOKENIZER}tokens"), _LLAMA3_END
    if architecture == "llama" and isinstance(tokens, list) and tokens[id : id + 1] == [end]:
        return "llama-bpe"
    return _SPLIT_RULES.get(architecture)


def _gemma2(header: _Header) -> None:
    header.general.setdefault(f"{_TOKENIZER}add_space_prefix", False)
    header.general.setdefault(_TEMPLATE, _GEMMA_TEMPLATE)


def _gemma3(header: _Header) -> None:
    _gemma2(header)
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
        for key in (_TOKENIZER + each for each in ("tokens", "scores", "token_type")):
            if isinstance(header.general.get(key), list):
                header.general[key] = header.general[key][: embedding.shape[0]]


def _gemma4(header: _Header) -> None:
    header.rename(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale")


def _gpt_oss(header: _Header) -> None:
    if header.columns(".ffn_gate_up_exps.weight"):  # their rows alternate, unlike any other file's
        raise header.refuse("the experts in their first layout")
    header.own.setdefault("rope.scaling.type", "yarn")
    header.own.setdefault("rope.scaling.original_context_length", 4096)
    header.general[f"{_TOKENIZER}pre"] = "gpt-4o"
    header.rename(".attn_out.", ".attn_output.")
    header.rename(".ffn_norm.", ".post_attention_norm.")


def _lfm2(header: _Header) -> None:
    if size := header.columns(".ffn_down.weight"):  # the key has the size before its adjustment
        header.own["feed_forward_length"] = size


def _qwen35(header: _Header) -> None:
    own = header.own
    has_groups = own.get("ssm.group_count") != own.get("ssm.time_step_rank")
    if has_groups and not own.get("ssm.v_head_reordered", True):
        raise header.refuse("the delta rule's heads in their first order")
    heads = own.get("attention.head_count_kv")
    if isinstance(heads, list) and any(heads):  # 0 in a layer with the delta rule
        own["attention.head_count_kv"] = [count for count in heads if count]
        own.setdefault("attention.recurrent_layers", [not count for count in heads])
    header.rename(".ssm_dt$", ".ssm_dt.bias")


_MENDS: dict[str, Callable[[_Header], None]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "lfm2": _lfm2,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35,
}
