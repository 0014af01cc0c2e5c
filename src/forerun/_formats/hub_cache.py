"""Hugging Face's ordinary cache, read without the network and without its slow download code.

A repository's folder has blobs/, with each file's content under its hash; snapshots/REVISION/,
with links to those under the files' names; and refs/main, which names the newest revision. Tags and
other branches have their refs too, and so does a commit that Forerun was asked for by its hash.
"""

import contextlib
import dataclasses
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from forerun._errors import ModelError
from forerun._formats.folder_names import ADAPTER_WEIGHTS, adapter_folders, in_folder
from forerun._formats.gguf_names import distinct_models, part_names
from forerun._formats.mmproj_names import distinct_mmprojs
from forerun._formats.names import HubName, Kind
from forerun._formats.safetensors import INDEX, SINGLE, shard_names

_PREFIX = "models--"
PARTIAL = ".incomplete"  # the ending of a blob whose download was interrupted


def hub_folder() -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def repositories(cache: Path | None = None) -> list["Repository"]:
    """Those of Hugging Face's cache, or of another with its layout."""
    names = []
    with contextlib.suppress(OSError):
        folders = filter(os.path.isdir, (cache or hub_folder()).glob(f"{_PREFIX}*"))
        names = sorted(path.name.removeprefix(_PREFIX) for path in folders)
    return [Repository(name.replace("--", "/"), cache=cache) for name in names]


class Repository:
    """With a `revision`, it sees only that revision's files."""

    def __init__(self, name: str, revision: str | None = None, cache: Path | None = None) -> None:
        self.name, self.revision = name, revision
        self.folder = (cache or hub_folder()) / (_PREFIX + name.replace("/", "--"))

    def source(self, selector: str | None = None) -> str:
        return str(HubName(self.name, selector, self.revision))

    def newest(self) -> Path | None:
        """The snapshot that the revision or the main branch had when the hub was last asked."""
        with contextlib.suppress(OSError, ValueError):
            if commit := (self.folder / "refs" / (self.revision or "main")).read_text().strip():
                return self.folder / "snapshots" / commit
        if self.revision and re.fullmatch("[0-9a-f]{7,40}", self.revision):
            found = list((self.folder / "snapshots").glob(f"{self.revision}*"))
            return found[0] if len(found) == 1 else None
        return None

    def references(self) -> dict[str, str]:
        """The commit of each branch, tag and pinned commit."""
        commits, folder = {}, self.folder / "refs"
        for path in sorted(folder.rglob("*")):
            with contextlib.suppress(OSError, ValueError):
                commits[path.relative_to(folder).as_posix()] = path.read_text().strip()
        return commits

    def revisions(self) -> list["Repository"]:
        """Itself, if the main branch was ever fetched; and each other revision, under one name."""
        references = self.references()
        names = {commit: name for name, commit in references.items()}
        if main := references.get("main"):
            del names[main]
        else:
            names = {path.name: path.name for path in self._snapshots()} | names
        pinned = [Repository(self.name, name, self.folder.parent) for name in names.values()]
        return [self] * bool(main) + pinned

    def pin(self, commit: str) -> None:
        """Without a ref, a commit would pass for an earlier state of the main branch."""
        if self.revision == commit:
            (self.folder / "refs").mkdir(parents=True, exist_ok=True)
            (self.folder / "refs" / commit).write_text(commit)

    def find(self, selector: str | None, *, weights: bool, kind: Kind = "model") -> Path | None:
        """The model's folder or GGUF file, in the latest revision that is fully cached."""
        newest, branches = self.newest(), set(self.references().values())
        # The main branch moves on as soon as one file of a later revision is fetched.
        earlier = [path for path in self._snapshots() if path.name not in branches]
        earlier.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        for snapshot in filter(None, [newest, *earlier]):
            if path := whole_model(snapshot, selector, weights=weights, kind=kind):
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

        snapshot, everything = self.newest(), Repository(self.name).links().keys()
        kept = set() if links is None else everything - set(links)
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
                raise ModelError(f"cannot delete {path}; check who owns it or has it open")
        if self.revision and snapshot and snapshot.is_dir() and not _names(snapshot):
            shutil.rmtree(snapshot)
            for name, commit in self.references().items():
                if commit == snapshot.name:
                    (self.folder / "refs" / name).unlink()

    def _snapshots(self) -> list[Path]:
        if self.revision:
            return [path for path in [self.newest()] if path and path.is_dir()]
        return [path for path in (self.folder / "snapshots").glob("*") if path.is_dir()]


def source_of(snapshot: Path) -> str | None:
    """What `forerun download` takes for this folder, if it is a snapshot in the hub's cache."""
    folder = snapshot.parent.parent
    if snapshot.parent.name != "snapshots" or not folder.name.startswith(_PREFIX):
        return None
    repository = Repository(
        folder.name.removeprefix(_PREFIX).replace("--", "/"), cache=folder.parent
    )
    is_main = repository.newest() == snapshot
    return str(HubName(repository.name, revision=None if is_main else snapshot.name))


def whole_model(
    snapshot: Path, selector: str | None, *, weights: bool, kind: Kind = "model"
) -> Path | None:
    """The model's folder or GGUF file, if this snapshot has all that loading it takes.

    Where it has no model, an adapter counts as one.
    """
    files, folder = _names(snapshot), selector or ""
    if kind == "mmproj":
        found = distinct_mmprojs(files, selector)
        return snapshot / found[0] if len(found) == 1 else None
    model = _whole_model(snapshot, files, selector, weights)
    if folder in adapter_folders(files) and (kind == "adapter" or not model):
        return snapshot / folder if in_folder(folder, ADAPTER_WEIGHTS) in files else None
    return None if kind == "adapter" and model == snapshot else model


def _whole_model(
    snapshot: Path, files: set[str], selector: str | None, weights: bool
) -> Path | None:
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
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
