"""Models that are read where they lie on the hub, so that they can be judged before a download.

Each gets a temporary folder with an empty file in place of each of its own. The ordinary readers
open those through `HubFiles`, and get the cached file, or only the bytes that they ask for.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forerun._errors import ForerunError, ModelError
from forerun._formats.handles import ModelFile, ModelFiles
from forerun._formats.hub_errors import Unavailable, explained
from forerun._formats.names import Kind
from forerun._formats.source import find
from forerun._progress import progress_bar

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

    from forerun._formats.hub import Offer

_LEAST_READ = 4096  # at a file's start, where readers take a few bytes at a time
_MOST_SKIPPED = 64 << 20  # on the way to a range, if the server ignores ranges
_BAR_BYTES = 1 << 20


class RangesIgnored(ModelError):
    """The model cannot be judged without downloading it."""


class RemoteFile(ModelFile):
    def __init__(self, path: Path, offer: "Offer", name: str, progress: bool) -> None:
        super().__init__(path)
        self.size, self.head = offer.files[name].size, b""  # as much of its start as was read
        self._offer, self._name, self._progress = offer, name, progress

    def read(self, start: int, count: int) -> bytes:
        stop, held = min(start + count, self.size), len(self.head)
        if start > held:
            return self._fetch(start, stop)
        if stop > held:
            self.head += self._fetch(held, min(max(stop, _LEAST_READ), self.size))
        return self.head[start:stop]

    def settle(self) -> None:
        """A revision never changes."""

    def _fetch(self, start: int, stop: int) -> bytes:
        data, count = bytearray(), stop - start
        shown = self._progress and count >= _BAR_BYTES
        with (
            explained(self._offer.label),
            progress_bar(f"Checking {self.path.name}", count, shown=shown) as advance,
        ):
            while (had := len(data)) < count:
                try:
                    self._append(data, start + had, stop, advance)
                except Exception:  # a connection that dropped is taken up again
                    if len(data) == had:
                        raise
                if len(data) == had:
                    raise OSError("the server stopped sending")
        return bytes(data)

    def _append(
        self, data: bytearray, start: int, stop: int, advance: Callable[[int], object]
    ) -> None:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import (  # type: ignore[attr-defined]
            build_hf_headers,
            hf_raise_for_status,
        )

        url = hf_hub_url(self._offer.name, self._name, revision=self._offer.revision)
        asked = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        with get_session().stream(
            "GET",
            url,
            headers=build_hf_headers() | asked,
            follow_redirects=True,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        ) as response:
            hf_raise_for_status(response)
            at = start if response.status_code == 206 else 0
            if start - at > _MOST_SKIPPED:
                raise RangesIgnored(
                    f"the server of {self._offer.name} sends only whole files, so the model "
                    "cannot be read before it is downloaded; use `forerun download` first"
                )
            for piece in response.iter_bytes():
                data += (wanted := piece[max(0, start - at) : stop - at])
                advance(len(wanted))
                if (at := at + len(piece)) >= stop:
                    break


class _CachedFile(ModelFile):
    """Under its stand-in's name. A link would need rights that most users of Windows lack."""

    replaced = False

    def __init__(self, path: Path, cached: Path) -> None:
        super().__init__(cached)
        self.path = path


class StandIn(NamedTuple):
    offer: "Offer"
    root: Path
    files: list[str]  # all that a download would fetch, but for an mmproj file
    lacks_weights: bool

    @property
    def missing_bytes(self) -> int:
        return self.offer.missing_bytes([*self.files, *self.offer.mmprojs[:1]])


class HubFiles(ModelFiles):
    """Opens files on this machine too. Errors leave its `with` block with the hub's names."""

    def __init__(self, *, progress: bool = False) -> None:
        super().__init__()
        self.stand_ins: dict[Path, StandIn] = {}  # by the path that `find` gave
        self._progress = progress
        self._folders: list[TemporaryDirectory[str]] = []
        self._remote: dict[Path, tuple[Offer, str]] = {}
        self._cached: dict[Path, Path] = {}
        self._opened: dict[Path, RemoteFile] = {}

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        for folder in self._folders:
            folder.cleanup()
        if self._folders and isinstance(error := exception[1], ForerunError):
            error.args = (self.with_hub_names(str(error)), *error.args[1:])

    def with_hub_names(self, text: str) -> str:
        """In place of the stand-ins' paths."""
        for folder in self._folders:
            text = text.replace(folder.name + os.sep, "")
        return text

    def find(
        self,
        source: str,
        *,
        weights: bool = True,
        head: bool = True,
        mmproj: bool = True,
        kind: Kind = "model",
    ) -> Path:
        """The model's folder or file on this machine, or else a stand-in for it.

        Without `head` or `mmproj`, that companion of a GGUF model is left on the hub.
        """
        if isinstance(found := find(source, weights=weights, kind=kind), Path):
            return found
        if not head:
            found.head_files = []
        if not mmproj:
            found.mmprojs = []
        try:
            return self.add(found)
        except Unavailable:
            if earlier := found.earlier():
                return earlier
            raise

    def add(self, offer: "Offer") -> Path:
        import tempfile

        # A virus scanner may have one of its files open at the end.
        temporary = tempfile.TemporaryDirectory(prefix="forerun-", ignore_cleanup_errors=True)
        self._folders.append(temporary)
        folder, files = Path(temporary.name, offer.name), list[str]()

        def place(name: str) -> Path:
            files.append(name)
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if held := offer.held(name):
                self._cached[path] = held.absolute()
            else:
                self._remote[path] = offer, name
            return path

        def fetch_index(name: str) -> Path:
            file = self.open(path := place(name))
            path.write_bytes(file.read(0, file.size))
            return path

        weights = offer.weight_files(fetch_index)
        for name in (*offer.small_files, *offer.head_files, *offer.mmprojs, *weights):
            place(name)
        files = [name for name in files if name not in offer.mmprojs]
        path = folder / (offer.gguf or offer.adapter or "")
        self.stand_ins[path] = StandIn(offer, folder, files, not all(map(offer.held, weights)))
        return path

    @property
    def lacks_weights(self) -> bool:
        return any(stand_in.lacks_weights for stand_in in self.stand_ins.values())

    @property
    def missing_bytes(self) -> int:
        return sum(each.missing_bytes for each in self.stand_ins.values())

    def open(self, path: Path) -> ModelFile:
        if path in self._cached:
            self._handles.append(file := _CachedFile(path, self._cached[path]))
            return file
        if path not in self._remote:
            return super().open(path)
        if path not in self._opened:
            self._opened[path] = RemoteFile(path, *self._remote[path], self._progress)
            self._handles.append(self._opened[path])
        return self._opened[path]

    def repository_root(self, file: Path) -> Path | None:
        roots = (each.root for each in self.stand_ins.values() if file.is_relative_to(each.root))
        return next(roots, None) or super().repository_root(file)

    def keep_small_files(self) -> None:
        """Before a download, which then need not fetch again those that were read."""
        for path, file in self._opened.items():
            offer, name = self._remote[path]
            if name.endswith((".json", ".jinja")) and len(file.head) == file.size:
                offer.keep(name, file.head)
