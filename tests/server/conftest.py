"""Fixtures for the tests of the chat page."""

import re
import threading

import pytest
from support.browser import Restartable, chromium, served
from support.chat_page import Gate, parrot_model
from support.engine import loop_of
from support.fake_vision import load_seeing
from support.scripted import _follow


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    with parrot_model(tmp_path_factory.mktemp("parrot"), context=2048) as model:
        yield model


@pytest.fixture(scope="module")
def url(parrot):
    with served(parrot) as url:
        yield url


@pytest.fixture(scope="module")
def seer(parrot):
    """Takes a token for each pixel, once `may_encode` is set, and always says "Seen."."""
    may_encode = threading.Event()
    may_encode.set()
    options = {"on_encode": lambda *_: may_encode.wait(60), "context": 2048}
    with load_seeing(parrot.info.source, **options) as model:
        _follow(model, lambda prompt: "Seen.")
        model.may_encode = may_encode
        yield model


@pytest.fixture(scope="module")
def seer_url(seer):
    with served(seer) as url:
        yield url


@pytest.fixture
def restartable(parrot):
    server = Restartable()
    server.start(parrot)
    yield server
    server.kill()


@pytest.fixture
def gate(parrot, monkeypatch):
    backend = loop_of(parrot)._backend
    gate = Gate(backend.submit)
    monkeypatch.setattr(backend, "submit", gate.submit)
    yield gate
    gate.open()


@pytest.fixture
def visit(browser, url):
    """Opens the page, and afterwards checks that no tab raised anything or asked anyone else.

    Each tab's `sent` has the bodies of its requests for answers.
    """
    contexts, problems = [], []

    def open_page(at=url, **options):
        def watch(page):
            def note_request(request):
                if not request.url.startswith((at, "blob:")):
                    problems.append(request.url)
                if request.url.endswith("/chat/completions"):
                    page.sent.append(request.post_data_json)

            def note_line(line):
                if re.search("Policy|404", line.text):
                    problems.append(line)

            page.sent = []
            page.on("request", note_request)
            page.on("pageerror", problems.append)
            page.on("console", note_line)

        contexts.append(browser.new_context(**options))
        contexts[-1].on("page", watch)
        page = contexts[-1].new_page()
        page.goto(at)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems


@pytest.fixture
def page(visit):
    return visit()
