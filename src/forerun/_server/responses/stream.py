"""A response's identity and its numbered events, which may begin before its model is loaded."""

import time

from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.openai.errors import error_body
from forerun._server.protocol import Framing
from forerun._server.responses.output import new_id
from forerun._server.wire import server_sent_event, to_json

MEDIA_TYPE = "text/event-stream"


class Stream:
    def __init__(self, model: str) -> None:
        self.id, self.model = new_id("resp"), model
        self._created, self._count = int(time.time()), 0

    def response(self, status: str = "in_progress") -> Object:
        """Only the fields that every response needs, since a request's tools may be large."""
        return {
            "id": self.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.model,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }

    def event(self, kind: str, fields: Object) -> str:
        self._count += 1
        data = {"type": kind, "sequence_number": self._count - 1, **fields}
        return server_sent_event(to_json(data), kind)

    def opening(self, response: Object) -> str:
        """Nothing, if the stream has begun. The openai package refuses any other first event."""
        return "" if self._count else self.event("response.created", {"response": response})

    def in_progress(self, **more: object) -> str:
        fields = {"response": self.response()}
        return self.opening(self.response()) + self.event("response.in_progress", fields | more)

    def failure(self, error: ApiError, **known: object) -> str:
        """The openai package raises at the first event's `error`, and Codex reads the second."""
        detail = error_body(error)["error"]
        flat = {key: detail[key] for key in ("code", "message", "param")}
        response = self.response("failed") | known | {"error": detail | {"code": _code(error)}}
        return (
            self.opening(self.response())
            + self.event("error", flat | {"error": detail})
            + self.event("response.failed", {"response": response})
        )


def framing_of(stream: Stream) -> Framing:
    """Its keep-alives are events, since Codex's timeout takes no notice of comments."""
    return Framing(media_type=MEDIA_TYPE, keep_alive=stream.in_progress, error=stream.failure)


def _code(error: ApiError) -> str:
    """Clients decide by this whether to compact the chat, to give up, or to try again."""
    if error.code == "context_length_exceeded":
        return error.code
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < 500 else "server_error"
