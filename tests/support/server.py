"""Real servers on free loopback ports, in this process or in their own."""

import contextlib
import json
import math
import os
import re
import socket
import subprocess
import threading
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from forerun import ModelError
from forerun._api.card import model_card
from forerun._server.catalogue import Catalogue, ModelEntry
from forerun._server.dialects import DIALECTS
from forerun._server.listening import Address, Server, url_of
from forerun._server.offering import public_names
from forerun._server.residency import Instance, Residency
from forerun._server.service import Service
from support.command import FORERUN

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# The client calls /v1/completions deprecated.
OLD_ROUTE_IS_FINE = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


class Site:
    """The clients of one server."""

    def __init__(self, url, key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1",
            api_key=key or "none",
            max_retries=0,
            timeout=120,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, **fields):
        return self.openai.chat.completions.create(model="any", messages=messages, **fields)

    def complete(self, prompt, **fields):
        return self.openai.completions.create(model="any", prompt=prompt, **fields)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    def connect(self):
        connection = socket.socket()
        connection.settimeout(60)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", urlsplit(self.url).port))
        return connection

    def send(self, path, body):
        """A connection that has sent a request and read nothing."""
        connection, data = self.connect(), json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection

    def close(self):
        self.http.close()
        self.openai.close()


def events_of(text):
    """The data of a whole stream's events, but for the [DONE] that has to end it."""
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def entry_of(model, name=None, **fields):
    """A model that the test has loaded, and will close."""
    source = model.info.source
    name = name or public_names([source])[0]

    def again():
        raise ModelError("the test has closed it")

    instance = Instance(name, again, lambda: model_card(source, {}))
    instance.model = model
    return ModelEntry(name=name, instance=instance, source=source, **fields)


def serving(model, key=None, dialects=DIALECTS, **defaults):
    """On a thread, so that a test can script the model and watch its engine."""
    return serving_entries([entry_of(model, defaults=defaults)], key, dialects)


@contextlib.contextmanager
def serving_entries(
    entries, key=None, dialects=DIALECTS, *, memory=2**50, keep=math.inf, port=0, **access
):
    address, ready = Address.resolve("127.0.0.1", port), threading.Event()
    model, residency = entries[0].instance.model, Residency(memory, keep)
    residency.instances.update(entry.instance for entry in entries)
    service = Service(Catalogue(entries), residency, dialects)

    async def start():
        residency.start()
        service.starting = None
        ready.set()

    with address.bind() as bound:
        server = Server(service, address.access(key, **access), start, lambda requests: None)
        thread = threading.Thread(target=server.run, args=[[bound]], daemon=True)
        thread.start()
        assert ready.wait(30)
        with contextlib.closing(Site(url_of(bound), key)) as site:
            site.server, site.service, site.thread, site.model = server, service, thread, model
            try:
                yield site
            finally:
                server.should_exit = True
                thread.join(60)
        assert not thread.is_alive()


def announced(process):
    """Waits for a starting server's URL, and returns it with all that was said so far."""
    said = ""
    while not (url := re.search(r"http://127\.0\.0\.1:\d+", said)):
        line = process.stderr.readline()
        assert line, said
        said += line
    return url[0], said


@contextlib.contextmanager
def serve_command(source, *flags, key=None, environment=None):
    """`forerun serve`, once it is ready."""
    command = [*FORERUN, "serve", "-m", source, "--port", 0, "--threads", 1, *flags]
    environment = os.environ | {"FORERUN_API_KEY": key or ""} | (environment or {})
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            url, said = announced(process)
            with contextlib.closing(Site(url, key)) as site:
                site.process, site.said = process, said
                yield site
        finally:
            process.kill()
