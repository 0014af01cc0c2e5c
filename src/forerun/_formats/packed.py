"""The disk cache of packed weights: disposable files, written atomically and memory-mapped.

A file is a JSON header, padded to _HEADER_BYTES, and then its entries. The header says what the
file was made from. If the header is not the expected one, the file is built again.
"""

import contextlib
import errno
import hashlib
import itertools
import json
import mmap
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

from forerun._errors import OutOfMemory
from forerun._formats.atomic import lack_of_space, replacing
from forerun._formats.files import shown_bytes
from forerun._formats.handles import ModelFile
from forerun._formats.packed_budget import free_the_disk, hold, make_room, mark_used
from forerun._progress import progress_bar
from forerun._system import advise, is_in_use, lock, patiently, private_memory

_VERSION = 1  # of this container and of the layouts within
_HEADER_BYTES = 16384
_ALIGNMENT = 64
_WRITE_BYTES = 4 << 20  # whole huge pages, so that the kernel can cache and map the file in them


@dataclass(frozen=True)
class PackedEntry:
    recipe: str  # whatever decides the content, apart from the source files
    size: int
    produce: Callable[[], Iterable[bytes | bytearray]]
    calibrated: bool = False  # it takes minutes to make again, so its file is kept longer


def cache_folder() -> Path:
    if chosen := os.environ.get("FORERUN_CACHE"):
        return Path(chosen).expanduser()
    try:
        return platformdirs.user_cache_path("forerun", appauthor=False)
    except RuntimeError:  # a user with no home, whose weights are packed in memory
        return Path(os.devnull, "forerun")


def is_packed(sources: Sequence[ModelFile], variant: str, entries: Sequence[PackedEntry]) -> bool:
    """Whether `load_packed` would have nothing to make."""
    return _map(*_place(sources, variant, entries)) is not None


def load_packed(
    sources: Sequence[ModelFile],
    variant: str,
    entries: Sequence[PackedEntry],
    *,
    progress: bool,
    owners: Sequence[ModelFile] = (),
) -> tuple[list[memoryview], list[str]]:
    """Each entry's bytes: from the cache, or made now and cached if the folder allows it.

    Also returns notes for the user. The file belongs to the model of `owners`, or of `sources`.
    """
    path, identity = _place(sources, variant, entries, owners)
    offsets, notes = _offsets(entries), []

    def pieces() -> Iterator[bytes | bytearray]:
        with progress_bar("Packing weights", offsets[-1], shown=progress) as advance:
            for entry in entries:
                for piece in entry.produce():
                    yield piece
                    advance(len(piece))
                yield bytes(-entry.size % _ALIGNMENT)

    memory = _map(path, identity)
    if memory is None:
        try:
            memory = _build(path, identity, pieces, any(entry.calibrated for entry in entries))
        except OSError as error:  # a read-only or full disk only costs time
            if full := lack_of_space(error):
                notes.append(
                    f"{full} at {path.parent}, so the weights are packed again at each load; "
                    f"free {shown_bytes(offsets[-1])} there, or set FORERUN_CACHE to another place"
                )
            elif is_in_use(error) and os.path.lexists(path):
                notes.append(
                    f"{path} is out of date but still in use, so the weights are packed in "
                    "memory; stop the program that has this model loaded"
                )
    if memory is not None:
        mark_used(path)
    else:
        try:
            memory = anonymous_memory(offsets[-1])
        except OSError:
            raise OutOfMemory(
                f"the system refuses {shown_bytes(offsets[-1])} of memory for the weights; "
                "choose a smaller model, or raise this process's limit"
            ) from None
        memory.seek(_HEADER_BYTES)
        for piece in pieces():
            memory.write(piece)
    view = memoryview(memory)
    return [view[at : at + entry.size] for at, entry in zip(offsets, entries, strict=False)], notes


def packed_files(sources: Iterable[Path]) -> list[Path]:
    """All that the cache holds for the model with these files, in any format."""
    prefixes = {_digest(str(source.resolve())) for source in sources}
    return sorted(path for path in cache_folder().glob("*") if path.name.split("-")[0] in prefixes)


def packed_sources() -> dict[Path, Path]:
    """For each packed file, the first of the files that it was made from."""
    sources = {}
    for path in cache_folder().glob("*.packed"):
        if isinstance(source := _header_at(path).get("source"), str):
            sources[path] = Path(source)
    return sources


