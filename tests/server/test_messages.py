"""Histories as clients send them, and the settings for thoughts and for going on."""

import json

import openai
import pytest
from support.scripted import scripted_model
from support.server import CHAT, OLD_ROUTE_IS_FINE, serving
from support.tiny import user

pytestmark = OLD_ROUTE_IS_FINE

HI = user("Hi")
BEGUN = [*HI, {"role": "assistant", "content": "one, "}]
CALL = {"id": "c", "type": "function", "function": {"name": "now"}}


@pytest.fixture(scope="module")
def prompts():
    return []


@pytest.fixture(scope="module")
def model(tmp_path_factory, prompts):
    def answer(prompt):
        prompts.append(prompt)
        return "Let me see.</think>\n\nYes" if prompt.endswith("<think>\n") else "Yes"

    with scripted_model(tmp_path_factory.mktemp("model"), answer, "hermes") as model:
        yield model


@pytest.fixture(scope="module")
def site(model):
    with serving(model) as site:
        yield site


def post(site, **fields):
    """As ASCII, which is the only way to send half an emoji."""
    headers = {"content-type": "application/json"}
    return site.http.post(CHAT, content=json.dumps(fields), headers=headers)


@pytest.mark.parametrize(
    ("message", "seen"),
    [
        ({"role": "assistant", "tool_calls": [CALL]}, '"now", "arguments": {}}'),
        (
            {"role": "assistant", "function_call": {"name": "f", "arguments": None}},
            '"f", "arguments": {}}',
        ),
        ({"role": "tool", "tool_call_id": "c", "content": None}, "<tool_response>\n\n</tool_"),
        ({"role": "function", "name": "f", "content": "Noon"}, "<tool_response>\nNoon\n</tool_"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, "\nNo<|im_end"),
        ({"role": "assistant", "content": None, "refusal": "No"}, "\nNo<|im_end"),
        ({"role": "user", "content": None}, "user\n<|im_end"),
        ({"role": "user", "content": "Nice \ud83d"}, "\nNice \ufffd<|im_end"),
    ],
    ids=ascii,
)  # fmt: skip
def test_everyday_histories_are_answered(site, prompts, message, seen):
    response = post(site, messages=[*HI, message, *HI])
    assert response.json()["choices"][0]["message"]["content"] == "Yes"
    assert seen in prompts[-1]


def test_half_an_emoji_in_a_tool(site, prompts):
    tool = {"type": "function", "function": {"name": "now", "description": "Time \ud83d"}}
    assert post(site, messages=HI, tools=[tool]).status_code == 200
    assert "Time \ufffd" in prompts[-1]


@pytest.mark.parametrize(
    ("fields", "thought"),
    [
        ({"reasoning_effort": "none"}, ""),
        ({"reasoning_effort": "low"}, "Let me see."),
        ({"reasoning_effort": "high", "max_reasoning_tokens": 3}, "Let"),
    ],
)
def test_effort_and_its_limit(site, fields, thought):
    answer = site.chat(HI, max_tokens=30, seed=0, extra_body=fields)
    assert answer.choices[0].message.to_dict().get("reasoning_content", "") == thought
    assert answer.usage.completion_tokens_details.reasoning_tokens == len(thought)
    assert answer.timings["reasoning_tokens"] == len(thought)


@pytest.mark.parametrize("also", [{}, {"add_generation_prompt": False}])
def test_going_on_with_the_last_message(site, prompts, also):
    fields = {"continue_final_message": True, **also}
    answer = site.chat(BEGUN, extra_body=fields)
    assert answer.choices[0].message.content == "Yes"
    assert prompts[-1].endswith("<|im_start|>assistant\none, ")
    counted = site.http.post("/tokenize", json={"messages": BEGUN, **fields}).json()["count"]
    assert counted == answer.usage.prompt_tokens


def test_tokenize_leaves_out_tools_that_cannot_be_called(site):
    fields = {"tools": [{"type": "function", "function": {"name": "now"}}], "tool_choice": "none"}
    counted = site.http.post("/tokenize", json={"messages": HI, **fields}).json()["count"]
    assert counted == site.chat(HI, **fields).usage.prompt_tokens


def test_as_defaults_the_settings_apply_where_they_can(model, prompts):
    with serving(model, continue_final_message=True, reasoning_effort="low") as site:
        site.chat(HI), site.chat(BEGUN), site.complete("Well")
    assert [prompt.rpartition("assistant\n")[2] for prompt in prompts[-3:]] == [
        "<think>\n",
        "one, ",
        "Well",
    ]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"continue_final_message": True}, "continue_final_message"),
        ({"reasoning_effort": "much"}, "reasoning_effort"),
        ({"max_reasoning_tokens": -1}, "max_reasoning_tokens"),
        ({"add_generation_prompt": False}, None),
    ],
)
def test_mistakes_name_their_field(site, fields, param):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))) as raised:
        site.chat(HI, extra_body=fields)
    assert raised.value.param == param


@pytest.mark.parametrize("stream", [False, True])
def test_a_variable_that_the_template_never_reads_is_noted(site, stream):
    def note(variables):
        response = post(site, messages=HI, stream=stream, chat_template_kwargs=variables)
        assert response.status_code == 200
        return response.headers.get("forerun-note")

    assert note({"enable_thinking": False}) is None
    assert note({"thinking\r\nü": False}).endswith(r"never reads 'thinking\r\n\xfc'")
