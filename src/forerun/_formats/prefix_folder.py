"""The folder of the prefix cache on disk: private, and within a budget that processes share.

Readers take no lock, since files appear by renaming. A writer locks the folder for one file at a
time. It adds the file's size to a tally before it writes, so a killed one can only leave that too
high. Whenever the tally says that there is no room, the files are counted again.
"""

import contextlib
import errno
import io
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from forerun._formats.packed import cache_folder
from forerun._system import (
    BINARY,
    NO_LINK_OR_WAIT,
    is_own,
    lockable,
    others_may_write,
    patiently,
    try_lock,
)

_SHARDS = "0123456789abcdef"  # a file lies in the subfolder that its name starts with
_OURS = re.compile(r"[0-9a-f]{16}-(state|\d+)-")  # a linked folder may hold the user's files too
_BLOCK = 4096
_NAME_BYTES = 256  # what a file's entry may add to its folder
_OVERHEAD = _BLOCK * (len(_SHARDS) + 2)  # the folders, and the tally
_TALLY, _PARTIAL = "tally", ".partial"
_LOCK_SECONDS = 10.0  # then the holder has probably been suspended
_MOST_SPARED = 1 << 30  # of the disk's free space; on a small disk, a twentieth of it


class DiskCacheUsage(NamedTuple):
    folder: Path  # it may not exist
    size: int  # in bytes, for all models


class _File(NamedTuple):
    used: int  # nanoseconds
    shard: str
    name: str
    size: int


def prefix_folder() -> Path:
    return cache_folder().absolute() / "prefixes"


def disk_cache_usage() -> DiskCacheUsage:
    folder = prefix_folder()
    return DiskCacheUsage(folder, sum(file.size for file in _files(folder)))


def least_budget(sizes: Iterable[int]) -> int:
    """For files of these sizes."""
    return _OVERHEAD + sum(map(_cost, sizes))


