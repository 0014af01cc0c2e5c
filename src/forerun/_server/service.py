"""The server's state: the model, the dialects, and the requests that it has accepted."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from forerun._api.model import Model, runtime_of
from forerun._api.runtime import CHAT_SETTINGS
from forerun._errors import ForerunError
from forerun._formats.source import local_path
from forerun._server import limits
from forerun._server.bodies import Body, blame_body, parse_body, read_body
from forerun._server.errors import ApiError
from forerun._server.metrics import Metrics
from forerun._server.protocol import Dialect, PreparedRequest, ServedModel
from forerun._server.wire import json_response

T = TypeVar("T")


class Service:
    """Used only from the event loop."""

    def __init__(
        self, model: Model, defaults: Mapping[str, Any], dialects: Sequence[Dialect]
    ) -> None:
        runtime, name = runtime_of(model), _public_name(model.info.source)
        # Defaults that do not suit this model should fail now, not in every request.
        runtime.generation([[0]], {**defaults, **dict.fromkeys(CHAT_SETTINGS)})
        self.model = ServedModel(
            name=name, runtime=runtime, tokenizer=model.tokenizer, defaults=defaults
        )
        self.dialects = dialects
        self.metrics = Metrics(runtime.engine.load)
        self.started = int(time.time())
        self.out_of_time = asyncio.Event()  # set when a shutdown can wait no longer
        self.requests: set[PreparedRequest] = set()
        self._preparing = 0
        self._held_bytes = 0
        # Not asyncio's own threads, where a finished answer could wait behind a slow grammar.
        self._preparers = ThreadPoolExecutor(4, "forerun-prepare")

    async def prepare(
        self, request: Request, schema: type[Body], work: Callable[[ServedModel, Body, float], T]
    ) -> T:
        """Reads a body, and calls `work` on a thread with the model, the body and its arrival time.

        If `work` raises one of Forerun's errors, the request is at fault and gets a 400.
        """
        with self._holding() as hold:
            data = await read_body(request, hold)
            called = time.perf_counter()
            self._require_room(1)
            self._preparing += 1

            def prepared() -> T | ApiError:
                # An error is returned bare: its traceback would keep all that was parsed alive.
                try:
                    return work(self.model, parse_body(data, schema), called)
                except ForerunError as error:
                    return blame_body(error, schema)
                except ApiError as error:
                    error.__context__ = None
                    return error.with_traceback(None)

            try:
                result = await asyncio.get_running_loop().run_in_executor(self._preparers, prepared)
            finally:
                self._preparing -= 1
                data = b""
        if isinstance(result, ApiError):
            raise result
        return result

    @contextlib.contextmanager
    def running(self, request: PreparedRequest) -> Iterator[None]:
        """Gives a request its places in the queue. Leaving cancels whatever is unfinished."""
        try:
            self.require_model()
            self._require_room(request.answers)
            self.requests.add(request)
            yield
        finally:
            self.requests.discard(request)
            request.scoring.cancel()
            request.generation.cancel()

    def require_model(self) -> None:
        if self.model.runtime.engine.closed:
            raise ApiError("the model has stopped; start the server again", status=503)

    def dialect_at(self, path: str) -> Dialect:
        """The dialect with the longest prefix of this path, or else the first."""

        def match(dialect: Dialect) -> int:
            return max((len(p) for p in dialect.prefixes if path.startswith(p)), default=0)

        return max(self.dialects, key=match)

    def error_response(self, path: str, error: ApiError) -> Response:
        """Counts an error, and gives it the form of the dialect that the path belongs to."""
        self.metrics.count_error(error.status)
        return json_response(self.dialect_at(path).error_body(error), error.status, error.headers)

    def _require_room(self, answers: int) -> None:
        # An answer that is computed and only waits to be read takes no place.
        taken = sum(max(r.generation.unfinished, r.scoring.unfinished) for r in self.requests)
        if self._preparing + taken + answers > limits.QUEUE:
            raise _busy(f"the queue is full (it holds {limits.QUEUE} answers)")

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Counts one body, as it grows, among all those in memory."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._held_bytes += size - held
            held = size
            if self._held_bytes > limits.HELD_BYTES and size > limits.SMALL_BODY_BYTES:
                raise _busy(f"over {limits.HELD_BYTES:,} bytes of requests are waiting")

        try:
            yield hold
        finally:
            self._held_bytes -= held


def _busy(problem: str) -> ApiError:
    headers = {"Retry-After": str(limits.RETRY_SECONDS)}
    return ApiError(f"{problem}; try again shortly", status=429, code="queue_full", headers=headers)


def _public_name(source: str) -> str:
    """A local model goes by the last part of its path, since clients should not see the rest."""
    path = local_path(source)
    return Path(os.path.normpath(path.absolute())).name if path else source
