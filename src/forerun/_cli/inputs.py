"""Text from a file or a pipe."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from forerun import ForerunError
from forerun._formats.files import decode_text
from forerun._formats.picture_types import picture_type
from forerun._system import has_bytes, is_readable, is_terminal

STDIN = "-"


class IsPicture(ForerunError):
    """Text was expected. It has the content, since a pipe cannot be read again."""

    def __init__(self, shown: str, data: bytes) -> None:
        super().__init__(f"{shown} is a picture, not text; --image attaches one to a prompt")
        self.data = data


def shown_name(name: str) -> str:
    return "standard input" if name == STDIN else name


@contextlib.contextmanager
def opened(name: str) -> Iterator[BinaryIO]:
    """The name - stands for standard input. It explains a failure to open or to read."""
    if name == STDIN and sys.stdin is None:
        raise ForerunError("standard input is closed; give the text in a file")
    try:
        with contextlib.ExitStack() as stack:
            yield sys.stdin.buffer if name == STDIN else stack.enter_context(Path(name).open("rb"))
    except OSError as error:
        raise ForerunError(f"cannot read {shown_name(name)}: {error.strerror}") from None


def read_bytes(name: str, most_bytes: int | None = None) -> bytes:
    """A longer file gives one byte more, which is enough to refuse it."""
    with opened(name) as file:
        return file.read(-1 if most_bytes is None else most_bytes + 1)


def read_input(name: str, most_bytes: int | None = None, *, nulls: bool = True) -> str:
    """Without `nulls`, it also refuses a binary file that happens to decode."""
    shown, data = shown_name(name), read_bytes(name, most_bytes)
    if picture_type(data) and b"\0" in data:  # a text could start with GIF89a
        raise IsPicture(shown, data)
    if most_bytes is not None and len(data) > most_bytes:
        raise ForerunError(f"{shown} has over {most_bytes:,} bytes; give a shorter text")
    try:
        text = decode_text(data)
    except UnicodeError:
        raise not_text(name, binary=b"\0" in data) from None
    if not nulls and "\0" in text:
        raise not_text(name, binary=True)
    return text


def read_text_file(name: str, most_bytes: int) -> str:
    return read_input(name, most_bytes, nulls=False)


def not_text(name: str, *, binary: bool) -> ForerunError:
    shown = shown_name(name)
    if binary:
        return ForerunError(
            f"{shown} is binary data, not UTF-8 or UTF-16 text; convert it to plain text"
        )
    return ForerunError(f"{shown} is not UTF-8 or UTF-16 text; save it as UTF-8")


def stdin_is_terminal() -> bool:
    return is_terminal(sys.stdin)


def stdin_is_piped() -> bool:
    """A file counts too."""
    if sys.stdin is None or stdin_is_terminal():
        return False
    with contextlib.suppress(OSError):  # a Python object with no descriptor
        return is_readable(sys.stdin.fileno())
    return True


def piped_input_waits() -> bool:
    """Whether a pipe or a file on standard input has bytes now. It neither reads nor blocks."""
    try:
        return stdin_is_piped() and has_bytes(sys.stdin.fileno())
    except OSError:  # a device such as /dev/null
        return False


def typed_path(name: str) -> Path:
    """A file's name that no shell has seen."""
    if "\0" in name:
        raise ForerunError("a file's name cannot contain a null character")
    # Path.expanduser raises for a name such as ~draft.json.
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
