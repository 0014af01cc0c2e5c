"""From what the user typed to a LoRA adapter on this machine: PEFT's folder, or a GGUF file."""

import os
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.gguf_names import gguf_models, is_gguf
from forerun._formats.names import ADAPTER_CONFIG
from forerun._formats.source import local_path, locate


def locate_adapter(source: str, *, progress: bool) -> Path:
    """A folder with adapter_config.json, or a file that should be GGUF. Downloaded if need be."""
    return local_adapter(source) or locate(source, progress=progress)


def local_adapter(source: str) -> Path | None:
    if (path := local_path(source)) is None:
        return None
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
    if len(found) == 1:
        return path / found[0]
    if found:
        raise ModelError(f"{path} holds several adapters; name one of {', '.join(found)}")
    raise ModelError(
        f"{path} holds no LoRA adapter; name a folder with {ADAPTER_CONFIG}, or a GGUF adapter"
    )
