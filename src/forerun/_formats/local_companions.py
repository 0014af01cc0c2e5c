"""What a path of the user's means as an adapter, or as an mmproj file."""

import os
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf_names import gguf_models, is_gguf
from forerun._formats.mmproj_names import distinct_mmprojs
from forerun._formats.names import ADAPTER_CONFIG


def local_adapter(path: Path) -> Path:
    if not path.is_dir():
        if not is_gguf(path.name) and os.path.lexists(path.with_name(ADAPTER_CONFIG)):
            return path.parent
        if path.suffix in (".safetensors", ".json", ".bin"):
            raise ModelError(f"{path} has no {ADAPTER_CONFIG} beside it; copy PEFT's whole folder")
        return path
    if os.path.lexists(path / ADAPTER_CONFIG):
        return path
    found = gguf_models([file.name for file in path.glob("*")])
    found = found or sorted(file.parent.name for file in path.glob(f"*/{ADAPTER_CONFIG}"))
    if not found:
        raise ModelError(
            f"{path} holds no LoRA adapter; name a folder with {ADAPTER_CONFIG}, or a GGUF adapter"
        )
    return _only(path, found, "adapters")


def local_mmproj(path: Path) -> Path:
    if not path.is_dir():
        return path
    if not (found := distinct_mmprojs([file.name for file in path.glob("*")], None)):
        raise ModelError(f"{path} holds no mmproj file; name the picture encoder's GGUF file")
    return _only(path, found, "mmproj files")


def _only(folder: Path, found: list[str], what: str) -> Path:
    if len(found) > 1:
        raise ModelError(f"{folder} holds several {what}; name one of {', '.join(found)}")
    return folder / found[0]
