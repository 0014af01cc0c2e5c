"""A second dialect, with its own framing and errors, gets the whole transport."""

import json
import threading

import pytest
from fastapi import APIRouter, Request
from pydantic import BaseModel
from support.engine import assert_idle_without_leaks, wait_until, watch_steps
from support.scripted import scripted_model
from support.server import COMPLETIONS, error_of, serving

from forerun._events import End, PrefillProgress, Text, result_of
from forerun._server import limits
from forerun._server.description import takes
from forerun._server.dialects import DIALECTS
from forerun._server.fields import ModelRequest
from forerun._server.protocol import Dialect, Framing, PreparedRequest
from forerun._server.replies import Reply

SAY = "/lines/say"


class SayRequest(ModelRequest):
    words: str
    most: int | None = None
    live: bool = False

    @property
    def streams(self):
        return self.live

    @classmethod
    def field_for(cls, setting):
        return {"prompt": "words", "max_tokens": "most"}.get(setting)


class Trouble(BaseModel):
    trouble: tuple[int, str | None]


def trouble(error):
    return {"trouble": [error.status, error.param]}


FRAMING = Framing(
    media_type="application/x-ndjson",
    keep_alive=lambda: " ",
    error=lambda error: json.dumps(trouble(error)) + "\n",
)


class PreparedSaying(PreparedRequest):
    def __init__(self, model, body, called):
        super().__init__(model)
        settings = {"max_tokens": body.most, "speculate": "off"}
        self.generation = model.runtime.generation([body.words], settings, called=called)

    def whole(self, outputs):
        return {"said": result_of(outputs[0]).text}

    def frames(self, update):
        lines = []
        for event in update.events:
            match event:
                case PrefillProgress(done, total):
                    lines.append({"read": [done, total]})
                case Text(text):
                    lines.append({"said": text})
                case End(cause):
                    lines.append({"over": cause})
        return "".join(json.dumps(line) + "\n" for line in lines)


def routes(service):
    router = APIRouter()

    @router.post(SAY, openapi_extra=takes(SayRequest, streams=FRAMING.media_type))
    async def say(request: Request):
        return Reply(service, await service.receive(request, SayRequest), PreparedSaying, FRAMING)

    return router


LINES = Dialect(
    prefixes=["/lines/"],
    routes=routes,
    error_body=trouble,
    error_schema=Trouble,
    body_schemas=[SayRequest],
)


@pytest.fixture
def site(tmp_path):
    model = scripted_model(tmp_path, "Hi", context=64)
    with model, serving(model, "key", [*DIALECTS, LINES]) as site:
        yield site


def lines_of(response):
    assert response.headers["content-type"] == "application/x-ndjson; charset=utf-8"
    return [json.loads(line) for line in response.text.splitlines()]


def test_answers_whole_and_streamed(site):
    assert site.http.post(SAY, json={"words": "abc"}).json() == {"said": "Hi"}
    assert lines_of(site.http.post(SAY, json={"words": "xy", "live": True, "most": 2})) == [
        {"read": [0, 2]},
        {"said": "H"},
        {"said": "i"},
        {"over": "max_tokens"},
    ]
    assert site.metric("forerun_generated_tokens_total") == 5
    assert site.http.post(COMPLETIONS, json={"prompt": "a"}).json()["choices"][0]["text"] == "Hi"


def test_every_error_under_its_paths_has_its_form(site, monkeypatch):
    def assert_trouble(response, status, param=None):
        assert (response.status_code, response.json()) == (status, {"trouble": [status, param]})

    post, body = site.http.post, {"words": "a"}
    assert_trouble(post(SAY, json={}), 400, "words")
    assert_trouble(post(SAY, json=body | {"most": 0}), 400, "most")
    assert_trouble(post(SAY, json={"words": "a" * 64}), 400, "words")
    assert_trouble(post(SAY, json=body, headers={"Authorization": ""}), 401)
    assert_trouble(post(SAY, json=body, headers={"Origin": "null"}), 403)
    assert_trouble(post("/lines/absent"), 404)
    assert_trouble(site.http.get(SAY), 405)
    error_of(post("/absent"), 404)  # elsewhere, errors keep OpenAI's form
    assert site.metric("forerun_errors_total", status="404") == 2
    with monkeypatch.context() as patch:
        patch.setattr(limits, "QUEUE", 0)
        assert_trouble(post(SAY, json=body), 429)
    site.model.close()
    assert_trouble(post(SAY, json=body), 503)


def test_a_failure_in_mid_stream_has_its_framing(site):
    def fail(spans):
        raise RuntimeError("device lost")

    watch_steps(site.model, fail)
    response = site.http.post(SAY, json={"words": "a", "live": True})
    assert (response.status_code, lines_of(response)[-1]) == (200, {"trouble": [500, None]})


def test_progress_is_sent_during_prefill_and_leaving_cancels(site):
    resume = threading.Event()
    steps = watch_steps(site.model, lambda spans: resume.wait(30))
    with site.http.stream("POST", SAY, json={"words": "abc", "live": True}) as response:
        assert json.loads(next(response.iter_lines())) == {"read": [0, 3]}
    wait_until(lambda: site.metric("forerun_abandoned_requests_total") == 1)
    resume.set()
    assert_idle_without_leaks(site.model)
    assert len(steps) == 1


def test_the_description_has_its_schemas(site):
    description = site.http.get("/openapi.json").json()
    responses = description["paths"][SAY]["post"]["responses"]
    assert "application/x-ndjson" in responses["200"]["content"]
    assert responses["4XX"]["content"]["application/json"]["schema"]["$ref"].endswith("/Trouble")
    assert {"SayRequest", "Trouble", "ChatRequest"} <= description["components"]["schemas"].keys()
