"""Puts the dialects' routes together with those that belong to no protocol."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from forerun import __version__
from forerun._server import status
from forerun._server.description import completed, error_responses
from forerun._server.errors import ApiError
from forerun._server.exchange import Exchanges
from forerun._server.guard import Access, Guard
from forerun._server.service import Service
from forerun._server.wire import json_response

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
    for dialect in service.dialects:
        app.include_router(dialect.routes(service), responses=error_responses(dialect))
    app.include_router(status.routes(service), responses=error_responses(service.dialect_at("/")))
    app.include_router(_page(), include_in_schema=False)

    @app.get("/openapi.json", include_in_schema=False)
    def description() -> Response:
        return json_response(completed(app.openapi(), service.dialects, bool(access.api_key)))

    async def handle(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            place = f"{request.method} {request.url.path[:100]}"
            message = f"{place}: {error.detail.lower()}; /openapi.json lists the routes"
            error = ApiError(message, status=error.status_code, headers=error.headers)
        elif not isinstance(error, ApiError):
            error = ApiError("the server failed; its log has the cause", status=500)
        return service.error_response(request.scope, error)

    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, handle)
    return Exchanges(Guard(app, access, service.error_response))


def _page() -> APIRouter:
    routes = APIRouter()

    @routes.api_route("/page/{name}", methods=["GET", "HEAD"])
    def file(name: str) -> Response:
        # The name is compared with the folder's files and never joined to a path.
        for path in _PAGE.glob("*"):
            if path.name == name and path.suffix in _PAGE_TYPES:
                return Response(path.read_bytes(), media_type=_PAGE_TYPES[path.suffix])
        raise HTTPException(404)

    @routes.api_route("/", methods=["GET", "HEAD"])
    def index() -> Response:
        return file("index.html")

    return routes
