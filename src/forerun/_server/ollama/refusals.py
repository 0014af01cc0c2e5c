"""The routes that Ollama has and Forerun lacks. Each says what to do instead.

Their status is 400: clients retry a 501, and take a 404 for a model that they should pull.
"""

import re

from fastapi import APIRouter, Request

from forerun._server.description import takes
from forerun._server.errors import ApiError
from forerun._server.ollama.schemas import OllamaModelRequest
from forerun._server.service import Service

_PRESET = (
    "to give a model a name, a system text or settings, add [presets.NAME] to Forerun's config "
    "file, and run `forerun serve -m NAME`"
)
_FILE = "to serve a GGUF file or a model's folder, run `forerun serve -m PATH`"
_NO_UPLOAD = "a request cannot upload a model; to share one, run `hf upload OWNER/MODEL PATH`"
_FIXED = {
    "create": f"a request cannot create a model; {_PRESET}; {_FILE}",
    "copy": f"a request cannot copy a model; {_PRESET}",
    "push": _NO_UPLOAD,
    "me": f"Forerun has no accounts, and {_NO_UPLOAD}",  # `ollama push` asks this first
    "blobs/{digest}": f"a request cannot upload a file; {_FILE}",
}
_PLAIN_NAME = re.compile(r"\w[\w.:/@-]{0,200}", re.ASCII)  # a user may paste it into a shell


def add_refusals(router: APIRouter, service: Service) -> None:
    async def name_in(request: Request) -> str:
        name = (await service.receive(request, OllamaModelRequest)).name or ""
        return name.removesuffix(":latest") if _PLAIN_NAME.fullmatch(name) else "NAME"

    @router.post("/api/pull", openapi_extra=takes(OllamaModelRequest))
    async def ollama_pull(request: Request) -> None:
        """Refused, with the command to use instead."""
        name = await name_in(request)
        raise ApiError(
            "a request cannot start a download; on the server's machine, run `forerun download "
            f"{name if '/' in name else 'OWNER/MODEL'}` for a model on Hugging Face. `forerun "
            "serve --all` offers every model there, also those that ollama itself has pulled"
        )

    @router.delete("/api/delete", openapi_extra=takes(OllamaModelRequest))
    async def ollama_delete(request: Request) -> None:
        """Refused, with the command to use instead."""
        raise ApiError(
            "a request cannot delete a model; on the server's machine, run `forerun remove "
            f"{await name_in(request)}`"
        )

    def refuse(message: str, path: str, methods: list[str]) -> None:
        async def route() -> None:
            raise ApiError(message)

        router.add_api_route(f"/api/{path}", route, methods=methods, include_in_schema=False)

    for path, message in _FIXED.items():
        refuse(message, path, ["POST", "HEAD"] if path.startswith("blobs") else ["POST"])
