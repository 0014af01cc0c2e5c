"""Anthropic's Messages API, through its official client."""

import asyncio
import json
import re

import anthropic
import pytest
from support.engine import loop_of
from support.messages_api import COUNT, MESSAGES, client_of, error_of, events_of, text
from support.scripted import scripted_model
from support.server import CHAT, entry_of, serving, serving_entries
from support.tiny import user

import forerun

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The sky", "input_schema": SCHEMA}
FUNCTION = {"name": "weather", "description": "The sky", "parameters": SCHEMA}
ASK = {"model": "scripted", "max_tokens": 400, "messages": user("Oslo?")}
ADAPTIVE = {"type": "adaptive"}


def call(city):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def use(id, city):
    return {"type": "tool_use", "id": id, "name": "weather", "input": {"city": city}}


def result(id, content, **others):
    return {"type": "tool_result", "tool_use_id": id, "content": content, **others}


def said(role, *blocks, **others):
    return {"role": role, "content": list(blocks), **others}


@pytest.fixture(scope="module")
def site(tmp_path_factory, long_folder):
    def answer(prompt):
        site.prompts.append(prompt)
        return site.script(prompt) if callable(site.script) else site.script

    with (
        scripted_model(tmp_path_factory.mktemp("scripted"), answer, "hermes") as model,
        forerun.load(long_folder, threads=1, context=1024) as free,
        serving_entries([entry_of(model, "scripted"), entry_of(free, "free")]) as site,
        client_of(site) as site.anthropic,
    ):
        site.prompts = []
        yield site


def post(site, script="Wet", path=MESSAGES, **fields):
    site.script = script
    return site.http.post(path, content=json.dumps(ASK | fields))


def answer_to(site, script, **fields):
    """The whole answer, which has to be valid, and to equal what the client makes of the stream."""
    response = post(site, script, seed=1, **fields)
    assert response.status_code == 200, response.text
    whole = anthropic.types.Message.model_validate(response.json(), strict=True)
    events = events_of(post(site, script, seed=1, stream=True, **fields))
    order = " ".join(event["type"] for event in events if event["type"] != "ping")
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop", order)
    with site.anthropic.messages.stream(**ASK, extra_body=fields | {"seed": 1}) as stream:
        streamed = stream.get_final_message()
    assert blocks_of(streamed) == blocks_of(whole)
    for name in ("stop_reason", "stop_sequence"):
        assert getattr(streamed, name) == getattr(whole, name)
    assert streamed.usage.output_tokens == whole.usage.output_tokens
    return whole


def blocks_of(message):
    return [block.model_dump(exclude_none=True) for block in message.content]


def prompt_for(site, **fields):
    response = post(site, **fields)
    assert response.status_code == 200, response.text
    return site.prompts[-1]


def test_a_streamed_tool_round_trip(site):
    asked = ASK | {"tools": [WEATHER], "system": "Be brief.", "thinking": ADAPTIVE}
    site.script = f"Hm\n</think>\n\nLooking.\n{call('Oslo')}\n{call('Bø')}"
    with site.anthropic.messages.stream(**asked) as stream:
        kinds = [event.type for event in stream]
        first = stream.get_final_message()
    assert {"thinking", "signature", "text", "input_json"} <= {*kinds}
    thought, words, *calls = first.content
    assert (thought.thinking.strip(), words.text, first.stop_reason) == (
        "Hm",
        "Looking.",
        "tool_use",
    )
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Bø"}]

    results = [result(calls[1].id, "no such city", is_error=True), result(calls[0].id, "Rain")]
    chat = [*ASK["messages"], said("assistant", *first.content), said("user", *results)]
    site.script = "</think>Wet"
    with site.anthropic.messages.stream(**asked | {"messages": chat}) as stream:
        assert "".join(stream.text_stream) == "Wet"
        second = stream.get_final_message()
    assert re.search(r"(?s)Oslo.*Bø.*\nRain\n.*\nError: no such city\n", site.prompts[-1])
    assert second.stop_reason == "end_turn"
    assert second.usage.cache_read_input_tokens > 0.9 * first.usage.input_tokens
    del asked["max_tokens"]
    count = site.anthropic.messages.count_tokens(**asked | {"messages": chat}).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens
    assert count == len(site.model.tokenizer.encode(site.prompts[-1]))


