"""The dialect's routes. Their names and docstrings appear in /openapi.json."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import APIRouter, Request, Response

from forerun import __version__
from forerun._server.arrival import Arrival
from forerun._server.catalogue import ModelEntry
from forerun._server.description import takes
from forerun._server.exchange import exchange_of
from forerun._server.ollama import lines, listing
from forerun._server.ollama.answers import PreparedAnswer
from forerun._server.ollama.chat import PreparedChat
from forerun._server.ollama.embed import PreparedEmbed, PreparedEmbeddings
from forerun._server.ollama.generate import PreparedGeneration
from forerun._server.ollama.refusals import add_refusals
from forerun._server.ollama.schemas import (
    AnswerRequest,
    LoadingRequest,
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
    OllamaModelRequest,
)
from forerun._server.ollama.show import Descriptions
from forerun._server.replies import Reply
from forerun._server.served import ServedModel
from forerun._server.service import Service
from forerun._server.wire import json_response

Body = TypeVar("Body", bound=AnswerRequest)
Loading = TypeVar("Loading", bound=LoadingRequest)

# Clients compare this with Ollama's releases: VS Code wants 0.6.4, and Codex 0.13.4.
_OLLAMA_VERSION = "0.24.0"


def routes(service: Service) -> APIRouter:
    router = APIRouter()
    for add in (_add_generation, _add_embedding, _add_models, add_refusals):
        add(router, service)
    return router


def _add_generation(router: APIRouter, service: Service) -> None:
    async def answer(
        request: Request,
        schema: type[Body],
        prepare: Callable[[ServedModel, Body, float], PreparedAnswer],
        layout: lines.Layout,
    ) -> Response:
        arrival = await service.receive(request, schema)
        entry = await service.catalogue.find(arrival.name, arrival.use)
        if await _dismissed(service, arrival, entry):
            return json_response(lines.envelope(entry.name, layout({}), "unload"))
        return Reply(service, arrival, prepare, lines.framing(entry.name, layout))

    chat = takes(OllamaChatRequest, streams=lines.MEDIA_TYPE)
    text = takes(OllamaGenerateRequest, streams=lines.MEDIA_TYPE)

    @router.post("/api/chat", openapi_extra=chat)
    async def ollama_chat(request: Request) -> Response:
        """Answers a chat, as Ollama's route does."""
        return await answer(request, OllamaChatRequest, PreparedChat, lines.as_message)

    @router.post("/api/generate", openapi_extra=text)
    async def ollama_generate(request: Request) -> Response:
        """Answers or continues a prompt, as Ollama's route does."""
        return await answer(request, OllamaGenerateRequest, PreparedGeneration, lines.as_response)


def _add_embedding(router: APIRouter, service: Service) -> None:
    @router.post("/api/embed", openapi_extra=takes(OllamaEmbedRequest))
    async def ollama_embed(request: Request) -> Response:
        """A vector of length 1 for each text, as Ollama's route gives."""
        arrival = await service.receive(request, OllamaEmbedRequest)
        entry = await service.catalogue.find(arrival.name, arrival.use)
        if await _dismissed(service, arrival, entry):
            return json_response({"model": entry.name, "embeddings": []})
        return Reply(service, arrival, PreparedEmbed)

    @router.post("/api/embeddings", openapi_extra=takes(OllamaEmbeddingsRequest))
    async def ollama_embeddings(request: Request) -> Response:
        """The vector of one text, as Ollama's earlier route gives."""
        arrival = await service.receive(request, OllamaEmbeddingsRequest)
        entry = await service.catalogue.find(arrival.name, arrival.use)
        if await _dismissed(service, arrival, entry):
            return json_response({"embedding": []})
        return Reply(service, arrival, PreparedEmbeddings)


async def _dismissed(service: Service, arrival: Arrival[Loading], entry: ModelEntry) -> bool:
    """Unloads the model, if that is all that the request asks for."""
    if arrival.keep_seconds != 0 or not await arrival.read(lambda body: body.is_empty):
        return False
    arrival.exchange.model = entry.name
    service.residency.dismiss(entry.instance)
    return True


def _add_models(router: APIRouter, service: Service) -> None:
    catalogue, descriptions = service.catalogue, Descriptions()

    @router.head("/api/tags", include_in_schema=False)
    @router.get("/api/tags")
    async def ollama_tags() -> Response:
        """The models, of which the first is the default."""
        return json_response({"models": listing.tags(await catalogue.listed())})

    @router.get("/api/ps")
    async def ollama_ps() -> Response:
        """The models that are loaded."""
        if not all(instance.card for instance in service.residency.loaded):
            await catalogue.listed()
        return json_response({"models": listing.running(catalogue.entries)})

    @router.post("/api/show", openapi_extra=takes(OllamaModelRequest))
    async def ollama_show(request: Request) -> Response:
        """A model's capabilities, context, template and defaults. It is not loaded."""
        entry = await catalogue.find((await service.receive(request, OllamaModelRequest)).name)
        exchange_of(request.scope).model = entry.name
        return json_response(await descriptions.of(entry))

    @router.head("/api/version", include_in_schema=False)
    @router.get("/api/version")
    async def ollama_version() -> Response:
        """The release of Ollama whose API this is, and Forerun's own."""
        return json_response({"version": _OLLAMA_VERSION, "forerun": __version__})
