"""Large requests that cannot be served cost the server little."""

import json
import sys

import pytest
from support.engine import wait_until
from support.refusals import TEMPLATE, TOO_LONG, tool, watch_tokenizer
from support.server import CHAT, COMPLETIONS, error_of, events_of, serving
from support.tiny import byte_tokenizer, random_model, save_model, user

import forerun
from forerun._server import bodies, limits

HELLO = {"messages": user("Hello"), "max_tokens": 2}
MANY = 20_000
WRONG = [1.5] * MANY
KEYS = {f"k{number}": "a" for number in range(MANY)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    byte_tokenizer(folder, TEMPLATE)
    with (
        forerun.load(save_model(folder, random_model()), threads=1) as model,
        serving(model) as site,
    ):
        yield site


@pytest.mark.parametrize("kind", TOO_LONG)
def test_a_huge_request_never_reaches_the_tokenizer(site, monkeypatch, kind):
    body, lengths = TOO_LONG[kind](), watch_tokenizer(monkeypatch)
    param, data = next(iter(body)), json.dumps(body)
    for route in (COMPLETIONS if param == "prompt" else CHAT, "/tokenize"):
        error = error_of(site.http.post(route, content=data), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
        assert "more than" in error["message"]
    assert sum(lengths) < 100


def test_a_list_of_prompts_and_an_echo_are_refused_early_too(site, monkeypatch):
    lengths = watch_tokenizer(monkeypatch)
    for more in ({}, {"echo": True, "max_tokens": 0}):
        response = site.http.post(COMPLETIONS, json={"prompt": ["a", "1" * 500_000], **more})
        assert error_of(response, 400)["code"] == "context_length_exceeded"
    assert sum(lengths) < 100


def test_tokenize_counts_far_more_than_fits(site):
    assert site.http.post("/tokenize", json={"prompt": "a" * 150_000}).json()["count"] == 150_000


@pytest.mark.parametrize(
    ("route", "fields", "param"),
    [
        (COMPLETIONS, {"prompt": WRONG}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [WRONG, *WRONG]}, "prompt[0][0]"),
        (CHAT, {"messages": WRONG}, "messages[0]"),
        (CHAT, {"messages": [*user("a"), *[{}] * MANY]}, "messages[1].role"),
        (CHAT, {"messages": user(WRONG)}, "messages[0].content[0]"),
        (CHAT, {"messages": [{"role": "tool", "tool_calls": WRONG}]}, "messages[0].tool_calls[0]"),
        (CHAT, {"stop": WRONG}, "stop[0]"),
        (CHAT, {"tools": WRONG}, "tools[0]"),
        (CHAT, {"modalities": WRONG}, "modalities[0]"),
        (CHAT, {"lookahead": WRONG}, "lookahead[0]"),
        (CHAT, {"logit_bias": {"1": 1} | KEYS}, "logit_bias.k0"),
        (CHAT, {"logit_bias": dict.fromkeys(list(KEYS)[:999], 10**400)}, "logit_bias.k0"),
        ("/tokenize", {"messages": WRONG}, "messages[0]"),
        ("/detokenize", {"tokens": WRONG}, "tokens[0]"),
    ],
)
def test_only_the_first_wrong_items_are_explained(site, monkeypatch, route, fields, param):
    counts, explain = [], bodies._explain

    def counting(error, *others):
        counts.append(error.error_count())
        return explain(error, *others)

    monkeypatch.setattr(bodies, "_explain", counting)
    body = fields | {key: HELLO[key] for key in HELLO if route == CHAT and key not in fields}
    assert error_of(site.http.post(route, json=body), 400)["param"] == param
    assert counts[0] < 200


def test_a_body_of_too_many_objects_is_not_parsed(site):
    unclosed = '{"messages": [' + "{}," * 2**18
    assert "over 262,144 lists" in error_of(site.http.post(CHAT, content=unclosed), 400)["message"]
    in_text = {"user": '\\"{[\\' * 2**18, "safety_identifier": "{" * 2**19}
    assert site.http.post(CHAT, json=HELLO | in_text).status_code == 200


def test_a_setting_over_its_limit_is_named(site):
    tools = [tool(f"f{number}") for number in range(4097)]
    for name, value in (("tools", tools), ("regex", "a" * 3_000_000)):
        assert error_of(site.http.post(CHAT, json=HELLO | {name: value}), 400)["param"] == name


def test_detokenize_has_a_limit(site):
    error = error_of(site.http.post("/detokenize", json={"tokens": [5] * (2**19 + 1)}), 400)
    assert "over 524,288 tokens" in error["message"]


def test_too_many_logprobs_are_refused_before_any_work(site):
    chat = {"messages": user("a"), "logprobs": True, "top_logprobs": 20}
    for route, body, param in (
        (CHAT, chat | {"max_tokens": 500}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a", "logprobs": 20, "max_tokens": 500}, "max_tokens"),
        (COMPLETIONS, {"prompt": "a" * 500, "logprobs": 20, "echo": True}, "prompt"),
    ):
        error = error_of(site.http.post(route, json=body | {"n": 128}), 400)
        assert error["param"] == param and "logprobs" in error["message"]


def test_an_open_ended_answer_ends_at_the_limit_on_logprobs_and_says_so(site, monkeypatch):
    body = {"messages": user("a"), "logprobs": True, "top_logprobs": 4, "ignore_eos": True}
    plain = site.http.post(CHAT, json=body | {"max_tokens": 32_000})
    assert plain.json()["usage"]["total_tokens"] == 600 and "forerun-note" not in plain.headers
    monkeypatch.setattr(limits, "LOGPROBS", 100)
    for more, tokens in (({"n": 2}, 10), ({"max_tokens": 32_000}, 20)):
        response = site.http.post(CHAT, json=body | more)
        assert f"ends by {tokens} tokens" in response.headers["forerun-note"]
        for choice in response.json()["choices"]:
            assert (len(choice["logprobs"]["content"]), choice["finish_reason"]) == (
                tokens,
                "length",
            )
    streamed = site.http.post(CHAT, json=body | {"n": 2, "max_tokens": 30, "stream": True})
    choices = [event["choices"][0] for event in events_of(streamed.text)]
    assert sum(len(choice["logprobs"]["content"]) for choice in choices) == 60


def test_bodies_in_memory_have_a_limit_that_spares_small_ones(site, monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES", 150_000)
    large = json.dumps(HELLO).ljust(100_000)
    with site.connect() as slow:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000\r\n\r\n"
        slow.sendall(head.encode() + b" " * 149_990)
        wait_until(lambda: site.service._held_bytes == 149_990)
        assert error_of(site.http.post(CHAT, content=large), 429)["code"] == "queue_full"
        assert site.http.post(CHAT, json=HELLO).status_code == 200
    wait_until(lambda: not site.service._held_bytes)
    assert site.http.post(CHAT, content=large).status_code == 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark reads /proc")
@pytest.mark.parametrize("kind", ["4 MB of digits", "300,000 wrong token ids"])
def test_four_at_once_leave_a_capped_server_answering(kind):
    from benchmarks import refusals
    from benchmarks.measure import Plan

    # It raises unless all four get a 400, and /health and the next request a 200.
    assert len(refusals._four_at_once(Plan(1, 1), refusals.INPUTS[kind]())) == 3
