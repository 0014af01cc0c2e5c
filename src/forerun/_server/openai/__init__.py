"""OpenAI's API, with the routes for tokens that compatible servers add to it."""

from forerun._server.openai import schemas
from forerun._server.openai.errors import Error, error_body
from forerun._server.openai.routes import routes
from forerun._server.protocol import Dialect

DIALECT = Dialect(
    prefixes=["/"],
    routes=routes,
    error_body=error_body,
    error_schema=Error,
    body_schemas=[
        schemas.ChatRequest,
        schemas.CompletionRequest,
        schemas.EmbeddingRequest,
        schemas.TokenizeRequest,
        schemas.DetokenizeRequest,
    ],
)
