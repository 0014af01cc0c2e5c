"""Who may talk to the server: the Host, the Origin and the API key."""

import hmac
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun._server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::\d+)?")
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'; "
        b"object-src 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"same-origin"),
    (b"cache-control", b"no-store"),
]


@dataclass(frozen=True, kw_only=True)
class Access:
    api_key: str | None = None
    exposed: bool = False  # it listens beyond loopback
    names: frozenset[str] = frozenset()  # its host names other than localhost, in lower case

    def check(self, path: str, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._is_own(host):
            remedy = "start the server with --api-key" if self.exposed else "localhost"
            raise ApiError(
                f"this server does not answer to the host {host[:100]!r}; use its IP address, "
                f"or {remedy}",
                status=403,
                code="host_not_allowed",
            )
        origin = headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise ApiError(
                f"a page from {origin[:100]!r} may not use this server; only its own page may",
                status=403,
                code="origin_not_allowed",
            )
        is_open = path in ("/", "/health") or path.startswith("/page/")
        if self.api_key and not is_open:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode(), self.api_key.encode())
            if scheme.lower() != "bearer" or not matches:
                raise ApiError(
                    f"the API key is {'wrong' if key else 'missing'}; send the server's key as "
                    "the header 'Authorization: Bearer KEY'",
                    status=401,
                    code="invalid_api_key",
                    headers={"WWW-Authenticate": "Bearer"},
                )

    def _is_own(self, host: str) -> bool:
        """Guards against DNS rebinding, where a site points its own name at this machine.

        Such a site cannot use an IP address as its name, and does not know the API key.
        """
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        try:
            address = ipaddress.ip_address(name)
        except ValueError:
            is_local = name == "localhost" or name.endswith(".localhost")
            return is_local or name in self.names or (self.exposed and bool(self.api_key))
        return self.exposed or address.is_loopback


class Guard:
    """Checks every request before anything reads it, and adds security headers to responses."""

    def __init__(
        self, app: ASGIApp, access: Access, refuse: Callable[[str, ApiError], ASGIApp]
    ) -> None:
        self._app, self._access, self._refuse = app, access, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app = self._app
        if scope["type"] != "lifespan":
            try:
                self._access.check(scope["path"], Headers(scope=scope))
            except ApiError as error:
                app = self._refuse(scope["path"], error)
        await app(scope, receive, send_with_policy)