class PrefixFolder:
    """Any thread may read. Only one may write, and that gets an OSError if it cannot."""

    def __init__(self, budget: int) -> None:
        self.path, self._budget = prefix_folder(), budget
        self._counted = False

    def prepare(self) -> None:
        """Makes the folder, which may be a link to another disk. It may be deleted at any time."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.mkdir(0o700, exist_ok=True)
        except FileExistsError:
            raise NotADirectoryError("it is not a folder, or a link to one") from None
        if not is_own(status := self.path.stat()):
            raise PermissionError("it belongs to another user")
        if stat.S_IMODE(status.st_mode) != 0o700:
            self.path.chmod(0o700)

    def is_private(self) -> bool:
        """Otherwise somebody else may have put files there."""
        with contextlib.suppress(OSError):
            status = self.path.stat()
            return is_own(status) and not others_may_write(status)
        return False

    def names(self, start: str) -> list[str]:
        """All in the subfolder where names with this start lie, sorted."""
        with contextlib.suppress(OSError):
            names = os.listdir(self.path / start[0])  # noqa: PTH208
            return sorted(name for name in names if not name.endswith(_PARTIAL))
        return []

    def has(self, name: str, size: int) -> bool:
        with contextlib.suppress(OSError):
            status = self._path_of(name).lstat()
            return stat.S_ISREG(status.st_mode) and status.st_size == size
        return False

    def read(self, name: str, buffers: list[bytearray | memoryview]) -> bool:
        """Fills these from the file's start. False if that failed."""
        with contextlib.suppress(OSError), _opened(self._path_of(name), os.O_RDONLY) as file:
            stream = io.FileIO(file, closefd=False)
            return all(stream.readinto(buffer) == len(buffer) for buffer in buffers)
        return False

    def touch(self, name: str, used: int) -> None:
        with contextlib.suppress(OSError):
            os.utime(self._path_of(name), ns=(used, used))

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            _remove(self._path_of(name))

    def write(
        self,
        name: str,
        size: int,
        pieces: Iterable[bytes | memoryview],
        used: int,
        spared: Container[str],
    ) -> bool:
        """Evicts any but the `spared` files for it. False if the budget would not be enough."""
        path = self._path_of(name)
        partial = path.with_name(path.name + _PARTIAL)
        with self._locked():
            if not self._reserve(_cost(size), spared):
                return False
            if path.parent.is_symlink() or not path.parent.is_dir():
                _remove(path.parent)
                path.parent.mkdir(0o700)
            path.parent.chmod(0o700)
            _remove(partial)
            try:
                with (
                    _opened(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file,
                    open(file, "wb", closefd=False) as stream,
                ):
                    stream.writelines(pieces)
                os.utime(partial, ns=(used, used))
                _remove(path)
                patiently(partial.replace, path)  # no fsync: the checksum catches a power cut
            except BaseException:
                _remove(partial)
                raise
        return True

    def trim(self, spared: Container[str]) -> None:
        """Once for each load, since the last one may have had a larger budget."""
        if not self._counted:
            with self._locked():
                self._reserve(0, spared)

    def _path_of(self, name: str) -> Path:
        return self.path / name[0] / name

    def _reserve(self, cost: int, spared: Container[str]) -> bool:
        disk = shutil.disk_usage(self.path)
        free = disk.free - min(_MOST_SPARED, disk.total // 20)
        tally = self._read_tally() if self._counted else None
        if tally is None or cost > min(self._budget - tally, free):
            tally, fits = self._evict(cost, free, spared)
            self._counted = True
        else:
            fits = True
        self._write_tally(tally + cost * fits)
        if cost and not fits and tally + cost <= self._budget:
            raise OSError(errno.ENOSPC, "the disk is nearly full")
        return fits

    def _evict(self, cost: int, free: int, spared: Container[str]) -> tuple[int, bool]:
        """Returns the size that is left, and whether there is room now."""
        files = []
        for file in _files(self.path):
            if file.name.endswith(_PARTIAL):  # a living writer would have the lock
                with contextlib.suppress(OSError):
                    _remove(self.path / file.shard / file.name)
            else:
                files.append(file)
        size = least_budget(file.size for file in files)
        most = min(self._budget, size + max(0, free))
        if least_budget(file.size for file in files if file.name in spared) + cost > most:
            goal = self._budget
        elif size + cost > most:
            goal = most - most // 10 - cost  # so that the files are not counted for each new one
        else:
            return size, True
        # A text's files have one date, and names that end in the page's number. Its end goes first.
        files.sort(key=lambda file: file.name.rpartition("-")[2], reverse=True)
        for file in sorted(files, key=lambda file: (file.name in spared, file.used)):
            if size <= (self._budget if file.name in spared else goal):
                break
            with contextlib.suppress(OSError):
                _remove(self.path / file.shard / file.name)
                size -= _cost(file.size)
        return size, size + cost <= most

    def _read_tally(self) -> int | None:
        with contextlib.suppress(OSError), _opened(self.path / _TALLY, os.O_RDONLY) as file:
            data = os.read(file, 16)
            if data == _tally_bytes(tally := int.from_bytes(data[:8])):
                return tally
        return None

    def _write_tally(self, tally: int) -> None:
        _remove(self.path / _TALLY)
        if self._budget >= _OVERHEAD:
            with _opened(self.path / _TALLY, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                os.write(file, _tally_bytes(tally))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.prepare()
        deadline = time.monotonic() + _LOCK_SECONDS
        with lockable(self.path) as folder:
            while not _try_lock(folder):
                if time.monotonic() > deadline:
                    raise TimeoutError("another process keeps it locked")
                time.sleep(0.002)
            yield


def _try_lock(descriptor: int) -> bool:
    with contextlib.suppress(OSError):  # NFS cannot lock a folder. Then only the budget is at risk
        return try_lock(descriptor)
    return True


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    """Follows no link, and waits for no pipe."""
    descriptor = os.open(path, flags | BINARY | NO_LINK_OR_WAIT, 0o600)
    try:
        if flags & os.O_CREAT:
            path.chmod(0o600)  # the umask may have taken the owner's own rights
        yield descriptor
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    """Whatever has this name."""
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            patiently(path.unlink)


def _files(folder: Path) -> Iterator[_File]:
    for shard in _SHARDS:
        if os.path.islink(folder / shard):  # noqa: PTH114 - pathlib's raises without permission
            continue
        with contextlib.suppress(OSError), os.scandir(folder / shard) as entries:
            for entry in (entry for entry in entries if _OURS.match(entry.name)):
                with contextlib.suppress(OSError):  # it has just been removed
                    status = entry.stat(follow_symlinks=False)
                    yield _File(status.st_mtime_ns, shard, entry.name, status.st_size)


def _cost(size: int) -> int:
    return size + -size % _BLOCK + _NAME_BYTES


def _tally_bytes(tally: int) -> bytes:
    return tally.to_bytes(8) + zlib.crc32(tally.to_bytes(8)).to_bytes(4)