def _header(file: BinaryIO) -> dict[str, Any]:
    """Empty if the file is damaged."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(header := json.loads(file.read(_HEADER_BYTES)), dict):
            return header
    return {}


def _header_at(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _header(file)
    return {}


def _is_calibrated(path: Path) -> bool:
    return bool(_header_at(path).get("calibrated"))


def _offsets(entries: Sequence[PackedEntry]) -> list[int]:
    """Of each entry, and then of the file's end."""
    offsets = [_HEADER_BYTES]
    for entry in entries:
        offsets.append(offsets[-1] + entry.size + -entry.size % _ALIGNMENT)
    return offsets


def _place(
    sources: Sequence[ModelFile],
    variant: str,
    entries: Sequence[PackedEntry],
    owners: Sequence[ModelFile] = (),
) -> tuple[Path, dict[str, Any]]:
    """The packed file, and what its header has to say.

    That describes the open files, not those that have their names by now.
    """
    files = sorted(sources, key=lambda file: file.real_path)
    identity = {
        "version": _VERSION,
        "source": str(min(file.real_path for file in owners or files)),
        "digest": _digest([[file.version for file in files], [e.recipe for e in entries]]),
        "size": _offsets(entries)[-1],
    }
    return cache_folder() / f"{_digest(identity['source'])}-{variant}.packed", identity


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def anonymous_memory(size: int) -> mmap.mmap:
    """Zeros in huge pages, which take memory only once they are written."""
    memory = private_memory(size)
    advise(memory, "MADV_HUGEPAGE")
    return memory


def _map(path: Path, identity: dict[str, object]) -> mmap.mmap | None:
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        status = os.fstat(file.fileno())
        expected = identity | {"size": status.st_size, "modified": status.st_mtime}
        if _header(file).items() >= expected.items() and status.st_size == identity["size"]:
            hold(file.fileno())
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            advise(memory, "MADV_HUGEPAGE")
            return memory
    return None


def _build(
    path: Path,
    identity: dict[str, Any],
    pieces: Callable[[], Iterable[bytes | bytearray]],
    calibrated: bool,
) -> mmap.mmap | None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("a") as turn:
        lock(turn.fileno())
        if (memory := _map(path, identity)) is not None:
            return memory  # another process built it while this one waited
        _remove_orphans()
        partial = path.with_suffix(".partial")  # under the lock a fixed name will do
        partial.unlink(missing_ok=True)  # a killed build's remains
        # It is stale. If it is also mapped, Windows keeps it: better to know before the work.
        patiently(lambda: path.unlink(missing_ok=True))
        make_room(path, identity["size"], _is_calibrated)
        # Finding out by writing would fill the disk for everyone, and waste minutes of calibration.
        if not free_the_disk(path, identity["size"], _is_calibrated):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # Backdate the file and record that time in its header, so that a later write is detected.
        modified = int(time.time()) // 2 * 2 - 2
        facts = identity | {"modified": modified} | ({"calibrated": True} if calibrated else {})
        header = json.dumps(facts).encode().ljust(_HEADER_BYTES)
        with replacing(path, partial):
            with partial.open("wb") as file:
                _write(file, itertools.chain([header], pieces()))
            os.utime(partial, (modified, modified))
        with contextlib.suppress(OSError):  # for what was packed meanwhile, as calibration does
            make_room(path, identity["size"], _is_calibrated)
        return _map(path, identity)


def _write(file: BinaryIO, pieces: Iterable[bytes | bytearray]) -> None:
    """In writes of _WRITE_BYTES, with no copy of a whole piece."""
    waiting = bytearray()
    for piece in pieces:
        rest = memoryview(piece)
        while rest:
            room = _WRITE_BYTES - len(waiting)
            waiting += rest[:room]
            rest = rest[room:]
            if len(waiting) == _WRITE_BYTES:
                file.write(waiting)
                waiting.clear()
    file.write(waiting)


def _remove_orphans() -> None:
    """Deletes the cached files of models that are gone."""
    for source in set(packed_sources().values()):
        with contextlib.suppress(OSError, ValueError):
            for path in [] if source.exists() else packed_files([source]):
                path.unlink()
