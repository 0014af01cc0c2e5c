"""Runs a prepared request and sends its answer, for as long as the client stays."""

import asyncio
import contextlib
import functools
import logging
from collections.abc import AsyncIterator

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from forerun._api.handle import RequestHandle, Update
from forerun._errors import ForerunError, SettingError
from forerun._events import End, Event, Token, logprobs_of, raise_if_failed
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.protocol import PreparedRequest
from forerun._server.service import Service
from forerun._server.wire import json_response

# Each write takes a core from the model, so updates that come faster than this share one write.
_WRITE_SECONDS = 0.03


@functools.lru_cache(maxsize=256)
def _log_once(note: str) -> None:
    logging.getLogger("forerun").warning("note: %s", note)


class Reply(Response):
    """The work starts when this response is sent, and stops when sending ends for any reason."""

    def __init__(self, service: Service, request: PreparedRequest) -> None:
        super().__init__()
        self._service, self._request = service, request
        self._notes = "; ".join(request.generation.notes)
        self._started = self._ended = False  # how much of the response is on the wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._raw_send = scope, receive, send
        try:
            with self._service.running(self._request):
                await self._answer_while_wanted()
        except ApiError as error:
            await self._fail(error)
        except ForerunError as error:
            status = 400 if isinstance(error, SettingError) else 500
            await self._fail(ApiError(str(error), status=status))
        except TimeoutError:  # the client has stopped reading
            self._service.metrics.abandoned.inc()

    async def _answer_while_wanted(self) -> None:
        left = asyncio.create_task(self._departure())
        late = asyncio.create_task(self._service.out_of_time.wait())
        answer = asyncio.create_task(self._stream() if self._request.stream else self._whole())
        try:
            done, _ = await asyncio.wait([left, late, answer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (left, late, answer):
                task.cancel()
        if answer in done:
            answer.result()
        elif left not in done:
            raise ApiError("the server is shutting down; try again later", status=503)
        elif not self._ended:
            self._service.metrics.abandoned.inc()

    async def _departure(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _whole(self) -> None:
        await self._score()
        outputs = await self._collect(self._request.generation)
        response = await asyncio.to_thread(lambda: json_response(self._request.whole(outputs)))
        await response(self._scope, self._receive, self._send)

    async def _stream(self) -> None:
        request = self._request
        content_type = f"{request.stream_type}; charset=utf-8".encode()
        headers = [(b"content-type", content_type), (b"x-accel-buffering", b"no")]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._score()
        if request.scores:  # there may be very many to render
            opening = await asyncio.to_thread(request.opening_frames)
        else:
            opening = request.opening_frames()
        for frames in opening:
            await self._write(frames)
        async for updates in self._batches(request.generation, patience=0):
            if frames := "".join(map(request.frames, updates)):
                await self._write(frames)
        await self._write(request.closing_frames(), last=True)

    async def _score(self) -> None:
        outputs = await self._collect(self._request.scoring)
        self._request.scores = [logprobs_of(events) for events in outputs]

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
                if patience == 0 and any(isinstance(event, Token) for event in update.events):
                    patience = _WRITE_SECONDS
            yield updates

    async def _write(self, frames: str, *, last: bool = False) -> None:
        body = frames.encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _send(self, message: Message) -> None:
        if self._notes and message["type"] == "http.response.start":
            _log_once(self._notes)
            message["headers"] = [*message["headers"], (b"forerun-note", self._notes.encode())]
        async with asyncio.timeout(limits.STALL_SECONDS):
            await self._raw_send(message)
        self._started = True
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")

    async def _fail(self, error: ApiError) -> None:
        if self._ended:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                if not self._started:
                    response = self._service.error_response(self._scope["path"], error)
                    await response(self._scope, self._receive, self._send)
                    return
                self._service.metrics.count_error(error.status)
                if self._request.stream:
                    await self._write(self._request.error_frames(error), last=True)
