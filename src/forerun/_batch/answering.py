"""From requests to records, with one model."""

import json
import queue
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import forerun
from forerun import ContextLengthError, ModelError, Request, SettingError
from forerun._batch.reading import Entry
from forerun._batch.requests import Recipe, parse
from forerun._errors import OutOfMemory

_MOST_AHEAD = 4096  # requests begun after the oldest unanswered one; their records stay in memory
_MOST_CHARACTERS = 2**25  # of the requests in flight


class Record(NamedTuple):
    number: int  # of its request
    text: str  # a line of the output
    error: str | None  # for the summary


class Answerer:
    """Threads may share it. It raises only when the job as a whole cannot go on."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self.in_flight = recipe, recipe.in_flight
        self.model = forerun.load(recipe.model, **recipe.options)
        try:
            self._try_out()
        except BaseException:
            self.model.close()
            raise

    def answer(self, entry: Entry) -> Record:
        head: dict[str, Any] = {"id": None, "line": entry.line}
        try:
            fields = parse(entry)
            head["id"] = fields["id"]
            result = self._generate(self._recipe.request(entry, fields))
        except (SettingError, ContextLengthError) as error:
            text = json.dumps(head | {"error": str(error)})
            return Record(entry.number, text, f"line {entry.line}: {error}")
        return Record(entry.number, json.dumps(head | result.to_dict()), None)

    def _generate(self, request: Request) -> forerun.Result:
        try:
            return self.model.generate_batch([request])[0]
        except OutOfMemory:  # it fails every request in the step, so this one may be innocent
            raise
        except ModelError as error:
            # If the model still answers other prompts, record the error for this request alone.
            # Otherwise it would stop the job at every attempt.
            self._try_out()
            raise SettingError(str(error)) from None

    def _try_out(self) -> None:
        """Raises if the flags or the model are at fault, so that no request gets the blame."""
        settings: dict[str, Any] = self._recipe.settings | {"max_tokens": 1}
        if "tools" not in settings:
            settings.pop("tool_choice", None)  # the requests may bring their own
        settings.pop("continue_final_message", None)  # there is no answer here to go on with
        try:
            self.model.generate(self._recipe.prompt("Hi"), **settings)
        except ContextLengthError:
            self.model.generate([0], max_tokens=1)


def answer_here(answerer: Answerer, entries: Iterable[Entry]) -> Generator[Record, None, None]:
    """Yields the records as they are finished, in any order, and then closes the model."""
    finished: queue.SimpleQueue[Record | BaseException] = queue.SimpleQueue()
    # Each request gets a new thread. The tokenizer keeps a cache for every thread, and the caches
    # of a pool's threads would keep growing.
    running: dict[int, threading.Thread] = {}  # by number, oldest first
    sizes: dict[int, int] = {}  # their characters

    def answer(entry: Entry) -> None:
        try:
            finished.put(answerer.answer(entry))
        except BaseException as error:
            finished.put(error)

    def take() -> Record:
        if isinstance(outcome := finished.get(), BaseException):
            raise outcome
        del running[outcome.number], sizes[outcome.number]
        return outcome

    with answerer.model:  # closing it ends the threads that still wait for it
        for entry in entries:
            while running and (
                len(running) >= answerer.in_flight
                or entry.number - next(iter(running)) >= _MOST_AHEAD
                or sum(sizes.values()) + len(entry.text) > _MOST_CHARACTERS
            ):
                yield take()
            sizes[entry.number] = len(entry.text)
            running[entry.number] = threading.Thread(target=answer, args=[entry])
            running[entry.number].start()
        while running:
            yield take()
