"""The server's state: the model, and the requests that it has taken on."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request

from forerun._api.model import Model
from forerun._errors import ForerunError
from forerun._formats.source import local_path
from forerun._server import limits
from forerun._server.bodies import Body, parse_body, read_body
from forerun._server.errors import Refusal, blame_request
from forerun._server.metrics import Metrics
from forerun._server.orders import Order

T = TypeVar("T")


class Service:
    """Used only from the event loop."""

    def __init__(self, model: Model, defaults: Mapping[str, Any]) -> None:
        # Defaults that do not suit this model should fail now, not in every request.
        raw = {name: value for name, value in defaults.items() if name != "chat_template_kwargs"}
        model._samples([[0]], 1, raw, 0.0)
        self.model, self.defaults = model, defaults
        self.metrics = Metrics(model)
        self.name, self.started = _public_name(model.info.source), int(time.time())
        self.out_of_time = asyncio.Event()  # set when a shutdown can wait no longer
        self.orders: set[Order] = set()
        self._preparing = 0
        # Apart from asyncio's own threads, so that no finished answer waits behind a slow grammar.
        self._preparers = ThreadPoolExecutor(4, "forerun-prepare")

    async def prepare(
        self, request: Request, shape: type[Body], work: Callable[[Body, float], T]
    ) -> T:
        """Reads a body, and calls `work` on a thread with it and the moment that it arrived."""
        data = await read_body(request)
        called = time.perf_counter()
        self._require_room(1)
        self._preparing += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._preparers, lambda: work(parse_body(data, shape), called)
            )
        except ForerunError as error:
            raise blame_request(error, shape.model_fields) from None
        finally:
            self._preparing -= 1

    @contextlib.contextmanager
    def running(self, order: Order) -> Iterator[None]:
        """Gives an order its places in the queue. Leaving cancels whatever is unfinished."""
        try:
            self.require_model()
            self._require_room(order.choices)
            self.orders.add(order)
            yield
        finally:
            self.orders.discard(order)
            order.scores.close()
            order.samples.close()

    def require_model(self) -> None:
        if self.model._closed:
            raise Refusal("the model has stopped; start the server again", status=503)

    def _require_room(self, choices: int) -> None:
        # An answer that is computed and only waits to be read takes no place.
        taken = sum(max(o.samples.unfinished, o.scores.unfinished) for o in self.orders)
        if self._preparing + taken + choices > limits.QUEUE:
            raise Refusal(
                f"the queue is full (it holds {limits.QUEUE} answers); try again shortly",
                status=429,
                code="queue_full",
                headers={"Retry-After": str(limits.RETRY_SECONDS)},
            )


def _public_name(source: str) -> str:
    """Clients have no need to know where a model's files are."""
    path = local_path(source)
    return Path(os.path.normpath(path.absolute())).name if path else source
