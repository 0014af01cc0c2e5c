"""A model as its files describe it, before any backend has read a weight."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun._errors import ModelError, SettingError
from forerun._formats.gguf import GgufFile
from forerun._formats.tensors import StoredTensor
from forerun._models.config import Config
from forerun._models.family import Family
from forerun._models.network import Network
from forerun._settings.generation import check_settings


@dataclass(frozen=True)
class Checkpoint:
    family: Family
    network: Network
    files: Path | GgufFile  # the folder or GGUF file that has the model's own tokenizer
    end_tokens: frozenset[int]
    sampling: dict[str, Any]  # the generation settings that its makers chose
    suppressed: frozenset[int]  # tokens that its makers do not let it write
    tensors: Mapping[str, StoredTensor]  # all that its files have
    notes: tuple[str, ...] = ()  # for the user: about what its files say
    system: str | None = None  # its own system text, for a chat that has none
    projector: Path | GgufFile | None = None  # a manifest's mmproj file, or one within its model
    adapter: Path | None = None  # a manifest's LoRA adapter, for every request


class OnlyAHead(ModelError):
    """What was named as a model is a draft head."""


def only_a_head(path: Path) -> OnlyAHead:
    return OnlyAHead(f"{path} is a draft head, not a model; give it to its model as draft_head")


def sampling_defaults(config: Config, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` gives the config's key for each setting."""
    try:
        return check_settings({setting: config.get(key) for setting, key in keys.items()})
    except SettingError as error:
        raise ModelError(f"in {config.path}, {error}") from None


def unknown_family(path: Path, name: str, known: Iterable[str]) -> ModelError:
    return ModelError(
        f"{path} is of the family {name!r}, which is not supported; "
        f"use one of {', '.join(dict.fromkeys(known))}"
    )
