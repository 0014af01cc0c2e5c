"""A line for each request, and streams that are never silent."""

import json
import logging
import re
import threading

import pytest
from support.engine import wait_until, watch_steps
from support.scripted import scripted_model
from support.server import CHAT, COMPLETIONS, events_of, serve_command, serving
from support.tiny import user

from forerun._server import limits


@pytest.fixture
def site(tmp_path, caplog):
    caplog.set_level(logging.INFO, "forerun")
    with scripted_model(tmp_path, "Hi!", prefill_chunk=64) as model, serving(model) as site:

        def lines(count):
            def logged():
                return [r.getMessage() for r in caplog.records if r.name == "forerun"]

            wait_until(lambda: len(logged()) >= count)
            return logged()

        site.lines, site.name = lines, tmp_path.name
        yield site


def test_an_answer_is_logged_with_its_counts_and_never_its_words(site):
    for stream in (False, True):
        site.http.post(COMPLETIONS, json={"prompt": "secret" * 20, "stream": stream})
    site.http.get("/health")
    site.http.get("/v1/models")
    first, second, third = site.lines(3)
    head = f"POST /v1/completions 200 model={site.name} prompt=120"
    assert re.fullmatch(
        f"{head} cached=0 generated=4 first_token=.* decode=.*tok/s time=.*s", first
    )
    assert second.startswith(f"{head} cached=119 generated=4 ")
    assert third.startswith("GET /v1/models 200 ")


def test_every_failure_is_logged_with_its_error_in_one_line(site):
    def fail(spans):
        raise RuntimeError("device lost")

    site.http.post("/no%0Aroute%1B[2J")
    site.http.get("/", headers={"Origin": "null"})
    site.http.post(CHAT, content="{")
    site.http.post(COMPLETIONS, json={"prompt": "a" * 9000})
    watch_steps(site.model, fail)
    site.http.post(COMPLETIONS, json={"prompt": "a", "stream": True})
    expected = [
        r"POST /no\\nroute\\x1b\[2J 404 .* error: .*not found",
        "GET / 403 .* error: a page from 'null'",
        "POST /v1/chat/completions 400 .* error: the body is not valid JSON",
        f"POST /v1/completions 400 model={site.name} .* error: .*context is 8192",
        f"POST /v1/completions 200 model={site.name} .* error: .*device lost",
    ]
    for pattern, line in zip(expected, site.lines(5), strict=True):
        assert re.match(pattern, line) and line.isprintable()


def test_a_client_that_leaves_is_logged(site):
    resume = threading.Event()
    steps = watch_steps(site.model, lambda spans: resume.wait(30))
    with site.send(COMPLETIONS, {"prompt": "a"}):
        wait_until(lambda: steps)
    assert re.match("POST /v1/completions 499 .* error: the client left", site.lines(1)[0])
    resume.set()


def test_a_stream_is_kept_alive_while_its_prompt_is_read(site, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    resume = threading.Event()
    watch_steps(site.model, lambda spans: resume.wait(30))
    with site.http.stream("POST", COMPLETIONS, json={"prompt": "a", "stream": True}) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines) for _ in range(3)] == [": keep-alive"] * 3
        resume.set()
        *events, done = [line.removeprefix("data: ") for line in lines if line[0] != ":"]
    assert "".join(json.loads(e)["choices"][0]["text"] for e in events) == "Hi!"
    assert done == "[DONE]"


def test_progress_is_reported_only_if_it_is_asked_for(site):
    def reports(prompt, **fields):
        body = {"prompt": prompt, "stream": True, **fields}
        events = events_of(site.http.post(COMPLETIONS, json=body).text)
        found = [event["prompt_progress"] for event in events if "prompt_progress" in event]
        return [(report["cache"], report["processed"], report["total"]) for report in found]

    assert reports("a" * 100) == []
    assert reports("a" * 96 + "b" * 150, return_progress=True) == [
        (96, done, 246) for done in (96, 160, 224)
    ]
    stream = site.chat(user("c" * 200), stream=True, extra_body={"return_progress": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "Hi!"


def test_the_command_logs_prompts_if_asked_and_outlasts_a_log_that_nobody_reads(tiny_folder):
    with serve_command(tiny_folder, "--log-prompts", "--max-tokens", 1) as site:
        site.chat(user("two\nlines"))
        assert r"<|im_start|>user\ntwo\nlines<|im_end|>" in site.process.stderr.readline()
        assert "POST /v1/chat/completions 200" in site.process.stderr.readline()
        for _ in range(300):  # several times what a pipe holds
            assert site.http.get("/" + "x" * 200).status_code == 404
        site.process.terminate()
        assert site.process.wait(60) == 0
