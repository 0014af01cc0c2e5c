"""Which mmproj file, with a picture encoder, goes with a GGUF model, by the names of both.

Publishers write mmproj-MODEL-f16.gguf, MODEL.mmproj-f16.gguf, mmproj-model-f16-4B.gguf or just
mmproj-F16.gguf. llama.cpp's earlier cache puts OWNER_REPOSITORY_ before any of those.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from forerun._formats.gguf_names import gguf_models, is_gguf, is_mmproj, unsplit

FOLDER = "mmproj"  # in which some publishers keep them
_TYPES = ("f16", "bf16", "q8_0", "f32")  # the likeliest to be wanted first
_TYPE = re.compile(
    r"(?<![a-z\d])(?:[it]?q\d(?:_(?:[01k]|[sml]|x[sl]|xxs|nl))*|b?fp?16|fp?32|..fp4)(?![a-z\d])"
)
_WORD = re.compile(r"(?:\d\.\d|[^\W_])+")  # 3.5 and 0.8b are one word each
_FILLERS = {"mmproj", "model", "gguf", "ggml", "ud", "i1"}
_SIZE = re.compile(r"e?\d+(\.\d+)?[bm]")
_REPOSITORY = re.compile(r"[^_]+_.+?[-_.]gguf_", re.IGNORECASE)


def gguf_mmprojs(names: Collection[str], model: str) -> list[str]:
    """Among a repository's or a folder's files, those that may be this model's, likeliest first."""
    own, type = _words(model), _type(model)
    others = [words for words in map(_words, gguf_models(names)) if words != own]
    folders = [*PurePosixPath(model).parents, PurePosixPath(FOLDER)]  # the nearest first

    def may_fit(name: str) -> bool:
        if PurePosixPath(name).parent not in folders:
            return False
        if (words := _words(name)) <= own:
            # In llama.cpp's cache it says whose it is, and that is never a prefix of another's.
            return _repository(name) in ("", _repository(model))
        sizes = [set(filter(_SIZE.fullmatch, each)) for each in (words, own)]
        if _repository(name) != _repository(model) or (all(sizes) and not sizes[0] & sizes[1]):
            return False
        # A renamed or fine-tuned model: alone here, or much more like it than the others are.
        shared = len(words & own)
        return all(len(words) < 2 * shared > 2 * len(words & other) for other in others)

    def rank(name: str) -> tuple[object, ...]:
        words, same_type = _words(name), type in _TYPES and _type(name) == type
        near = folders.index(PurePosixPath(name).parent)
        return near, not words <= own, -len(words & own), not same_type, _by_type(name)

    return sorted((name for name in set(names) if is_mmproj(name) and may_fit(name)), key=rank)


def distinct_mmprojs(names: Collection[str], selector: str | None) -> list[str]:
    """One file for each model. `selector` is a file's name, or a type such as F16."""
    if selector and selector in names and is_gguf(selector):
        return [selector]
    chosen: dict[frozenset[str], str] = {}
    for name in sorted(filter(is_mmproj, names), key=_by_type):
        if not selector or _type(name) == selector.lower():
            chosen.setdefault(_words(name), name)
    return sorted(chosen.values())


def _words(name: str) -> frozenset[str]:
    """Those that say which model it is."""
    base = unsplit(name).rpartition("/")[2].lower()
    return frozenset(_WORD.findall(_TYPE.sub("", base))) - _FILLERS


def _type(name: str) -> str:
    found = _TYPE.search(name.rpartition("/")[2].lower())
    return (found[0] if found else "").replace("fp", "f")


def _by_type(name: str) -> tuple[int, str]:
    return (_TYPES.index(_type(name)) if _type(name) in _TYPES else len(_TYPES)), name


def _repository(name: str) -> str:
    found = _REPOSITORY.match(name.rpartition("/")[2])
    return found[0] if found else ""
