"""Text from a file or a pipe."""

import sys
from pathlib import Path

from forerun import ForerunError
from forerun._formats.files import decode_text


def read_input(name: str) -> str:
    """The name - stands for standard input."""
    shown = "standard input" if name == "-" else name
    if name == "-" and sys.stdin is None:
        raise ForerunError("standard input is closed; give the text in a file")
    try:
        return decode_text(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes())
    except OSError as error:
        raise ForerunError(f"cannot read {shown}: {error.strerror}") from None
    except UnicodeError:
        raise ForerunError(f"{shown} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
