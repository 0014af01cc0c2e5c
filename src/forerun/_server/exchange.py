"""One request and its response: what it holds meanwhile, its notes, and its line in the log."""

import contextlib
import functools
import logging
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from forerun._results import Stats

LOG = logging.getLogger("forerun")

_KEY = "forerun.exchange"
_NOTE_BYTES = 2000  # proxies refuse a response whose headers pass 4 KiB
_CLIENT_LEFT = 499  # nginx's status for it


class Exchange:
    def __init__(self) -> None:
        self.holdings = contextlib.ExitStack()  # closed when the response has ended
        self.model: str | None = None
        self.stats: list[Stats] = []  # of each finished answer
        self.inputs: list[int] = []  # the tokens of each text that was embedded or reranked
        self.samples = 1  # answers for each prompt
        self.status: int | None = None
        self.error: str | None = None
        self.notes: list[str] = []

    def note(self, text: str) -> None:
        """For something that was asked for and has no effect. It goes in a header and the log."""
        if text not in self.notes:
            self.notes.append(text)
            _log_once(text)

    def header(self) -> bytes:
        return one_line("; ".join(self.notes)).encode("ascii", "backslashreplace")[:_NOTE_BYTES]

    def line(self, scope: Scope, seconds: float) -> str:
        words = [scope["method"], scope["path"][:200], str(self.status or _CLIENT_LEFT)]
        words += [f"model={self.model}"] * bool(self.model)
        if self.inputs:
            words += [f"inputs={len(self.inputs)}", f"prompt={sum(self.inputs)}"]
        if stats := self.stats:
            words += [
                f"prompt={sum(s.prompt_tokens for s in stats) // self.samples}",
                f"cached={min(s.cached_tokens for s in stats)}",
                f"generated={sum(s.generated_tokens for s in stats)}",
                f"first_token={stats[0].ttft_ms / 1000:.2f}s",
            ]
            if stats[0].vision_ms:
                words.append(f"vision={stats[0].vision_ms / 1000:.2f}s")
            rates = {"prefill": stats[0].prefill_tps, "decode": stats[0].decode_tps}
            words += [f"{name}={rate:.1f}tok/s" for name, rate in rates.items() if rate]
        words.append(f"time={seconds:.2f}s")
        return one_line(" ".join(words + [f"error: {self.error}"] * bool(self.error)))


def exchange_of(scope: Scope) -> Exchange:
    exchange: Exchange = scope[_KEY]
    return exchange


def one_line(text: str) -> str:
    """A client's text cannot start a line of the log, or control a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


@functools.lru_cache(maxsize=1024)
def _log_once(note: str) -> None:
    LOG.warning("note: %s", one_line(note))


class Exchanges:
    """Gives every request its `Exchange`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, began = Exchange(), time.perf_counter()
        scope[_KEY] = exchange

        async def send_with_notes(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                if exchange.notes:
                    message["headers"] = [*message["headers"], (b"forerun-note", exchange.header())]
            await send(message)

        try:
            with exchange.holdings:
                await self._app(scope, receive, send_with_notes)
        finally:
            if exchange.error or not _is_routine(scope):
                LOG.info("%s", exchange.line(scope, time.perf_counter() - began))


def is_poll(scope: Scope) -> bool:
    """The page asks for the models every few seconds, for as long as it is open."""
    return scope["path"] == "/v1/models" and "referer" in Headers(scope=scope)


def _is_routine(scope: Scope) -> bool:
    """Monitors and the page ask for these all the time."""
    path: str = scope["path"]
    return is_poll(scope) or path in ("/health", "/metrics", "/status") or path.startswith("/page/")
