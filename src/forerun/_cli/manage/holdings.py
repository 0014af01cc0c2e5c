"""What each model takes up in the two caches."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from forerun import ModelError
from forerun._formats.gguf_names import gguf_heads, gguf_models, is_gguf, part_names, unsplit
from forerun._formats.hub_cache import PARTIAL, Repository, repositories
from forerun._formats.packed import packed_files, packed_sources
from forerun._formats.safetensors import INDEX, SINGLE
from forerun._formats.source import local_path


@dataclass(frozen=True)
class Holding:
    source: str  # as --model takes it
    path: Path | None  # None if its files are incomplete or gone
    downloaded_bytes: int | None  # None for the user's own files
    packed_bytes: int


def holdings() -> list[Holding]:
    found, claimed = [], set()
    for repository in repositories():
        found += _downloads(repository)
        claimed.update(packed_files(repository.links()))
    own: dict[Path, list[Path]] = {}
    for packed, source in packed_sources().items():
        if packed not in claimed:
            model = source.parent if source.suffix == ".safetensors" else source
            own.setdefault(model, []).append(packed)
    for path, files in sorted(own.items()):
        found.append(Holding(str(path), local_path(str(path)), None, size_of(files)))
    return found


def gguf_links(repository: Repository, model: str) -> list[Path]:
    """The parts of one GGUF model, in every revision."""
    parts = set(part_names(model))
    return [link for link, name in repository.links().items() if name in parts]


def own_files(path: Path) -> list[Path]:
    """The files of the model at this path from which packed weights may have been made."""
    if path.is_dir():
        return [
            file for file in path.glob("*") if file.suffix == ".safetensors" or is_gguf(file.name)
        ]
    return [path.with_name(name) for name in part_names(path.name)]


def size_of(paths: Iterable[Path]) -> int:
    total = 0
    for path in {path.resolve() for path in paths}:
        with contextlib.suppress(OSError):  # another process may just have renamed it
            total += path.stat().st_size
    return total


def _downloads(repository: Repository) -> list[Holding]:
    def holding(selector: str | None, files: list[Path]) -> Holding:
        try:
            path = repository.find(selector, weights=True)
        except ModelError:  # a damaged index
            path = None
        if path and selector is None and path.is_file():
            path = None  # that GGUF file has a line of its own
        source = repository.name if selector is None else f"{repository.name}:{selector}"
        return Holding(source, path, size_of(files), size_of(packed_files(files)))

    found, taken, names = [], set[Path](), repository.file_names()
    for model in (*gguf_models(names), *gguf_heads(names)):
        links = gguf_links(repository, model)
        short = unsplit(model)
        found.append(holding(short if gguf_models(names, short) == [model] else model, links))
        taken.update(link.resolve() for link in links)
    rest = [
        file for file in (*repository.links(), *repository.blobs()) if file.resolve() not in taken
    ]
    # Repositories without such weights are other programs' business.
    if names & {SINGLE, INDEX} or any(file.suffix == PARTIAL for file in rest):
        found.insert(0, holding(None, rest))
    return found
