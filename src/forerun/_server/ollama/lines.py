"""What goes on the wire: a stream is JSON Lines, and a whole answer is like a stream's line."""

from collections.abc import Callable
from datetime import UTC, datetime

from pydantic import BaseModel

from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.protocol import Framing
from forerun._server.wire import to_json

MEDIA_TYPE = "application/x-ndjson"

Layout = Callable[[Object], Object]  # puts a message's fields where a route has them


class OllamaError(BaseModel):
    error: str


def error_body(error: ApiError) -> Object:
    return {"error": str(error)}


def as_message(said: Object) -> Object:
    return {"message": {"role": "assistant", "content": "", **said}}


def as_response(said: Object) -> Object:
    fields = {"response" if name == "content" else name: value for name, value in said.items()}
    return {"response": "", **fields}


def envelope(model: str, fields: Object, done_reason: str | None = None) -> Object:
    ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
    return {"model": model, "created_at": timestamp(datetime.now(UTC)), **fields, **ending}


def line(content: Object) -> str:
    return to_json(content) + "\n"


def framing(model: str, layout: Layout) -> Framing:
    """Clients parse every line, even a blank one, so a keep-alive is a line that says nothing."""
    return Framing(
        media_type=MEDIA_TYPE,
        keep_alive=lambda: line(envelope(model, layout({}))),
        error=lambda error: line(error_body(error)),
    )


def timestamp(time: datetime) -> str:
    return time.isoformat(timespec="microseconds").replace("+00:00", "Z")


def nanoseconds(milliseconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(1e6 * milliseconds))
