"""Ollama's API."""

from forerun._server.ollama import schemas
from forerun._server.ollama.lines import OllamaError, error_body
from forerun._server.ollama.routes import routes
from forerun._server.protocol import Dialect

DIALECT = Dialect(
    prefixes=["/api/"],
    routes=routes,
    error_body=error_body,
    error_schema=OllamaError,
    body_schemas=[
        schemas.OllamaChatRequest,
        schemas.OllamaGenerateRequest,
        schemas.OllamaEmbedRequest,
        schemas.OllamaEmbeddingsRequest,
        schemas.OllamaModelRequest,
    ],
)
