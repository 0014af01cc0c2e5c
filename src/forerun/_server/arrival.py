"""A request whose body has arrived and is valid, on its way to its model."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Generic, TypeVar

from forerun._errors import ForerunError
from forerun._server.bodies import Body, blame_body
from forerun._server.errors import ApiError
from forerun._server.exchange import Exchange
from forerun._server.fields import RequestBody, Use
from forerun._server.served import ServedModel

T = TypeVar("T")


@dataclass(kw_only=True)
class Arrival(Generic[Body]):
    exchange: Exchange
    schema: type[Body]
    name: str | None  # of the model that it asks for
    use: Use | None
    streams: bool
    keep_seconds: float | None
    called: float  # a reading of time.perf_counter()
    parsed: Callable[[], Body] | None  # None once it is prepared, to free the body
    served: Callable[[], Awaitable[ServedModel]]  # loads the model if need be, and holds it
    place: contextlib.ExitStack  # in the queue of bodies
    threads: Callable[[], Executor]

    async def read(self, work: Callable[[Body], T]) -> T:
        """Calls `work` with the body, on a thread. No model is loaded."""
        assert self.parsed
        return await off_the_loop(self.threads(), self.schema, _composed(work, self.parsed))

    async def prepare(self, model: ServedModel, work: Callable[[ServedModel, Body, float], T]) -> T:
        """The body's last use."""
        with self.place:
            try:
                return await self.read(lambda body: work(model, body, self.called))
            finally:
                self.parsed = None
                for note in model.pictures.notes:
                    self.exchange.note(note)


def _composed(work: Callable[[Body], T], parsed: Callable[[], Body]) -> Callable[[], T]:
    return lambda: work(parsed())


async def off_the_loop(threads: Executor, schema: type[RequestBody], work: Callable[[], T]) -> T:
    """If `work` raises one of Forerun's errors, the request is at fault and gets a 400."""
    call = functools.partial(_result_or_error, schema, work)
    result = await asyncio.get_running_loop().run_in_executor(threads, call)
    if isinstance(result, ApiError):
        del work, call
        raise result
    return result


def _result_or_error(schema: type[RequestBody], work: Callable[[], T]) -> T | ApiError:
    # An error is returned bare: its traceback would keep all that was parsed alive.
    try:
        return work()
    except ForerunError as error:
        return blame_body(error, schema)
    except ApiError as error:
        error.__context__ = None
        return error.with_traceback(None)
