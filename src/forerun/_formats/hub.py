"""Fetches models from Hugging Face into its ordinary cache.

A fully cached model is used without the network, and without the slow import of the
download code.
"""

import contextlib
import errno
import re
import shutil
import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from forerun._errors import ModelError
from forerun._formats.atomic import replacing
from forerun._formats.folder_names import (
    ADAPTER_WEIGHTS,
    adapter_folders,
    adapter_small_files,
    in_folder,
    small_files,
)
from forerun._formats.gguf_names import (
    distinct_models,
    gguf_heads,
    gguf_models,
    is_mmproj,
    part_names,
)
from forerun._formats.hub_cache import PARTIAL, Repository, whole_model
from forerun._formats.hub_errors import Unavailable, explained
from forerun._formats.mmproj_names import distinct_mmprojs, gguf_mmprojs
from forerun._formats.names import ADAPTER_CONFIG, Kind
from forerun._formats.partial_snapshots import OPTIONAL_FILES, is_absent, is_complete, mark_absent
from forerun._formats.safetensors import INDEX, SINGLE, shard_names


class Listed(NamedTuple):
    size: int
    blob: str  # its name among the cache's blobs
    large: bool  # kept in large file storage, under its SHA-256


class Offer:
    """One model of a revision on the hub. Making an offer fetches none of its files."""

    def __init__(
        self,
        name: str,
        selector: str | None,
        revision: str | None = None,
        *,
        weights: bool = True,
        kind: Kind = "model",
    ) -> None:
        self.name, self.repository = name, Repository(name, revision)
        self.label = self.repository.source()  # for messages
        self._selector, self._weights, self._kind = selector, weights, kind
        self.gguf: str | None = None  # the first part, if it is a GGUF file
        self.adapter: str | None = None  # the folder, if it is PEFT's
        self.small_files: list[str] = []
        self.head_files: list[str] = []  # the draft head that comes with a GGUF model
        self.mmprojs: list[str] = []  # that may be its picture encoder; the first comes with it
        with explained(self.label):
            self.files = _listing(name, revision)
            self._choose()
            first = self.gguf or self.small_files[0]
            self._require_listed(part_names(first))
            self.revision = _commit(name, first, revision)

    @property
    def _has_ggufs(self) -> bool:
        return bool(gguf_models(self.files) or gguf_heads(self.files))

    def _choose(self) -> None:
        files, selector, kind = self.files, self._selector, self._kind
        has_folder = bool(files.keys() & {SINGLE, INDEX})
        adapters = adapter_folders(files) if self._weights else []
        means_adapter = kind == "adapter" or selector or not (has_folder or self._has_ggufs)
        if kind == "mmproj":
            self.gguf = _choose_mmproj(self.label, files, selector)
        elif means_adapter and (selector or "") in adapters:
            self.adapter = selector or ""
            self.small_files = adapter_small_files(files, self.adapter)
        elif means_adapter and adapters and not self._has_ggufs:
            folders = [self.repository.source(folder) for folder in adapters]
            raise Unavailable(
                f"{self.label} has no adapter there; name one of {', '.join(folders)}"
            )
        elif selector is not None or (self._has_ggufs and (kind == "adapter" or not has_folder)):
            self.gguf = gguf = _choose_gguf(self.repository, files, selector)
            if self._weights and kind == "model" and gguf in gguf_models(files):
                self.head_files = gguf_heads(files, gguf)[:1]
                mmprojs, held = gguf_mmprojs(files, gguf), self.repository.file_names()
                self.mmprojs = [file for file in mmprojs if file in held] or mmprojs
        elif kind == "adapter":
            raise Unavailable(
                f"{self.label} has no {ADAPTER_CONFIG} and no GGUF file, so it is no LoRA adapter; "
                "check the name"
            )
        else:
            self.small_files = _small_files(self.label, files, self._weights)

    def weight_files(self, fetch_index: Callable[[str], Path]) -> list[str]:
        if self.gguf:
            return part_names(self.gguf)
        if not self._weights:
            return []
        if self.adapter is not None:
            if (name := in_folder(self.adapter, ADAPTER_WEIGHTS)) not in self.files:
                raise Unavailable(
                    f"{self.label} has no {name}, and pickled weights are never read; load the "
                    "adapter with PEFT and save it again"
                )
            return [name]
        names = [SINGLE] if SINGLE in self.files else shard_names(fetch_index(INDEX))
        self._require_listed(names)
        return names

    def held(self, file: str) -> Path | None:
        """Where the cache has this file already."""
        return next((path for path in (self._link(file), self._blob(file)) if path.is_file()), None)

    def missing_bytes(self, files: Iterable[str]) -> int:
        missing = [file for file in files if not self.held(file)]
        partials = (self._blob(file).with_suffix(PARTIAL) for file in missing)
        arrived = sum(path.stat().st_size for path in partials if path.is_file())
        return sum(self.files[file].size for file in missing) - arrived

    def keep(self, file: str, content: bytes) -> None:
        """Takes a file that was read whole, so that `download` has only to link it."""
        from forerun._formats.resume import home_for

        with explained(self.label), replacing(home_for(self._blob(file), self._link(file))) as new:
            new.write_bytes(content)

    def earlier(self) -> Path | None:
        """What this machine has under the name, for when the hub fails."""
        return self.repository.find(self._selector, weights=self._weights, kind=self._kind)

    def download(self, *, progress: bool) -> Path:
        """Fetches the files that are not cached."""
        with explained(self.label), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Not enough free disk space")  # the error says so
            warnings.filterwarnings("ignore", ".* uses symlinks by default")  # none is needed
            # Weights come last, so that having them means having everything.
            for file in self.small_files:
                snapshot = self._fetch(file, progress).parents[file.count("/")]
            if self.small_files and self.adapter is None:
                mark_absent(snapshot, set(OPTIONAL_FILES) - self.files.keys())
            weights = self.weight_files(lambda index: self._fetch(index, progress))
            self._require_room(large := [*self.head_files, *self.mmprojs[:1], *weights])
            for file in large:
                snapshot = self._fetch(file, progress, resumable=True).parents[file.count("/")]
            if self.gguf or (self.adapter is not None and not self._has_ggufs):
                mark_absent(snapshot, {SINGLE, INDEX, ADAPTER_CONFIG} - self.files.keys())
            return snapshot / (self.gguf or self.adapter or "")

    def _fetch(self, file: str, progress: bool, resumable: bool = False) -> Path:
        import huggingface_hub
        from tqdm import tqdm

        from forerun._formats.resume import fetch_blob

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: object, **keywords: object) -> None:
                keywords.pop("name", None)
                keywords |= {"disable": not progress, "leave": False}
                super().__init__(*args, **keywords)  # type: ignore[call-overload]

        if resumable or self.files[file].large:
            fetch_blob(self.repository, file, progress=progress)
        revision = self.repository.revision
        path = huggingface_hub.hf_hub_download(self.name, file, revision=revision, tqdm_class=Bar)
        self.repository.pin(self.revision)
        return Path(path)

    def _link(self, file: str) -> Path:
        return self.repository.folder / "snapshots" / self.revision / file

    def _blob(self, file: str) -> Path:
        return self.repository.folder / "blobs" / self.files[file].blob

    def _require_listed(self, files: Iterable[str]) -> None:
        if absent := [file for file in files if file not in self.files]:
            raise Unavailable(
                f"{self.label} lacks {absent[0]}, a part of the model; look for another copy"
            )

    def _require_room(self, files: Iterable[str]) -> None:
        """For all of them: otherwise the first shards would fill the disk for nothing."""
        if missing := self.missing_bytes(files):
            self.repository.folder.parent.mkdir(parents=True, exist_ok=True)
            if missing > (free := shutil.disk_usage(self.repository.folder.parent).free):
                problem = f"it takes {missing:,} more bytes, and {free:,} are free on the disk"
                raise OSError(errno.ENOSPC, problem)


