"""The OpenAPI description.

The server parses bodies itself, off the event loop. FastAPI therefore does not know their schemas,
and they are added here.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from forerun._server.protocol import Dialect

_REFERENCE = "#/components/schemas/{model}"


def error_responses(dialect: Dialect) -> dict[int | str, dict[str, Any]]:
    """A router's `responses`."""
    model = dialect.error_schema
    return {
        "4XX": {"model": model, "description": "The request was refused."},
        "5XX": {"model": model, "description": "The model failed, or the server is shutting down."},
    }


def takes(schema: type[BaseModel], *, streams: str | None = None) -> dict[str, Any]:
    """The `openapi_extra` of a route with this body, which may stream the media type `streams`."""
    content = {"application/json": {"schema": {"$ref": _REFERENCE.format(model=schema.__name__)}}}
    extra: dict[str, Any] = {"requestBody": {"required": True, "content": content}}
    if streams:
        extra["responses"] = {"200": {"content": {streams: {}}}}
    return extra


def completed(
    description: dict[str, Any], dialects: Sequence[Dialect], needs_key: bool
) -> dict[str, Any]:
    """FastAPI's description, with the bodies' schemas and the API key added."""
    bodies = [body for dialect in dialects for body in dialect.body_schemas]
    _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_REFERENCE)
    components = {"schemas": description["components"]["schemas"] | schemas["$defs"]}
    if not needs_key:
        return description | {"components": components}
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return description | {"components": components, "security": [{"key": []}]}
