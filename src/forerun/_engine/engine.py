"""Runs the loop on a thread of its own, for callers on any thread."""

import atexit
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence

from forerun._engine.task import Interruptible, Task, TaskLoop
from forerun._errors import ForerunError

_IDLE_SECONDS = 2.0  # then the thread ends, so that a forgotten model can be collected

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


class Engine:
    """Work goes on whether or not anyone is reading, so a slow reader delays no other request."""

    def __init__(self, loop: TaskLoop, backends: Sequence[Interruptible]) -> None:
        self._loop: TaskLoop | None = loop
        self._backends, self.page_tokens = backends, loop.page_tokens
        self._close_loop: Callable[[], None] | None = loop.close
        self._process = os.getpid()
        # New jobs, a job to cancel, or None to close. Safe to put to even from a finalizer.
        self._inbox: queue.SimpleQueue[list[Task] | Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # guards starting and ending the thread
        self._thread: threading.Thread | None = None
        self._stepping: Sequence[Task] = []
        _engines.add(self)

    def submit(self, jobs: Iterable[Task]) -> None:
        """All these jobs enter the scheduler at once, between two steps."""
        self.require_own_process()
        with self._lock:
            if self._loop is None:
                raise ForerunError("the model is closed; load it again")
            if self._thread is None:
                thread = threading.Thread(
                    target=self._serve, args=[self._loop], name="forerun-engine", daemon=True
                )
                thread.start()
                self._thread = thread
            self._inbox.put(list(jobs))

    def require_own_process(self) -> None:
        """A forked child has no engine thread, so it would wait for ever."""
        if os.getpid() != self._process:
            raise ForerunError("a model cannot be used after a fork; load it again in the child")

    def cancel(self, job: Task) -> None:
        """Takes no lock, so that garbage collection may call it."""
        if not job.retired and not job.cancelled:
            job.cancelled = True
            self._inbox.put(job)
            self._interrupt_if_unwanted()

    def load(self) -> tuple[int, int]:
        """How many jobs are running, and how many are waiting."""
        loop = self._loop
        return loop.load() if loop else (0, 0)

    @property
    def closed(self) -> bool:
        return self._loop is None

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._lock:
            thread, self._loop = self._thread, None
            self._inbox.put(None)
        self._interrupt_if_unwanted()
        if thread and thread is not threading.current_thread():
            thread.join()
        if close_loop := self._close_loop:
            close_loop()
        self._backends, self._close_loop = (), None

    def _serve(self, loop: TaskLoop) -> None:
        try:
            while self._take_mail(loop):
                loop.step(self._announce)
        except BaseException as error:  # a bug in the engine: fail every job, or readers would hang
            with self._lock:
                self._loop = None
            unfinished = list(loop.tasks)
            while not self._inbox.empty():
                if isinstance(jobs := self._inbox.get(), list):
                    unfinished += jobs
            for job in unfinished:
                job.deliver(ForerunError(f"the engine stopped: {error!r}; load the model again"))
            raise

    def _take_mail(self, loop: TaskLoop) -> bool:
        """Returns once there is work, or False once the thread should end."""
        while not loop.busy or not self._inbox.empty():
            self._stepping = []
            try:
                mail = self._inbox.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._inbox.empty():
                        self._thread = None
                        return False
                continue
            if mail is None:
                for job in list(loop.tasks):
                    loop.retire(job, ForerunError("the model was closed during this request"))
                return False
            if isinstance(mail, list):
                for job in mail:
                    if not job.cancelled:  # its cancellation may have arrived first
                        loop.add(job)
            else:
                loop.retire(mail)
        return True

    def _announce(self, jobs: Sequence[Task]) -> None:
        self._stepping = jobs
        for backend in self._backends:
            backend.set_interrupted(False)
        self._interrupt_if_unwanted()

    def _interrupt_if_unwanted(self) -> None:
        """Cuts a step short once all its jobs are cancelled, since a prefill step can be long."""
        jobs = self._stepping
        if self._loop is None or (jobs and all(job.cancelled for job in jobs)):
            for backend in self._backends:
                backend.set_interrupted(True)


@atexit.register
def _close_all() -> None:
    """A thread still inside C++ when the interpreter ends would abort the process."""
    for engine in list(_engines):
        engine.close()
