"""Where a GGUF model's picture encoder lies: beside it, or at a source that the user names."""

import contextlib
import os
from pathlib import Path

from forerun._formats.gguf import gguf_says
from forerun._formats.gguf_names import is_gguf
from forerun._formats.handles import ModelFiles
from forerun._formats.mmproj_names import FOLDER, gguf_mmprojs
from forerun._formats.ollama_store import only_layer
from forerun._formats.source import is_program, locate


def locate_mmproj(source: str, *, progress: bool) -> Path:
    """A file, or the mmproj file of a folder or a repository. Downloaded if need be."""
    return only_layer(locate(source, progress=progress, kind="mmproj"), "projector")


def holds_mmproj(path: Path, files: ModelFiles) -> bool:
    """By the start of its header."""
    if path.is_dir() or is_program(path):
        return False
    return gguf_says(path, "general.architecture", "clip", files)


def mmprojs_beside(model: Path, files: ModelFiles) -> list[Path]:
    """For a GGUF file, the likeliest first. Only their headers can show that they fit."""
    model = model.absolute()
    root = files.repository_root(model)
    if not root:  # parts often lie in a folder named for their type
        in_own_folder = model.parent.name.lower() in model.name.lower().rpartition("-0000")[0]
        root = model.parent.parent if in_own_folder else model.parent
    names: list[str] = []
    for folder in (*(at for at in model.parents if at.is_relative_to(root)), root / FOLDER):
        with contextlib.suppress(OSError):
            found = filter(os.path.isfile, (f for f in folder.iterdir() if is_gguf(f.name)))
            names += [file.relative_to(root).as_posix() for file in found]
    return [root / name for name in gguf_mmprojs(names, model.relative_to(root).as_posix())]
