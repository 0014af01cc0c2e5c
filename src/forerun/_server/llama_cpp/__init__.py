"""llama.cpp's own routes: for filling in the middle, reranking, embedding and adapters."""

from fastapi import APIRouter, Request, Response

from forerun._server.description import takes
from forerun._server.llama_cpp.errors import LlamaCppError, error_body
from forerun._server.llama_cpp.infill import FRAMING, PreparedInfill
from forerun._server.llama_cpp.retrieval import PreparedRanking, PreparedRows
from forerun._server.llama_cpp.schemas import InfillRequest, LlamaCppEmbeddingRequest, RerankRequest
from forerun._server.protocol import Dialect
from forerun._server.replies import Reply
from forerun._server.service import Service
from forerun._server.wire import json_response


def _routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/infill", openapi_extra=takes(InfillRequest, streams=FRAMING.media_type))
    async def infill(request: Request) -> Response:
        """Fills in the text between a prefix and a suffix, as llama.cpp's route does."""
        arrival = await service.receive(request, InfillRequest)
        return Reply(service, arrival, PreparedInfill, FRAMING)

    @router.post("/rerank", include_in_schema=False)
    @router.post("/reranking", include_in_schema=False)
    @router.post("/v1/reranking", include_in_schema=False)
    @router.post("/v1/rerank", openapi_extra=takes(RerankRequest))
    async def rerank(request: Request) -> Response:
        """Orders documents for a query, as Jina's and llama.cpp's routes do.

        /rerank, /reranking and /v1/reranking are other names for it.
        """
        return Reply(service, await service.receive(request, RerankRequest), PreparedRanking)

    @router.post("/embeddings", include_in_schema=False)
    @router.post("/embedding", openapi_extra=takes(LlamaCppEmbeddingRequest))
    async def llama_cpp_embedding(request: Request) -> Response:
        """A vector for each text, in llama.cpp's own form. /embeddings is another name for it."""
        arrival = await service.receive(request, LlamaCppEmbeddingRequest)
        return Reply(service, arrival, PreparedRows)

    @router.get("/lora-adapters")
    async def lora_adapters(request: Request, model: str = "") -> Response:
        """A model's adapters. The scale is 1 for one that a request gets unless it chooses."""
        served = await service.served(request.scope, model)
        runtime = served.runtime
        if isinstance(runtime.info.lora, str):  # clients should not see its path
            return json_response([{"id": 0, "path": served.name, "scale": 1.0}])
        default, names = served.defaults.get("lora"), enumerate(runtime.adapters.names)
        return json_response(
            [{"id": id, "path": name, "scale": float(name == default)} for id, name in names]
        )

    return router


DIALECT = Dialect(
    prefixes=["/infill", "/rerank", "/v1/rerank", "/embedding", "/lora-adapters"],
    routes=_routes,
    error_body=error_body,
    error_schema=LlamaCppError,
    body_schemas=[InfillRequest, RerankRequest, LlamaCppEmbeddingRequest],
)
