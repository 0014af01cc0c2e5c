"""Errors in Anthropic's form."""

import contextlib
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from forerun._errors import ContextLengthError
from forerun._server.errors import ApiError
from forerun._server.fields import Object

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


def error_body(error: ApiError) -> Object:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


@contextlib.contextmanager
def length_in_anthropics_words() -> Iterator[None]:
    """Claude Code compacts its chat when it finds these words, and reads the two numbers."""
    try:
        yield
    except ContextLengthError as error:
        tokens = error.prompt_tokens
        most = min(error.context, tokens - 1)
        raise ApiError(f"prompt is too long: {tokens} tokens > {most} maximum ({error})") from None