def find(
    name: str, selector: str | None, revision: str | None, *, weights: bool, kind: Kind = "model"
) -> Path | Offer:
    """What a name means: a cached model, or one that the hub has."""
    repository = Repository(name, revision)
    snapshot = repository.newest()
    cached = whole_model(snapshot, selector, weights=weights, kind=kind) if snapshot else None
    if snapshot and cached and (selector or not weights or _is_meant(snapshot, cached, kind)):
        return cached
    try:
        return Offer(name, selector, revision, weights=weights, kind=kind)
    except Unavailable:
        if cached := repository.find(selector, weights=weights, kind=kind):
            return cached
        raise


def download_or_earlier(offer: Offer, *, progress: bool) -> Path:
    try:
        return offer.download(progress=progress)
    except ModelError:
        if cached := offer.earlier():
            return cached
        raise


def _is_meant(snapshot: Path, model: Path, kind: Kind) -> bool:
    """Whether a name with no `:file` means this cached model, and no optional file is missing."""
    if kind != "model":  # PEFT's folder comes before a GGUF adapter
        return kind == "mmproj" or model.is_dir() or is_absent(snapshot, ADAPTER_CONFIG)
    if not any((model / file).exists() for file in (SINGLE, INDEX)):
        # A GGUF file or an adapter is used only if the repository has no safetensors model.
        return is_absent(snapshot, SINGLE) and is_absent(snapshot, INDEX)
    return is_complete(snapshot)


