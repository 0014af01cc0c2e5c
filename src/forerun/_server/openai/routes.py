"""The dialect's routes. Their names and docstrings appear in /openapi.json."""

import dataclasses
import datetime

from fastapi import APIRouter, Request, Response

from forerun._errors import ContextLengthError
from forerun._server import limits
from forerun._server.abilities import abilities
from forerun._server.catalogue import ModelEntry
from forerun._server.description import takes
from forerun._server.errors import ApiError
from forerun._server.exchange import is_poll
from forerun._server.fields import Object, declared_settings
from forerun._server.openai.chat import PreparedChat
from forerun._server.openai.completions import PreparedCompletion
from forerun._server.openai.embeddings import PreparedVectors
from forerun._server.openai.generation import FRAMING
from forerun._server.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    TokenizeRequest,
    for_template,
)
from forerun._server.replies import Reply
from forerun._server.served import ServedModel
from forerun._server.service import Service
from forerun._server.wire import json_response

_POLL_SECONDS = 30.0  # how late the page may learn of a download; its polls should cost nothing


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    for add in (_add_generation, _add_embedding, _add_tokens, _add_models):
        add(router, service)
    return router


def _add_generation(router: APIRouter, service: Service) -> None:
    chat = takes(ChatRequest, streams=FRAMING.media_type)
    text = takes(CompletionRequest, streams=FRAMING.media_type)

    @router.post("/v1/chat/completions", openapi_extra=chat)
    async def chat_completion(request: Request) -> Response:
        """Answers a chat, as OpenAI's route does."""
        return Reply(service, await service.receive(request, ChatRequest), PreparedChat, FRAMING)

    @router.post("/v1/completions", openapi_extra=text)
    async def completion(request: Request) -> Response:
        """Continues or scores texts, as OpenAI's route does."""
        arrival = await service.receive(request, CompletionRequest)
        return Reply(service, arrival, PreparedCompletion, FRAMING)


def _add_embedding(router: APIRouter, service: Service) -> None:
    @router.post("/v1/embeddings", openapi_extra=takes(EmbeddingRequest))
    async def embeddings(request: Request) -> Response:
        """A vector for each text, as OpenAI's route gives."""
        return Reply(service, await service.receive(request, EmbeddingRequest), PreparedVectors)


def _add_tokens(router: APIRouter, service: Service) -> None:
    @router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids of a text or a chat."""
        return await service.prepare(request, TokenizeRequest, _encode)

    @router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids."""
        return await service.prepare(request, DetokenizeRequest, _decode)

    @router.get("/tokenizer_info")
    async def tokenizer_info(request: Request, model: str = "") -> Response:
        """The named tokens and the chat template."""
        runtime = (await service.served(request.scope, model)).runtime
        tokens = {"eos_token": None, **runtime.vocabulary.named_tokens}
        return json_response(tokens | {"chat_template": runtime.chat_template})


def _encode(model: ServedModel, body: TokenizeRequest, called: float) -> Response:
    try:
        if body.prompt is not None:
            room = dataclasses.replace(model.runtime.room, counted=limits.COUNTED)
            model.runtime.vocabulary.refuse_if_far_too_long(body.prompt, room)
            ids = model.tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        else:
            given = declared_settings(body, TokenizeRequest)
            ids = model.chat_ids(for_template(body.messages or []), given)
    except ContextLengthError as error:
        param = "messages" if body.prompt is None else "prompt"
        raise ApiError(str(error), param, code="context_length_exceeded") from None
    context = model.runtime.info.context
    return json_response({"tokens": ids, "count": len(ids), "max_model_len": context})


def _decode(model: ServedModel, body: DetokenizeRequest, called: float) -> Response:
    if len(body.tokens) > (most := max(limits.DECODED_TOKENS, model.runtime.info.context)):
        raise ApiError(f"there are over {most:,} tokens; split the request", "tokens")
    return json_response({"prompt": model.tokenizer.decode(body.tokens)})


def _add_models(router: APIRouter, service: Service) -> None:
    def card(entry: ModelEntry, request: Request) -> Object:
        head = {"id": entry.name, "object": "model", "created": service.started}
        facts = abilities(entry)
        if "anthropic-version" in request.headers:  # its field of this name has another form
            del facts["capabilities"]
        return (
            head | {"owned_by": "forerun", "parent": entry.parent, **facts} | for_anthropic(entry)
        )

    def for_anthropic(entry: ModelEntry) -> Object:
        """Its clients list models at the same path."""
        created = datetime.datetime.fromtimestamp(service.started, datetime.UTC).isoformat()
        names = {"type": "model", "display_name": entry.name}
        return names | {"created_at": created, "lifecycle": "active"}

    @router.get("/v1/models")
    async def models(request: Request) -> Response:
        """The models, of which the first is the default for chats."""
        max_age = _POLL_SECONDS if is_poll(request.scope) else 0
        cards = [card(entry, request) for entry in await service.catalogue.listed(max_age)]
        return json_response({"object": "list", "data": cards, "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        """One model, by its id."""
        await service.catalogue.listed()
        return json_response(card(await service.catalogue.find(name, exact=True), request))
