"""Several jobs with one reader, as a server needs them."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from forerun._engine.engine import Engine
from forerun._engine.jobs import Job
from forerun._results import Chunk

T = TypeVar("T")


class Bundle(Generic[T]):
    """Filled on any thread, since that is slow; then started, read and closed on an event loop.

    Waking a reader takes time from the engine, so the reader says how long a chunk may wait.
    """

    def __init__(self, engine: Engine) -> None:
        self.jobs: list[Job] = []
        self._engine = engine
        self._items: collections.deque[tuple[int, T | Exception]] = collections.deque()
        self._arrived = asyncio.Event()
        self._wants_any = False

    def receiver(self, index: int) -> Callable[[T | Exception], None]:
        return functools.partial(self._receive, index)

    @property
    def unfinished(self) -> int:
        return sum(not job.retired for job in self.jobs)

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        if self.jobs:
            self._engine.submit(self.jobs)

    async def take(self, patience: float | None = None) -> list[tuple[int, T]]:
        """All that has come, once a job ends or, after `patience` seconds, once there is any."""
        timer = None if patience is None else self._loop.call_later(patience, self._want_any)
        try:
            while True:
                await self._arrived.wait()
                self._arrived.clear()
                if self._items:
                    break
        finally:
            self._wants_any = False
            if timer:
                timer.cancel()
        taken = []
        for _ in range(len(self._items)):
            index, item = self._items.popleft()
            if isinstance(item, Exception):
                raise item
            taken.append((index, item))
        return taken

    def close(self) -> None:
        """Cancels what has not ended."""
        jobs, self.jobs = self.jobs, []
        for job in jobs:
            self._engine.cancel(job)

    def _want_any(self) -> None:
        self._wants_any = True
        if self._items:
            self._arrived.set()

    def _receive(self, index: int, item: T | Exception) -> None:
        self._items.append((index, item))
        if self._wants_any or not isinstance(item, Chunk) or item.finish_reason:
            self._wants_any = False
            with contextlib.suppress(RuntimeError):  # its event loop has closed
                self._loop.call_soon_threadsafe(self._arrived.set)
