"""The dialect's routes. Their names and docstrings appear in /openapi.json."""

import asyncio
import functools

from fastapi import APIRouter, Request, Response

from forerun._server.description import takes
from forerun._server.errors import ApiError
from forerun._server.exchange import exchange_of
from forerun._server.replies import Reply
from forerun._server.responses.chat import Chat
from forerun._server.responses.generation import PreparedResponse
from forerun._server.responses.listing import input_page
from forerun._server.responses.schemas import ResponsesRequest
from forerun._server.responses.store import Store, Stored, not_stored
from forerun._server.responses.stream import MEDIA_TYPE, Stream, framing_of
from forerun._server.served import ServedModel
from forerun._server.service import Service
from forerun._server.wire import json_response

PATH = "/v1/responses"


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix=PATH), Store()
    _add_generation(router, service, store)
    _add_stored(router, store)
    _add_refusals(router)
    return router


def _add_generation(router: APIRouter, service: Service, store: Store) -> None:
    @router.post("", openapi_extra=takes(ResponsesRequest, streams=MEDIA_TYPE))
    async def create_response(request: Request) -> Response:
        """Answers a conversation, as OpenAI's Responses API does."""
        arrival = await service.receive(request, ResponsesRequest)
        stream = Stream((arrival.name or "")[:200])
        prepare = functools.partial(PreparedResponse, store, stream)
        return Reply(service, arrival, prepare, framing_of(stream))

    def count(model: ServedModel, body: ResponsesRequest, called: float) -> tuple[int, list[str]]:
        chat = Chat(model, body, store)
        return len(model.chat_ids(chat.messages, chat.given)), chat.notes

    @router.post("/input_tokens", openapi_extra=takes(ResponsesRequest))
    async def count_input_tokens(request: Request) -> Response:
        """How many tokens a request's prompt has. It need not fit the context."""
        tokens, notes = await service.prepare(request, ResponsesRequest, count)
        for note in notes:
            exchange_of(request.scope).note(note)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})


def _add_stored(router: APIRouter, store: Store) -> None:
    def find(id: str) -> Stored:
        if stored := store.get(id):
            return stored
        raise _not_found(id)

    @router.get("/{response_id}")
    async def get_response(response_id: str, stream: str = "false") -> Response:
        """A stored response."""
        stored = find(response_id)
        if stream.lower() != "false":
            raise ApiError("a stored response cannot be streamed; leave stream out", "stream")
        return Response(stored.response, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete_response(response_id: str) -> Response:
        """Forgets a stored response. Those that went on from it keep their conversation."""
        if not store.delete(response_id):
            raise _not_found(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    @router.get("/{response_id}/input_items")
    async def list_input_items(
        response_id: str, after: str = "", limit: str = "20", order: str = "desc"
    ) -> Response:
        """The conversation that a stored response answered."""
        stored = find(response_id)
        return await asyncio.to_thread(
            lambda: json_response(input_page(response_id, stored, after, limit, order))
        )


def _add_refusals(router: APIRouter) -> None:
    @router.post("/compact", include_in_schema=False)
    async def compact() -> Response:
        message = "this server does not compact conversations; ask the model for a summary"
        raise ApiError(message, status=404, code="unsupported_route")

    @router.post("/{response_id}/cancel", include_in_schema=False)
    async def cancel() -> Response:
        raise ApiError("no response runs in the background; close its connection to cancel one")


def _not_found(id: str) -> ApiError:
    return ApiError(not_stored("response", id), status=404, code="response_not_found")
