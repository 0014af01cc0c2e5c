"""The routes that say how the server is doing."""

import math

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import generate_latest

from forerun import __version__
from forerun._api.model import runtime_of
from forerun._server import limits
from forerun._server.catalogue import ModelEntry
from forerun._server.errors import ApiError
from forerun._server.fields import Object
from forerun._server.service import Service
from forerun._server.wire import json_response


def routes(service: Service) -> APIRouter:
    router, residency = APIRouter(), service.residency

    @router.get("/health", openapi_extra={"security": []})
    async def health() -> Response:
        """200 once the server is ready, and while it can answer."""
        if service.starting:
            error = ApiError("the server is loading", status=503, code="loading")
            body = service.dialect_at("/health").error_body(error)
            retry = {"Retry-After": str(limits.RETRY_SECONDS)}
            return json_response({"status": "loading", **body}, error.status, retry)
        if any(instance.stopped for instance in residency.loaded):
            raise ApiError("a model has stopped; the server's log has the cause", status=503)
        return json_response({"status": "ok"})

    @router.get("/status")
    async def status() -> Response:
        """The models that are loaded or on their way, and what they are doing."""
        active = {
            e.instance: e
            for e in reversed(service.catalogue.entries)
            if e.instance.state != "unloaded"
        }
        return json_response(
            {
                "version": __version__,
                "starting": service.starting,
                "memory_bytes": residency.used_bytes,
                "max_memory_bytes": residency.memory_bytes,
                "models": [_activity(entry) for entry in reversed(active.values())],
            }
        )

    @router.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """Metrics in Prometheus's text format."""
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    return router


def _activity(entry: ModelEntry) -> Object:
    instance, model = entry.instance, entry.instance.model
    running, waiting = runtime_of(model).engine.load() if model else (0, 0)
    expires = model and math.isfinite(instance.seconds_left)
    return {
        "name": entry.name,
        "state": instance.state,
        "capabilities": entry.capabilities,
        "memory_bytes": instance.memory_bytes,
        "device": model and model.info.device,
        "context": model and model.info.context,
        "running": running,
        "waiting": waiting + len(instance.waiting),
        "unloads_in_seconds": max(0, round(instance.seconds_left)) if expires else None,
    }
