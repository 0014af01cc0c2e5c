"""An adapter in the folder that PEFT saves."""

import math
import re
from collections import defaultdict
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import damaged, read_json
from forerun._formats.handles import ModelFiles
from forerun._formats.safetensors import read_header
from forerun._formats.tensors import StoredTensor
from forerun._models.config import Config
from forerun._models.lora.stored import Factors, StoredAdapter, paired, unsupported

_CONFIG, _WEIGHTS, _PICKLE = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"

_VARIANTS = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "modules_to_save": "fully trained modules",
    "trainable_token_indices": "trainable tokens",
    "lora_bias": "trained biases",
    "layer_replication": "replicated layers",
    "target_parameters": "an adapter on experts or other bare parameters",
}
_ALORA = "alora_invocation_tokens", "invocation_string"
# The others, such as PiSSA, take their start out of the base's weights.
_PLAIN_INITS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_READ = (
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("init_lora_weights", "base_model_name_or_path"),
)
# These concern only training, or say no more than the tensors' names and shapes do.
_HARMLESS = (
    *("task_type", "auto_mapping", "peft_version", "revision", "inference_mode", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("fan_in_fan_out", "ensure_weight_tying", "qalora_group_size", "megatron_core"),
    *("megatron_config", "loftq_config", "eva_config", "corda_config", "astra_config"),
    *("lora_ga_config", "velora_config", "runtime_config"),
)

_FACTOR = re.compile(r"(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")
_COPY = re.compile(r"(.+?)(?:\.base_layer)?\.weight")
_WRAPPER = re.compile(r"^(?:_orig_mod\.)?(?:base_model\.model\.)?(?:_orig_mod\.)?")
# Where the language model is depends on the class that was trained, and on transformers' version.
_PLACE = re.compile(r"^(?:(?:model|transformer|language_model|text_model)\.)*")


def read_peft(folder: Path, files: ModelFiles) -> StoredAdapter:
    config = Config(folder / _CONFIG, read_json(folder / _CONFIG, files))
    notes = _check_variant(folder, config)
    if not files.exists(folder / _WEIGHTS) and (folder / _PICKLE).exists():
        raise ModelError(
            f"{folder} has only pickled weights, which can run code and are never loaded; load it "
            "with peft, and save it with save_pretrained(safe_serialization=True)"
        )
    halves, copies = defaultdict[str, dict[str, StoredTensor]](dict), dict[str, StoredTensor]()
    for name, tensor in read_header(folder / _WEIGHTS, files).items():
        key = _WRAPPER.sub("", name)
        if factor := _FACTOR.fullmatch(key):
            place, key = halves[factor[1]], factor[2].lower()
        elif (copy := _COPY.fullmatch(key)) and "lora_" not in key:
            place, key = copies, _PLACE.sub("", copy[1])
        else:
            what = "trained biases" if key.endswith("bias") else "a tensor that is no LoRA factor"
            raise unsupported(folder, f"{what} ({name})")
        if place.setdefault(key, tensor) is not tensor:
            raise damaged(tensor.path, f"it has {name} under two names")

    modules = {}
    for key, both in halves.items():
        a, b = paired(folder / _WEIGHTS, key, both)
        if (module := _PLACE.sub("", key)) in modules:
            raise damaged(a.path, f"it has {module} under two names")
        modules[module] = Factors(a, b, _scale(config, key, b))
    base = config.get("base_model_name_or_path")
    return StoredAdapter(
        path=folder,
        architecture=None,
        modules=modules,
        copies=copies,
        trained_on=base if isinstance(base, str) else None,
        notes=notes,
    )


def _check_variant(folder: Path, config: Config) -> tuple[str, ...]:
    """Refuses all but plain LoRA. Returns notes on the keys that other tools have added."""
    if (kind := config.text("peft_type")).upper() != "LORA":
        raise unsupported(folder, f"the peft_type {kind!r}", "use a LoRA adapter")
    for key in _ALORA:
        if config.get(key):
            raise unsupported(folder, f"aLoRA's invocation ({key})", "use a plain LoRA adapter")
    for key, what in _VARIANTS.items():
        if config.get(key):
            raise unsupported(folder, f"{what} ({key})")
    start = config.get("init_lora_weights", True)
    if (start.lower() if isinstance(start, str) else start) not in _PLAIN_INITS:
        raise unsupported(
            folder,
            f"a start that changed the base's weights (init_lora_weights={start!r})",
            "save it with peft's path_initial_model_for_weight_conversion, or merge it",
        )
    unknown = [key for key in config.values if key not in _READ + _HARMLESS and config.get(key)]
    for key in unknown:
        if key.startswith("use_") or key.endswith("_config"):  # as PEFT names its variants
            raise unsupported(folder, f"an unknown variant of LoRA ({key})")
    keys = ", ".join(map(repr, unknown))
    return (f"{config.path} has keys that are not known, and not used: {keys}",) if keys else ()


def _scale(config: Config, module: str, b: StoredTensor) -> float:
    """`module` has its full name, which the patterns are written for."""
    ranks, key = _setting(config, "rank_pattern", module, "r")
    rank = ranks.count(key, 8)
    if b.shape[1] != rank:
        raise ModelError(
            f"tensor {b.name} in {b.path} has rank {b.shape[1]}, but {config.path.name} calls for "
            f"{rank}; check that the two files belong together"
        )
    alphas, key = _setting(config, "alpha_pattern", module, "lora_alpha")
    alpha = alphas.optional_number(key, 8) or 0.0
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)


def _setting(config: Config, patterns: str, module: str, usual: str) -> tuple[Config, str]:
    """Where a module's value is: at the first pattern that its name ends in, or the usual key."""
    section = config.section(patterns)
    for pattern in section.values:
        if pattern not in section:
            raise section.invalid(pattern, "a number")
        try:
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return section, pattern
        except (re.error, OverflowError, RecursionError):
            raise config.invalid(patterns, "an object whose keys are regular expressions") from None
    return config, usual
