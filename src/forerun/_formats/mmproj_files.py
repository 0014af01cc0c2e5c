"""Which mmproj file, with a picture encoder, goes with a GGUF model, by the names of both.

Publishers write mmproj-MODEL-f16.gguf, MODEL.mmproj-f16.gguf, mmproj-model-f16-4B.gguf or just
mmproj-F16.gguf. llama.cpp's earlier cache puts OWNER_REPOSITORY_ before any of those.
"""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from forerun._formats.gguf_names import gguf_models, is_gguf, is_mmproj, unsplit
from forerun._formats.handles import ModelFiles

_FOLDER = "mmproj"  # in which some publishers keep them
_TYPES = ("f16", "bf16", "q8_0", "f32")  # the likeliest to be wanted first
_TYPE = re.compile(
    r"(?<![a-z\d])(?:[it]?q\d(?:_(?:\d|[a-z]{1,3}))*|b?fp?16|fp?32|..fp4)(?![a-z\d])"
)
_WORD = re.compile(r"(?:\d\.\d|[^\W_])+")  # 3.5 and 0.8b are one word each
_FILLERS = {"mmproj", "model", "gguf", "ggml", "ud", "i1"}
_SIZE = re.compile(r"e?\d+(\.\d+)?[bm]")
_REPOSITORY = re.compile(r"[^_]+_.+?[-_.]gguf_", re.IGNORECASE)


def mmprojs_beside(model: Path, files: ModelFiles) -> list[Path]:
    """For a GGUF file, the likeliest first. Only their headers can show that they fit."""
    model = model.absolute()
    root = files.repository_root(model) or model.parent
    if root == model.parent and root.name.lower() in model.name.lower().rpartition("-0000")[0]:
        root = root.parent  # parts often lie in a folder named for their type
    folders = [at for at in model.parents if at.is_relative_to(root)]
    names: list[str] = []
    for folder in (*folders, root / _FOLDER):
        with contextlib.suppress(OSError):
            found = filter(os.path.isfile, (f for f in folder.iterdir() if is_gguf(f.name)))
            names += [file.relative_to(root).as_posix() for file in found]
    return [root / name for name in gguf_mmprojs(names, model.relative_to(root).as_posix())]


def gguf_mmprojs(names: Collection[str], model: str) -> list[str]:
    """Among a repository's or a folder's files, those that may be this model's, likeliest first."""
    own, type = _words(model), _type(model)
    others = [words for words in map(_words, gguf_models(names)) if words != own]
    above = list(PurePosixPath(model).parents)  # the nearest first
    above.append(PurePosixPath(_FOLDER))

    def may_fit(name: str) -> bool:
        if PurePosixPath(name).parent not in above or _repository(name) != _repository(model):
            return False
        if (words := _words(name)) <= own:
            return True
        sizes = [set(filter(_SIZE.fullmatch, each)) for each in (words, own)]
        if all(sizes) and sizes[0].isdisjoint(sizes[1]):
            return False
        # A renamed or fine-tuned model, which no other here resembles as much.
        shared = len(words & own)
        return all(len(words & other) < shared for other in others) and (
            not others or 2 * shared > len(words)
        )

    def rank(name: str) -> tuple[int, bool, int, bool, int, str]:
        words, its = _words(name), _type(name)
        usual = _TYPES.index(its) if its in _TYPES else len(_TYPES)
        near = above.index(PurePosixPath(name).parent)
        return (
            near,
            not words <= own,
            -len(words & own),
            its != type or its not in _TYPES,
            usual,
            name,
        )

    return sorted((name for name in set(names) if is_mmproj(name) and may_fit(name)), key=rank)


def _words(name: str) -> set[str]:
    """Those that say which model it is."""
    base = unsplit(name).rpartition("/")[2].lower()
    return set(_WORD.findall(_TYPE.sub("", base))) - _FILLERS


def _type(name: str) -> str:
    found = _TYPE.search(name.rpartition("/")[2].lower())
    return (found[0] if found else "").replace("fp", "f")


def _repository(name: str) -> str:
    found = _REPOSITORY.match(name.rpartition("/")[2])
    return found[0] if found else ""
