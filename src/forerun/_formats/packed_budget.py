"""Keeps the cache of packed weights within its budget.

A process holds a shared lock on each packed file for as long as it has it mapped, and an exclusive
one on NAME.lock while it builds it. Such files are never evicted. The lock file's date is that of
the last use, since the packed file's own date guards its content.
"""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from forerun._errors import SettingError
from forerun._settings.options import parse_bytes
from forerun._system import lock, lockable, try_lock

VARIABLE = "FORERUN_PACKED_BYTES"
_USUAL_BYTES = 20 << 30
_DISK_SHARE = 10  # the default is at most one part in this many
_CALIBRATED_SECONDS = 30 * 24 * 3600  # such a file counts as used this much later than it was
_OURS = "[0-9a-f]" * 32 + "-*"  # the user may have chosen a folder that holds other files too


class _Cached(NamedTuple):
    used: float
    path: Path
    size: int
    precious: bool  # calibrated, and used not long ago


def budget(folder: Path) -> int:
    if chosen := os.environ.get(VARIABLE, "").strip():
        try:
            return parse_bytes(chosen)
        except ValueError:
            raise SettingError(
                f"{VARIABLE} is {chosen!r}; give a size such as 50G or 800M, or unset it"
            ) from None
    with contextlib.suppress(OSError):
        return min(_USUAL_BYTES, shutil.disk_usage(nearest_folder(folder)).total // _DISK_SHARE)
    return _USUAL_BYTES


def nearest_folder(path: Path) -> Path:
    """One that exists, on the disk where `path` would be."""
    path = path.absolute()
    return next(place for place in (path, *path.parents) if os.path.isdir(place))  # noqa: PTH112


def hold(descriptor: int) -> None:
    """Keeps an open packed file from eviction, until it is closed and unmapped."""
    with contextlib.suppress(OSError):  # a file system without locks, where nothing is evicted
        lock(descriptor, shared=True)


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.with_suffix(".lock").touch()


def make_room(path: Path, size: int, is_calibrated: Callable[[Path], bool]) -> None:
    """Evicts other files, so that one of this size at `path` keeps to the budget.

    A file larger than the whole budget is outside it: to evict all others would not be enough. It
    goes when the next file is packed.
    """
    most = budget(path.parent)
    with _alone_in(path.parent):
        others = _others(path, is_calibrated)
        oversized = [file for file in others if file.size > most]
        for file in oversized[:-1] if oversized and oversized[-1].precious else oversized:
            _evict(file.path)
        within = [file for file in others if file.size <= most]
        sizes = [size, *_unfinished(path), *(file.size for file in within)]
        excess = sum(each for each in sizes if each <= most) - most
        for file in within:
            if excess > 0 and _evict(file.path):
                excess -= file.size


def free_the_disk(path: Path, size: int, is_calibrated: Callable[[Path], bool]) -> bool:
    """Whether the disk has room for the file. Others are evicted for it only if that is enough."""

    def lacking() -> int:
        return size - shutil.disk_usage(path.parent).free

    if lacking() > 0:
        with _alone_in(path.parent):
            cheap = [file for file in _others(path, is_calibrated) if not file.precious]
            idle = [file for file in cheap if _is_idle(file.path)]
            for file in idle if sum(file.size for file in idle) >= lacking() else ():
                if lacking() > 0:
                    _evict(file.path)
    return lacking() <= 0


def _others(own: Path, is_calibrated: Callable[[Path], bool]) -> list[_Cached]:
    """In the order of eviction."""
    files, now = [], time.time()
    for path in set(own.parent.glob(f"{_OURS}.packed")) - {own}:
        with contextlib.suppress(OSError):  # another process has just removed it
            status, mark = path.stat(), path.with_suffix(".lock")
            used = (mark.stat() if mark.exists() else status).st_mtime
            bonus = _CALIBRATED_SECONDS * is_calibrated(path)
            files.append(_Cached(used + bonus, path, status.st_size, bonus > max(0, now - used)))
    return sorted(files)


def _unfinished(own: Path) -> list[int]:
    """The sizes so far of the files that are being built. Those of killed builds are deleted."""
    sizes = []
    for path in own.parent.glob(f"{_OURS}.partial"):
        with contextlib.suppress(OSError):
            try:
                with _claimed(path):
                    path.unlink()
            except BlockingIOError:
                sizes.append(path.stat().st_size)
    return sizes


def _evict(path: Path) -> bool:
    try:
        with _claimed(path):
            path.unlink()
    except BlockingIOError:
        mark_used(path)  # by a server, say, that loaded it long ago
    except OSError:  # another user's, or gone already
        pass
    return not path.exists()


def _is_idle(path: Path) -> bool:
    with contextlib.suppress(OSError), _claimed(path):
        return True
    return False


@contextlib.contextmanager
def _claimed(path: Path) -> Iterator[None]:
    """Raises BlockingIOError if some process is building the file or has it mapped."""
    with contextlib.ExitStack() as stack:
        with path.open("r+b") as file:  # not for longer, since Windows deletes no open file
            turn = stack.enter_context(path.with_suffix(".lock").open("a"))
            if not (try_lock(turn.fileno()) and try_lock(file.fileno())):
                raise BlockingIOError
        yield


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Two processes that evicted at once would each delete enough for both."""
    with lockable(folder) as descriptor:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            lock(descriptor)
        yield
