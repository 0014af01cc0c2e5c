"""Refusals, limits, and clients that leave or stall."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from starlette.datastructures import Headers
from support.engine import assert_idle_without_leaks, loop_of, wait_until, watch_steps
from support.server import CHAT, COMPLETIONS, OLD_ROUTE_IS_FINE, error_of, serving
from support.tiny import user

import forerun
from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.guard import Access

pytestmark = OLD_ROUTE_IS_FINE

HELLO = {"messages": user("Hello"), "max_tokens": 2}
LONG = {"messages": user("Hello"), "max_tokens": 500, "ignore_eos": True, "speculate": "off"}
KEY = "test-key"


@pytest.fixture(scope="module")
def site(tiny_folder):
    with forerun.load(tiny_folder, threads=1) as model, serving(model, KEY) as site:
        yield site


class Gate:
    """Holds the engine before each step until it is opened."""

    def __init__(self, model):
        self._opened = threading.Event()
        self.open = self._opened.set
        self.steps = watch_steps(model, lambda spans: self._opened.wait(30))


@pytest.fixture
def held(tiny_folder):
    with forerun.load(tiny_folder, threads=1) as model, serving(model) as site:
        site.gate = Gate(model)
        yield site
        site.gate.open()


def tool(name):
    return {"type": "function", "function": {"name": name}}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages[0].role"),
        (
            {"messages": user([{"type": "input_audio", "input_audio": {}}])},
            "messages[0].content[0].type",
        ),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "1"}, "temperature"),
        ({"temprature": 1}, "temprature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"n": 129}, "n"),
        ({"n": True}, "n"),
        ({"seed": 2**64}, "seed"),
        ({"stop": ["a"] * 33}, "stop"),
        ({"stop": ["a" * 257]}, "stop[0]"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"lookahead": [4, 5, 10**6]}, "lookahead"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"reasoning_effort": "utmost"}, "reasoning_effort"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"chat_template": "{{ 1 }}"}, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"json_schema": "schema.json"}, "json_schema"),
        ({"draft_model": "other.gguf"}, "draft_model"),
        ({"prompt": "a", "suffix": "b"}, "suffix"),
        ({"prompt": "a", "best_of": 2}, "best_of"),
        ({"prompt": ["a"] * 65, "n": 2}, "prompt"),
        ({"prompt": "a", "max_tokens": 0, "top_p": 2}, "top_p"),
        ({"prompt": []}, None),
        ({"regex": "(a"}, "regex"),
        ({"regex": r"[^\s\S]"}, "regex"),
        ({"regex": "a", "grammar": "b"}, "regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"response_format": schema_format({"type": "text"})}, "json_schema"),
        ({"tools": [tool("a b")]}, "tools"),
        ({"tools": [tool("a"), tool("a")]}, "tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [tool("a")], "tool_choice": tool("b")}, "tool_choice"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(site, fields, param):
    route, base = (COMPLETIONS, {}) if "prompt" in fields else (CHAT, HELLO)
    error = error_of(site.http.post(route, json=base | fields), 400)
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_fields_that_change_no_answer_are_accepted(site):
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "modalities": ["text"]}
    idle |= {"audio": None, "tools": [], "stop": [], "service_tier": "auto"}
    plain, padded = (site.http.post(CHAT, json=HELLO | {"seed": 1} | more) for more in ({}, idle))
    assert padded.json()["choices"] == plain.json()["choices"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "object"),
        (b'{"prompt": "a", "temperature": NaN}', "NaN"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        (b'{"prompt": "a\xff"}', "Unicode"),
        (b'{"prompt": "a", "stop": "\\ud800"}', "Unicode"),
        pytest.param(b"[" * 100_000, "nested", id="deep"),
    ],
)
def test_a_broken_body_is_explained(site, body, words):
    assert words in error_of(site.http.post(COMPLETIONS, content=body), 400)["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_from_a_file_saved_on_windows(site, encoding):
    body = '{"prompt": "é"}\r\n'.encode(encoding)
    assert site.http.post("/tokenize", content=body).json()["count"] == 2


def test_the_limits_on_depth_and_size_are_exact(site):
    assert site.http.post(CHAT, json=HELLO | {"metadata": {"a": nested(62)}}).status_code == 200
    error_of(site.http.post(CHAT, json=HELLO | {"metadata": {"a": nested(63)}}), 400)
    body = json.dumps(HELLO).encode().ljust(4 * 2**20)
    assert site.http.post(CHAT, content=body).status_code == 200
    error_of(site.http.post(CHAT, content=body + b" "), 413)
    error_of(site.http.post(CHAT, content=iter([body, b" "])), 413)  # with no stated length


def test_an_over_long_prompt_is_refused_before_the_stream(site):
    with pytest.raises(openai.BadRequestError, match="context is 600") as raised:
        site.chat(user("a" * 600), stream=True)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "messages")
    assert site.complete("a" * 600, max_tokens=0, echo=True, logprobs=0).usage.total_tokens == 600
    with pytest.raises(openai.BadRequestError):
        site.complete("a" * 601, max_tokens=0, echo=True, logprobs=0)


def test_the_key_covers_all_but_health_and_the_page(site):
    paths = [*site.http.get("/openapi.json").json()["paths"], "/openapi.json", "/unknown"]
    for given in ("", "Bearer wrong", f"Basic {KEY}", f"Bearer {KEY}x"):
        for path in set(paths) - {"/health"}:
            for method in ("GET", "POST"):
                response = site.http.request(method, path, headers={"Authorization": given})
                assert response.status_code == 401 and "API key" in response.text
    error = error_of(site.http.get("/v1/models", headers={"Authorization": ""}), 401)
    assert error["code"] == "invalid_api_key"
    for path in ("/health", "/"):
        assert site.http.get(path, headers={"Authorization": ""}).status_code == 200


def test_the_page_has_a_strict_policy_and_only_its_own_files(site):
    page = site.http.get("/", headers={"Authorization": ""})
    assert page.headers["content-type"].startswith("text/html")
    policy = page.headers["content-security-policy"]
    assert "default-src 'self'" in policy and "unsafe" not in policy
    files = re.findall(r'"/?(page/[^"#]+)', page.text)
    assert files
    for path in files:
        assert site.http.get(path, headers={"Authorization": ""}).status_code == 200
    for path in ("/page/..%2Fapp.py", "/page/%2E%2E", "/page/absent.js", "/docs", "/redoc"):
        error_of(site.http.get(path), 404)
    wrong_method = site.http.get(CHAT)
    assert error_of(wrong_method, 405) and wrong_method.headers["allow"] == "POST"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1234"}, 200),
        ({"Host": "[::1]:1234", "Origin": "http://[::1]:1234"}, 200),
        ({"Host": "other.example"}, 403),
        ({"Host": "localhost.other.example"}, 403),
        ({"Host": "127.0.0.1.other.example"}, 403),
        ({"Host": "other.example", "Origin": "http://other.example"}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin_are_checked(site, headers, status):
    for response in (
        site.http.post(CHAT, json=HELLO, headers=headers),
        site.http.get("/", headers=headers),
    ):
        assert response.status_code == status
        assert "access-control-allow-origin" not in response.headers


def test_beyond_loopback_an_unknown_name_needs_a_key():
    def check(host, key=None):
        access = Access(api_key=key, exposed=True, names=frozenset({"desk"}))
        access.check_site(Headers({"host": host}))

    check("192.0.2.1:8000")
    check("Desk:8000")
    check("other.example", KEY)
    with pytest.raises(ApiError, match="--api-key"):
        check("other.example")


def test_a_full_queue_says_when_to_come_back(held):
    with ThreadPoolExecutor(2) as pool:
        full = [pool.submit(held.http.post, CHAT, json=HELLO | {"n": 128}) for _ in range(2)]
        wait_until(lambda: len(held.service.requests) == 2)
        response = held.http.post(CHAT, json=HELLO | {"stream": True})
        assert error_of(response, 429)["code"] == "queue_full"
        assert response.headers["retry-after"] == "1"
        assert held.http.get("/health").status_code == 200
        held.gate.open()
        assert [len(future.result().json()["choices"]) for future in full] == [128, 128]
    assert held.http.post(CHAT, json=HELLO).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("scoring", [False, True])
def test_a_client_that_leaves_frees_its_work_within_a_step(held, stream, scoring):
    echo = {"prompt": "a" * 500, "echo": True, "logprobs": 1}
    route, body = (COMPLETIONS, echo) if scoring else (CHAT, LONG | {"n": 2})
    with held.send(route, body | {"stream": stream}):
        wait_until(lambda: held.gate.steps)
    wait_until(lambda: held.metric("forerun_abandoned_requests_total") == 1)
    held.gate.open()
    assert_idle_without_leaks(held.model)
    assert len(held.gate.steps) == 1
    assert held.http.post(CHAT, json=HELLO).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_is_never_computed(held, stream):
    loop_of(held.model).scheduler._most_running = 1
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(held.http.post, CHAT, json=LONG | {"max_tokens": 5})
        wait_until(lambda: held.gate.steps)
        with held.send(CHAT, LONG | {"stream": stream}):
            wait_until(lambda: len(held.service.requests) == 2)
        wait_until(lambda: held.metric("forerun_abandoned_requests_total") == 1)
        held.gate.open()
        assert first.result().json()["usage"]["completion_tokens"] == 5
    assert_idle_without_leaks(held.model)
    assert [len(spans) for spans in held.gate.steps] == [1] * 5


def test_a_reader_that_stalls_holds_up_nobody_and_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(limits, "QUEUE", 12)
    monkeypatch.setattr(limits, "STALL_SECONDS", 3)
    large = LONG | {"stream": True, "n": 12, "logprobs": True, "top_logprobs": 20}  # about 10 MB
    with serving(tiny) as site, site.send(CHAT, large):
        wait_until(lambda: site.service.requests)
        wait_until(lambda: not any(r.generation.unfinished for r in list(site.service.requests)))
        assert site.http.post(CHAT, json=HELLO | {"n": 12}).status_code == 200
        wait_until(lambda: site.metric("forerun_abandoned_requests_total") == 1)
        assert not site.service.requests


def test_slow_preparation_holds_up_nobody(tiny, monkeypatch):
    entered, released = threading.Event(), threading.Event()
    vocabulary = tiny._runtime.vocabulary
    encode = vocabulary.encode

    def slow_encode(text, add_special_tokens):
        if text == "slow":
            entered.set()
            released.wait(30)
        return encode(text, add_special_tokens)

    monkeypatch.setattr(vocabulary, "encode", slow_encode)
    with serving(tiny) as site, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(site.complete, "slow")
        assert entered.wait(30)
        assert site.http.post(CHAT, json=HELLO, timeout=10).status_code == 200
        released.set()
        assert slow.result().choices


def test_a_body_that_never_ends_times_out(site, monkeypatch):
    monkeypatch.setattr(limits, "BODY_SECONDS", 0.05)
    with site.connect() as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\n"
        connection.sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_failing_model_is_an_error_in_the_stream_too(tiny):
    def fail(spans):
        raise MemoryError

    watch_steps(tiny, fail)
    with serving(tiny) as site:
        assert "out of memory" in error_of(site.http.post(CHAT, json=HELLO), 500)["message"]
        with pytest.raises(openai.APIError, match="out of memory"):
            list(site.chat(user("a"), stream=True))
        tiny.close()
        error_of(site.http.get("/health"), 503)
        error_of(site.http.post(CHAT, json=HELLO), 503)


def test_shutting_down_lets_running_answers_finish(held):
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(held.http.post, CHAT, json=LONG)
        wait_until(lambda: held.gate.steps)
        held.server.handle_exit(signal.SIGTERM, None)
        wait_until(lambda: not held.server.servers[0].is_serving())
        held.gate.open()
        assert answer.result().json()["usage"]["completion_tokens"] == 500


@pytest.mark.parametrize(("seconds", "signals"), [(0.1, 1), (600, 2)])
def test_shutting_down_waits_only_so_long(held, monkeypatch, seconds, signals):
    monkeypatch.setattr(limits, "SHUTDOWN_SECONDS", seconds)
    with ThreadPoolExecutor(1) as pool:
        whole = pool.submit(held.http.post, CHAT, json=LONG)
        stream = held.chat(user("a"), stream=True)
        wait_until(lambda: len(held.service.requests) == 2)
        for _ in range(signals):
            held.server.handle_exit(signal.SIGTERM, None)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        error_of(whole.result(), 503)
    held.thread.join(20)
    assert not held.thread.is_alive()
