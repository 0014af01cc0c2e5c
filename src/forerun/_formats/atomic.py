"""Atomic writes: a file is either unchanged or complete, even after a power cut."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from forerun._errors import ForerunError
from forerun._system import is_in_use, patiently

_FULL = {errno.ENOSPC: "the disk is full", errno.EDQUOT: "your share of the disk is full"}


class Changes:
    """Files that belong together. None of them changes until all the new ones are on the disk."""

    def __init__(self) -> None:
        self._partials: dict[Path, Path | None] = {}  # by target; None for a file to delete
        self._folders: list[Path] = []

    def stand_in(self, target: Path, partial: Path | None = None) -> Path:
        """An empty file to fill, which will replace the target and keep its mode."""
        target = Path(os.path.realpath(target))  # a link stays a link
        partial = self._partials[target] = partial or _hidden_name(target, "partial")
        partial.write_bytes(b"")
        if target.exists():
            shutil.copymode(target, partial)
        return partial

    def delete(self, target: Path) -> None:
        """Unless it has a stand-in."""
        if os.path.lexists(target) and Path(os.path.realpath(target)) not in self._partials:
            self._partials[target] = None

    def make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            self._folders.append(folder)
            folder.mkdir()

    def commit(self) -> None:
        """The first file goes first and comes last, so it is never beside the wrong others."""
        new = {target: partial for target, partial in self._partials.items() if partial}
        for partial in new.values():
            with partial.open("r+b") as file:  # Windows flushes only what may be written
                os.fsync(file.fileno())
        if len(self._partials) == len(new) == 1:
            ((target, partial),) = new.items()
            patiently(partial.replace, target)
            return
        old = {t: _hidden_name(t, "old") for t in self._partials if t.is_file() or t.is_symlink()}
        with contextlib.ExitStack() as undo:
            for target, aside in old.items():
                patiently(target.replace, aside)
                undo.callback(patiently, aside.replace, target)
            for target, partial in reversed(new.items()):
                patiently(partial.replace, target)
                undo.callback(patiently, target.unlink)
            undo.pop_all()
        for aside in old.values():
            patiently(aside.unlink)

    def tidy(self) -> None:
        """Removes whatever was not committed."""
        for partial in filter(None, self._partials.values()):
            with contextlib.suppress(OSError):
                partial.chmod(0o600)  # Windows keeps a read-only file
            with contextlib.suppress(OSError):  # apart, since some file systems have no modes
                patiently(partial.unlink)
        for folder in self._folders:
            with contextlib.suppress(OSError):  # it is not empty, so it is in use
                folder.rmdir()


def _hidden_name(target: Path, ending: str) -> Path:
    return target.with_name(f".forerun-{os.urandom(8).hex()}.{ending}")


@contextlib.contextmanager
def changing() -> Iterator[Changes]:
    changes = Changes()
    try:
        yield changes
        changes.commit()
    finally:
        changes.tidy()


@contextlib.contextmanager
def replacing(target: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields an empty file to fill, which on success replaces the target and keeps its mode."""
    with changing() as changes:
        yield changes.stand_in(target, partial)


def lack_of_space(error: BaseException) -> str | None:
    """In plain words, if that is what the error means."""
    return _FULL.get(error.errno or 0) if isinstance(error, OSError) else None


@contextlib.contextmanager
def explaining_writes(name: object, remedy: str = "try another place") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = (error.strerror or str(error)).removesuffix(".")
        if full := lack_of_space(error):
            cause, remedy = f"{cause} ({full})", f"free some space, or {remedy}"
        elif is_in_use(error):
            remedy = f"close any program that has it open or loaded, or {remedy}"
        raise ForerunError(f"cannot write {name}: {cause}; {remedy}") from None
