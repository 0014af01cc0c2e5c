"""/v1/responses: what it answers, and what the model reads."""

import json
import threading

import httpx
import openai
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.responses import response_create_params
from support.engine import loop_of
from support.long_scripted import KEEPS_THOUGHTS, scripted_site
from support.responses import (
    RESPONSES,
    call,
    checked_events,
    raw_events,
    respond,
    said,
    stream,
)
from support.server import entry_of, error_of, serving, serving_entries
from support.tiny import user

import forerun
from forerun._api.model import runtime_of
from forerun._server import limits
from forerun._server.responses.custom_input import CustomInput
from forerun._server.responses.schemas import ResponsesRequest

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "In a city", "parameters": CITY}
WEATHER = {"type": "function", **FUNCTION}
CLOCK = {"type": "function", "name": "clock"}
PATCH = {"type": "custom", "name": "patch", "description": "Edits"}
FILES = {"type": "namespace", "name": "fs", "description": "On disk", "tools": [WEATHER, PATCH]}
THINKS = "<think>\nHm, é.\n</think>\n\n"
CALLS = call("weather", city="Oslo") + call("weather", city="Rome")


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    with scripted_site(tmp_path_factory.mktemp("responses")) as site:
        yield site


@pytest.fixture
def site(shared_site):
    shared_site.script = "Hi."
    return shared_site


def streamed(site, **body):
    return stream(site, **body)[-1]["response"]


@pytest.fixture(params=[respond, streamed])
def ask(request, site):
    return lambda **body: request.param(site, **{"input": "Hello"} | body)


def results_for(response):
    calls = [item for item in response["output"] if "call_id" in item]
    return [{"type": f"{c['type']}_output", "call_id": c["call_id"], "output": "ok"} for c in calls]


def assert_goes_on(first, second):
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= (
        first["usage"]["total_tokens"] - 1
    )


def notes_of(site, **body):
    reply = site.http.post(RESPONSES, json={"input": "Hello"} | body)
    assert reply.status_code == 200, reply.text
    return reply.headers.get("forerun-note", "")


def test_a_text_with_its_usage_and_settings(site, ask):
    site.script = "Grüße 😀"
    response = ask(instructions="Be kind.", seed=7, temperature=0.5, metadata={"a": "b"})
    assert site.prompts[-1] == (
        "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHello<|im_end|>\n"
        "<|im_start|>assistant\n"
    )
    assert (said(response), response["status"]) == ([("message", "Grüße 😀")], "completed")
    prompt = len("system\nBe kind.\nuser\nHello\nassistant\n") + 5
    usage, generated = response["usage"], len(site.script.encode()) + 1
    assert (usage["input_tokens"], usage["output_tokens"]) == (prompt, generated)
    assert usage["total_tokens"] == prompt + generated
    assert (response["seed"], response["temperature"], response["metadata"]) == (7, 0.5, {"a": "b"})
    assert response["timings"]["generated_tokens"] == generated


def test_the_order_of_events(site):
    site.script = f"{THINKS}So:{call('weather', city='Oslo')}"
    kinds = [e["type"].removeprefix("response.") for e in stream(site, input="?", tools=[WEATHER])]

    def item(channel, *part):
        steps = [f"{channel}.delta", f"{channel}.done"]
        return ["output_item.added", *part[:1], *steps, *part[1:], "output_item.done"]

    part = ("content_part.added", "content_part.done")
    assert [kind for at, kind in enumerate(kinds) if kinds[at - 1] != kind] == [
        *("created", "in_progress"),
        *item("reasoning_text", *part),
        *item("output_text", *part),
        *item("function_call_arguments"),
        "completed",
    ]


@pytest.mark.parametrize("stored", [False, True])
def test_the_openai_package_makes_a_streamed_tool_round_trip(site, stored):
    def turn(**fields):
        with site.openai.responses.stream(model="m", tools=[WEATHER], store=stored, **fields) as s:
            text = "".join(e.delta for e in s if e.type == "response.output_text.delta")
            return text, s.get_final_response()

    site.script, question = f"{THINKS}Wait.{CALLS}", user(f"Weather? {stored}")
    text, first = turn(input=question)
    calls = [item for item in first.output if item.type == "function_call"]
    assert (text, [json.loads(c.arguments)["city"] for c in calls]) == ("Wait.", ["Oslo", "Rome"])
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": output}
        for c, output in zip(calls, ["rain", "sun"], strict=True)
    ][::-1]
    start, site.script = site.prompts[-1] + site.script, "Mixed."
    if stored:
        text, second = turn(input=results, previous_response_id=first.id)
    else:
        text, second = turn(input=[*question, *first.output, *results])
    assert text == second.output_text == "Mixed."
    assert site.prompts[-1].startswith(
        f"{start}<|im_end|>\n<|im_start|>user\n<tool_response>\nrain"
    )
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1


