"""What each model takes up in the two caches, or in another program's store."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from forerun import ModelError
from forerun._formats.gguf_names import gguf_heads, gguf_models, is_gguf, part_names, unsplit
from forerun._formats.hub_cache import PARTIAL, Repository, repositories
from forerun._formats.local_models import stored_models
from forerun._formats.names import PROGRAMS
from forerun._formats.ollama_store import is_manifest, weights_at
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
            found.append(Holding(source, path, size_of(files), size_of(copies), program))
    own: dict[Path, list[Path]] = {}
    for packed, file in packed_sources().items():
        if packed not in claimed:
            own.setdefault(file.parent if file.suffix == ".safetensors" else file, []).append(
                packed
            )
    for path, files in sorted(own.items()):
        found.append(Holding(str(path), local_path(str(path)), None, size_of(files), "path"))
    return found


def gguf_links(repository: Repository, model: str) -> list[Path]:
    """The parts of one GGUF model, in every revision that the repository sees."""
    parts = set(part_names(model))
    return [link for link, name in repository.links().items() if name in parts]


def own_files(path: Path) -> list[Path]:
    """The files of the model at this path from which packed weights may have been made."""
    if path.is_dir():
        return [
            file for file in path.glob("*") if file.suffix == ".safetensors" or is_gguf(file.name)
        ]
    if is_manifest(path):
        with contextlib.suppress(ModelError):
            return weights_at(path)
        return []
    return [path.with_name(name) for name in part_names(path.name)]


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
    def holding(selector: str | None, files: list[Path]) -> Holding:
        try:
            path = repository.find(selector, weights=True)
        except ModelError:  # a damaged index
            path = None
        if path and selector is None and path.is_file():
            path = None  # that GGUF file has a line of its own
        packed = size_of(packed_files(files))
        return Holding(repository.source(selector), path, size_of(files), packed, "hub")

    found, taken, names = [], set[Path](), set(links.values())
    for model in (*gguf_models(names), *gguf_heads(names)):
        parts = [link for link in gguf_links(repository, model) if link in links]
        short = unsplit(model)
        found.append(holding(short if gguf_models(names, short) == [model] else model, parts))
        taken.update(link.resolve() for link in parts)
    rest = [file for file in (*links, *blobs) if file.resolve() not in taken]
    # Repositories without such weights are other programs' business.
    if names & {SINGLE, INDEX} or any(file.suffix == PARTIAL for file in rest):
        found.insert(0, holding(None, rest))
    return found
