"""Atomic writes: a file is either unchanged or complete, even after a power cut."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from forerun._errors import ForerunError


@contextlib.contextmanager
def replacing(target: Path, partial: Path | None = None) -> Iterator[Path]:
    """Yields an empty file to fill, which on success replaces the target and keeps its mode."""
    target = Path(os.path.realpath(target))  # a link stays a link
    partial = partial or target.with_name(f".forerun-{os.urandom(8).hex()}.partial")
    try:
        partial.write_bytes(b"")
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def explaining_writes(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForerunError(
            f"cannot write {name}: {error.strerror or error}; try another place"
        ) from None
