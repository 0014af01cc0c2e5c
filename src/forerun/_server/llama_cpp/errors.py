"""Errors in llama.cpp's form."""

from pydantic import BaseModel

from forerun._errors import ContextLengthError
from forerun._server.errors import ApiError
from forerun._server.fields import Object

NOT_SUPPORTED = "not_supported_error"  # as an error's code

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "unavailable_error",
    500: "server_error",
    503: "unavailable_error",
}


class LlamaCppErrorDetail(BaseModel):
    code: int
    message: str
    type: str


class LlamaCppError(BaseModel):
    error: LlamaCppErrorDetail


class ContextExceeded(ApiError):
    def __init__(self, error: ContextLengthError) -> None:
        super().__init__(str(error))
        self.sizes = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}


def error_body(error: ApiError) -> Object:
    kind = _TYPES.get(error.status, "invalid_request_error")
    detail = {"code": error.status, "message": str(error), "type": kind}
    if isinstance(error, ContextExceeded):
        detail |= {"type": "exceed_context_size_error", **error.sizes}
    elif error.code in (NOT_SUPPORTED, "model_not_capable"):
        detail["type"] = NOT_SUPPORTED
    return {"error": detail}
