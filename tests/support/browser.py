"""Chromium, and a server for it to visit."""

import contextlib
import os
import shutil
import threading

import pytest

from forerun._server.listening import Address, Server, url_of
from forerun._server.service import Service

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_OFFLINE)


@contextlib.contextmanager
def served(model, key=None):
    """The URL of the real server, on a thread of this process so that the model can be scripted."""
    address, ready = Address.resolve("127.0.0.1", 0), threading.Event()
    server = Server(Service(model, {}), address.access(key), ready.set, lambda requests: None)
    with address.bind() as bound:
        thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
        thread.start()
        assert ready.wait(60)
        try:
            yield url_of(bound)
        finally:
            server.should_exit = True
            thread.join()