def _commit(name: str, file: str, revision: str | None) -> str:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, file, revision=revision)
    about = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    return about.commit_hash or revision or "main"


def _listing(name: str, revision: str | None) -> dict[str, Listed]:
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError

    # With no network this fails at once. The listing would be tried again for half a minute.
    with contextlib.suppress(HfHubHTTPError):
        _commit(name, "config.json", revision)
    files = {}
    for entry in huggingface_hub.list_repo_tree(name, recursive=True, revision=revision):
        if isinstance(entry, huggingface_hub.RepoFile):
            path, blob = Path(entry.path), entry.lfs.sha256 if entry.lfs else entry.blob_id
            # Both become names on this machine, so neither may lead out of its folder.
            if not path.anchor and ".." not in path.parts:
                blob = re.sub(r"\W", "_", blob or entry.path)
                files[entry.path] = Listed(entry.size, blob, bool(entry.lfs))
    return files


def _small_files(name: str, files: Collection[str], weights: bool) -> list[str]:
    if weights and not ((SINGLE in files or INDEX in files) and "config.json" in files):
        raise Unavailable(f"{name} has no safetensors or GGUF model; look for a converted copy")
    if not (wanted := small_files(files, weights=weights)):
        raise Unavailable(f"{name} has no tokenizer.json; name another source for the tokenizer")
    return wanted


def _choose_mmproj(name: str, files: Collection[str], selector: str | None) -> str:
    if len(matches := distinct_mmprojs(files, selector)) == 1:
        return matches[0]
    if not (listed := matches or sorted(filter(is_mmproj, files))):
        raise Unavailable(f"{name} has no mmproj file; name a repository or a file that is one")
    problem = "several mmproj files" if matches else f"no mmproj file that matches {selector!r}"
    raise Unavailable(f"{name} has {problem}; write {name}:FILE with one of {', '.join(listed)}")


def _choose_gguf(repository: Repository, files: Collection[str], selector: str | None) -> str:
    name, ggufs = repository.source(), gguf_models(files)
    matches = distinct_models(files, selector, held=repository.file_names())
    if len(matches) == 1:
        return matches[0]
    if not ggufs and (heads := gguf_heads(files)):
        raise Unavailable(
            f"{name} has only draft heads; write {name}:FILE with one of {', '.join(heads)}"
        )
    if not ggufs:
        raise Unavailable(f"{name} has no GGUF files; leave out ':{selector}'")
    problem = "several GGUF files" if matches else f"no GGUF file that matches {selector!r}"
    raise Unavailable(
        f"{name} has {problem}; write {name}:FILE with one of {', '.join(matches or ggufs)}"
    )
