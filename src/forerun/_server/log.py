"""The server's log on standard error."""

import contextlib
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from forerun._server.exchange import LOG

_WAITING_LINES = 10_000


class _Writer(logging.Handler):
    """Writes on a thread of its own, so that a pipe which nobody reads cannot stop the server."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dropped = 0
        self._thread = threading.Thread(target=self._write, name="forerun-log", daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._lines.qsize() >= _WAITING_LINES:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put(f"note: {self._dropped} lines were dropped, as nobody read the log")
            self._dropped = 0
        self._lines.put(self.format(record))

    def finish(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _write(self) -> None:
        # A file of its own: a thread that is stuck in sys.stderr would keep Python from ending.
        with (
            contextlib.suppress(OSError),
            open(os.dup(2), "w", 1, sys.stderr.encoding, "backslashreplace") as file,  # noqa: PTH123
        ):
            for line in iter(self._lines.get, None):
                print(line, file=file)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    writer, level = _Writer(), LOG.level
    LOG.setLevel(logging.INFO)
    logging.root.addHandler(writer)  # uvicorn's warnings and tracebacks go the same way
    try:
        yield
    finally:
        logging.root.removeHandler(writer)
        LOG.setLevel(level)
        writer.finish()
