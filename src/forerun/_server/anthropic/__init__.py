"""Anthropic's Messages API."""

from fastapi import APIRouter, Request, Response

from forerun._server.anthropic.errors import AnthropicError, error_body
from forerun._server.anthropic.messages import FRAMING, PreparedMessage, count_tokens
from forerun._server.anthropic.schemas import CountTokensRequest, MessagesRequest
from forerun._server.description import takes
from forerun._server.exchange import exchange_of
from forerun._server.protocol import Dialect
from forerun._server.replies import Reply
from forerun._server.service import Service
from forerun._server.wire import json_response


def _routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/messages", openapi_extra=takes(MessagesRequest, streams=FRAMING.media_type))
    async def message(request: Request) -> Response:
        """Answers a chat, as Anthropic's route does."""
        arrival = await service.receive(request, MessagesRequest)
        return Reply(service, arrival, PreparedMessage, FRAMING)

    @router.post("/v1/messages/count_tokens", openapi_extra=takes(CountTokensRequest))
    async def message_tokens(request: Request) -> Response:
        """The number of tokens in a chat's prompt."""
        count, notes = await service.prepare(request, CountTokensRequest, count_tokens)
        for note in notes:
            exchange_of(request.scope).note(note)
        return json_response({"input_tokens": count})

    return router


DIALECT = Dialect(
    prefixes=["/v1/messages"],
    routes=_routes,
    error_body=error_body,
    error_schema=AnthropicError,
    body_schemas=[MessagesRequest, CountTokensRequest],
)