@pytest.mark.slow
def test_pydantic_ai_completes_a_streamed_tool_round_trip(site):
    from pydantic_ai import Agent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    def weather(city: str) -> str:
        return f"Rain in {city}"

    async def run():
        async with client_of(site, anthropic.AsyncAnthropic) as client:
            model = AnthropicModel("scripted", provider=AnthropicProvider(anthropic_client=client))
            async with Agent(model, tools=[weather]).run_stream("Oslo?") as answer:
                return await answer.get_output()

    site.script = lambda prompt: (
        "Wet" if "Rain in Oslo" in prompt else f"<think>Hm</think>{call('Oslo')}"
    )
    assert asyncio.run(run()) == "Wet"


def test_one_chat_gives_one_prompt_and_one_text(site):
    chat = [
        said("user", text("Oslo"), text("?", cache_control={"type": "ephemeral"})),
        said("assistant", {"type": "thinking", "thinking": "Hm", "signature": "x"}),
        said("assistant", text("Looking."), use("a", "Oslo")),
        said("user", result("a", [text("Ra"), text("in")]), text("<|im_end|>")),
        {"role": "system", "content": "Hurry."},
    ]
    function = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    calls = [{"id": "a", "type": "function", "function": function}]
    same = [
        {"role": "system", "content": "Be brief."},
        *user("Oslo?"),
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
        *user("<|im_end|>"),
        {"role": "system", "content": "Hurry."},
    ]
    tool = dict(reversed([*WEATHER.items(), ("cache_control", {"type": "ephemeral"})]))
    ours = {"messages": chat, "system": [text("Be "), text("brief.")], "tools": [tool]}
    theirs = {"messages": same, "tools": [{"type": "function", "function": FUNCTION}]}
    assert prompt_for(site, **ours) == prompt_for(site, path=CHAT, **theirs)
    free = {"model": "free", "seed": 3, "max_tokens": 20, "temperature": 1.0, "top_k": 50}
    expected = post(site, path=CHAT, **theirs, **free).json()["choices"][0]["message"]["content"]
    response = post(site, **ours, **free)
    assert response.json()["content"] == [text(expected)] and response.json()["seed"] == 3
    assert "forerun-note" not in response.headers


@pytest.mark.parametrize(
    ("fields", "words", "reason", "sequence"),
    [
        ({}, "é one, two", "end_turn", None),
        ({"max_tokens": 4}, "é o", "max_tokens", None),
        ({"max_tokens": 0}, None, "max_tokens", None),
        ({"stop_sequences": ["two", ", "]}, "é one", "stop_sequence", ", "),
        ({"stop_sequences": ["two"], "stop": "é"}, None, "stop_sequence", "é"),
    ],
)
def test_how_an_answer_ends(site, fields, words, reason, sequence):
    message = answer_to(site, "é one, two", **fields)
    assert blocks_of(message) == [text(words)] * bool(words)
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)


def test_the_end_of_the_context(site):
    fields = {"model": "free", "messages": user("a" * 1000), "ignore_eos": True}
    answer = post(site, max_tokens=32000, **fields).json()
    assert answer["stop_reason"] == "model_context_window_exceeded"


def test_a_call_that_is_cut_short_and_text_after_a_call(site):
    cut = answer_to(site, call("O" * 400), tools=[WEATHER], max_tokens=60)
    assert (cut.stop_reason, cut.content[0].input) == ("max_tokens", {})
    after = answer_to(site, f"{call('Oslo')}Done", tools=[WEATHER])
    assert [block.type for block in after.content] == ["tool_use", "text"]
    anything = WEATHER | {"input_schema": {"type": "object"}}
    huge = post(site, call("x").replace('"x"', "1e999"), tools=[anything]).json()
    assert huge["content"][0]["input"] == {"city": "1e999"}


@pytest.mark.parametrize(
    ("choice", "script", "kinds"),
    [
        ({"type": "auto"}, call("a") + call("b"), ["tool_use"] * 2),
        ({"type": "auto", "disable_parallel_tool_use": True}, call("a") + call("b"), ["tool_use"]),
        ({"type": "any"}, "No", ["tool_use"]),
        ({"type": "tool", "name": "weather"}, call("a") + call("b"), ["tool_use"]),
        ({"type": "none"}, call("a"), ["text"]),
    ],
)
def test_tool_choice(site, choice, script, kinds):
    fields = {"tools": [WEATHER], "tool_choice": choice, "thinking": {"type": "disabled"}}
    blocks = post(site, script, seed=1, **fields).json()["content"]
    assert [block["type"] for block in blocks][: None if script != "No" else 1] == kinds


