"""The steps of a recording, and the buffers that their values get."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun import _native
from forerun._native import RowSet


@dataclass(eq=False)
class Value:
    """The result of one operation. It gets its buffer when the recording is finished."""

    width: int
    rows: RowSet
    buffer: _native.Tensor = field(init=False)


class _Step(NamedTuple):
    emit: Callable[[], None]  # adds the operation to the plan, once its values have buffers
    reads: Sequence[Value]
    writes: Sequence[Value]
    # Values that the operation changes in place, each with the earlier value that it starts as.
    updates: Sequence[tuple[Value, Value]]


class Steps:
    """Every result is a value of its own. Values share a buffer only if their lives do not overlap.

    They also have to be of one shape, since kernels rely on a buffer's padding staying zero.
    """

    def __init__(self, plan: _native.Plan) -> None:
        self._plan = plan
        self._steps: list[_Step] = []

    def finish(self, *results: Value) -> list[_native.Tensor]:
        """Gives every value a buffer, and adds the operations to the plan. Returns the results'."""
        last_use = {}
        for number, step in enumerate(self._steps):
            for value in *step.reads, *step.writes, *(v for pair in step.updates for v in pair):
                last_use[value] = number
        last_use |= dict.fromkeys(results, len(self._steps))
        free: defaultdict[tuple[int, RowSet], list[_native.Tensor]] = defaultdict(list)

        def allot(value: Value) -> None:
            spare = free[shape := (value.width, value.rows)]
            value.buffer = spare.pop() if spare else self._plan.add_tensor(*shape)

        for number, step in enumerate(self._steps):
            inputs = [*step.reads, *(old for _, old in step.updates)]
            touched = dict.fromkeys([*inputs, *step.writes, *(new for new, _ in step.updates)])
            for new, old in step.updates:
                if last_use[old] == number and inputs.count(old) == 1:
                    new.buffer = old.buffer
                    del touched[old]
                else:  # something else still needs the old value
                    allot(new)
                    self._plan.select_rows(old.buffer, new.buffer)
            for value in step.writes:
                allot(value)
            step.emit()
            for value in touched:
                if last_use[value] == number:
                    free[value.width, value.rows].append(value.buffer)
        self._steps = []  # they refer back to the recorder, and a cycle would keep the plan alive
        return [value.buffer for value in results]

    def _record(
        self,
        emit: Callable[[], None],
        reads: Sequence[Value | None],
        writes: Sequence[Value],
        updates: Sequence[tuple[Value, Value]] = (),
    ) -> None:
        self._steps.append(_Step(emit, [value for value in reads if value], writes, updates))