def test_the_prompt_is_that_of_chat_completions(site):
    function = {"parameters": CITY, "strict": False, "name": "weather"}
    arguments = '{"city": "Oslo"}'
    calls = [
        {"id": "c", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    ]
    site.chat(
        [
            {"role": "system", "content": "A"},
            {"role": "developer", "content": "B"},
            *user("CD"),
            *user("E"),
            {"role": "assistant", "content": "F"},
            {"role": "assistant", "content": "H", "reasoning_content": "G", "tool_calls": calls},
            {"role": "tool", "tool_call_id": "c", "content": "I"},
        ],
        tools=[{"type": "function", "function": function}],
        reasoning_effort="none",
    )
    items = [
        {"role": "developer", "content": "B"},
        {"role": "user", "content": [{"type": "input_text", "text": text} for text in "CD"]},
        {"type": "message", "role": "user", "content": "E", "id": "x", "status": "completed"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "F"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "G"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "H"}]},
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "c", "output": "I"},
    ]
    body = {"instructions": "A", "input": items, "reasoning": {"effort": "none"}}
    body["tools"] = [function | {"type": "function", "description": None, "defer_loading": False}]
    response = respond(site, **body)
    assert site.prompts[-1] == site.prompts[-2]
    counted = site.openai.responses.input_tokens.count(**body)
    assert counted.input_tokens == response["usage"]["input_tokens"]


def test_one_seed_gives_one_text(tiny):
    settings = {"seed": 3, "temperature": 0.9, "top_k": 50, "repetition_penalty": 1.2}
    expected = tiny.generate(user("Hello"), max_tokens=30, **settings).text
    with serving(tiny) as site:
        for asking in (respond, streamed):
            response = asking(site, input="Hello", max_output_tokens=30, **settings)
            assert said(response) == [("message", expected)]


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_a_thought_survives_a_stateless_round_trip(site, ask, kept):
    site.script = f"{THINKS}Yes."
    first = ask(store=False, include=["reasoning.encrypted_content"])
    assert said(first) == [("reasoning", "Hm, é."), ("message", "Yes.")]
    assert first["usage"]["output_tokens_details"]["reasoning_tokens"] >= len("Hm, é.".encode())
    thought, answer = first["output"]
    back = [*user("Hello"), {"type": "reasoning", kept: thought[kept]}, answer, *user("Sure?")]
    assert_goes_on(first, ask(input=back))
    assert f"{THINKS}Yes." in site.prompts[-1]
    ask(input=back, reasoning={"context": "current_turn"})
    assert "Hm" not in site.prompts[-1]


def test_all_turns_keep_their_thoughts_if_asked(site, monkeypatch):
    template = KEEPS_THOUGHTS.replace("if m.reasoning", "if preserve_thinking and m.reasoning")
    monkeypatch.setitem(runtime_of(site.model).vocabulary.templates, "default", template)
    site.script = f"{THINKS}Yes.{CALLS}"
    first = respond(site, input="?", tools=[WEATHER])
    back = [*user("?"), *first["output"], *results_for(first), *user("Sure?")]
    for context in ("auto", "all_turns"):
        assert notes_of(site, input=back, reasoning={"context": context}) == ""
        assert (THINKS in site.prompts[-1]) == (context == "all_turns")


def test_a_result_without_an_id_finds_its_call_by_name(site):
    site.script = call("weather", city="Oslo") + call("clock")
    calls = respond(site, input="?", tools=[WEATHER, CLOCK])["output"]
    results = [
        {"type": "function_call_output", "name": name, "output": output}
        for name, output in (("clock", "noon"), ("weather", "rain"))
    ]
    respond(site, input=[*user("?"), *calls, *results])
    assert site.prompts[-1].index("rain") < site.prompts[-1].index("noon")


