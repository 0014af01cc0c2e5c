"""OpenAI's Responses API."""

from forerun._server.openai.errors import Error, error_body
from forerun._server.protocol import Dialect
from forerun._server.responses.routes import PATH, routes
from forerun._server.responses.schemas import ResponsesRequest

DIALECT = Dialect(
    prefixes=[PATH],
    routes=routes,
    error_body=error_body,
    error_schema=Error,
    body_schemas=[ResponsesRequest],
)
