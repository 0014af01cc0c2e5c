"""Structured output, tools and reasoning, through the official client."""

import json

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletionChunk
from support.engine import watch_steps
from support.scripted import scripted_model
from support.server import CHAT, OLD_ROUTE_IS_FINE, events_of, serving
from support.tiny import CHATML, byte_tokenizer, random_model, save_model, user

import forerun

pytestmark = OLD_ROUTE_IS_FINE

ASK = user("What is the weather in Oslo?")


def tool(name, description):
    city = {"type": "string", "maxLength": 20}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    parameters["additionalProperties"] = False
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [tool("get_weather", "The weather in a city"), tool("get_time", "The time in a city")]
CALLS = [("get_weather", {"city": "Oslo"}), ("get_time", {"city": "Malmö"})]


def script(call_format):
    key = "arguments" if call_format == "hermes" else "parameters"
    calls = [json.dumps({"name": name, key: given}, ensure_ascii=False) for name, given in CALLS]
    if call_format == "hermes":
        return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)
    return "; ".join(calls)


def calls_of(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or []]


@pytest.fixture(scope="module", params=["hermes", "llama3"])
def calling(request, tmp_path_factory):
    def answer(prompt):
        return "It is mild." if "11 degrees" in prompt else script(request.param)

    folder = tmp_path_factory.mktemp(request.param)
    with scripted_model(folder, answer, request.param) as model, serving(model) as site:
        yield site


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_parallel_calls_are_streamed_with_their_indexes(calling, tool_choice):
    fields = {"messages": ASK, "tools": TOOLS, "tool_choice": tool_choice}
    with calling.openai.chat.completions.stream(model="any", **fields) as stream:
        (choice,) = stream.get_final_completion().choices
    assert (calls_of(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
    assert not choice.message.content

    events = events_of(calling.http.post(CHAT, json=fields | {"stream": True}).text)
    choices = [ChatCompletionChunk.model_validate(e, strict=True).choices[0] for e in events]
    deltas = [delta for choice in choices for delta in choice.delta.tool_calls or []]
    indexes = [delta.index for delta in deltas]
    assert indexes == sorted(indexes) and min(indexes.count(0), indexes.count(1)) > 2
    named = [delta for delta in deltas if delta.id]
    assert named == [deltas[0], deltas[indexes.index(1)]]
    assert named[0].id != named[1].id
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["tool_calls"]


def test_calls_and_their_results_lead_to_an_answer(calling):
    (choice,) = calling.chat(ASK, tools=TOOLS).choices
    message = choice.message
    assert (calls_of(message), message.content, choice.finish_reason) == (CALLS, None, "tool_calls")
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": content}
        for call, content in zip(message.tool_calls, ["11 degrees", "noon"], strict=True)
    ]
    (final,) = calling.chat([*ASK, message, *results], tools=TOOLS).choices
    assert (final.message.content, final.finish_reason) == ("It is mild.", "stop")
    assert final.message.tool_calls is None


def test_tokenize_counts_a_chat_with_tools_as_it_is_answered(calling):
    def count(**fields):
        return calling.http.post("/tokenize", json={"messages": ASK, **fields}).json()["count"]

    usage = calling.chat(ASK, tools=TOOLS, max_tokens=1).usage
    assert count(tools=TOOLS) == usage.prompt_tokens > count()


def test_tool_choice_and_parallel_tool_calls_are_honoured(calling):
    def calls(**fields):
        answer = calling.chat(ASK, tools=TOOLS, seed=1, max_tokens=300, **fields)
        return calls_of(answer.choices[0].message)

    assert calls(parallel_tool_calls=False) == CALLS[:1]
    assert calls(tool_choice="none") == []
    named = calls(tool_choice={"type": "function", "function": {"name": "get_time"}})
    assert {name for name, _ in named} == {"get_time"}
    with pytest.raises(openai.BadRequestError, match="absent"):
        calls(tool_choice={"type": "function", "function": {"name": "absent"}})


def test_thinking_goes_to_reasoning_content(tmp_path):
    def answer(prompt):
        return "Yes." if "</think>" in prompt else "<think>\nLet me see.\n</think>\n\nYes."

    with scripted_model(tmp_path, answer, "hermes") as model, serving(model) as site:
        message = site.chat(ASK).choices[0].message
        deltas = [chunk.choices[0].delta.to_dict() for chunk in site.chat(ASK, stream=True)]
        unthinking = site.chat(ASK, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        raw = site.complete("Well", max_tokens=100).choices[0].text
    assert (message.reasoning_content.strip(), message.content) == ("Let me see.", "Yes.")
    for name in ("reasoning_content", "content"):
        assert "".join(delta.get(name, "") for delta in deltas) == getattr(message, name)
    assert "reasoning_content" not in unthinking.choices[0].message.to_dict()
    assert raw == answer("Well")


class Stop(pydantic.BaseModel):
    minutes: int = pydantic.Field(ge=0, le=99)
    town: str = pydantic.Field(max_length=6)


class Journey(pydantic.BaseModel):
    stops: list[Stop] = pydantic.Field(min_length=1, max_length=2)
    by_train: bool


def test_fifty_seeds_fit_a_schema_with_references(tiny):
    with serving(tiny) as site:
        answers = [
            site.openai.chat.completions.parse(
                model="any", messages=ASK, response_format=Journey, seed=seed, temperature=1
            ).choices[0]
            for seed in range(50)
        ]
    for choice in answers:
        jsonschema.validate(json.loads(choice.message.content), Journey.model_json_schema())
        assert isinstance(choice.message.parsed, Journey)
    assert len({choice.message.content for choice in answers}) > 40


def test_a_schemas_description_reaches_the_model(tmp_path):
    prompts = []
    described = {"name": "n", "description": "In degrees.", "schema": {"type": "null"}}
    fields = {"response_format": {"type": "json_schema", "json_schema": described}}
    with (
        scripted_model(tmp_path, lambda p: prompts.append(p) or "") as model,
        serving(model) as site,
    ):
        site.chat(ASK, **fields)
        site.chat([{"role": "system", "content": "Be brief."}, *ASK], **fields)
        with pytest.raises(openai.BadRequestError, match="description"):
            site.complete("a", extra_body=fields)
    assert prompts[0].startswith("<|im_start|>system\nIn degrees.<|im_end|>")
    assert prompts[1].startswith("<|im_start|>system\nBe brief.\n\nIn degrees.<|im_end|>")


def test_a_schemas_description_needs_no_system_role(tmp_path):
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    byte_tokenizer(tmp_path, refusal + CHATML)  # as Gemma 2's template has it
    described = {"name": "n", "description": "In degrees.", "schema": {"type": "null"}}
    with forerun.load(save_model(tmp_path, random_model())) as model, serving(model) as site:
        answer = site.chat(ASK, response_format={"type": "json_schema", "json_schema": described})
    meant = user(f"In degrees.\n\n{ASK[0]['content']}")
    assert answer.usage.prompt_tokens == len(model.tokenizer.encode_chat(meant))


def test_json_mode_ends_at_the_closing_brace(tmp_path):
    with scripted_model(tmp_path, '{"a": [1]} and more') as model, serving(model) as site:
        (choice,) = site.chat(ASK, response_format={"type": "json_object"}).choices
    assert (choice.message.content, choice.finish_reason) == ('{"a": [1]}', "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "text"}}}},
        {"json_schema": {"$ref": "#/$defs/absent"}},
        {"regex": "("},
        {"grammar": "start: absent"},
        {"tools": [{"type": "custom", "custom": {"name": "a"}}]},
        {"tool_choice": "required"},
    ],
)
def test_a_constraint_that_does_not_compile_is_refused_before_any_token(tiny, fields):
    steps = watch_steps(tiny)
    with serving(tiny) as site, pytest.raises(openai.BadRequestError):
        site.chat(ASK, stream=True, extra_body=fields)
    assert not steps


def test_a_real_model_calls_a_tool_and_uses_its_result(smollm2):
    fields = {"tools": TOOLS[:1], "temperature": 0, "max_tokens": 60}
    with serving(smollm2) as site:
        (choice,) = site.chat(
            ASK, tool_choice="required", parallel_tool_calls=False, **fields
        ).choices
        assert (calls_of(choice.message), choice.finish_reason) == (CALLS[:1], "tool_calls")
        call = choice.message.tool_calls[0].id
        result = {"role": "tool", "tool_call_id": call, "content": "It is 17 degrees and sunny."}
        (final,) = site.chat([*ASK, choice.message, result], tool_choice="none", **fields).choices
    assert "17" in final.message.content
