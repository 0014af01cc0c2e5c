"""Writes to a terminal without letting escape sequences in the text control it."""

import contextlib
import re
import sys

# All control characters but tab and newline: escape sequences cannot start without one.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: "" if match[0] == "\r" else "\ufffd", text)


def write_text(text: str) -> None:
    """Writes and flushes a model's text. Files and pipes get it unchanged."""
    sys.stdout.write(printable(text) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def say(message: str) -> None:
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)
