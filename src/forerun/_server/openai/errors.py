"""Errors in OpenAI's form."""

from pydantic import BaseModel

from forerun._server.errors import ApiError
from forerun._server.fields import Object

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


def error_body(error: ApiError) -> Object:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = _TYPES.get(error.status, kind)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }
