"""The GGUF files that LM Studio and llama.cpp have downloaded, which are only ever read."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from forerun._errors import ModelError
from forerun._formats.files import read_json, read_text
from forerun._formats.gguf_names import gguf_models, is_gguf, named_models, part_names
from forerun._formats.hub_cache import hub_folder, repositories

LMSTUDIO_VARIABLE = "FORERUN_LMSTUDIO_MODELS"
_GUESSED_REPOSITORY = re.compile(r"([^_]+)_(.+?[-_.]gguf)_", re.IGNORECASE)


def lmstudio_folders() -> list[Path]:
    if chosen := os.environ.get(LMSTUDIO_VARIABLE):
        return [_expanded(chosen)]
    homes, moved = [_expanded("~/.lmstudio"), _expanded("~/.cache/lm-studio")], []
    with contextlib.suppress(ModelError, ValueError):
        if pointer := read_text(_expanded("~/.lmstudio-home-pointer")).strip().strip('"'):
            homes.insert(0, Path(pointer))
    for home in homes:
        with contextlib.suppress(ModelError, ValueError):
            folder = read_json(home / "settings.json").get("downloadsFolder")
            moved += [_expanded(folder)] if folder and isinstance(folder, str) else []
    return list(dict.fromkeys([*moved, *(home / "models" for home in homes)]))


def lmstudio_models() -> dict[str, Path]:
    """By source. They lie in PUBLISHER/MODEL/, beside models for MLX, which have no GGUF file."""
    found: dict[str, Path] = {}
    for folder in lmstudio_folders():
        for repository in _glob(folder, "[!.]*/[!.]*"):
            paths = [*_glob(repository, "*"), *_glob(repository, "*/*")]
            name = repository.relative_to(folder).as_posix()
            for file, first in _whole_models(repository, paths):
                found.setdefault(f"lmstudio:{name}:{file}", first)
    return found


def llama_cpp_folder() -> Path:
    if chosen := os.environ.get("LLAMA_CACHE"):
        return _expanded(chosen)
    try:
        return platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    except RuntimeError:  # a user with no home
        return Path(os.devnull, "llama.cpp")


def llama_cpp_models() -> dict[str, Path]:
    """By source.

    Today's llama.cpp keeps what -hf fetches as Hugging Face's cache does, and in that very cache
    unless LLAMA_CACHE is set. Earlier releases wrote OWNER_MODEL_FILE, and a file
    manifest=OWNER=MODEL=TAG.json. What comes from a URL has the file's own name.
    """
    folder, found = llama_cpp_folder(), dict[str, Path]()
    if os.path.realpath(folder) != os.path.realpath(hub_folder()):
        for repository in repositories(folder):
            with contextlib.suppress(OSError):
                for file in named_models(repository.file_names()):
                    if path := repository.find(file, weights=True):
                        found[f"llama.cpp:{repository.name}:{file}"] = path
    known = [path.name.split("=")[1:3] for path in _glob(folder, "manifest=*=*=*.json")]
    known.sort(key=lambda words: -len(words[1]))
    for file, first in _whole_models(folder, _glob(folder, "*")):
        guess = _GUESSED_REPOSITORY.match(file)
        for owner, model in [*known, *([guess.groups()] if guess else [])]:
            if file.startswith(prefix := f"{owner}_{model}_"):
                if gguf_models([own := file.removeprefix(prefix)]):  # or else a draft head
                    found.setdefault(f"llama.cpp:{owner}/{model}:{own}", first)
                break
        else:
            found[f"llama.cpp:{file}"] = first
    return found


def _whole_models(folder: Path, paths: Iterable[Path]) -> Iterator[tuple[str, Path]]:
    """Each model's name as one file, and its first part."""
    ggufs = filter(os.path.isfile, (path for path in paths if is_gguf(path.name)))
    names = {path.relative_to(folder).as_posix() for path in ggufs}
    for name, first in named_models(names).items():
        if names.issuperset(part_names(first)):
            yield name, folder / first


def _glob(folder: Path, pattern: str) -> list[Path]:
    with contextlib.suppress(OSError, ValueError):
        return sorted(folder.glob(pattern))
    return []


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - Path's version raises for a bad user
