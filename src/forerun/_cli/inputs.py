"""Text from a file or a pipe."""

import contextlib
import os
import sys
from pathlib import Path

from forerun import ForerunError
from forerun._formats.files import decode_text

STDIN = "-"


def shown_name(name: str) -> str:
    return "standard input" if name == STDIN else name


def read_input(name: str, most_bytes: int | None = None) -> str:
    """The name - stands for standard input."""
    shown = shown_name(name)
    if name == STDIN and sys.stdin is None:
        raise ForerunError("standard input is closed; give the text in a file")
    try:
        with contextlib.ExitStack() as stack:
            file = sys.stdin.buffer if name == STDIN else stack.enter_context(Path(name).open("rb"))
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
    except OSError as error:
        raise ForerunError(f"cannot read {shown}: {error.strerror}") from None
    if most_bytes is not None and len(data) > most_bytes:
        raise ForerunError(f"{shown} has over {most_bytes:,} bytes; give a shorter text")
    try:
        return decode_text(data)
    except UnicodeError:
        if b"\0" in data:
            raise _binary(name) from None
        raise ForerunError(f"{shown} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def read_text_file(name: str, most_bytes: int) -> str:
    """As `read_input`, but it also refuses a binary file that happens to decode."""
    if "\0" in (text := read_input(name, most_bytes)):
        raise _binary(name)
    return text


def _binary(name: str) -> ForerunError:
    return ForerunError(
        f"{shown_name(name)} is binary data, not UTF-8 or UTF-16 text; convert it to plain text"
    )


def stdin_is_terminal() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def stdin_is_piped() -> bool:
    """A file counts too."""
    if sys.stdin is None or sys.stdin.isatty():
        return False
    import fcntl

    with contextlib.suppress(OSError):  # a Python object with no descriptor
        # In place of a terminal, nohup leaves a descriptor that cannot be read.
        return fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    return True


def piped_input_waits() -> bool:
    """Whether a pipe or a file on standard input has bytes now. It neither reads nor blocks."""
    if not stdin_is_piped():
        return False
    import fcntl
    import termios

    try:
        return any(fcntl.ioctl(sys.stdin, termios.FIONREAD, bytes(4)))  # the count, as an int
    except OSError:  # a device such as /dev/null
        return False


def typed_path(name: str) -> Path:
    """A file's name that no shell has seen."""
    if "\0" in name:
        raise ForerunError("a file's name cannot contain a null character")
    # Path.expanduser raises for a name such as ~draft.json.
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
