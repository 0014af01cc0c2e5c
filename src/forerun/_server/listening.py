"""The listening socket, and starting and stopping the server."""

import asyncio
import ipaddress
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import uvicorn

from forerun._errors import ForerunError, SettingError
from forerun._server import limits
from forerun._server.app import make_app
from forerun._server.guard import Access
from forerun._server.service import Service
from forerun._system import allow_rebinding, server_loop

_KEEP_ALIVE_SECONDS = 75  # longer than clients', so we never close a connection as it is reused


@dataclass(frozen=True)
class Address:
    host: str  # as it was given
    family: socket.AddressFamily
    place: tuple[Any, ...]  # the IP address, the port, and more for IPv6

    @classmethod
    def resolve(cls, host: str, port: int) -> "Address":
        try:
            found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            message = f"--host {host!r} is not an address or a known name; try 127.0.0.1"
            raise SettingError(message) from None
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return cls(host, family, place)

    @property
    def exposed(self) -> bool:
        return not ipaddress.ip_address(self.place[0]).is_loopback

    def access(
        self, api_key: str | None, names: Iterable[str] = (), origins: Iterable[str] = ()
    ) -> Access:
        own = [self.host, socket.gethostname()] if self.exposed else [self.host]
        return Access(
            api_key=api_key,
            exposed=self.exposed,
            names=frozenset(map(str.lower, [*own, *names])),
            origins=frozenset(origins),
        )

    def bind(self) -> socket.socket:
        """Takes the port. Connections are refused until a server listens on it."""
        # asyncio turns Nagle's algorithm off only if the protocol is named.
        bound = socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        try:
            allow_rebinding(bound)
            bound.bind(self.place)
        except OSError as error:
            bound.close()
            raise ForerunError(
                f"cannot listen on {self.host} port {self.place[1]} ({error.strerror}); choose "
                "another --port or --host"
            ) from None
        return bound


def url_of(bound: socket.socket) -> str:
    host, port = bound.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """After one signal, running answers get a bounded time to finish. A second ends them."""

    def __init__(
        self,
        service: Service,
        access: Access,
        start: Callable[[], Awaitable[None]],
        on_draining: Callable[[int], None],
    ) -> None:
        """`start` runs once the port is open. What it raises stops the server, as `failure`."""
        config = uvicorn.Config(
            make_app(service, access),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self.interrupted = False  # by Ctrl-C
        self.failure: Exception | None = None
        self._service, self._start, self._on_draining = service, start, on_draining
        self._hurried = False

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if loop := server_loop():
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self.serve(sockets))
        else:
            super().run(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._starting = asyncio.create_task(self._start_or_stop())

    async def _start_or_stop(self) -> None:
        try:
            await self._start()
        except Exception as error:
            self.failure, self.should_exit = error, True

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.interrupted |= sig == signal.SIGINT
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._hurried |= bool(self._service.starting)  # its requests have only waited
        waiting = sum(len(instance.waiting) for instance in self._service.residency.instances)
        if not self._service.starting and (requests := len(self._service.requests) + waiting):
            self._on_draining(requests)
        deadline = asyncio.create_task(self._end_in_time())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _end_in_time(self) -> None:
        now = asyncio.get_running_loop().time
        deadline = now() + limits.SHUTDOWN_SECONDS
        while now() < deadline and not self._hurried:
            await asyncio.sleep(0.05)
        self._service.out_of_time.set()
        await asyncio.sleep(0.5)  # for the errors to go out
        for connection in list(self.server_state.connections):
            connection.transport.abort()
