"""The server's state: the models, the dialects, and the requests that it has accepted."""

import asyncio
import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from forerun._api.model import runtime_of
from forerun._formats.source import local_path
from forerun._server import limits
from forerun._server.arrival import Arrival, off_the_loop
from forerun._server.bodies import Body, parse_body, read_body
from forerun._server.catalogue import Catalogue, ModelEntry, read_headers
from forerun._server.errors import ApiError
from forerun._server.exchange import LOG, exchange_of, one_line
from forerun._server.fields import Use
from forerun._server.metrics import Metrics
from forerun._server.protocol import Dialect, PreparedRequest
from forerun._server.residency import Residency
from forerun._server.served import ServedModel
from forerun._server.unknown_fields import unknown_fields
from forerun._server.wire import json_response

T = TypeVar("T")

# Also after ~ or a dot, with a drive or on a share; not in owner/model, a URL or a tag.
_PATH = re.compile(r"(?<![\w:/<])/\S|\b[A-Za-z]:[/\\]|(?<!\w)[~.\\]\\\w")


class Service:
    """Used only from the event loop."""

    def __init__(
        self,
        catalogue: Catalogue,
        residency: Residency,
        dialects: Sequence[Dialect],
        *,
        log_prompts: bool = False,
    ) -> None:
        self.catalogue, self.residency, self.dialects = catalogue, residency, dialects
        self.log_prompts = log_prompts
        self.metrics = Metrics(self._load)
        self.started = int(time.time())
        self.starting: str | None = "starting"  # what it is doing, until it is ready
        self.out_of_time = asyncio.Event()  # set when a shutdown can wait no longer
        self.requests: set[PreparedRequest] = set()
        self._preparing = 0
        self._held_bytes = 0
        self._renew_preparers()
        residency.on_unloaded = self._renew_preparers

    async def receive(self, request: Request, schema: type[Body]) -> Arrival[Body]:
        """Reads and checks a body."""
        exchange = exchange_of(request.scope)
        place = exchange.holdings.enter_context(contextlib.ExitStack())
        raw = await read_body(request, schema, place.enter_context(self._holding()))
        called = time.perf_counter()
        place.enter_context(self._queued())
        parse: Callable[[], Body] = functools.partial(parse_body, raw, schema)
        # Parsed, a body may take many times its size, so a large one waits as it came.
        parse = functools.cache(parse) if len(raw.data) <= limits.SMALL_BODY_BYTES else parse

        is_large = raw.is_large

        def threads() -> Executor:
            return self._large_preparer if is_large else self._preparers

        def look() -> tuple[str | None, Use | None, bool, float | None, list[str]]:
            body = parse()
            return body.model, body.use, body.streams, body.keep_seconds, unknown_fields(body)

        name, use, streams, keep_seconds, unknown = await off_the_loop(threads(), schema, look)
        for field in unknown:
            exchange.note(f"the unknown field {field!r} is ignored")
        return Arrival(
            exchange=exchange,
            schema=schema,
            name=name,
            use=use,
            streams=streams,
            keep_seconds=keep_seconds,
            called=called,
            parsed=parse,
            served=functools.partial(self.served, request.scope, name, use, keep_seconds),
            place=place,
            threads=threads,
        )

    async def prepare(
        self, request: Request, schema: type[Body], work: Callable[[ServedModel, Body, float], T]
    ) -> T:
        """For a route that generates nothing.

        Calls `work` on a thread, with the model, the body and its arrival time.
        """
        arrival = await self.receive(request, schema)
        return await arrival.prepare(await arrival.served(), work)

    async def served(
        self,
        scope: Scope,
        name: str | None,
        use: Use | None = None,
        keep_seconds: float | None = None,
    ) -> ServedModel:
        """The model of this name, which then stays loaded until the response has ended."""
        exchange, entry = exchange_of(scope), await self.catalogue.find(name, use)
        exchange.model = entry.name
        if use and not entry.uses and entry.instance.state == "unloaded":
            await asyncio.to_thread(read_headers, [entry])
        self.catalogue.require_use(entry, use)  # so that it is not loaded in vain
        lease = exchange.holdings.enter_context(self.residency.lease(entry.instance, keep_seconds))
        late: asyncio.Future[Any] = asyncio.create_task(self.out_of_time.wait())
        try:
            await asyncio.wait([lease.model, late], return_when=asyncio.FIRST_COMPLETED)
        finally:
            late.cancel()
            lease.model.cancel()  # unless it is done
        if lease.model.cancelled():
            raise shutting_down()
        if error := lease.model.exception():
            raise _not_loaded(entry, str(error))
        self.catalogue.require_use(entry, use)
        return entry.served(lease.model.result())

    @contextlib.contextmanager
    def running(self, request: PreparedRequest) -> Iterator[None]:
        """Gives a request its places in the queue. Leaving cancels whatever is unfinished."""
        try:
            self._require_room(request.answers)
            self._require_room_for_pictures(request.model.pictures.size)
            self.requests.add(request)
            yield
        finally:
            self.requests.discard(request)
            request.scoring.cancel()
            request.generation.cancel()

    def dialect_at(self, path: str) -> Dialect:
        """The dialect with the longest prefix of this path, or else the first."""

        def match(dialect: Dialect) -> int:
            return max((len(p) for p in dialect.prefixes if path.startswith(p)), default=0)

        return max(self.dialects, key=match)

    def error_response(self, scope: Scope, error: ApiError) -> Response:
        """Records an error, and gives it the form of the dialect that the path belongs to."""
        self.record_error(scope, error)
        body = self.dialect_at(scope["path"]).error_body(error)
        return json_response(body, error.status, error.headers)

    def record_error(self, scope: Scope, error: ApiError) -> None:
        self.metrics.count_error(error.status)
        exchange_of(scope).error = str(error)[:1000]
        error.__traceback__ = None  # its frames would keep the body until the collector runs

    def _renew_preparers(self) -> None:
        """Not asyncio's own threads, where a finished answer could wait behind a slow grammar.

        A thread keeps a cache of words for every tokenizer that it ever ran. The old threads end
        once their work is done.
        """
        self._preparers = ThreadPoolExecutor(4, "forerun-prepare")
        # Bodies that pictures make large take turns, so that they cannot hold up the others.
        self._large_preparer = ThreadPoolExecutor(1, "forerun-prepare")

    def _load(self) -> tuple[int, int]:
        """How many answers are running, and how many are waiting, for a pass or for a model."""
        instances = list(self.residency.instances)
        loads = [
            runtime_of(model).engine.load() for instance in instances if (model := instance.model)
        ]
        waiting = sum(load[1] for load in loads) + sum(
            len(instance.waiting) for instance in instances
        )
        return sum(load[0] for load in loads), waiting

    @contextlib.contextmanager
    def _queued(self) -> Iterator[None]:
        self._require_room(1)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def _require_room(self, answers: int) -> None:
        # An answer that is computed and only waits to be read takes no place.
        taken = sum(
            min(r.answers, max(r.generation.unfinished, r.scoring.unfinished))
            for r in self.requests
        )
        if self._preparing + taken + answers > limits.QUEUE:
            raise _busy(f"the queue is full (it holds {limits.QUEUE} answers)")

    def _require_room_for_pictures(self, size: int) -> None:
        """An answer keeps the files of its pictures until it ends."""
        most = limits.QUEUED_PICTURE_BYTES
        if size and size + sum(r.model.pictures.size for r in self.requests) > most:
            raise _busy(f"the queue is full (it holds {most:,} bytes of pictures)")

    @contextlib.contextmanager
    def _holding(self) -> Iterator[Callable[[int], None]]:
        """Counts one body, as it grows, among all those in memory."""
        held = 0

        def hold(size: int) -> None:
            nonlocal held
            self._held_bytes += size - held
            held = size
            most = (
                limits.HELD_BYTES_WITH_PICTURES if size > limits.BODY_BYTES else limits.HELD_BYTES
            )
            if self._held_bytes > most and size > limits.SMALL_BODY_BYTES:
                raise _busy(f"over {most:,} bytes of requests are waiting")

        try:
            yield hold
        finally:
            self._held_bytes -= held


def shutting_down() -> ApiError:
    return ApiError("the server is shutting down; try again later", status=503)


def _not_loaded(entry: ModelEntry, cause: str) -> ApiError:
    """Paths are not for clients."""
    path = local_path(entry.source)
    shown = cause.replace(str(path.absolute()), entry.name) if path else cause
    if _PATH.search(shown):
        LOG.warning("%s", one_line(f"{entry.name} cannot be loaded: {cause}"))
        shown = "the server's log has the cause"
    return ApiError(f"{entry.name} cannot be loaded: {shown}", status=503, code="model_not_loaded")


def _busy(problem: str) -> ApiError:
    headers = {"Retry-After": str(limits.RETRY_SECONDS)}
    return ApiError(f"{problem}; try again shortly", status=429, code="queue_full", headers=headers)