def test_namespaces_and_custom_tools(site, ask):
    text = 'a "b"\n\\ é 😀'
    site.script = (
        call("patch", input=text) + call("fs__patch", input="") + call("fs__weather", city="A")
    )
    first = ask(tools=[PATCH, {"type": "web_search"}, FILES])
    assert [(item.get("namespace"), item["name"]) for item in first["output"]] == [
        (None, "patch"),
        ("fs", "patch"),
        ("fs", "weather"),
    ]
    assert said(first) == [
        ("custom_tool_call", text),
        ("custom_tool_call", ""),
        ("function_call", '{"city": "A"}'),
    ]
    assert site.prompts[-1].count("On disk") == 1 and "web_search" not in site.prompts[-1]
    assert first["tools"] == [PATCH, FILES]
    back = [*user("Hello"), *first["output"], *results_for(first)]
    assert_goes_on(first, ask(input=back, tools=[PATCH, FILES]))


@settings(max_examples=150)
@given(st.text(st.sampled_from('a"\\\n\0é😀u/}')), st.booleans(), st.integers(1, 7))
def test_a_custom_input_is_unwrapped_in_any_pieces(text, ascii, size):
    arguments, reader = json.dumps({"input": text}, ensure_ascii=ascii), CustomInput()
    pieces = [arguments[at : at + size] for at in range(0, len(arguments), size)]
    assert "".join(map(reader.read, pieces)) == text


@pytest.mark.parametrize(
    ("arguments", "text"), [('{ "inp\\u0075t"\n:"a"}', "a"), ('{"input": 5}', '{"input": 5}')]
)
def test_a_custom_input_in_an_odd_form_is_not_lost(arguments, text):
    reader = CustomInput()
    assert "".join(map(reader.read, arguments)) + reader.rest() == text


def test_the_format_of_a_custom_tool(site):
    site.script = call("patch", input="no digits")
    format = {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|[0-9]{2}"}
    response = respond(
        site, input="?", tools=[PATCH | {"format": format}], parallel_tool_calls=False, seed=1
    )
    assert response["output"][0]["input"].isdigit()
    format = {"type": "grammar", "syntax": "lark", "definition": "start: WORD"}
    assert "not enforced" in notes_of(site, tools=[PATCH | {"format": format}])
    assert "start: WORD" in site.prompts[-1]


def test_items_may_bring_more_tools(site):
    site.script = call("fs__patch", input="x")
    more = {"type": "additional_tools", "role": "developer", "tools": [FILES, CLOCK]}
    response = respond(site, input=[more, *user("?"), more], tools=[CLOCK])
    assert said(response) == [("custom_tool_call", "x")]
    assert site.prompts[-1].count('"clock"') == 1


def test_tool_choice(site):
    def names(choice, **more):
        body = {"tools": [WEATHER, CLOCK, PATCH], "tool_choice": choice, "seed": 1} | more
        body["reasoning"] = {"effort": "none"}
        response = respond(site, input="?", max_output_tokens=130, **body)
        return [item.get("name") for item in response["output"]]

    site.script = CALLS
    assert names("auto") == names("required") == ["weather", "weather"]
    assert names("auto", parallel_tool_calls=False) == ["weather"]
    assert names("none") == [None]
    assert names({"type": "function", "name": "clock"}) == ["clock"]
    assert names({"type": "custom", "name": "patch"}) == ["patch"]
    hosted = {"type": "web_search"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [CLOCK, hosted]}
    assert set(names(allowed)) == {"clock"}
    assert names(allowed | {"mode": "auto", "tools": [hosted]}) == [None]


def test_schemas(site):
    class Count(pydantic.BaseModel):
        even: bool

    site.script = '{"even": 1}'
    parsed = site.openai.responses.parse(model="m", input="?", text_format=Count, temperature=0)
    assert isinstance(parsed.output_parsed, Count)
    format = {"type": "json_schema", "schema": {"const": 4}, "description": "Two twos"}
    site.script = f"{THINKS}five"
    assert said(respond(site, input="?", text={"format": format}))[1:] == [("message", "4")]
    assert "system\nTwo twos" in site.prompts[-1]
    site.script = "{} and more"
    response = respond(site, input="?", text={"format": {"type": "json_object"}})
    assert said(response) == [("message", "{}")]


@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("a" * 60, ("message", "a" * 48)),
        ("<think>\n" + "a" * 60, ("reasoning", "a" * 46)),
        (call("patch", input="a" * 60), ("custom_tool_call", "a" * 4)),
    ],
)
def test_an_answer_that_is_cut_short(site, ask, script, kept):
    site.script = script
    response = ask(max_output_tokens=48, tools=[PATCH])
    assert (said(response), response["output"][0]["status"]) == ([kept], "incomplete")
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}


