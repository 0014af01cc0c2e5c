"""A model as its files describe it, before any backend has read a weight."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun._errors import ModelError, SettingError
from forerun._formats.gguf import GgufFile
from forerun._formats.tensors import FLOAT_TYPES, StoredTensor
from forerun._models.config import Config
from forerun._models.network import Network
from forerun._models.weight import Weight
from forerun._settings.generation import check_settings


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    files: Path | GgufFile  # where its own tokenizer is
    end_tokens: frozenset[int]
    sampling: dict[str, Any]  # the generation settings that its makers chose


def find_weight(
    tensors: Mapping[str, StoredTensor],
    names: Mapping[str, str],
    place: Path,
    role: str,
    layer: int | None,
    shape: tuple[int, ...],
) -> Weight:
    """The tensor that plays a role such as "query.weight", once it is known to fit."""
    part, ending = role.split(".")
    name = f"{names[part].format(layer)}.{ending}"
    if name not in tensors:
        raise ModelError(
            f"{place} has no tensor {name}, which its config calls for; "
            "check that the config and the weights belong together"
        )
    stored = tensors[name]
    stored.require_readable()
    if stored.shape != shape:
        raise ModelError(
            f"tensor {name} in {stored.path} has shape {list(stored.shape)}, but the config calls "
            f"for {list(shape)}; check that the config and the weights belong together"
        )
    if len(shape) == 1 and stored.type not in FLOAT_TYPES:
        raise ModelError(f"tensor {name} in {stored.path} is a quantised vector; convert it again")
    return Weight(role if layer is None else f"layers.{layer}.{role}", stored, shape)


def sampling_defaults(config: Config, keys: Mapping[str, str]) -> dict[str, Any]:
    """`keys` gives the config's key for each setting."""
    try:
        return check_settings({setting: config.get(key) for setting, key in keys.items()})
    except SettingError as error:
        raise ModelError(f"in {config.path}, {error}") from None


def require_grouping(config: Config, heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise ModelError(
            f"{config.path} has {heads} attention heads, which cannot be grouped over "
            f"{kv_heads} key-value heads; mend the config"
        )
