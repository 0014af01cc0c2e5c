"""The OpenAPI description. Bodies are read off the event loop, so FastAPI never sees them."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from forerun._server import shapes

_REFERENCE = "#/components/schemas/{model}"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": Error, "description": "The request was refused."},
    "5XX": {"model": Error, "description": "The model failed, or the server is shutting down."},
}


def takes(shape: type[BaseModel]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = {"$ref": _REFERENCE.format(model=shape.__name__)}
    extra: dict[str, Any] = {
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
    }
    if issubclass(shape, shapes.GenerationRequest):
        extra["responses"] = {"200": {"content": {"text/event-stream": {}}}}
    return extra


def completed(description: dict[str, Any], needs_key: bool) -> dict[str, Any]:
    """FastAPI's description, with the bodies' schemas and the key."""
    bodies = (
        shapes.ChatRequest,
        shapes.CompletionRequest,
        shapes.TokenizeRequest,
        shapes.DetokenizeRequest,
    )
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_REFERENCE)
    components = {"schemas": description["components"]["schemas"] | schemas["$defs"]}
    if not needs_key:
        return description | {"components": components}
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return description | {"components": components, "security": [{"key": []}]}
