"""The one way to receive what a request produces."""

import collections
import contextlib
import functools
import queue
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

from forerun._engine.engine import Engine
from forerun._engine.output import Post
from forerun._engine.task import Task
from forerun._errors import Note
from forerun._events import Event, raise_if_failed
from forerun._system import next_in


class Update(NamedTuple):
    """Events of one output that were posted together, such as those of one token."""

    output: int
    events: list[Event]
    last: bool  # the output has ended


def _nobody_waits() -> None:
    pass


class _Mailbox:
    """The part of a handle that the engine holds. The rest can be dropped, and then cancels.

    It takes no lock, because a signal handler or the garbage collector may cancel a handle.
    """

    def __init__(self) -> None:
        self.updates: collections.deque[Update] = collections.deque()
        self.unfinished: set[int] = set()
        self.ended = 0  # outputs whose last update has been posted
        self.wake: Callable[[], object] = _nobody_waits
        self.eager = False  # the reader wants any update, not only the end of an output

    def post(self, output: int, events: list[Event], last: bool) -> None:
        if last:
            self.unfinished.discard(output)
        self.updates.append(Update(output, events, last))
        self.ended += last
        if last or self.eager:
            self.eager = False  # one wake-up serves all the updates of a step
            self.wake()


class RequestHandle:
    """A request's outputs, numbered from 0, and the events that the engine posts for them.

    `Runtime` makes a handle, and `start` or `with` starts its work. It has one reader at a time,
    on any thread or event loop. The engine never waits for that reader. Waking the reader takes a
    core from the engine, so each way of reading says how soon it needs to be woken.

    Calling `cancel` from any thread, leaving the `with` or dropping the handle stops the work.
    """

    def __init__(self, engine: Engine) -> None:
        self.outputs = 0
        self.cancelled = False
        self.notes: list[str] = []  # about anything that was asked for and has no effect
        self.prompts: list[list[int]] = []  # as the model gets them
        self._engine, self._mailbox = engine, _Mailbox()
        self._jobs: dict[int, Task] = {}  # by output
        self._started = False
        self._ends_taken = 0

    def next_post(self) -> Post:
        """The function that posts events for the output that will be added next."""
        return functools.partial(self._mailbox.post, self.outputs)

    def add(self, job: Task) -> None:
        """Adds an output. Its job has to post through `next_post()`."""
        self._jobs[self.outputs] = job
        self._mailbox.unfinished.add(self.outputs)
        self.outputs += 1

    def add_ended(self, event: Event) -> None:
        """Adds an output that needs no work, and has only this event."""
        self._mailbox.post(self.outputs, [event], True)
        self.outputs += 1

    def warn_of_notes(self) -> Self:
        for note in self.notes:
            warnings.warn(note, Note, stacklevel=3)
        return self

    def start(self, ended: Callable[[], object] = _nobody_waits) -> None:
        """Until it is first read, it calls `ended` when an output ends. That must not block."""
        self._started, self._mailbox.wake = True, ended
        if not self.cancelled:
            self._engine.submit(self._jobs.values())

    def cancel(self) -> None:
        """Stops what has not ended. A waiting reader wakes, and gets no more updates."""
        if self.cancelled:
            return
        self.cancelled = True
        if self._started:
            for output in self._mailbox.unfinished.copy():
                self._engine.cancel(self._jobs[output])
        self._mailbox.wake()

    @property
    def unfinished(self) -> int:
        """How many outputs still need the engine. One that only waits to be read does not."""
        return len(self._mailbox.unfinished)

    @property
    def exhausted(self) -> bool:
        """Whether there is nothing more to read."""
        return self.cancelled or self._ends_taken == self.outputs

    def take(self, *, eager: bool) -> list[Update]:
        """Waits until an output ends or, if `eager`, for any update. Returns all that came."""
        bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._mailbox.wake = functools.partial(bell.put, None)
        try:
            while self._must_wait(eager):
                next_in(bell)
        finally:
            self._stop_waiting()
        return self._drain()

    async def atake(self, *, patience: float | None) -> list[Update]:
        """`take` for asyncio. It becomes eager after `patience` seconds, or never if that is None.

        Cancelling this call loses no update, and does not cancel the work.
        """
        import asyncio  # slow to import, and not needed by blocking readers

        loop, bell, eager = asyncio.get_running_loop(), asyncio.Event(), patience == 0

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(bell.set)

        def become_eager() -> None:
            nonlocal eager
            eager = True
            bell.set()

        timer = loop.call_later(patience, become_eager) if patience else None
        self._mailbox.wake = wake
        try:
            while self._must_wait(eager):
                await bell.wait()
                bell.clear()
        finally:
            self._stop_waiting()
            if timer:
                timer.cancel()
        return self._drain()

    def stream(self, *, eager: bool = True, taken: Sequence[Update] = ()) -> Iterator[Update]:
        """Each update as `take` gives it, after those `taken` already. A failure is raised."""
        while taken or not self.exhausted:
            for update in taken or self.take(eager=eager):
                if self.cancelled:
                    return
                raise_if_failed(update.events)
                yield update
            taken = ()

    def collect(self) -> Iterator[list[Event]]:
        """All the events of each output, in the outputs' order. It sleeps until one ends."""
        events: list[list[Event]] = [[] for _ in range(self.outputs)]
        ended: set[int] = set()
        for output in range(self.outputs):
            while output not in ended:
                if self.cancelled:
                    return
                for update in self.take(eager=False):
                    events[update.output] += update.events
                    if update.last:
                        ended.add(update.output)
            yield events[output]

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()

    def _must_wait(self, eager: bool) -> bool:
        """Asks to be woken before it looks, so as not to miss an update that comes meanwhile."""
        self._engine.require_own_process()
        mailbox = self._mailbox
        mailbox.eager = eager
        has_news = mailbox.ended > self._ends_taken or (eager and mailbox.updates)
        return not has_news and not self.exhausted

    def _stop_waiting(self) -> None:
        self._mailbox.wake, self._mailbox.eager = _nobody_waits, False

    def _drain(self) -> list[Update]:
        if self.cancelled:
            return []
        waiting = self._mailbox.updates
        updates = [waiting.popleft() for _ in range(len(waiting))]
        self._ends_taken += sum(update.last for update in updates)
        return updates
