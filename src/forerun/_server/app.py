"""The routes."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from forerun import __version__
from forerun._server.chat import ChatOrder
from forerun._server.completions import CompletionOrder
from forerun._server.description import ERRORS, completed, takes
from forerun._server.errors import Refusal, json_response
from forerun._server.guard import Access, Guard
from forerun._server.replies import Reply
from forerun._server.service import Service
from forerun._server.shapes import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Object,
    TokenizeRequest,
)

_PAGE = Path(__file__).with_name("page")
_PAGE_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}


def make_app(service: Service, access: Access) -> ASGIApp:
    # FastAPI's own documentation pages load scripts from elsewhere.
    app = FastAPI(title="Forerun", version=__version__, openapi_url=None, redirect_slashes=False)
    for routes in (_generation, _tokens, _status):
        app.include_router(routes(service), responses=ERRORS)
    app.include_router(_page(), include_in_schema=False)

    @app.get("/openapi.json", include_in_schema=False)
    def description() -> Response:
        return json_response(completed(app.openapi(), bool(access.api_key)))

    def refuse(refusal: Refusal) -> Response:
        service.metrics.refusals.labels(refusal.status).inc()
        return refusal.response()

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            place = f"{request.method} {request.url.path[:100]}"
            message = f"{place}: {error.detail.lower()}; /openapi.json lists the routes"
            error = Refusal(message, status=error.status_code, headers=error.headers)
        elif not isinstance(error, Refusal):
            error = Refusal("the server failed; its log has the cause", status=500)
        return refuse(error)

    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    return Guard(app, access, refuse)


def _generation(service: Service) -> APIRouter:
    routes, model, defaults = APIRouter(), service.model, service.defaults

    @routes.post("/v1/chat/completions", openapi_extra=takes(ChatRequest))
    async def chat_completion(request: Request) -> Response:
        """Answers a chat, as OpenAI's route does."""
        order = await service.prepare(
            request, ChatRequest, lambda body, called: ChatOrder(model, body, defaults, called)
        )
        return Reply(service, order)

    @routes.post("/v1/completions", openapi_extra=takes(CompletionRequest))
    async def completion(request: Request) -> Response:
        """Continues or scores texts, as OpenAI's route does."""
        order = await service.prepare(
            request,
            CompletionRequest,
            lambda body, called: CompletionOrder(model, body, defaults, called),
        )
        return Reply(service, order)

    return routes


def _tokens(service: Service) -> APIRouter:
    routes, tokenizer = APIRouter(), service.model.tokenizer

    def encode(body: TokenizeRequest, called: float) -> Response:
        if body.prompt is not None:
            ids = tokenizer.encode(body.prompt, body.add_special_tokens is not False)
        else:
            messages = [message.for_template() for message in body.messages or ()]
            variables = service.defaults.get("chat_template_kwargs", {})
            variables = variables | (body.chat_template_kwargs or {})
            ids = tokenizer._encode_chat(messages, body.tools, variables)
        context = service.model.info.context
        return json_response({"tokens": ids, "count": len(ids), "max_model_len": context})

    def decode(body: DetokenizeRequest, called: float) -> Response:
        return json_response({"prompt": tokenizer.decode(body.tokens)})

    @routes.post("/tokenize", openapi_extra=takes(TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        """The token ids of a text or a chat."""
        return await service.prepare(request, TokenizeRequest, encode)

    @routes.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        """The text of some token ids."""
        return await service.prepare(request, DetokenizeRequest, decode)

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """The named tokens and the chat template."""
        return json_response(tokenizer._description())

    return routes


def _status(service: Service) -> APIRouter:
    routes = APIRouter()
    card: Object = {
        "id": service.name,
        "object": "model",
        "created": service.started,
        "owned_by": "forerun",
        "max_model_len": service.model.info.context,
    }

    @routes.get("/v1/models")
    async def models() -> Response:
        """A list of the one model."""
        return json_response({"object": "list", "data": [card]})

    @routes.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """The model, by its id."""
        if name != service.name:
            message = f"there is no model {name[:100]!r} here; there is {service.name!r}"
            raise Refusal(message, "model", status=404, code="model_not_found")
        return json_response(card)

    @routes.get("/health", openapi_extra={"security": []})
    async def health() -> Response:
        """200 while the server can answer."""
        service.require_model()
        return json_response({"status": "ok"})

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return routes


def _page() -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/page/{name}", methods=["GET", "HEAD"])
    def file(name: str) -> Response:
        # A name is only ever compared with those that are there, never made into a path.
        for path in _PAGE.glob("*"):
            if path.name == name and path.suffix in _PAGE_TYPES:
                return Response(path.read_bytes(), media_type=_PAGE_TYPES[path.suffix])
        raise HTTPException(404)

    @routes.api_route("/", methods=["GET", "HEAD"])
    def index() -> Response:
        return file("index.html")

    return routes
