"""Prepares and runs a request and sends its answer, for as long as the client stays."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from forerun._api.handle import RequestHandle, Update
from forerun._errors import ForerunError, SettingError
from forerun._events import Embedded, End, Event, Ranked, Token, logprobs_of, raise_if_failed
from forerun._server import limits
from forerun._server.arrival import Arrival
from forerun._server.bodies import Body
from forerun._server.errors import ApiError
from forerun._server.exchange import LOG, exchange_of
from forerun._server.protocol import Framing, PreparedRequest
from forerun._server.served import ServedModel
from forerun._server.service import Service, shutting_down
from forerun._server.wire import json_response

# Each write takes a core from the model, so updates that come faster than this share one write.
_WRITE_SECONDS = 0.03


class Reply(Response, Generic[Body]):
    """The work starts when this response is sent, and stops when sending ends for any reason."""

    def __init__(
        self,
        service: Service,
        arrival: Arrival[Body],
        prepare: Callable[[ServedModel, Body, float], PreparedRequest],
        framing: Framing | None = None,
    ) -> None:
        """Only a route that may stream needs a `framing`."""
        super().__init__()
        self._service, self._arrival = service, arrival
        self._prepare, self._framing = prepare, framing if arrival.streams else None
        self._streaming: PreparedRequest | None = None  # once its opening frames are written
        self._started = self._ended = False  # how much of the response is on the wire
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._raw_send = scope, receive, send
        self._exchange = exchange_of(scope)
        try:
            await self._answer_while_wanted()
        except ApiError as error:
            await self._fail(error)
        except ForerunError as error:
            status = 400 if isinstance(error, SettingError) else 500
            await self._fail(ApiError(str(error), status=status))
        except TimeoutError:
            self._abandoned("the client stopped reading")

    async def _answer_while_wanted(self) -> None:
        left = asyncio.create_task(self._departure())
        late = asyncio.create_task(self._service.out_of_time.wait())
        answer = asyncio.create_task(self._answer())
        try:
            done, _ = await asyncio.wait([left, late, answer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (left, late, answer):
                task.cancel()
            await asyncio.wait([answer])  # it has to let go of the model first
        if answer in done:
            answer.result()
        elif left not in done:
            raise shutting_down()
        elif not self._ended:
            self._abandoned("the client left")

    def _abandoned(self, why: str) -> None:
        self._service.metrics.abandoned.inc()
        self._exchange.error = why

    async def _departure(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _answer(self) -> None:
        with self._kept_alive():
            model = await self._arrival.served()
        # A stream that has not had to wait has not begun, so that a refusal can have its status.
        with self._kept_alive() if self._started else contextlib.nullcontext():
            request = await self._arrival.prepare(model, self._prepare)
        self._exchange.samples = request.samples
        self._note(request)
        if self._service.log_prompts:
            await asyncio.to_thread(_log_prompts, request)
        with self._service.running(request):
            await (self._stream if self._arrival.streams else self._whole)(request)

    def _note(self, request: PreparedRequest) -> None:
        for note in (*request.notes, *request.generation.notes):
            self._exchange.note(note)

    async def _whole(self, request: PreparedRequest) -> None:
        await self._score(request)
        outputs = await self._collect(request.generation)
        response = await asyncio.to_thread(lambda: json_response(request.whole(outputs)))
        self._note(request)  # those that only the outputs show
        await response(self._scope, self._receive, self._send)

    async def _stream(self, request: PreparedRequest) -> None:
        batches, first = self._batches(request.generation, patience=0), list[Update]()
        if request.model.pictures.size:  # a damaged one is found before any of the prompt is read
            with self._kept_alive():
                first = await anext(batches)
        await self._begin_stream()
        with self._kept_alive():
            await self._score(request)
            if request.scores:  # there may be very many to render
                opening = await asyncio.to_thread(request.opening_frames)
            else:
                opening = request.opening_frames()
            for frames in opening:
                await self._write(frames)
            self._streaming = request
            await self._write_updates(request, first)
            async for updates in batches:
                await self._write_updates(request, updates)
        await self._write(request.closing_frames(), last=True)

    async def _write_updates(self, request: PreparedRequest, updates: list[Update]) -> None:
        if frames := "".join(map(request.frames, updates)):
            await self._write(frames)

    async def _begin_stream(self) -> None:
        if self._framing and not self._started:
            content_type = f"{self._framing.media_type}; charset=utf-8".encode()
            headers = [(b"content-type", content_type), (b"x-accel-buffering", b"no")]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    @contextlib.contextmanager
    def _kept_alive(self) -> Iterator[None]:
        """Clients and proxies hang up on a stream that is silent for long."""
        task = asyncio.create_task(self._keep_alive())
        try:
            yield
        finally:
            task.cancel()

    async def _keep_alive(self) -> None:
        with contextlib.suppress(TimeoutError):  # the next real write finds that out too
            while self._framing:
                if (wait := self._last_sent + limits.KEEP_ALIVE_SECONDS - time.monotonic()) > 0:
                    await asyncio.sleep(wait)
                    continue
                await self._begin_stream()
                await self._write(self._framing.keep_alive())

    async def _score(self, request: PreparedRequest) -> None:
        request.scores = [logprobs_of(events) for events in await self._collect(request.scoring)]

    async def _collect(self, handle: RequestHandle) -> list[list[Event]]:
        outputs: list[list[Event]] = [[] for _ in range(handle.outputs)]
        async for updates in self._batches(handle, patience=None):
            for update in updates:
                outputs[update.output] += update.events
        return outputs

    async def _batches(
        self, handle: RequestHandle, patience: float | None
    ) -> AsyncIterator[list[Update]]:
        """Starts the work, and yields its updates in batches.

        With a patience of 0, they come at once up to the first token, and after that in one batch
        for each write. With None, they come only when an output ends.
        """
        if handle.outputs:
            handle.start()
        while not handle.exhausted:
            updates = await handle.atake(patience=patience)
            for update in updates:
                if update.last:
                    raise_if_failed(update.events)
                    if isinstance(end := update.events[-1], End):
                        self._service.metrics.record(end.finish_reason, end.stats)
                        self._exchange.stats.append(end.stats)
                    elif isinstance(end, Embedded | Ranked):
                        use = "rerank" if isinstance(end, Ranked) else "embedding"
                        self._service.metrics.record_input(use, end.tokens)
                        self._exchange.inputs.append(end.tokens)
                if patience == 0 and any(isinstance(event, Token) for event in update.events):
                    patience = _WRITE_SECONDS
            yield updates

    async def _write(self, frames: str, *, last: bool = False) -> None:
        body = frames.encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await self._raw_send(message)
        self._started, self._last_sent = True, time.monotonic()
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")

    async def _fail(self, error: ApiError) -> None:
        if self._ended:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                if not self._started:
                    response = self._service.error_response(self._scope, error)
                    await response(self._scope, self._receive, self._send)
                    return
                self._service.record_error(self._scope, error)
                if self._framing:
                    own = self._streaming and self._streaming.error_frames(error)
                    await self._write(own or self._framing.error(error), last=True)


def _log_prompts(request: PreparedRequest) -> None:
    for ids in request.generation.prompts:
        LOG.info("prompt for %s: %r", request.model.name, request.model.tokenizer.decode(ids))
