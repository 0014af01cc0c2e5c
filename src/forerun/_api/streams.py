"""The public streams, which read a request's handle and give its updates as chunks."""

import collections
import weakref
from typing import Self

from forerun._api.handle import RequestHandle, Update
from forerun._events import chunk_of, raise_if_failed
from forerun._results import Chunk


class _ChunkReader:
    """What the two streams share. Only this object holds the handle, so dropping it cancels."""

    def __init__(self, handle: RequestHandle) -> None:
        self._handle = handle
        self._updates: collections.deque[Update] = collections.deque()
        handle.start()

    def close(self) -> None:
        """Cancels the work and ends the iteration. Any thread may call it."""
        self._handle.cancel()

    def _next_chunk(self) -> Chunk | None:
        """The next chunk among the updates taken so far. An update without tokens makes none."""
        while self._updates and not self._handle.cancelled:
            events = self._updates.popleft().events
            raise_if_failed(events)
            if (chunk := chunk_of(events)).tokens:
                return chunk
        return None


class Stream(_ChunkReader):
    """An iterator of chunks. Closing it, leaving its `with` or dropping it cancels the work."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            while not (chunk := self._next_chunk()) and not self._handle.exhausted:
                self._updates += self._handle.take(eager=True)
        except BaseException:  # a failure, or Ctrl-C
            self.close()
            raise
        if chunk is None:
            raise StopIteration
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class AsyncStream(_ChunkReader):
    """A stream for asyncio. Cancelling the task that is reading it also cancels the work."""

    _task: object = None  # the task that read from it last

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        self._close_if_task_is_cancelled()
        try:
            while not (chunk := self._next_chunk()) and not self._handle.exhausted:
                self._updates += await self._handle.atake(patience=0)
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

    def _close_if_task_is_cancelled(self) -> None:
        """The task may be cancelled between two chunks, while it waits for something else."""
        import asyncio

        if (task := asyncio.current_task()) and task is not self._task:
            self._task, close = task, weakref.WeakMethod(self.close)
            task.add_done_callback(lambda done: done.cancelled() and (live := close()) and live())
