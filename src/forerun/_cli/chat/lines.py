"""What the user says: typed into a line editor, or read from a pipe."""

import io
import json
import os
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from forerun import ForerunError
from forerun._cli.chat.screen import note
from forerun._formats.files import decode_text
from forerun._system import state_folder

_FENCE = '"""'


def piped_lines() -> Iterator[str]:
    """A message a line, each as soon as it arrives; the lines between two fences are one."""
    block: list[str] | None = None
    for line in _decoded_lines():
        if line.strip() != _FENCE:
            if block is None:
                yield line
            else:
                block.append(line)
        elif block is None:
            block = []
        else:
            yield "\n".join(block)
            block = None
    if block is not None:
        raise ForerunError(f"the input ended inside a message; close it with a line of {_FENCE}")


def _decoded_lines() -> Iterator[str]:
    if sys.stdin is None:
        return
    source = sys.stdin.buffer
    start = source.peek(4)[:4] if isinstance(source, io.BufferedReader) else b""
    # In UTF-16 a newline's byte does not end a line, so that is decoded whole.
    wide = not json.detect_encoding(start).startswith("utf-8")
    for data in [source.read()] if wide else source:
        try:
            text = decode_text(data)
        except UnicodeError:
            raise ForerunError("the input is not UTF-8 or UTF-16 text; save it as UTF-8") from None
        yield from text.removesuffix("\n").split("\n")


def history_file() -> Path | None:
    """Readable by its owner alone. None if it cannot be written."""
    try:
        folder = state_folder("forerun")
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "chat-history"
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except (OSError, RuntimeError) as error:
        note(f"History will not be kept after you leave: {error}")
        return None
    return path


def typed_lines(
    commands: Collection[str], settings: Collection[str], history: Path | None
) -> Iterator[str]:
    from forerun._cli.chat.editor import open_editor  # prompt_toolkit is slow to import

    editor = open_editor(commands, settings, history)
    while True:
        note("")
        try:
            yield editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                note("Ctrl-D or /exit leaves.")
