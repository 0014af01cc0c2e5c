"""An adapter as its files hold it, in either format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.tensors import BLOCKS, StoredTensor

MERGE = "merge it into its base model with the tool that trained it, and load the result"


class Factors(NamedTuple):
    a: StoredTensor  # (rank, inputs); but (tokens, rank) for an embedding in GGUF
    b: StoredTensor  # (outputs, rank)
    scale: float


@dataclass(frozen=True, kw_only=True)
class StoredAdapter:
    """Modules have the names in a family's tables of tensors."""

    path: Path
    architecture: str | None  # of a GGUF file, whose rows are in llama.cpp's order; else None
    modules: Mapping[str, Factors]
    copies: Mapping[str, StoredTensor] = field(default_factory=dict)  # of the base's own matrices
    trained_on: str | None = None
    notes: tuple[str, ...] = ()


def unsupported(path: Path, what: str, remedy: str = MERGE) -> ModelError:
    return ModelError(f"the adapter {path} has {what}, which is not supported; {remedy}")


def paired(
    path: Path, module: str, halves: Mapping[str, StoredTensor]
) -> tuple[StoredTensor, StoredTensor]:
    """A module's A and B, out of those under the keys "a" and "b"."""
    for letter in "ab":
        if letter not in halves:
            raise damaged(path, f"it has no lora_{letter} for {module}")
        require_matrix(halves[letter])
    return halves["a"], halves["b"]


def require_matrix(tensor: StoredTensor) -> None:
    if tensor.type not in BLOCKS:
        what = f"the tensor {tensor.name} of type {tensor.type}"
        raise unsupported(tensor.path, what, "save it in float32, float16 or bfloat16")
    if not math.prod(tensor.shape):
        raise damaged(tensor.path, f"tensor {tensor.name} is empty")
    if len(tensor.shape) != 2:
        kind = "an adapter on experts" if "exp" in tensor.name else "factors that are no matrices"
        raise unsupported(tensor.path, f"{kind} ({tensor.name})")
