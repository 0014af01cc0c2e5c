"""Progress for long calls into a library, which report none of their own."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from forerun._extras import hushed


@contextlib.contextmanager
def stage(label: str, shown: bool) -> Iterator[None]:
    """A line on standard error. On a terminal its clock runs meanwhile."""
    began, over = time.monotonic(), threading.Event()

    def show(text: str) -> None:
        if shown:
            with contextlib.suppress(OSError):
                print(text, end="", file=terminal, flush=True)

    def clock() -> str:
        minutes, seconds = divmod(round(time.monotonic() - began), 60)
        return f"{minutes}:{seconds:02}"

    def tick() -> None:
        while not over.wait(1):
            show(f"\r{label}... {clock()}")

    terminal = sys.stderr  # some libraries swap it while they work
    ticks = shown and terminal.isatty()
    ticker = threading.Thread(target=tick if ticks else None, daemon=True)
    show(f"{label}... ")
    ticker.start()
    try:
        with hushed():
            yield
    finally:
        over.set()
        ticker.join()
        show(f"\r{label}... {clock()}\n" if ticks else f"{clock()}\n")