def test_an_empty_answer_is_a_message(site, ask):
    site.script = ""
    assert said(ask()) == [("message", "")]


def test_going_on_with_an_answer(site, ask):
    ask(input=[*user("?"), {"role": "assistant", "content": "Oh"}], continue_final_message=True)
    assert site.prompts[-1].endswith("assistant\nOh")


def test_logprobs_are_those_of_the_text(site, ask):
    site.script = f"{THINKS}Yé"
    (part,) = ask(include=["message.output_text.logprobs"], top_logprobs=2)["output"][1]["content"]
    assert bytes(byte for entry in part["logprobs"] for byte in entry["bytes"]) == "Yé".encode()
    expected = site.model.generate(user("Hello"), logprobs=2).logprobs[-4:-1]
    assert [entry["logprob"] for entry in part["logprobs"]] == [e.logprob for e in expected]
    tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in part["logprobs"]]
    assert tops == [[value for _, value in entry.top] for entry in expected]


def test_logprobs_are_limited(site, monkeypatch):
    monkeypatch.setattr(limits, "LOGPROBS", 6)
    assert "ends by 2 tokens" in notes_of(site, top_logprobs=2)
    assert said(streamed(site, input="?", top_logprobs=2)) == [("message", "Hi")]


def test_progress_is_reported_when_asked_for(site):
    events = stream(site, input="progress " * 200, return_progress=True)
    reports = [event["prompt_progress"] for event in events if "prompt_progress" in event]
    assert {report["total"] for report in reports} == {
        events[-1]["response"]["usage"]["input_tokens"]
    }
    assert not any("prompt_progress" in event for event in stream(site, input="quiet " * 200))


def test_every_field_of_the_openai_package_is_known():
    names = response_create_params.ResponseCreateParamsStreaming.__annotations__.keys()
    assert names <= ResponsesRequest.model_fields.keys() | ResponsesRequest.harmless


def test_what_changes_nothing_gets_no_note(site):
    fields = {"prompt_cache_key": "k", "client_metadata": {"a": "b"}, "user": "u", "store": False}
    fields |= {"background": False, "truncation": "disabled", "text": {"verbosity": "medium"}}
    assert notes_of(site, include=["reasoning.encrypted_content"], reasoning=None, **fields) == ""


@pytest.mark.parametrize(
    ("body", "word"),
    [
        ({"tools": [{"type": "web_search", "filters": {}}]}, "'web_search'"),
        ({"tools": [CLOCK | {"colour": 1}]}, "tools[].colour"),
        ({"tools": [CLOCK | {"output_schema": {}}]}, "output_schema"),
        ({"input": [*user("?"), {"type": "web_search_call", "id": "w"}]}, "'web_search_call'"),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}, *user("?")]}, "encrypted"),
        ({"text": {"verbosity": "low"}}, "verbosity"),
        ({"reasoning": {"summary": "auto"}}, "summary"),
        ({"reasoning": {"context": "all_turns"}}, "thoughts of earlier turns"),
        ({"tools": [CLOCK | {"defer_loading": True}]}, "defer_loading"),
        ({"tools": [CLOCK | {"allowed_callers": ["programmatic"]}]}, "allowed_callers"),
        ({"input": [{"role": "user", "content": "?", "name": "Ada"}]}, "'name' of a message"),
        ({"input": [{"role": "user", "content": [{"type": "text", "text": "", "x": 1}]}]}, "'x'"),
        ({"truncation": "auto"}, "truncation"),
        ({"context_management": [{"type": "compaction"}]}, "context_management"),
        ({"next_year": 1}, "next_year"),
    ],
)
def test_what_has_no_effect_is_named(site, body, word):
    assert word in notes_of(site, **body)


