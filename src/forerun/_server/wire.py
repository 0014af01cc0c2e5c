"""JSON and server-sent events as the server writes them."""

import json
import operator
from collections.abc import Mapping

from starlette.responses import Response

# ASCII only, so that no client can take a character in a streamed frame for the end of a line.
# A function stands for its result, which then exists only while it is written.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=operator.call).encode


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


def server_sent_event(data: str, name: str | None = None) -> str:
    """`data` is one line."""
    return f"event: {name}\ndata: {data}\n\n" if name else f"data: {data}\n\n"
