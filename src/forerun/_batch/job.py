"""A batch job. It finds where an earlier run stopped, and writes the other records in order."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from forerun import ForerunError, SettingError
from forerun._batch.answering import Record
from forerun._batch.fingerprints import fingerprints
from forerun._batch.reading import Entry, Input, open_input
from forerun._batch.requests import Recipe, parse
from forerun._batch.state import describe, read_state, state_path, write_state
from forerun._batch.writing import Output, open_output, require_apart
from forerun._engine.jobs import fresh_seed

_RECORD_START = b'{"id": '


class BatchJob:
    """Progress is counted from the output file alone, so no second record can disagree with it."""

    def __init__(self, recipe: Recipe, source: Input, output: Output) -> None:
        self.output, self.total = output, source.count
        self.done = self.errors = 0
        self.first_error: str | None = None
        self.remaining = source.entries()

        path = state_path(Path(output.name))
        earlier = read_state(path) if output.resumable else None
        if recipe.seed is None:
            seed = earlier.seed if earlier and not output.is_new else fresh_seed()
            recipe = dataclasses.replace(recipe, seed=seed)
        self.recipe = recipe
        if output.resumable and output.size and not earlier:
            raise self._refusal(f"exists, and there is no {path.name} to say whose it is")
        self.files = fingerprints(recipe)
        self.state = describe(recipe, source, self.files)
        if not output.resumable:
            return
        if not (earlier and output.size):
            write_state(path, self.state)
        elif difference := earlier.difference(self.state):
            raise self._refusal(f"is from a job with {difference}")
        else:
            self._skip_what_is_done()

    def write(self, records: Iterable[Record], advance: Callable[[], None]) -> None:
        """Writes records in the order of their requests, whatever order they come in."""
        early: dict[int, Record] = {}
        for record in records:
            early[record.number] = record
            while ready := early.pop(self.done + 1, None):
                self.output.append(ready.text)
                self._count(ready.error)
            advance()
        if self.done != self.total:
            raise ForerunError(f"request {self.done + 1} got no answer")
        self.output.sync()

    def _count(self, error: str | None) -> None:
        self.done += 1
        self.errors += error is not None
        self.first_error = self.first_error or error

    def _skip_what_is_done(self) -> None:
        size = 0
        for line in self.output.lines():
            unfinished = self.done < self.total and not line.endswith(b"\n")
            # After a power cut, zeros may stand in for what had not reached the disk.
            if unfinished and _RECORD_START.startswith(line[: len(_RECORD_START)].rstrip(b"\0")):
                self.output.truncate(size)
                return
            if not self._count_if_answers(line, next(self.remaining, None)):
                raise ForerunError(
                    f"line {self.done + 1} of {self.output.name} is not as the job wrote it; "
                    "delete the lines from there on to have them written again"
                )
            size += len(line)

    def _count_if_answers(self, line: bytes, entry: Entry | None) -> bool:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            return False
        if not entry or not isinstance(record, dict) or record.get("line") != entry.line:
            return False
        if error := record.get("error"):
            message = error.get("message") if isinstance(error, dict) else error  # OpenAI's form
            self._count(f"line {entry.line}: {message}")
            return True
        with contextlib.suppress(SettingError):
            writes = self.recipe.use == "completion"
            fields = parse(entry, bare=not writes)
            expected = fields["id"], self.recipe.seed_of(entry, fields) if writes else None
            if (record.get("id"), record.get("seed")) == expected:
                self._count(None)
                return True
        return False

    def _refusal(self, problem: str) -> ForerunError:
        return ForerunError(
            f"{self.output.name} {problem}; name another OUT, or delete it to start afresh"
        )


@contextlib.contextmanager
def open_job(
    recipe_for: Callable[[Input], Recipe], input: str, output: str, *, plain: bool
) -> Iterator[BatchJob]:
    require_apart(input, output)
    with open_input(input, plain=plain) as source, open_output(output) as sink:
        yield BatchJob(recipe_for(source), source, sink)
