from fastapi import APIRouter

from forerun._server.openai.errors import Error, error_body
from forerun._server.protocol import Dialect

DIALECT = Dialect(
    prefixes=[],
    routes=lambda service: APIRouter(),
    error_body=error_body,
    error_schema=Error,
    body_schemas=[],
)