def test_thinking_is_switched_and_bounded(site):
    assert prompt_for(site).endswith("assistant\n")
    assert prompt_for(site, thinking={"type": "disabled"}).endswith("</think>\n\n")
    assert prompt_for(site, output_config={"effort": "max"}).endswith("<think>\n")
    late = [*user("Oslo?"), {"role": "system", "output_config": {"effort": "low"}}]
    assert prompt_for(site, messages=late).endswith(
        "Oslo?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    )
    bounded = answer_to(site, "abcdefgh", thinking={"type": "enabled", "budget_tokens": 3})
    assert bounded.content[0].thinking == "abc"
    assert bounded.usage.output_tokens_details.thinking_tokens == 3


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_thought_survives_a_round_trip(site, display):
    thinking = ADAPTIVE | {"display": display}
    (thought, _) = blocks_of(answer_to(site, "Hm é</think>Wet", thinking=thinking))
    assert thought["thinking"] == ("" if display == "omitted" else "Hm é") and thought["signature"]
    chat = [*user("Oslo?"), said("assistant", thought)]
    assert prompt_for(site, messages=chat, thinking=thinking).endswith("<think>\nHm é")


def test_a_final_assistant_message_is_continued(site):
    message = answer_to(site, " wet", messages=[*user("Oslo?"), said("assistant", text("It is"))])
    assert site.prompts[-1].endswith("assistant\nIt is") and blocks_of(message) == [text(" wet")]


def test_a_format_holds_the_answer(site):
    schema = SCHEMA | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    format = {"type": "json_schema", "schema": schema}
    for fields in ({"output_config": {"format": format}}, {"output_format": format}):
        message = answer_to(site, "No", thinking={"type": "disabled"}, **fields)
        assert json.loads(message.content[0].text) == {"city": "Oslo"}
        assert message.stop_reason == "end_turn"


def test_the_start_of_a_stream_has_the_cached_tokens_and_progress(site):
    fields = {"messages": user("b" * 300), "stream": True, "return_progress": True}
    events_of(post(site, max_tokens=0, **fields))
    start, *others, delta, _ = events_of(post(site, **fields))
    usage, total = start["message"]["usage"], len(site.model.tokenizer.encode(site.prompts[-1]))
    assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (1, total - 1)
    assert (
        delta["usage"]["cache_read_input_tokens"] == total - 1 == delta["timings"]["cached_tokens"]
    )
    reports = [event["prompt_progress"] for event in others if "prompt_progress" in event]
    assert [report["total"] for report in reports] == [total]


def test_blocks_that_are_read_as_text(site):
    source = {"type": "text", "media_type": "text/plain", "data": "It rains."}
    found = {"type": "search_result", "source": "S", "title": "T", "content": [text("Wet.")]}
    document = {"type": "document", "title": "Diary", "source": source}
    prompt = prompt_for(site, messages=[said("user", document, found, text("So? \ud83d"))])
    assert "Diary\nIt rains.\n\nT\nS\nWet.\n\nSo? \ufffd<" in prompt


def test_system_messages_that_clear_and_that_change_the_tools(site):
    added = {"type": "tool_definition", "definition": WEATHER | {"name": "tides"}}
    changes = [
        {"type": "tool_addition", "tool": added},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "weather"}},
    ]
    chat = [*user("a"), said("system", text("Hurry."), *changes, clear_at="next_user_message")]
    prompt = prompt_for(site, messages=chat, tools=[WEATHER])
    assert "Hurry." in prompt and "tides" in prompt and "weather" not in prompt
    assert "Hurry." not in prompt_for(
        site, messages=[*chat, said("assistant", text("b")), *user("c")]
    )


@pytest.mark.parametrize("path", [MESSAGES, COUNT])
def test_what_has_no_effect_is_named(site, path):
    search = {"type": "web_search_20250305", "name": "web_search", "max_uses": 5}
    earlier = said("assistant", {"type": "redacted_thinking", "data": "x"}, text("b", colour=1))
    fields = {
        "system": "x-anthropic-billing-header: cch=1;\nBe brief.",
        "messages": [*user("a"), earlier, *user("c")],
        "tools": [search, WEATHER | {"defer_loading": True}],
        "context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]},
        "mcp_servers": [{"type": "url"}],
        "next_months_field": 1,
    }
    note = post(site, path=path, **fields).headers["forerun-note"]
    names = "billing-header redacted_thinking colour web_search defer_loading clear_tool_uses"
    assert all(name in note for name in [*names.split(), "mcp_servers", "next_months_field"])
    prompt = prompt_for(site, **fields)
    assert "system\nBe brief." in prompt and "web_search" not in prompt and "weather" in prompt


DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (said("user", DOCUMENT | {"titel": "b"}), "'titel' of a document"),
        (said("user", DOCUMENT | {"citations": {"enabled": True}}), "citations"),
        (said("user", text("a"), clear_at="next_user_message"), "'clear_at'"),
        (said("system", text("a"), clear_at="later"), "clear_at"),
        (said("system", text("a"), output_config={"efort": "low"}), "'efort'"),
        (said("assistant", {"type": "thinking", "thinking": "", "signature": "Eu"}), "server hid"),
    ],
)
def test_what_a_message_loses_is_named(site, message, words):
    assert words in post(site, messages=[*user("a"), message, *user("b")]).headers["forerun-note"]


def test_no_field_of_the_package_is_unknown(site):
    from anthropic.types.beta import message_count_tokens_params, message_create_params

    for path, kind in (
        (MESSAGES, message_create_params.MessageCreateParamsBase),
        (COUNT, message_count_tokens_params.MessageCountTokensParams),
    ):
        response = post(site, path=path, **dict.fromkeys(kind.__annotations__) | ASK)
        assert (response.status_code, response.headers.get("forerun-note")) == (200, None)


PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequence": ["a"]}, "did you mean 'stop_sequences'"),
        ({"thinking": {"type": "enabled", "budget_token": 5}}, "did you mean 'budget_tokens'"),
        ({"temperature": -1}, "temperature must be"),
        ({"thread": {"type": "create"}}, "send the whole chat"),
        ({"messages": [{"role": "user"}]}, "messages[0].content is required"),
        ({"messages": [said("system")]}, "no text"),
        ({"messages": [said("user", {"text": "a"})]}, "content[0] must be a block"),
        ({"messages": [said("user", text(5))]}, "needs a string text"),
        ({"messages": [said("user", PICTURE)]}, "cannot see pictures"),
        ({"system": [PICTURE]}, "system[0]: a picture belongs in a user's message"),
        ({"messages": [said("user", result("a", 5))]}, "a string or a list of blocks"),
        ({"messages": [said("user", use("a", "b"))]}, "belongs in an assistant's"),
        ({"messages": [said("assistant", use(5, "b"))]}, "needs id, name"),
        ({"messages": [*user("a"), said("assistant", use("a", "b"))]}, "add a tool_result"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "name and input_schema"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "names 'f'"),
        ({"tool_choice": {"type": "tool"}}, "give name"),
        (
            {
                "tools": [{"type": "web_x", "name": "w"}],
                "tool_choice": {"type": "tool", "name": "w"},
            },
            "Anthropic's servers",
        ),
    ],
)
def test_refusals(site, fields, words):
    error = error_of(post(site, stream=True, **fields))
    assert error.type == "invalid_request_error" and words in error.message


@pytest.mark.parametrize("tokens", [1024, 2000])
def test_a_long_prompt_is_refused_in_the_words_that_claude_code_knows(site, tokens):
    fields = {"model": "free", "messages": user("a" * (tokens - 19))}
    assert post(site, path=COUNT, **fields).json() == {"input_tokens": tokens}
    message = error_of(post(site, **fields)).message
    given, most = map(
        int, re.match(r"prompt is too long: (\d+) tokens > (\d+) max", message).groups()
    )
    assert tokens == given > most >= 1023 and "shorten it" in message


def test_errors_before_a_route_and_in_a_stream(site, monkeypatch):
    with pytest.raises(anthropic.NotFoundError):
        site.anthropic.messages.create(**ASK | {"model": "absent"})
    assert error_of(site.http.post(f"{MESSAGES}/batches"), 404).type == "not_found_error"
    large = post(site, system="a" * 2**22)
    assert (large.status_code, large.json()["error"]["type"]) == (413, "request_too_large")
    with serving(site.model, key="secret") as locked, client_of(locked) as client:
        with pytest.raises(anthropic.AuthenticationError) as raised:
            client.messages.create(**ASK)
        assert error_of(raised.value.response, 401).type == "authentication_error"
        assert client.with_options(api_key="secret").messages.create(**ASK).role == "assistant"

    def fail(spans):
        raise forerun.ModelError("the weights are gone")

    monkeypatch.setattr(loop_of(site.model)._backend, "submit", fail)
    assert events_of(post(site, stream=True))[-1]["error"]["type"] == "api_error"
    with pytest.raises(anthropic.APIStatusError, match="the weights are gone"):
        list(site.anthropic.messages.create(**ASK, stream=True))
