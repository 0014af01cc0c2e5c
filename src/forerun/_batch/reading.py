"""The input of a job, which can be read several times and is never held whole."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from forerun import ForerunError, SettingError
from forerun._batch.splitting import BrokenArray, looks_like_json, plain_lines, split
from forerun._system import is_terminal

_OTHER_FORMATS = {b"\x1f\x8b": "a gzip", b"PK\x03\x04": "a zip or Excel", b"PAR1": "a Parquet"}


class Entry(NamedTuple):
    """A request, still as text."""

    number: int  # among the requests, from 1
    line: int
    text: str


class Input:
    """The constructor reads the whole file once, so that an unreadable one fails at the start."""

    def __init__(self, file: BinaryIO, name: str, plain: bool) -> None:
        self.name, self._file = name, file
        self._stamp = self._current_stamp()
        file.seek(0)
        head = file.read(4)
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise ForerunError(f"{name} is {kind} file; give JSON Lines or a JSON array")
        encoding = json.detect_encoding(head)
        # Undecodable bytes become lone surrogates, which spoil only their request.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        self._text = io.TextIOWrapper(file, encoding, errors)
        with self._explained():
            # It has a text on each line.
            self.is_plain = plain or (
                name.lower().endswith(".txt") and not looks_like_json(self._text)
            )

        self.count, digest = 0, hashlib.sha256()
        for entry in self.entries():
            self.count = entry.number
            digest.update(f"{entry.line} {entry.text}\0".encode(errors="surrogatepass"))
        self.digest = digest.hexdigest()  # of the decoded requests, so re-encoding keeps it

    def entries(self) -> Iterator[Entry]:
        """Reads from the start of the file. Only one such iterator can be in use at a time."""
        with self._explained():
            for number, piece in enumerate(
                (plain_lines if self.is_plain else split)(self._text), 1
            ):
                self._require_unchanged()
                yield Entry(number, *piece)
            self._require_unchanged()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenArray as error:
            raise ForerunError(f"in {self.name}, {error}") from None
        except UnicodeError:
            raise ForerunError(
                f"{self.name} is cut short, or is not UTF-8 or UTF-16 text; save it as UTF-8"
            ) from None
        except OSError as error:
            raise _unreadable(self.name, error) from None

    def _require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise ForerunError(
                f"{self.name} was written to while the job ran; put it back as it was to go on"
            )

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextlib.contextmanager
def open_input(name: str, *, plain: bool = False) -> Iterator[Input]:
    """The name "-" stands for standard input. A pipe is first copied to a temporary file."""
    if name == "-" and (sys.stdin is None or is_terminal(sys.stdin)):
        raise SettingError("IN is -, but nothing is piped in; name a file")
    shown = "standard input" if name == "-" else name
    with contextlib.ExitStack() as stack:
        try:
            file: BinaryIO = (
                sys.stdin.buffer if name == "-" else stack.enter_context(Path(name).open("rb"))
            )
            if name == "-" or not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                pipe, file = file, cast(BinaryIO, stack.enter_context(tempfile.TemporaryFile()))
                shutil.copyfileobj(pipe, file)
                file.flush()
        except OSError as error:
            raise _unreadable(shown, error) from None
        yield Input(file, shown, plain)


def _unreadable(name: str, error: OSError) -> ForerunError:
    return ForerunError(f"cannot read {name}: {error.strerror or error}")
