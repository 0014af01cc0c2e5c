"""What each model takes up in the two caches, or in another program's store."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from forerun import ModelError
from forerun._formats.folder_names import ADAPTER_WEIGHTS, adapter_folders, is_of_a_module
from forerun._formats.gguf_names import (
    gguf_heads,
    gguf_models,
    is_gguf,
    is_mmproj,
    part_names,
    unsplit,
)
from forerun._formats.handles import ModelFiles
from forerun._formats.hub_cache import PARTIAL, Repository, repositories
from forerun._formats.local_models import stored_models
from forerun._formats.mmproj_files import mmprojs_beside
from forerun._formats.mmproj_names import gguf_mmprojs
from forerun._formats.names import PROGRAMS
from forerun._formats.ollama_store import is_manifest, read_manifest
from forerun._formats.packed import packed_files, packed_sources
from forerun._formats.safetensors import INDEX, SINGLE
from forerun._formats.source import local_path


@dataclass(frozen=True)
class Holding:
    source: str  # as --model takes it
    path: Path | None  # None if its files are incomplete or gone
    downloaded_bytes: int | None  # None for the user's own files
    packed_bytes: int
    origin: str  # "hub", "path", or another program


def holdings() -> list[Holding]:
    found, claimed = [], set()
    for repository in repositories():
        with contextlib.suppress(PermissionError):  # another user's
            found += _downloads(repository)
            claimed.update(packed_files(repository.links()))
    for program in PROGRAMS:
        for source, path in stored_models(program).items():
            claimed.update(copies := packed_files(files := own_files(path)))
            size = size_of([*files, *_mmproj(path)])
            found.append(Holding(source, path, size, size_of(copies), program))
    own: dict[Path, list[Path]] = {}
    for packed, file in packed_sources().items():
        if packed not in claimed:
            own.setdefault(model_of(file), []).append(packed)
    for path, files in sorted(own.items()):
        found.append(Holding(str(path), local_path(str(path)), None, size_of(files), "path"))
    return found


def model_of(file: Path) -> Path:
    """The folder or GGUF file of the user's, for a file that weights were packed from."""
    if file.suffix != ".safetensors":
        return file
    return file.parents[1] if is_of_a_module(f"{file.parent.name}/{file.name}") else file.parent


def gguf_links(repository: Repository, model: str) -> list[Path]:
    """The parts of one GGUF model, in every revision that the repository sees."""
    parts = set(part_names(model))
    return [link for link, name in repository.links().items() if name in parts]


def folder_links(repository: Repository, folder: str) -> list[Path]:
    return [link for link, name in repository.links().items() if name.startswith(f"{folder}/")]


def own_files(path: Path) -> list[Path]:
    """The files of the model at this path from which packed weights may have been made."""
    if path.is_dir():
        top = [f for f in path.glob("*") if f.suffix == ".safetensors" or is_gguf(f.name)]
        inner = path.glob("*/*.safetensors")
        return top + [file for file in inner if is_of_a_module(file.relative_to(path).as_posix())]
    if is_manifest(path):
        with ModelFiles() as files, contextlib.suppress(ModelError):
            manifest = read_manifest(path, files)
            return [*manifest.weights, *manifest.layers.get("adapter", ())]
        return []
    return [path.with_name(name) for name in part_names(path.name)]


def _mmproj(path: Path) -> list[Path]:
    """Of a model in another program's store: one file, or none."""
    with ModelFiles() as files, contextlib.suppress(ModelError):
        if not is_manifest(path):
            return mmprojs_beside(path, files)[:1]
        return read_manifest(path, files).layers.get("projector", [])[:1]
    return []


def size_of(paths: Iterable[Path]) -> int:
    total = 0
    for path in {path.resolve() for path in paths}:
        with contextlib.suppress(OSError):  # another process may just have renamed it
            total += path.stat().st_size
    return total


def _downloads(repository: Repository) -> list[Holding]:
    """A pinned revision has lines of its own. The files that it shares count for each."""
    pinned = [revision for revision in repository.revisions() if revision.revision]
    theirs = {link for revision in pinned for link in revision.links()}
    links = {link: name for link, name in repository.links().items() if link not in theirs}
    linked = {link.resolve() for link in theirs}
    blobs = [blob for blob in repository.blobs() if blob.resolve() not in linked]
    found = _of_revision(repository, links, blobs)
    return found + [each for one in pinned for each in _of_revision(one, one.links(), [])]


def _of_revision(
    repository: Repository, links: dict[Path, str], blobs: list[Path]
) -> list[Holding]:
    def holding(
        selector: str | None, files: list[Path], companions: Iterable[Path] = ()
    ) -> Holding:
        try:
            path = repository.find(selector, weights=True)
        except ModelError:  # a damaged index
            path = None
        if path and selector is None and path.is_file():
            path = None  # that GGUF file has a line of its own
        packed = size_of(packed_files(files))
        return Holding(
            repository.source(selector), path, size_of([*files, *companions]), packed, "hub"
        )

    found, taken, names = [], set[Path](), set(links.values())
    # A picture encoder counts for each model that uses it, and else has a line of its own.
    mmprojs = {model: gguf_mmprojs(names, model)[:1] for model in gguf_models(names)}
    spare = sorted(set(filter(is_mmproj, names)).difference(*mmprojs.values()))
    for model in (*mmprojs, *gguf_heads(names), *spare):
        parts = [link for link in gguf_links(repository, model) if link in links]
        short = unsplit(model)
        mmproj = [link for link, name in links.items() if name in mmprojs.get(model, ())]
        selector = short if gguf_models(names, short) == [model] else model
        found.append(holding(selector, parts, mmproj))
        taken.update(link.resolve() for link in (*parts, *mmproj))
    for folder in filter(None, adapter_folders(names)):
        parts = [link for link in folder_links(repository, folder) if link in links]
        found.append(holding(folder, parts))
        taken.update(link.resolve() for link in parts)
    rest = [file for file in (*links, *blobs) if file.resolve() not in taken]
    # Repositories without such weights are other programs' business.
    if names & {SINGLE, INDEX, ADAPTER_WEIGHTS} or any(file.suffix == PARTIAL for file in rest):
        found.insert(0, holding(None, rest))
    return found
