"""Errors in OpenAI's shape, and JSON on the wire."""

import json
from collections.abc import Mapping
from typing import Any

from starlette.responses import Response

from forerun._errors import ContextLengthError, ForerunError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}

# ASCII only: nothing in an event can then be taken for the end of a line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def json_response(
    content: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class Refusal(Exception):
    """Ends a request with an error. `param` names the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, kind)
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.body(), self.status, self.headers)


def blame_request(error: ForerunError, fields: Mapping[str, object]) -> Refusal:
    """For an error raised before any work began, by a request that may have these fields."""
    message = str(error)
    if isinstance(error, ContextLengthError):
        param = "prompt" if "prompt" in fields else "messages"
        return Refusal(message, param, code="context_length_exceeded")
    subject = message.partition(" ")[0]
    return Refusal(message, subject if subject in fields else None)
