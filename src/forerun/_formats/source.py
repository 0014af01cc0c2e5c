"""From what the user typed to a folder or a file on this machine."""

import os
import re
from pathlib import Path

from forerun._errors import ModelError

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*(?:/\w[\w.-]*)?)(?::(?P<file>.+))?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".safetensors", ".json", ".pte", ".onnx")


def locate(source: str, *, progress: bool, weights: bool = True) -> Path:
    """A model's folder or single file, downloaded if need be. A local path wins over a hub name."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path's version raises for a bad user
    if os.path.exists(path):  # noqa: PTH110 - and this one for a name that is too long
        return _model_at(path)
    match = _HUB_NAME.fullmatch(source)
    if not match or match["name"].lower().endswith(_FILE_ENDINGS):
        raise ModelError(
            f"there is no file or folder {source}; give a path that exists, or a Hugging Face "
            "name such as owner/model"
        )
    from forerun._formats import hub

    return hub.fetch(match["name"], match["file"], progress=progress, weights=weights)


def _model_at(path: Path) -> Path:
    if not path.is_dir():
        return path.parent if path.suffix in (".safetensors", ".json") else path
    files = sorted(path.glob("*.gguf"))
    if not files or any(path.glob("*.safetensors")):
        return path
    if len(files) > 1:
        names = ", ".join(file.name for file in files)
        raise ModelError(f"{path} holds several GGUF files; name one of {names}")
    return files[0]