def in_a_message(part):
    return {"input": [{"role": "user", "content": [part]}]}


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": None}, "input", "required"),
        ({"input": [{"role": "user"}]}, "input[0].content", "required"),
        ({"input": [{"role": "tool", "content": ""}]}, "input[0].role", "'assistant'"),
        ({"input": [3]}, "input[0]", "dictionary"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": [{"type": "compaction"}]}, "input[0].type", "'compaction'"),
        ({"input": [{"type": "function_call_ouput"}]}, "input[0].type", "not supported"),
        (in_a_message({"type": "input_audio"}), "input[0].content[0]", "audio"),
        (in_a_message({"type": "input_file"}), "input[0].content[0]", "files"),
        ({"input": "a" * 9000}, "input", "context is 8192"),
        ({"tools": [{"type": "function", "function": FUNCTION}]}, "tools[0]", "beside type"),
        ({"tools": [CLOCK | {"paramters": {}}]}, "tools[0].paramters", "'parameters'"),
        ({"tools": [FILES | {"tools": [{"type": "mcp"}]}]}, "tools[0].tools[0]", "only function"),
        ({"tools": [FILES | {"name": "n" * 200}]}, "tools[0].name", "128"),
        ({"tools": [FILES | {"tools": [CLOCK] * 64}] * 64}, None, "4,096 tools"),
        ({"input": user("") * 40_000}, "input", "32768 items"),
        ({"tools": [FILES, CLOCK | {"name": "fs__patch"}]}, "tools", "two named"),
        ({"tools": [CLOCK], "tool_choice": {"type": "file_search"}}, "tool_choice", "hosted"),
        ({"tools": [CLOCK], "tool_choice": WEATHER}, "tool_choice", "'weather'"),
        ({"tool_choice": {"type": "function", "function": CLOCK}}, "tool_choice", '"name"'),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"text": {"format": {"type": "json_object"}}, "json_schema": {}}, "text.format", "both"),
        ({"reasoning": {"effort": "huge"}}, "reasoning.effort", "'high'"),
        ({"background": True}, "background", "stream"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"instruction": "a"}, "instruction", "'instructions'"),
        ({"temperature": -1}, "temperature", "temperature"),
    ],
)
def test_refusals(site, body, param, words):
    reply = site.http.post(RESPONSES, json={"input": "Hello", "stream": True} | body)
    error = error_of(reply, 400)
    assert error["param"] == param and words in error["message"]
    assert (error["code"] == "context_length_exceeded") == ("8192" in words)


def test_half_a_character_and_an_infinite_bound(site):
    tool = '{"type": "function", "name": "f", "parameters": {"maximum": 1e999}}'
    body = f'{{"input": "a\\ud83d", "instructions": "b\\ud83d", "tools": [{tool}], "stream": true}}'
    events = checked_events(site.http.post(RESPONSES, content=body).text)
    assert "user\na\ufffd" in site.prompts[-1]
    assert events[-1]["response"]["instructions"] == "b\ufffd"


def test_a_failure_in_mid_stream(tmp_path):
    with scripted_site(tmp_path) as site:
        backend, passes = loop_of(site.model)._backend, []
        submit, site.script = backend.submit, "abcdefgh"

        def failing(spans):
            passes.append(spans)
            if len(passes) > 3:
                raise forerun.ModelError("the device is gone")
            return submit(spans)

        backend.submit = failing
        *_, error, failed = stream(site, input="?", speculate="off")
        assert "the device is gone" in error["message"]
        assert failed["response"]["error"]["code"] == "server_error"
        assert site.http.get(f"{RESPONSES}/{failed['response']['id']}").status_code == 404


@pytest.fixture
def slow_to_load(site, monkeypatch):
    """A server whose model loads once `loads` is set."""
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    entry, loads = entry_of(site.model), threading.Event()
    entry.instance.model = None
    entry.instance.load = lambda: loads.wait(60) and forerun.load(site.model.info.source, threads=1)
    with serving_entries([entry]) as slow:
        slow.loads = loads
        yield slow
        loads.set()


def text_after_keep_alives(slow, **body):
    text = ""
    with slow.http.stream("POST", RESPONSES, json=body | {"stream": True}) as reply:
        for piece in reply.iter_text():
            text += piece
            if text.count("event: response.in_progress") >= 3:
                slow.loads.set()
    return text


def test_keep_alives_are_events_even_while_the_model_loads(slow_to_load):
    events = checked_events(text_after_keep_alives(slow_to_load, input="?", max_output_tokens=2))
    assert events[-1]["response"]["usage"]["output_tokens"] > 0


def test_a_full_context_is_known_by_its_code_after_keep_alives(slow_to_load):
    text = text_after_keep_alives(slow_to_load, input="a" * 9000)
    *_, error, failed = raw_events(text)  # the package's type lacks this code, which Codex reads
    assert error["code"] == failed["response"]["error"]["code"] == "context_length_exceeded"
    replay = httpx.MockTransport(lambda request: httpx.Response(200, text=text))
    http_client = httpx.Client(transport=replay)
    client = openai.OpenAI(base_url=slow_to_load.url, api_key="none", http_client=http_client)
    with (
        pytest.raises(openai.APIError, match="context is 8192"),
        client.responses.stream(model="m", input="?") as events,
    ):
        events.until_done()
