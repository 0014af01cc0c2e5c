"""The reading ends of a request."""

import contextlib
import queue
import weakref
from collections.abc import Callable
from typing import Any, Self

from forerun._engine.engine import Engine
from forerun._engine.jobs import Job
from forerun._results import Chunk

Item = Chunk | Exception | None  # None: closed by the reader
MakeJob = Callable[[Callable[[Any], None]], Job]


class _Reader:
    """The engine holds only the delivering function, so a reader that is dropped can cancel."""

    _job: Job | None = None
    _ended = False

    def _start(self, engine: Engine, make_job: MakeJob, deliver: Callable[[Item], None]) -> None:
        self._engine, self._deliver = engine, deliver
        self._job = make_job(deliver)
        engine.submit([self._job])

    def close(self) -> None:
        """Cancels the work and ends the iteration. Any thread may call it."""
        if self._job and not self._ended:
            self._ended = True
            self._engine.cancel(self._job)
            self._deliver(None)

    def __del__(self) -> None:
        self.close()

    def _unwrap(self, item: Item) -> Chunk | None:
        if self._ended:
            return None
        self._ended = not isinstance(item, Chunk) or item.finish_reason is not None
        if isinstance(item, Exception):
            raise item
        return item


class Stream(_Reader):
    """An iterator of chunks. Closing it, leaving its `with` or dropping it cancels the work."""

    def __init__(self, engine: Engine, make_job: MakeJob) -> None:
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._start(engine, make_job, self._items.put)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            chunk = None if self._ended else self._unwrap(self._items.get())
        except BaseException:  # Ctrl-C
            self.close()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_Reader):
    """The same for asyncio. Cancelling the task that is reading it cancels the work."""

    def __init__(self, engine: Engine, make_job: MakeJob) -> None:
        self._items: queue.SimpleQueue[Item] = queue.SimpleQueue()
        self._wakers: list[Callable[[], object]] = []
        self._task: object = None  # the last to read
        items, wakers = self._items, self._wakers

        def deliver(item: Item) -> None:
            items.put(item)
            for wake in wakers[:]:
                with contextlib.suppress(RuntimeError):  # its event loop has closed
                    wake()

        self._start(engine, make_job, deliver)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        try:
            chunk = None if self._ended else self._unwrap(await self._next_item())
        except BaseException:
            self.close()
            raise
        if chunk is None:
            raise StopAsyncIteration
        return chunk

    async def aclose(self) -> None:
        """Cancels the work and ends the iteration."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _next_item(self) -> Item:
        import asyncio

        loop, arrived = asyncio.get_running_loop(), asyncio.Event()
        if (task := asyncio.current_task()) and task is not self._task:
            # The task may be cancelled while it waits for something else, between two chunks.
            self._task, close = task, weakref.WeakMethod(self.close)
            task.add_done_callback(lambda done: done.cancelled() and (live := close()) and live())
        self._wakers.append(lambda: loop.call_soon_threadsafe(arrived.set))
        try:
            while self._items.empty():
                await arrived.wait()
                arrived.clear()
        finally:
            self._wakers.clear()
        return self._items.get()
