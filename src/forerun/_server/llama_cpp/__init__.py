"""llama.cpp's route for filling in the middle, which editors use to complete code."""

from fastapi import APIRouter, Request, Response

from forerun._server.description import takes
from forerun._server.llama_cpp.errors import LlamaCppError, error_body
from forerun._server.llama_cpp.infill import FRAMING, PreparedInfill
from forerun._server.llama_cpp.schemas import InfillRequest
from forerun._server.protocol import Dialect
from forerun._server.replies import Reply
from forerun._server.service import Service


def _routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/infill", openapi_extra=takes(InfillRequest, streams=FRAMING.media_type))
    async def infill(request: Request) -> Response:
        """Fills in the text between a prefix and a suffix, as llama.cpp's route does."""
        arrival = await service.receive(request, InfillRequest)
        return Reply(service, arrival, PreparedInfill, FRAMING)

    return router


DIALECT = Dialect(
    prefixes=["/infill"],
    routes=_routes,
    error_body=error_body,
    error_schema=LlamaCppError,
    body_schemas=[InfillRequest],
)
