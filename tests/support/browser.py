"""Chromium, and a server for it to visit."""

import contextlib
import os
import shutil
from urllib.parse import urlsplit

import pytest

from support.server import entry_of, serving, serving_entries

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
        self.start_entries([entry_of(model, defaults=defaults)], key)

    def start_entries(self, entries, key=None, **limits):
        self.kill()
        self._running = contextlib.ExitStack()
        self.site = self._running.enter_context(
            serving_entries(entries, key, port=self._port, **limits)
        )
        self.url, self._port = self.site.url, urlsplit(self.site.url).port

    def kill(self):
        """Breaks every connection without a word, as the end of a process does."""
        if self._running is None:
            return
        running, self._running = self._running, None
        for connection in list(self.site.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        running.close()
