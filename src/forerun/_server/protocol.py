"""What a dialect gives the transport."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fastapi import APIRouter
from pydantic import BaseModel

from forerun._api.handle import RequestHandle, Update
from forerun._events import Event
from forerun._results import Logprob
from forerun._server.errors import ApiError
from forerun._server.fields import Object, RequestBody
from forerun._server.served import ServedModel
from forerun._server.wire import server_sent_event, to_json

if TYPE_CHECKING:
    from forerun._server.service import Service


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One protocol's routes, and the form of its errors."""

    # An error takes the form of the dialect with the longest prefix of the request's path. That
    # includes errors from before any route is chosen, such as a wrong key or a 404.
    prefixes: Sequence[str]
    routes: Callable[["Service"], APIRouter]
    error_body: Callable[[ApiError], Object]
    # For /openapi.json, where a class's name has to be unique among all dialects.
    error_schema: type[BaseModel]
    body_schemas: Sequence[type[RequestBody]]


@dataclass(frozen=True, kw_only=True)
class Framing:
    """What a route's streams are like, as far as that is known before a model is loaded."""

    media_type: str
    keep_alive: Callable[[], str]  # gives text that clients skip
    error: Callable[[ApiError], str]  # what a stream ends with if it fails after it has begun


def event_framing(error_body: Callable[[ApiError], Object]) -> Framing:
    """For server-sent events that have no names, and whose clients skip comments."""
    return Framing(
        media_type="text/event-stream",
        keep_alive=lambda: ": keep-alive\n\n",
        error=lambda error: server_sent_event(to_json(error_body(error))),
    )


class PreparedRequest(ABC):
    """A request that is checked and tokenized but not started, and that can render its answer.

    A `Reply` makes one off the event loop, from the model, the body and the time of its arrival.
    The methods for streams return text as it goes on the wire.
    """

    def __init__(self, model: ServedModel, *, answers: int = 1, samples: int = 1) -> None:
        self.model = model
        self.answers = answers  # the places that it needs in the queue
        self.samples = samples  # of those answers, how many share each prompt
        self.notes: list[str] = []  # about anything that was asked for and has no effect
        # A subclass replaces the handles that it needs. The transport first runs `scoring` to its
        # end and fills `scores` from it, one list for each output. Then it runs `generation`.
        self.generation = RequestHandle(model.runtime.engine)
        self.scoring = RequestHandle(model.runtime.engine)
        self.scores: list[list[Logprob]] = []

    @abstractmethod
    def whole(self, outputs: list[list[Event]]) -> object:
        """The JSON body of an answer that is not streamed, from each output's events."""

    def opening_frames(self) -> list[str]:
        """What a stream begins with. Each item is written separately, so items may be large."""
        return []

    @abstractmethod
    def frames(self, update: Update) -> str:
        """What an update adds to a stream, which may be nothing."""

    def closing_frames(self) -> str:
        """What a stream ends with, once every output has ended."""
        return ""

    def error_frames(self, error: ApiError) -> str | None:
        """After the opening frames, something to use in place of the `Framing`'s error."""
        return None
