"""Runs tasks in order, off the engine's thread."""

import sys
import threading
from collections import deque
from collections.abc import Callable


class Worker:
    """Its thread lives only while there are tasks, and the interpreter waits for it at exit.

    An executor would keep an idle thread, and refuse the tasks of a model that is closed at exit.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: deque[Callable[[], None]] = deque()
        self._changed = threading.Condition()
        self._working = False

    def submit(self, task: Callable[[], None]) -> None:
        with self._changed:
            self._tasks.append(task)
            if self._working:
                return
            self._working = True
        try:
            threading.Thread(target=self._work, name=self._name, daemon=False).start()
        except RuntimeError:  # no thread can be started, as when the interpreter is ending
            self._work()

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._working)

    def _work(self) -> None:
        while task := self._next():
            try:
                task()
            except MemoryError:
                pass  # it only costs time
            except Exception as error:  # a bug: show it, and go on, or requests would hang
                sys.excepthook(type(error), error, error.__traceback__)

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            self._working = bool(self._tasks)
            self._changed.notify_all()
            return self._tasks.popleft() if self._tasks else None
