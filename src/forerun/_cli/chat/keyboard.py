"""The keyboard, while an answer is being written."""

import contextlib
import signal
import sys
import termios
from collections.abc import Callable, Iterator

_INPUT_MODES, _LOCAL_MODES = 0, 3  # in the list that termios gives


@contextlib.contextmanager
def listening_for_stop(stop: Callable[[], None]) -> Iterator[None]:
    """Ctrl-C calls `stop`. Other keys are not echoed, and wait for the next prompt.

    A KeyboardInterrupt could arrive in the middle of drawing, and an echo would move the cursor.
    """
    before, during = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    during[_INPUT_MODES] &= ~termios.ICRNL
    during[_LOCAL_MODES] &= ~(termios.ECHO | termios.ICANON)
    handler = signal.signal(signal.SIGINT, lambda *_: stop())
    try:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, during)
        yield
    finally:
        with contextlib.suppress(termios.error):  # the terminal has gone
            termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
        signal.signal(signal.SIGINT, handler)
