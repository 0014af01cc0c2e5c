"""Hugging Face's ordinary cache, read without the network and without its slow download code.

A repository's folder has blobs/, with each file's content under its hash; snapshots/REVISION/,
with links to those under the files' names; and refs/main, which names the newest revision.
"""

import contextlib
import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.gguf_names import distinct_models, part_names
from forerun._formats.safetensors import INDEX, SINGLE, shard_names

_PREFIX = "models--"
PARTIAL = ".incomplete"  # the ending of a blob whose download was interrupted


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repositories() -> list["Repository"]:
    names = sorted(path.name for path in hub_folder().glob(f"{_PREFIX}*") if path.is_dir())
    return [Repository(name.removeprefix(_PREFIX).replace("--", "/")) for name in names]


class Repository:
    def __init__(self, name: str) -> None:
        self.name = name
        self.folder = hub_folder() / (_PREFIX + name.replace("/", "--"))

    def newest(self) -> Path | None:
        """The snapshot that the main branch had when the hub was last asked."""
        with contextlib.suppress(OSError, ValueError):
            if revision := (self.folder / "refs/main").read_text().strip():
                return self.folder / "snapshots" / revision
        return None

    def find(self, selector: str | None, *, weights: bool) -> Path | None:
        """The model's folder or GGUF file, in the latest revision that is fully cached."""
        newest, branches = self.newest(), set()
        for reference in (self.folder / "refs").rglob("*"):
            with contextlib.suppress(OSError, ValueError):
                branches.add(reference.read_text().strip())
        # The main branch moves on as soon as one file of a later revision is fetched.
        earlier = [path for path in self._snapshots() if path.name not in branches]
        earlier.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        for snapshot in filter(None, [newest, *earlier]):
            if path := whole_model(snapshot, selector, weights=weights):
                return path
        return None

    def links(self) -> dict[Path, str]:
        """Every revision's files, each with its name in the repository."""
        return {
            snapshot / name: name for snapshot in self._snapshots() for name in _names(snapshot)
        }

    def file_names(self) -> set[str]:
        return set(self.links().values())

    def blobs(self) -> list[Path]:
        return [path for path in (self.folder / "blobs").glob("*") if path.is_file()]

    def delete(self, links: Collection[Path] | None = None) -> None:
        """Deletes these files, and the blobs that only they use; by default, everything."""
        from huggingface_hub import DeleteCacheStrategy

        kept = set() if links is None else self.links().keys() - set(links)
        folders, blobs = {self.folder}, set()
        if kept:
            wanted = {path.resolve() for path in links or ()} - {path.resolve() for path in kept}
            folders, blobs = set(), {blob for blob in self.blobs() if blob.resolve() in wanted}
            for link in links or ():
                link.unlink()
        # Newer huggingface_hub shares blobs between repositories, and clears those given cache_dir.
        fields = {field.name for field in dataclasses.fields(DeleteCacheStrategy)}
        shared: dict[str, Any] = {"cache_dir": hub_folder()} if "cache_dir" in fields else {}
        if folders and self.folder.is_symlink():
            raise ModelError(f"{self.folder} is a link to a folder of your own; delete it yourself")
        nothing: frozenset[Path] = frozenset()
        DeleteCacheStrategy(
            0, frozenset(blobs), nothing, frozenset(folders), nothing, **shared
        ).execute()
        for path in folders | blobs:  # the library only logs its failures
            if os.path.lexists(path):
                raise ModelError(f"cannot delete {path}; check who owns it")

    def _snapshots(self) -> list[Path]:
        return [path for path in (self.folder / "snapshots").glob("*") if path.is_dir()]


def whole_model(snapshot: Path, selector: str | None, *, weights: bool) -> Path | None:
    """The model's folder or GGUF file, if this snapshot has all that loading it takes."""
    files = _names(snapshot)
    if selector is None and not weights and "tokenizer.json" in files:
        return snapshot
    if selector is None and weights and "config.json" in files:
        sharded = INDEX in files and SINGLE not in files
        if files >= set(shard_names(snapshot / INDEX) if sharded else [SINGLE]):
            return snapshot
        if "tokenizer.json" in files:  # an interrupted download; GGUF repositories have configs too
            return None
    models = distinct_models(files, selector)
    if len(models) == 1 and files >= set(part_names(models[0])):
        return snapshot / models[0]
    return None


def _names(snapshot: Path) -> set[str]:
    return {str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()}
