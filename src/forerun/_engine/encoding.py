"""An encoder's loop: it packs whole inputs into passes."""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from forerun._backends.protocol import Interrupted
from forerun._engine.task import Announce, Task, explained


class Encoding(Task):
    """Delivers one result for one input."""

    def __init__(self, input: Any, rows: int, caller: Hashable, deliver: Callable[[Any], None]):
        super().__init__(deliver)
        self.input, self.rows = input, rows
        self.caller = caller  # callers take turns, so that a query does not wait behind a corpus


class EncodingLoop:
    page_tokens = 1  # it has no cache

    def __init__(
        self,
        encode: Callable[[list[Any]], Sequence[Any]],
        rows: int,
        most_inputs: int | None = None,
    ) -> None:
        """A pass has at most `rows` rows, unless its only input is longer."""
        self._encode, self._rows, self._most_inputs = encode, rows, most_inputs
        self._queues: dict[Hashable, deque[Encoding]] = {}  # by caller, in the order of their turns
        self._running = 0
        self.tasks: set[Encoding] = set()

    @property
    def busy(self) -> bool:
        return bool(self._queues)

    def load(self) -> tuple[int, int]:
        running = self._running
        return running, max(0, len(self.tasks) - running)

    def add(self, task: Encoding) -> None:
        self.tasks.add(task)
        self._queues.setdefault(task.caller, deque()).append(task)

    def retire(self, task: Encoding, error: BaseException | None = None) -> None:
        """It leaves its queue when its turn comes."""
        if task in self.tasks:
            self.tasks.remove(task)
            task.retired, task.input = True, None
            if error:
                task.deliver(explained(error, "encoding"))

    def step(self, announce: Announce) -> None:
        if not (tasks := self._next_pass()):
            return
        announce(tasks)
        self._running = len(tasks)
        try:
            results = self._encode([task.input for task in tasks])
        except Interrupted:
            for task in reversed(tasks):
                self._queues.setdefault(task.caller, deque()).appendleft(task)
        except Exception as error:
            for task in tasks:
                self.retire(task, error)
        else:
            for task, result in zip(tasks, results, strict=True):
                self.retire(task)
                task.deliver(result)
        finally:
            self._running = 0

    def close(self) -> None:
        self._queues.clear()

    def _next_pass(self) -> list[Encoding]:
        tasks, rows = list[Encoding](), 0
        while self._queues and len(tasks) != self._most_inputs:
            caller, queue = next(iter(self._queues.items()))
            if tasks and rows + queue[0].rows > self._rows:
                break
            if not (task := queue.popleft()).retired:
                tasks.append(task)
                rows += task.rows
            del self._queues[caller]
            if queue:
                self._queues[caller] = queue
        return tasks
