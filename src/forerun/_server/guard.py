"""Who may talk to the server: the Host, the Origin and the API key."""

import fnmatch
import hmac
import ipaddress
import re
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun._server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::\d+)?")
# What a container calls its host. No site can get these names, since .internal is never delegated.
_CONTAINER_NAMES = ("host.docker.internal", "gateway.docker.internal", "host.containers.internal")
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
    # Patterns in lower case, in which * stands for any text.
    names: frozenset[str] = frozenset()  # its host names other than localhost
    origins: frozenset[str] = frozenset()  # of the other pages that may use it

    def check_site(self, headers: Headers) -> bool:
        """Returns whether the request comes from another site's page, one that is allowed."""
        host = headers.get("host", "").lower()
        if not self._is_own(host):
            remedy = "--allow-host or --api-key" if self.exposed else "--allow-host"
            raise ApiError(
                f"this server does not answer to the host {host[:100]!r}; use "
                f"{'its IP address' if self.exposed else 'localhost'}, or start it with {remedy}",
                status=403,
                code="host_not_allowed",
            )
        origin = headers.get("origin")
        if origin is None or origin.lower() in (f"http://{host}", f"https://{host}"):
            return False
        if not _matches(origin.lower(), self.origins):
            raise ApiError(
                f"a page from {origin[:100]!r} may not use this server; to let it, start the "
                "server with --allow-origin",
                status=403,
                code="origin_not_allowed",
            )
        return True

    def check_key(self, path: str, headers: Headers) -> None:
        if not self.api_key or path in ("/", "/health") or path.startswith("/page/"):
            return
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        if not any(hmac.compare_digest(k.strip().encode(), self.api_key.encode()) for k in keys):
            raise ApiError(
                f"the API key is {'wrong' if bearer or any(keys) else 'missing'}; send the "
                "server's key as the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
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
            is_local = name in ("localhost", *_CONTAINER_NAMES) or name.endswith(".localhost")
            return is_local or _matches(name, self.names) or (self.exposed and bool(self.api_key))
        return self.exposed or address.is_loopback or _matches(name, self.names)


def _matches(text: str, patterns: frozenset[str]) -> bool:
    return any(fnmatch.fnmatchcase(text, pattern.replace("[", "[[]")) for pattern in patterns)


class Guard:
    """Checks every request before anything reads it, and adds security headers to responses."""

    def __init__(
        self, app: ASGIApp, access: Access, refuse: Callable[[Scope, ApiError], ASGIApp]
    ) -> None:
        self._app, self._access, self._refuse = app, access, refuse
        # It gets only requests from allowed origins. A preflight has no key, so it comes first.
        self._with_cors = CORSMiddleware(
            self._with_key,
            allow_origin_regex=".*",
            allow_methods=["GET", "HEAD", "POST", "DELETE"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Forerun-Note", "Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        app: ASGIApp
        try:
            is_foreign = self._access.check_site(Headers(scope=scope))
            app = self._with_cors if is_foreign else self._with_key
        except ApiError as error:
            app = self._refuse(scope, error)
        await app(scope, receive, send_with_policy)

    async def _with_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            self._access.check_key(scope["path"], Headers(scope=scope))
        except ApiError as error:
            app = self._refuse(scope, error)
        await app(scope, receive, send)
