"""Runs an order and sends its answer, for as long as the client stays."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from forerun._errors import ForerunError, SettingError
from forerun._results import Chunk, Result, Stats, join_chunks
from forerun._server import limits
from forerun._server.errors import Refusal, json_response, to_json
from forerun._server.orders import Order
from forerun._server.service import Service
from forerun._server.shapes import Object

# Each write takes a core from the model, so events that come faster than this share one.
_WRITE_SECONDS = 0.03
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """The work starts when this is sent and stops when that ends, however it ends."""

    def __init__(self, service: Service, order: Order) -> None:
        super().__init__()
        self._service, self._order = service, order
        self._stats: dict[int, Stats] = {}  # of the choices that have ended
        self._started = self._ended = False  # the response, on the wire

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._raw_send = scope, receive, send
        try:
            with self._service.running(self._order):
                await self._answer_while_wanted()
        except Refusal as refusal:
            await self._fail(refusal)
        except ForerunError as error:
            status = 400 if isinstance(error, SettingError) else 500
            await self._fail(Refusal(str(error), status=status))
        except TimeoutError:  # the client has stopped reading
            self._service.metrics.abandoned.inc()

    async def _answer_while_wanted(self) -> None:
        left = asyncio.create_task(self._departure())
        late = asyncio.create_task(self._service.out_of_time.wait())
        answer = asyncio.create_task(self._stream() if self._order.stream else self._whole())
        try:
            done, _ = await asyncio.wait([left, late, answer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (left, late, answer):
                task.cancel()
        if answer in done:
            answer.result()
        elif left not in done:
            raise Refusal("the server is shutting down; try again later", status=503)
        elif not self._ended:
            self._service.metrics.abandoned.inc()

    async def _departure(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _whole(self) -> None:
        await self._score()
        chunks: list[list[Chunk]] = [[] for _ in range(self._order.choices)]
        async for batch in self._batches():
            for index, chunk in batch:
                chunks[index].append(chunk)
        response = await asyncio.to_thread(self._whole_response, chunks)
        await response(self._scope, self._receive, self._send)

    def _whole_response(self, chunks: list[list[Chunk]]) -> Response:
        order = self._order
        results = [join_chunks(own) if own else None for own in chunks]
        choices = [order.choice(index, result) for index, result in enumerate(results)]
        if len(choices) > 1:
            choices = [c | _ending(result) for c, result in zip(choices, results, strict=True)]
        body = self._envelope(order.whole_object, choices) | {"usage": order.usage(self._stats)}
        return json_response(body | _ending(results[0]))

    async def _stream(self) -> None:
        order = self._order
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if await self._score():
            openings = await asyncio.to_thread(order.openings)
        else:
            openings = order.openings()
        for opening in openings:
            await self._write([self._event([opening])])
        async for batch in self._batches():
            await self._write(
                self._event([order.delta(index, chunk)], guessed=chunk.guessed, **_ending(chunk))
                for index, chunk in batch
            )
        usage = [self._event([], usage=order.usage(self._stats))] if order.include_usage else []
        await self._write([*usage, "[DONE]"], last=True)

    async def _score(self) -> bool:
        """Returns whether there was any prompt to score."""
        order = self._order
        order.scores.start()
        while len(order.scored) < len(order.scores.jobs):
            order.scored.update(await order.scores.take())
        return bool(order.scored)

    async def _batches(self) -> AsyncIterator[list[tuple[int, Chunk]]]:
        samples, stream = self._order.samples, self._order.stream
        samples.start()
        patience = 0.0  # the first token waits for nothing
        while len(self._stats) < len(samples.jobs):
            batch = await samples.take(patience if stream else None)
            patience = _WRITE_SECONDS
            for index, chunk in batch:
                if chunk.finish_reason and chunk.stats:
                    self._stats[index] = chunk.stats
                    self._service.metrics.record(chunk.finish_reason, chunk.stats)
            yield batch

    def _envelope(self, kind: str, choices: list[Object]) -> Object:
        return {
            "id": self._order.id,
            "object": kind,
            "created": self._order.created,
            "model": self._service.name,
            "choices": choices,
        }

    def _event(self, choices: list[Object], **more: object) -> str:
        if self._order.include_usage:
            more.setdefault("usage", None)
        return to_json(self._envelope(self._order.chunk_object, choices) | more)

    async def _write(self, events: Iterable[str], *, last: bool = False) -> None:
        body = "".join(f"data: {event}\n\n" for event in events).encode()
        await self._send({"type": "http.response.body", "body": body, "more_body": not last})

    async def _send(self, message: Message) -> None:
        async with asyncio.timeout(limits.STALL_SECONDS):
            await self._raw_send(message)
        self._started = True
        self._ended = message["type"] == "http.response.body" and not message.get("more_body")

    async def _fail(self, refusal: Refusal) -> None:
        if self._ended:
            return
        self._service.metrics.refusals.labels(refusal.status).inc()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                if not self._started:
                    await refusal.response()(self._scope, self._receive, self._send)
                elif self._order.stream:
                    await self._write([to_json(refusal.body())], last=True)


def _ending(item: Chunk | Result | None) -> Object:
    return {"timings": item.stats.to_dict(), "seed": item.seed} if item and item.stats else {}
