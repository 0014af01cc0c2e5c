"""The output of a job: a file that one process appends to, or a pipe."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path

from forerun import ForerunError, SettingError
from forerun._batch.state import state_path
from forerun._formats.atomic import explaining_writes
from forerun._system import BINARY, noticing_broken_pipes, try_lock

_STANDARD_OUTPUT = ("-", "/dev/stdout")
_DESCRIPTORS = ("/dev/stderr", "/dev/fd/", "/proc/")


class Output:
    def __init__(self, name: str, descriptor: int, *, resumable: bool, is_new: bool) -> None:
        self.name, self.resumable, self.is_new = name, resumable, is_new
        self._descriptor = descriptor

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def lines(self) -> Iterator[bytes]:
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            yield from file

    def truncate(self, size: int) -> None:
        with self._explained():
            os.ftruncate(self._descriptor, size)

    def append(self, line: str) -> None:
        """Unbuffered, so a killed process leaves whole lines and at most one partial line."""
        data = memoryview(f"{line}\n".encode())
        with self._explained(), noticing_broken_pipes():
            while data:
                data = data[os.write(self._descriptor, data) :]

    def sync(self) -> None:
        if self.resumable:
            with self._explained():
                os.fsync(self._descriptor)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ForerunError(f"cannot write {self.name}: {error.strerror}") from None


def require_apart(input: str, output: str) -> None:
    with contextlib.suppress(OSError):
        one = os.fstat(0) if input == "-" else Path(input).stat()
        other = os.fstat(1) if output == "-" else Path(output).stat()
        # Some of Windows' network drives number no file.
        if stat.S_ISREG(one.st_mode) and one.st_ino and os.path.samestat(one, other):
            raise SettingError("IN and OUT are the same file; name another for the results")


@contextlib.contextmanager
def open_output(name: str) -> Iterator[Output]:
    """Locks a file while it is open. On an error, removes a new file that is still empty."""
    if name in _STANDARD_OUTPUT:
        yield Output("standard output", sys.stdout.fileno(), resumable=False, is_new=True)
        return
    path = Path(name)
    with explaining_writes(name):
        is_new = not path.exists()
        resumable = (is_new or path.is_file()) and not name.startswith(_DESCRIPTORS)
        mode = os.O_RDWR | os.O_CREAT if resumable else os.O_WRONLY
        descriptor = os.open(name, mode | os.O_APPEND | BINARY, 0o666)
    output = Output(name, descriptor, resumable=resumable, is_new=is_new)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, descriptor)
        if resumable:
            _lock(descriptor, path)
        stateless = resumable and not os.path.lexists(state_path(path))
        try:
            yield output
        except BaseException:
            if resumable and is_new and not output.size:
                with contextlib.suppress(OSError):
                    if stateless:
                        state_path(path).unlink(missing_ok=True)
                    try:
                        path.resolve().unlink()
                    except PermissionError:  # Windows deletes no open file, ours or the next job's
                        stack.close()
                        path.resolve().unlink()
            raise


def _lock(descriptor: int, path: Path) -> None:
    """The lock is released when the process ends, however it ends."""
    try:
        # Whoever had the lock a moment ago may have removed the file.
        if try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), path.stat()):
            return
    except FileNotFoundError:
        pass
    except OSError as error:
        raise ForerunError(f"cannot lock {path}: {error.strerror}; try another place") from None
    raise ForerunError(f"another job is writing {path}; wait for it, or name another OUT")
