"""A model's files, each opened once, so that all that is read is of one version of the model.

A handle keeps its bytes when its name is given to another file. It does not keep them when the file
is overwritten in place, so every read is checked.
"""

import contextlib
import mmap
import os
import stat
import time
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, Self

from forerun._errors import ForerunError, ModelError
from forerun._system import advise, change_time

_LFS_POINTER = b"version https://git-lfs"
# Seconds within which two writes may get the same time: usually, and on systems such as FAT.
_TICK, _COARSE_TICK = 0.02, 2.0


class Stamp(NamedTuple):
    """What tells one version of a file from another. Times are in nanoseconds."""

    device: int
    inode: int
    size: int
    modified: int  # tools such as `cp -p` set this back
    changed: int  # nothing sets this back, but a rename or a new link moves it too

    @classmethod
    def of(cls, file: Path | int, status: os.stat_result) -> Self:
        changed = change_time(file, status)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed)

    def same_file(self, other: "Stamp") -> bool:
        return (self.device, self.inode) == (other.device, other.inode)


def stamp_at(path: Path) -> Stamp | None:
    """Of the file that has this name now."""
    try:
        return Stamp.of(path, path.stat())
    except OSError:
        return None


class Touched(ModelError):
    """Only a file's change time moved. Backup tools do that; so, rarely, does a write."""


def changed(path: Path, kind: type[ModelError] = ModelError) -> ModelError:
    return kind(
        f"{path} changed while it was being read; try again once nothing is writing the model"
    )


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise ModelError(f"{path} is missing; download or copy the model again") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror or error}") from None


class ModelFile:
    """An open file, for one thread. If nobody closes it, it is closed when it is collected."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with _explained(path):
            if not stat.S_ISREG(path.stat().st_mode):
                raise ModelError(f"{path} is not a regular file")
            self.real_path = path.resolve()
            self._file = path.open("rb")
            self.close = weakref.finalize(self, self._file.close)
            self._latest = self._state()  # as of the latest read
        self.stamp = self._latest[0]  # as of the opening
        self.size = self.stamp.size
        self._settled = False

    @property
    def version(self) -> tuple[str, int, int, int]:
        """Names the bytes that `read` gives. Device and inode numbers may not outlast a mount."""
        stamp = self.stamp
        return str(self.real_path), stamp.size, stamp.modified, stamp.changed

    def read(self, start: int, count: int) -> bytes:
        """Bytes as they were at the opening. There are fewer only if the file ended then."""
        count = max(0, min(count, self.size - start))
        with _explained(self.path):
            self._file.seek(start)
            data = self._file.read(count)
            if len(data) < count:
                raise changed(self.path)
            self._require_as_read()
        return data

    def mapped(self) -> memoryview:
        """The whole file, for scattered reads. Nothing checks them: see `rewritten`."""
        with _explained(self.path):
            memory = mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)
            advise(memory, "MADV_RANDOM")
            self._require_as_read()
        return memoryview(memory)

    def settle(self) -> None:
        """Waits, if the file is brand new, until a further write would show in its times."""
        if not self._settled:
            tick = _TICK if self.stamp.changed % 10**9 else _COARSE_TICK
            if abs(age := time.time() - self.stamp.changed / 1e9) < tick:
                time.sleep(tick - age)
            self._settled = True

    @property
    def replaced(self) -> bool:
        """Whether its name now belongs to another file."""
        now = stamp_at(self.path)
        return now is not None and not now.same_file(self.stamp)

    @property
    def rewritten(self) -> bool:
        """Whether it was written to in place. This works after it is closed too."""
        then, now = self.stamp, stamp_at(self.real_path)
        if now is None or not now.same_file(then):
            return False
        return (now.size, now.modified) != (then.size, then.modified)

    def _state(self) -> tuple[Stamp, int]:
        """With the number of the file's names."""
        status = os.fstat(descriptor := self._file.fileno())
        return Stamp.of(descriptor, status), status.st_nlink

    def _require_as_read(self) -> None:
        (before, had_links), (now, links) = self._latest, self._state()
        if (now.size, now.modified) != (before.size, before.modified):
            raise changed(self.path)
        # A new link, a deletion or a rename explains a new change time. Else it may be a write.
        if now.changed != before.changed and links == had_links:
            named = stamp_at(self.real_path)
            if named and named.same_file(self.stamp):
                raise changed(self.path, Touched)
        self._latest = now, links


class ModelFiles:
    """Owns the handles of one load or export, and closes them at the end of its `with` block.

    A reader that is given none makes its own, whose handles last as long as its result does.
    """

    def __init__(self) -> None:
        self._handles: list[ModelFile] = []
        self._seen: list[tuple[Path, Stamp | None]] = []  # since the last `together` ended

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._handles:
            self._handles.pop().close()

    def open(self, path: Path) -> ModelFile:
        file = ModelFile(path)
        self._handles.append(file)
        self._seen.append((path, file.stamp))
        if file.read(0, len(_LFS_POINTER)) == _LFS_POINTER:
            raise ModelError(
                f"{path} is a Git LFS pointer, not the file itself; "
                "run `git lfs pull` in its repository"
            )
        return file

    def exists(self, path: Path) -> bool:
        """A broken link counts, so that reading it says what is missing."""
        self._seen.append((path, stamp := stamp_at(path)))
        return stamp is not None or os.path.lexists(path)

    def repository_root(self, file: Path) -> Path | None:
        """The folder with all of the file's revision, if it is from the hub."""
        snapshots = (at for at in file.parents if at.parent.name == "snapshots")
        return next((at for at in snapshots if at.parent.parent.name.startswith("models--")), None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Requires that all that is opened or looked for within was there at one moment."""
        try:
            yield
        except ForerunError:
            self._require_as_seen()  # a change is the better reason for files that do not match
            raise
        self._require_as_seen()

    def _require_as_seen(self) -> None:
        seen, self._seen = self._seen, []
        for path, stamp in seen:
            if (now := stamp_at(path)) != stamp:
                touched = now and stamp and now._replace(changed=stamp.changed) == stamp
                raise changed(path, Touched if touched else ModelError) from None


def require_one_version(parts: Collection[ModelFile]) -> None:
    """To be called when a model's weights have been read.

    If only some parts were replaced meanwhile, the others may have been new when they were opened.
    """
    replaced = [part for part in parts if part.replaced]
    if 0 < len(replaced) < len(parts):
        raise changed(replaced[0].path)
