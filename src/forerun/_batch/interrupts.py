"""Ctrl-C around Ray, which may fail in any way once it has been interrupted."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def ctrl_c_last(*, defer: bool) -> Iterator[None]:
    """A Ctrl-C within the block comes again at its end, in place of any error that it caused.

    With `defer`, the block itself is interrupted only by a second Ctrl-C.
    """
    previous, presses = signal.getsignal(signal.SIGINT), 0
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def count(*_: object) -> None:
        nonlocal presses
        presses += 1
        if presses > defer:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, count)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if presses:
            previous(signal.SIGINT, None)
