"""From requests to records, with one model."""

import functools
import json
import math
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import forerun
from forerun import ContextLengthError, ForerunError, ModelError, Request, SettingError
from forerun._api.model import runtime_of
from forerun._batch.reading import Entry
from forerun._batch.requests import Recipe, parse
from forerun._errors import OutOfMemory
from forerun._events import result_of
from forerun._system import next_in

_MOST_AHEAD = 4096  # requests begun after the oldest unanswered one; their records stay in memory
_MOST_CHARACTERS = 2**25  # of the requests in flight
_MOST_LOGPROBS = 2**21  # in a record: tokens times (1 + top logprobs)
REQUEST_ERRORS = SettingError, ContextLengthError, ModelError


class Record(NamedTuple):
    number: int  # of its request
    text: str  # a line of the output
    error: str | None  # for the summary


class BaseAnswerer(ABC):
    """It raises only when the job as a whole cannot go on."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.model = forerun.load(recipe.model, **recipe.options)
        try:
            self._try_out()
        except BaseException:
            self.model.close()
            raise

    @abstractmethod
    def records(self, entries: Iterable[Entry]) -> Iterator[Record]: ...

    @abstractmethod
    def _try_out(self) -> None: ...


class Answerer(BaseAnswerer):
    @property
    def in_flight(self) -> int:
        return self._recipe.in_flight

    def records(self, entries: Iterable[Entry]) -> Iterator[Record]:
        return answers(self, entries)

    def begin(self, entry: Entry, ended: Callable[[], object]) -> Callable[[], Record]:
        """Starts a request, and returns the function that gives its record.

        `ended` is called, on any thread, once that function would not have to wait.
        """
        head: dict[str, Any] = {"id": None, "line": entry.line}
        try:
            fields = parse(entry)
            head["id"] = fields["id"]
            request = self._recipe.request(entry, fields)
            settings, most = request.settings, self._most_tokens(request)
            if most < (settings.get("max_tokens") or math.inf):
                settings = settings | {"max_tokens": int(most) + 1}
            handle = runtime_of(self.model).generation([request.prompt], settings).warn_of_notes()
        except REQUEST_ERRORS as error:
            record = self._failure(entry, head, error)
            ended()
            return lambda: record
        handle.start(ended)

        def finish() -> Record:
            try:
                result = result_of(next(handle.collect()))
                if len(result.tokens) > most:
                    raise SettingError(
                        f"a record holds at most {_MOST_LOGPROBS:,} logprobs, which is {most:,} "
                        "tokens of this answer; lower logprobs or max_tokens"
                    )
            except REQUEST_ERRORS as error:
                return self._failure(entry, head, error)
            return Record(entry.number, json.dumps(head | result.to_dict()), None)

        return finish

    def _most_tokens(self, request: Request) -> float:
        """With more, the answer's logprobs would be too many to hold and write."""
        top = min(request.settings.get("logprobs") or 0, self.model.info.vocabulary)
        return _MOST_LOGPROBS // (1 + top) if top else math.inf

    def _failure(self, entry: Entry, head: dict[str, Any], error: ForerunError) -> Record:
        if isinstance(error, OutOfMemory):  # it fails a whole step, so this one may be innocent
            raise error
        if isinstance(error, ModelError):
            # If the model still answers other prompts, record the error for this request alone.
            # Otherwise it would stop the job at every attempt.
            self._try_out()
        text = json.dumps(head | {"error": str(error)})
        return Record(entry.number, text, f"line {entry.line}: {error}")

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


def answers(answerer: Answerer, entries: Iterable[Entry]) -> Iterator[Record]:
    """The records as they are finished, in any order.

    The caller's thread prepares one request at a time, so the memory for that does not add up.
    """
    ended: queue.SimpleQueue[int] = queue.SimpleQueue()
    running: dict[int, tuple[Callable[[], Record], int]] = {}  # by number, oldest first
    characters = 0

    def take() -> Record:
        nonlocal characters
        finish, size = running.pop(next_in(ended))
        characters -= size
        return finish()

    for entry in entries:
        while running and (
            len(running) >= answerer.in_flight
            or entry.number - next(iter(running)) >= _MOST_AHEAD
            or characters + len(entry.text) > _MOST_CHARACTERS
        ):
            yield take()
        finish = answerer.begin(entry, functools.partial(ended.put, entry.number))
        running[entry.number] = finish, len(entry.text)
        characters += len(entry.text)
    while running:
        yield take()
