"""What an engine's thread is given, and what does the work there."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from forerun._errors import ForerunError, OutOfMemory


class Task:
    """Once submitted, it belongs to the engine's thread."""

    def __init__(self, deliver: Callable[[Any], None]) -> None:
        self.deliver = deliver  # takes each result, or an exception; it must not block
        self.cancelled = False
        self.retired = False


Announce = Callable[[Sequence[Task]], None]  # is told the tasks whose work is about to run


class Interruptible(Protocol):
    def set_interrupted(self, interrupted: bool) -> None: ...


class TaskLoop(Protocol):
    """Each loop takes its own kind of task."""

    @property
    def page_tokens(self) -> int: ...

    @property
    def busy(self) -> bool: ...

    @property
    def tasks(self) -> Collection[Task]: ...

    def load(self) -> tuple[int, int]:
        """From any thread: how many tasks are running, and how many are waiting."""

    def add(self, task: Any, /) -> None: ...

    def retire(self, task: Any, error: BaseException | None = None, /) -> None:
        """Takes a task out, however it ended. It may be one that was never added."""

    def step(self, announce: Announce) -> None: ...

    def close(self) -> None:
        """Once its thread has ended."""


def explained(error: BaseException, work: str = "generation") -> ForerunError:
    if isinstance(error, ForerunError):
        return error
    if isinstance(error, MemoryError):
        return OutOfMemory(
            "out of memory; lower prefill_chunk or cache_bytes, or use a smaller model"
        )
    failure = ForerunError(f"{work} failed: {type(error).__name__}: {error}")
    failure.__cause__ = error
    return failure
