"""The keyboard, while an answer is being written."""

import contextlib
import signal
from collections.abc import Callable, Iterator

from forerun._system import keys_held_back


@contextlib.contextmanager
def listening_for_stop(stop: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C calls `stop`. Other keys are not echoed, and wait for the next prompt.

    A KeyboardInterrupt could arrive in the middle of drawing, and an echo would move the cursor.
    """
    handler = signal.signal(signal.SIGINT, lambda *_: stop())
    try:
        with keys_held_back():
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
