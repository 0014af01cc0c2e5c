"""Which files of a repository a folder model or a PEFT adapter is read from."""

import re
from collections.abc import Collection

from forerun._formats.names import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"
MODULES = "modules.json"  # of sentence-transformers
PREPROCESSOR = "preprocessor_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
# MODULES comes last, so that having it means having the others.
SENTENCE_FILES = ("config_sentence_transformers.json", "sentence_bert_config.json", MODULES)

_TEXT_FILES = (*TEMPLATE_FILES, "processor_config.json", "special_tokens_map.json", "vocab.txt")
_OLD_SENTENCE_FILES = ("sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_CONFIG_FILES = ("config.json", "generation_config.json")
_TEMPLATE = re.compile(r"additional_chat_templates/.*\.jinja")
_OF_A_MODULE = re.compile(r"[1-9]\d*_\w+/(config\.json|model\.safetensors)")


def small_files(names: Collection[str], *, weights: bool) -> list[str]:
    """All but the main weights, in the order of a download. Without `weights`, a tokenizer's."""
    wanted = sorted(filter(_TEMPLATE.fullmatch, names))
    wanted += [*_TEXT_FILES, *_CONFIG_FILES, *TOKENIZER_FILES]
    if "vocab.txt" in names and "tokenizer.json" not in names:
        wanted.append("added_tokens.json")
    if weights:
        modules = sorted(filter(is_of_a_module, names)) if MODULES in names else []
        wanted += [PREPROCESSOR, *modules, *_OLD_SENTENCE_FILES, *SENTENCE_FILES]
    return [name for name in wanted if name in names]


def is_of_a_module(name: str) -> bool:
    """Such as 1_Pooling/config.json or 2_Dense/model.safetensors."""
    return bool(_OF_A_MODULE.fullmatch(name))


def adapter_folders(names: Collection[str]) -> list[str]:
    """Those with an adapter's config. The repository's top is ""."""
    parts = (name.rpartition("/") for name in names)
    return sorted(folder for folder, _, file in parts if file == ADAPTER_CONFIG)


def in_folder(folder: str, file: str) -> str:
    return f"{folder}/{file}" if folder else file


def adapter_small_files(names: Collection[str], folder: str) -> list[str]:
    """Its config, and the tokenizer and templates that were saved with it."""
    prefix = in_folder(folder, "")
    own = {name.removeprefix(prefix) for name in names if name.startswith(prefix)}
    wanted = small_files(own.difference(_CONFIG_FILES), weights=False)
    return [prefix + name for name in (*wanted, ADAPTER_CONFIG)]
