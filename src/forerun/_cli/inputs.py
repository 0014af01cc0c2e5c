"""Text from a file or a pipe."""

import contextlib
import re
import sys
from pathlib import Path

from forerun import ForerunError
from forerun._formats.files import decode_text

_BINARY = re.compile("\0")


def read_input(name: str, most_bytes: int | None = None) -> str:
    """The name - stands for standard input."""
    shown = "standard input" if name == "-" else name
    if name == "-" and sys.stdin is None:
        raise ForerunError("standard input is closed; give the text in a file")
    try:
        with contextlib.ExitStack() as stack:
            file = sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            data = file.read(-1 if most_bytes is None else most_bytes + 1)
        if most_bytes is not None and len(data) > most_bytes:
            raise ForerunError(f"{shown} has over {most_bytes:,} bytes; give a shorter text")
        return decode_text(data)
    except OSError as error:
        raise ForerunError(f"cannot read {shown}: {error.strerror}") from None
    except UnicodeError:
        raise ForerunError(f"{shown} is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def read_text_file(name: str, most_bytes: int) -> str:
    """As `read_input`, but it refuses a binary file, even one that happens to decode."""
    if _BINARY.search(text := read_input(name, most_bytes)):
        raise ForerunError(f"{name} is a binary file; give a text file")
    return text
