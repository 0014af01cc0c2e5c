"""Pictures through each protocol, with its own client where it has one."""

import base64
import json
import logging
import threading

import pytest
from support import messages_api, ollama_site
from support.engine import wait_until
from support.fake_vision import load_seeing, parts, png, showing
from support.scripted import scripted_model
from support.server import CHAT, error_of, serving
from support.tiny import user

from forerun._server import limits
from forerun._server.errors import ApiError
from forerun._server.pictures import UNSEEN
from forerun._server.raw_body import RawBody
from forerun._server.responses import store

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
SETTINGS = {"seed": 1, "temperature": 1.0}
CALL = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
CALLED = [*user("Look"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]


def b64(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{b64(data)}"


def for_chat(data):
    return {"type": "image_url", "image_url": {"url": url(data)}}


def for_responses(data):
    return {"type": "input_image", "image_url": url(data), "detail": "auto"}


def for_anthropic(data):
    source = {"type": "base64", "media_type": "image/png", "data": b64(data)}
    return {"type": "image", "source": source}


def asked_with(data):
    """The body for each route, whose user shows one picture."""
    ollama = {"stream": False, "options": {"num_predict": 2}}
    return {
        CHAT: {"messages": user([for_chat(data)]), "max_tokens": 2},
        RESPONSES: {"input": user([for_responses(data)]), "max_output_tokens": 2},
        MESSAGES: {"messages": user([for_anthropic(data)]), "max_tokens": 2},
        "/api/chat": {"messages": [{"role": "user", "images": [b64(data)]}], **ollama},
        "/api/generate": {"images": [b64(data)], **ollama},
    }


def results_with(data):
    """Likewise, where the picture is a tool's result."""
    call = {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "c", "output": [for_responses(data)]}
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [for_anthropic(data)]}
    tool = {"role": "tool", "tool_call_id": "c"}
    return {
        CHAT: {"messages": [*CALLED, tool | {"content": [for_chat(data)]}], "max_tokens": 8},
        RESPONSES: {"input": [*user("Look"), call, output], "max_output_tokens": 8},
        MESSAGES: {
            "messages": [*user("Look"), {"role": "assistant", "content": [use]}, *user([result])],
            "max_tokens": 8,
        },
        "/api/chat": {
            "messages": [*CALLED, tool | {"images": [b64(data)]}],
            "options": {"num_predict": 8},
            "stream": False,
        },
    }


def text_in(response):
    assert response.status_code == 200, response.text
    match response.json():
        case {"choices": [{"message": {"content": text}}]} | {"message": {"content": text}}:
            return text
        case {"output": [{"content": [{"text": text}]}]} | {"content": [{"text": text}]}:
            return text
    raise AssertionError(response.text)


@pytest.fixture(scope="module")
def site(tiny_folder):
    hooks = []

    def on_encode(runner, image):
        for hook in hooks:
            hook()

    with load_seeing(tiny_folder, on_encode=on_encode) as model, serving(model) as site:
        site.hooks = hooks
        yield site


def expected(site, chat):
    return site.model.generate(chat, max_tokens=24, **SETTINGS)


def test_every_client_gets_the_text_that_python_gets(site):
    one, two = png(3, 2), png(2, 2, 1)
    result = expected(site, showing(one, "and", two))
    assert result.text != expected(site, showing(png(3, 2, 5), "and", two)).text
    words, extra = {"type": "text", "text": "and"}, {"extra_body": SETTINGS}

    chat = user([for_chat(one), words, {"type": "image_url", "image_url": url(two)}])
    assert site.chat(chat, max_tokens=24, **extra).choices[0].message.content == result.text
    counts = [site.http.post("/tokenize", json={"messages": chat}).json()["count"]]

    items = user([for_responses(one), {"type": "input_text", "text": "and"}, for_responses(two)])
    responses = site.openai.responses
    answer = responses.create(model="m", input=items, max_output_tokens=24, **extra)
    assert answer.output_text == result.text
    counts.append(responses.input_tokens.count(model="m", input=items).input_tokens)

    with messages_api.client_of(site) as client:
        asked = {"model": "m", "messages": user([for_anthropic(one), words, for_anthropic(two)])}
        with client.messages.stream(max_tokens=24, **asked, **extra) as stream:
            assert stream.get_final_text() == result.text
        counts.append(client.messages.count_tokens(**asked).input_tokens)
    assert counts == [result.stats.prompt_tokens] * 3

    client, options = ollama_site.client_of(site), SETTINGS | {"num_predict": 24}
    shown = {"role": "user", "content": "[img]and[img]", "images": [one, two]}
    assert client.chat("m", [shown], options=options).message.content == result.text
    first = expected(site, showing(one, two, "and")).text
    assert client.generate("m", "and", images=[one, two], options=options).response == first


def test_a_tools_picture_is_seen_alike_in_every_protocol(site):
    tool = {"role": "tool", "tool_call_id": "c", "content": parts(png(4, 4, 2))}
    text = site.model.generate([*CALLED, tool], max_tokens=8, **SETTINGS).text
    for route, body in results_with(png(4, 4, 2)).items():
        assert text_in(site.http.post(route, json=body | SETTINGS)) == text, route


def test_a_stored_response_keeps_its_pictures(site):
    responses, data = site.openai.responses, png(3, 3, 7)
    extra = {"model": "m", "max_output_tokens": 24, "extra_body": SETTINGS}
    first = responses.create(input=user([for_responses(data)]), **extra)
    second = responses.create(input="More", previous_response_id=first.id, **extra)
    chat = [*showing(data), {"role": "assistant", "content": first.output_text}, *user("More")]
    assert second.output_text == expected(site, chat).text
    (part,) = responses.input_items.list(second.id, order="asc").data[0].content
    assert part.to_dict() == for_responses(data)


def test_the_store_counts_a_picture_once_for_a_whole_conversation(monkeypatch):
    monkeypatch.setattr(store, "STORED_BYTES", 250_000)
    kept, pictures = store.Store(), [letter * 100_000 for letter in "abc"]
    for id in "123":
        assert kept.add(id, store.Stored("{}", (pictures[0],), {}))
    kept.add("4", store.Stored("{}", (pictures[1],), {}))
    assert all(map(kept.get, "1234"))
    kept.add("5", store.Stored("{}", (pictures[2],), {}))
    assert [id for id in "12345" if kept.get(id)] == ["4", "5"]


def test_a_model_without_vision_refuses_a_users_picture_and_is_told_of_a_tools(tmp_path):
    prompts = []
    with (
        scripted_model(tmp_path, lambda prompt: prompts.append(prompt) or "OK") as model,
        serving(model) as site,
    ):
        assert "vision" not in site.http.get("/v1/models").json()["data"][0]["capabilities"]
        for route, body in asked_with(png(2, 2)).items():
            response = site.http.post(route, json=body | {"stream": True})
            assert response.status_code == 400 and "cannot see pictures" in response.text, route
        result = {"role": "tool", "tool_call_id": "c", "content": "It follows"}
        after = {"messages": [*CALLED, result, *user([for_chat(png(2, 2))])]}
        for route, body in [*results_with(png(2, 2)).items(), (CHAT, after)]:
            prompts.clear()
            response = site.http.post(route, json=body)
            assert text_in(response) == "OK" and UNSEEN in prompts[0], route
            assert "cannot see" in response.headers["forerun-note"]


def test_no_route_opens_a_path_or_fetches_a_url(site, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(png(5, 5, 9))
    site.model.encoded.clear()
    bodies = []
    for place in (str(path), path.as_uri(), f"{site.url}/never"):
        blocks = [
            {"type": "image", "image": place},
            {"type": "image", "path": place},
            {"type": "image_url", "image_url": {"url": place}, "image": place},
            {"type": "input_image", "image_url": place},
            {"type": "input_image", "file_id": place},
            {"type": "image", "source": {"type": "url", "url": place}},
            {"type": "image", "source": {"type": "file", "file_id": place}},
            {"type": "image", "source": {"type": "base64", "data": place}},
        ]
        for chat in (user([block]) for block in blocks):
            bodies += [(route, {"messages": chat}) for route in (CHAT, "/tokenize", "/api/chat")]
            bodies += [(RESPONSES, {"input": chat}), ("/v1/completions", {"prompt": [chat]})]
            if chat[0]["content"][0]["type"] != "input_image":  # an unknown block gets a note
                bodies.append((MESSAGES, {"messages": chat, "max_tokens": 1}))
        beside = {"messages": [{"role": "user", "content": "a", "images": [place]}]}
        bodies += [(CHAT, beside), ("/api/chat", beside), ("/api/generate", {"images": [place]})]
    for route, body in bodies:
        assert site.http.post(route, json=body).status_code == 400, (route, body)
    assert not site.model.encoded and not site.metric("forerun_errors_total", status="404")


@pytest.mark.parametrize("stream", [False, True])
def test_a_damaged_picture_is_a_400_and_stays_out_of_the_log(site, caplog, stream):
    data = png(9, 9)[:150]
    with caplog.at_level(logging.INFO, "forerun"):
        for route, body in asked_with(data).items():
            response = site.http.post(route, json=body | {"stream": stream})
            assert response.status_code == 400 and "picture 1" in response.text, route
            assert "damaged" in response.text
    assert "damaged" in caplog.text and b64(data)[:12] not in caplog.text


def test_a_stream_is_kept_alive_while_its_picture_is_encoded(site, monkeypatch, caplog):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.02)
    site.hooks.append((release := threading.Event()).wait)
    body = asked_with(png(2, 3, 11))[CHAT] | {"stream": True}
    encoded = site.metric("forerun_vision_seconds_count")
    caplog.set_level(logging.INFO, "forerun")
    try:
        with site.http.stream("POST", CHAT, json=body) as response:
            lines = filter(None, response.iter_lines())
            assert next(lines) == next(lines) == ": keep-alive"
            assert site.chat(user("Others go on"), max_tokens=1).choices
            release.set()
            last = json.loads(list(lines)[-2].removeprefix("data: "))
    finally:
        release.set()
        site.hooks.clear()
    assert last["timings"]["vision_ms"] > 0
    assert site.metric("forerun_vision_seconds_count") == encoded + 1
    wait_until(lambda: " vision=" in caplog.text)


def test_a_part_needs_only_the_field_that_its_type_names(site):
    both = [for_chat(png(2, 2)) | {"text": None}, {"type": "text", "text": "a", "image_url": None}]
    assert site.http.post(CHAT, json={"messages": user(both), "max_tokens": 1}).is_success
    for kind in ("text", "image_url"):
        error = error_of(site.http.post(CHAT, json={"messages": user([{"type": kind}])}), 400)
        assert error["param"] == "messages[0].content[0]" and "needs" in error["message"]


def test_a_tools_pictures_in_ollamas_field_get_a_note(site):
    result = {"role": "tool", "tool_call_id": "1", "content": "a", "images": [b64(png(2, 2))]}
    response = site.http.post(CHAT, json={"messages": [*CALLED, result], "max_tokens": 1})
    assert response.is_success and "does not see it" in response.headers["forerun-note"]


def test_detail_gets_a_note_and_the_list_has_the_limits(site):
    low = {"type": "image_url", "image_url": {"url": url(png(2, 2)), "detail": "low"}}
    response = site.http.post(CHAT, json={"messages": user([low]), "max_tokens": 1})
    assert "detail has no effect" in response.headers["forerun-note"]
    auto = site.http.post(RESPONSES, json=asked_with(png(2, 2))[RESPONSES])
    assert "forerun-note" not in auto.headers
    (card,) = site.http.get("/v1/models").json()["data"]
    assert "vision" in card["capabilities"]
    many = user([for_chat(png(1, 1))] * (card["picture_limits"]["count"] + 1))
    assert "100 pictures" in error_of(site.http.post(CHAT, json={"messages": many}), 400)["message"]


def test_only_pictures_may_make_a_body_large(site, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 100_000)
    monkeypatch.setattr(limits, "PICTURE_BYTES", 900_000)
    large = png(2, 2) + bytes(range(256)) * 1500
    for route, body in [*asked_with(large).items(), *results_with(large).items()]:
        assert site.http.post(route, json=body).status_code == 200, route
    for route, body in asked_with(large * 2).items():
        assert site.http.post(route, json=body).status_code == 413, route
    beside = user([for_chat(large), {"type": "text", "text": "a " * 50_000}])
    for body in (
        {"messages": beside},
        {"messages": user(url(large))},
        {"messages": user("a"), "metadata": for_chat(large)},
    ):
        assert error_of(site.http.post(CHAT, json=body), 413)["code"] == "request_too_large"
    error_of(site.http.post("/v1/completions", json={"prompt": url(large)}), 413)
    own = json.dumps({"seed": float("-inf")} | asked_with(large)[CHAT])
    assert "not a number" in error_of(site.http.post(CHAT, content=own), 400)["message"]

    monkeypatch.setattr(limits, "HELD_BYTES_WITH_PICTURES", 200_000)
    error_of(site.http.post(CHAT, json=asked_with(large)[CHAT]), 429)
    monkeypatch.setattr(limits, "QUEUED_PICTURE_BYTES", 10)
    error_of(site.http.post(CHAT, json=asked_with(png(2, 2))[CHAT]), 429)
    assert site.chat(user("Text is still taken"), max_tokens=1).choices


@pytest.mark.parametrize("step", [1, 1000, 10**6])
def test_pictures_are_found_however_they_are_escaped_and_arrive(monkeypatch, step):
    monkeypatch.setattr(limits, "BODY_BYTES", 3000)
    data = png(32, 32)
    pictures = [url(data), b64(data), base64.encodebytes(data).decode()]
    text = json.dumps({"a": 'é "data:;base64,', "b": pictures, "c": "\\"})
    text = text.replace("/", "\\/").replace("+", "\\u002B").encode()
    raw = RawBody(0, takes_pictures=True)
    for at in range(0, len(text), step):
        raw.add(text[at : at + step])
    rest, found = raw.split()
    assert list(found) == pictures and len(rest) < 100


def test_other_json_is_refused_as_soon_as_there_is_too_much():
    for filler in (b"a", b"1,", b'"data:;base64,'):
        raw = RawBody(60 << 20, takes_pictures=True)
        with pytest.raises(ApiError, match="over the limit"):
            raw.add(b'{"a": "')
            while True:
                raw.add(filler * 2**14)
        assert len(raw.data) < 4.3 * 2**20
