"""Stored responses: going on from them, reading them, and their limits."""

import openai
import pytest
from openai.types.responses import ResponseItemList
from support.long_scripted import scripted_site
from support.responses import RESPONSES, call, respond, stream, validated
from support.server import error_of
from support.tiny import user

from forerun._server.responses import chat, store

CLOCK = {"type": "function", "name": "clock"}


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with scripted_site(tmp_path_factory.mktemp("store")) as site:
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.script = lambda prompt: f"Answer {prompt.count('user')}."
    return shared_site


def are_stored(site, responses):
    return [site.http.get(f"{RESPONSES}/{r['id']}").status_code == 200 for r in responses]


def test_a_conversation_goes_on_and_branches_without_its_instructions(site):
    first = respond(site, input="A", instructions="Old")
    second = stream(site, input="B", previous_response_id=first["id"])[-1]["response"]
    respond(site, input="X", previous_response_id=first["id"])
    site.openai.responses.delete(first["id"])
    third = respond(site, input="C", instructions="New", previous_response_id=second["id"])
    answers = [[{"role": "assistant", "content": f"Answer {n}."}] for n in (1, 2)]
    system = {"role": "system", "content": "New"}
    site.chat([system, *user("A"), *answers[0], *user("B"), *answers[1], *user("C")])
    assert site.prompts[-1] == site.prompts[-2]
    assert third["previous_response_id"] == second["id"]


def test_a_response_is_read_and_deleted(site):
    for response in respond(site, input="A"), stream(site, input="A")[-1]["response"]:
        path = f"{RESPONSES}/{response['id']}"
        assert site.http.get(path).json() == response
        assert site.openai.responses.retrieve(response["id"]).output_text == "Answer 1."
        assert error_of(site.http.get(f"{path}?stream=true"), 400)["param"] == "stream"
        assert site.http.delete(path).json()["deleted"] is True
        assert "not stored" in error_of(site.http.get(path), 404)["message"]
        error_of(site.http.delete(path), 404)


def test_nothing_is_kept_with_store_false(site):
    response = respond(site, input="A", store=False)
    assert (response["store"], are_stored(site, [response])) == (False, [False])
    with pytest.raises(openai.BadRequestError) as raised:
        site.openai.responses.create(model="m", input="B", previous_response_id=response["id"])
    assert raised.value.code == "previous_response_not_found"


def test_an_item_is_found_by_reference_until_its_response_goes(site):
    first = respond(site, input="A")
    (item,) = first["output"]
    for answer in item, {"type": "item_reference", "id": item["id"]}, {"id": item["id"]}:
        respond(site, input=[*user("A"), answer, *user("B")])
    assert site.prompts[-1] == site.prompts[-2] == site.prompts[-3]
    site.openai.responses.delete(first["id"])
    reply = site.http.post(RESPONSES, json={"input": [{"id": item["id"]}]})
    assert error_of(reply, 400)["param"] == "input[0].id"


def test_input_items_are_listed_by_pages(site):
    site.script = f"<think>\nHm.\n</think>\n\nWait.{call('clock')}"
    first = respond(site, input="A", tools=[CLOCK])
    result = {"type": "function_call_output", "call_id": first["output"][-1]["call_id"]}
    given = [result | {"output": [{"type": "input_text", "text": "noon"}]}, *user("B")]
    id = respond(site, input=given, previous_response_id=first["id"])["id"]
    path = f"{RESPONSES}/{id}/input_items"
    newest_first = validated(ResponseItemList, site.http.get(path).json())["data"]
    items = list(site.openai.responses.input_items.list(id, limit=4, order="asc"))
    assert [item.to_dict() for item in items] == newest_first[::-1]
    kinds = ["message", "reasoning", "message", "function_call", "function_call_output", "message"]
    assert [item.type for item in items] == kinds
    assert [items[at].content[0].text for at in (0, 1, 2, 5)] == ["A", "Hm.", "Wait.", "B"]
    for name in ("limit", "order", "after"):
        assert error_of(site.http.get(path, params={name: "0"}), 400)["param"] == name


def test_the_response_used_longest_ago_gives_way(site, monkeypatch):
    monkeypatch.setattr(store, "STORED_RESPONSES", 3)
    responses = [respond(site, input=text) for text in "ABC"]
    responses.append(respond(site, input="D", previous_response_id=responses[0]["id"]))
    assert are_stored(site, responses) == [True, False, True, True]


def test_the_store_keeps_to_its_bytes(site, monkeypatch):
    def of_size(size):
        return respond(site, input="A", metadata={"filler": "a" * size})

    monkeypatch.setattr(store, "STORED_BYTES", 100_000)
    responses = [of_size(40_000) for _ in range(3)] + [of_size(100_000)]
    assert are_stored(site, responses) == [False, True, True, False]
    assert responses[-1]["store"] is False


def test_references_cannot_make_a_conversation_of_any_size(site, monkeypatch):
    monkeypatch.setattr(chat, "CONVERSATION_BYTES", 10_000)
    reference = {"id": respond(site, input="A")["output"][0]["id"]}
    error = error_of(site.http.post(RESPONSES, json={"input": [reference] * 100}), 400)
    assert "10,000 bytes" in error["message"] and error["code"] == "context_length_exceeded"


def test_tokens_are_counted_with_the_stored_ones_and_beyond_the_context(site):
    count = site.openai.responses.input_tokens.count
    body = {"input": "B", "previous_response_id": respond(site, input="A")["id"]}
    assert count(**body).input_tokens == respond(site, **body)["usage"]["input_tokens"]
    assert count(input="a" * 50_000).input_tokens == count(input="a").input_tokens + 49_999


def test_the_routes_that_it_lacks_say_what_to_do(site):
    with pytest.raises(openai.BadRequestError, match="close its connection"):
        site.openai.responses.cancel("resp_1")
    with pytest.raises(openai.NotFoundError, match="summary"):
        site.openai.responses.compact(model="m", input="A")
