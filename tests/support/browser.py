"""Chromium, and a server for it to visit."""

import contextlib
import os
import shutil
import threading

import pytest

from forerun._server.dialects import DIALECTS
from forerun._server.listening import Address, Server, url_of
from forerun._server.service import Service
from support.server import serving

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # This replaces Playwright's list, so it repeats those that use the network. The last two would
    # load pages for the address bar in every context.
    "--disable-features=AimEnabled,HttpsUpgrades,LensOverlay,MediaRouter,OptimizationHints,"
    "NetworkTimeServiceQuerying,PreconnectToSearch,AvoidUnnecessaryBeforeUnloadCheckSync,"
    "PaintHolding,DestroyProfileOnBrowserClose,WebUIOmniboxPopup,WebUIOmniboxAimPopup",
]


def browser_path(*names):
    """The first of these programs on PATH. Without one, the test is skipped, or fails in CI."""
    for path in filter(None, map(shutil.which, names)):
        return path
    missing = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return missing(f"{names[0]} is not on PATH")


@contextlib.contextmanager
def chromium():
    path = browser_path("chromium", "chromium-browser")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_OFFLINE)


@contextlib.contextmanager
def served(model, key=None):
    """The server's URL."""
    with serving(model, key) as site:
        yield site.url


class Restartable:
    """One address, at which servers start and die."""

    def __init__(self):
        self._port, self._running = 0, None

    def start(self, model, key=None, **defaults):
        self.kill()
        address, ready = Address.resolve("127.0.0.1", self._port), threading.Event()
        bound, service = address.bind(), Service(model, defaults, DIALECTS)
        self.url, self._port = url_of(bound), bound.getsockname()[1]
        server = Server(service, address.access(key), ready.set, lambda requests: None)
        thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
        thread.start()
        self._running = server, thread
        assert ready.wait(30)

    def kill(self):
        """Breaks every connection without a word, as the end of a process does."""
        if self._running is None:
            return
        (server, thread), self._running = self._running, None
        for connection in list(server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        server.should_exit = True
        thread.join(60)
        assert not thread.is_alive()
