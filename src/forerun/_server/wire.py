"""JSON as the server writes it."""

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
