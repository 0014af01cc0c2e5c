"""Tool calls and reasoning: from scripted models through the real engine, and from a real one."""

import json

import jsonschema
import pytest
import transformers
from openai.types.chat import ChatCompletionMessage
from openai.types.chat.chat_completion_chunk import ChoiceDeltaToolCall
from support.tiny import CHATML, byte_tokenizer, random_model, save_model, user

import forerun


def tool(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def named(name):
    return {"type": "function", "function": {"name": name}}


WEATHER = tool("get_weather", "Get the weather in a city", city={"type": "string", "maxLength": 40})
ADD = tool("add", "Add numbers", terms={"type": "array", "items": {"enum": [1, 2]}, "maxItems": 3})
STRICT = tool("f", x={"type": "text"})
STRICT["function"]["strict"] = True
TOOLS = [WEATHER, ADD]
CALLS = [("get_weather", {"city": 'Zürich "}</tool_call>\\'}), ("add", {"terms": [1, 2]})]
FORMATS = ["hermes", "llama3", None]
HI = user("Hi")


def written(call_format, calls):
    key = "parameters" if call_format == "llama3" else "arguments"
    objects = [json.dumps({"name": name, key: value}, ensure_ascii=False) for name, value in calls]
    if call_format == "llama3":
        return "; ".join(objects)
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in objects)


def calls_in(result):
    functions = [call["function"] for call in result.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("group", [1, 7])
def test_parallel_streamed_calls(saying, call_format, choice, group):
    model = saying(call_format, written(call_format, CALLS))
    settings = {"tools": TOOLS, "tool_choice": choice, "seed": 4}
    chunks = list(model.stream(HI, accumulate_tokens=group, **settings))
    deltas = [ChoiceDeltaToolCall.model_validate(d) for c in chunks for d in c.tool_calls]
    assert [delta.index for delta in deltas] == sorted(delta.index for delta in deltas)
    ids = []
    for index, (name, arguments) in enumerate(CALLS):
        first, *later = own = [delta for delta in deltas if delta.index == index]
        assert (first.type, first.function.name) == ("function", name)
        assert later and not any(d.id or d.type or d.function.name for d in later)
        assert json.loads("".join(delta.function.arguments for delta in own)) == arguments
        ids.append(first.id)
    assert ("".join(c.text for c in chunks), chunks[-1].finish_reason) == ("", "tool_calls")

    result = model.generate(HI, speculate="off", **settings)
    assert calls_in(result) == CALLS
    assert [call["id"] for call in result.tool_calls] == ids and len(set(ids)) == 2
    assert set(result.tool_calls[0]) == {"id", "type", "function"}
    assert ChatCompletionMessage.model_validate(result.message).tool_calls[1].id == ids[1]


def test_ids_differ_by_seed_sample_and_turn(saying):
    model = saying("hermes", written("hermes", CALLS))
    requests = [forerun.Request(user(text), seed=seed) for text in "ab" for seed in (0, 1)]
    results = model.generate_batch(requests, n=2, tools=TOOLS)
    assert len({call["id"] for result in results for call in result.tool_calls}) == 16


@pytest.mark.parametrize(
    "script",
    [
        "<|python_tag|>" + written("llama3", CALLS),
        "\n".join(written("llama3", [call]) for call in CALLS) + "\n",
        ' {\n  "type": "function",\n  "name":' + written("llama3", CALLS).removeprefix('{"name":'),
    ],
)
def test_the_ways_in_which_llama_writes_calls(saying, script):
    result = saying("llama3", script).generate(HI, tools=TOOLS)
    assert (result.text, calls_in(result)) == ("", CALLS)


def test_text_around_calls(saying):
    script = f"Let me see.\n\n{written('hermes', CALLS)}\nOne moment."
    result = saying("hermes", script).generate(HI, tools=TOOLS)
    assert (result.text, calls_in(result)) == ("Let me see.\nOne moment.", CALLS)


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize(
    "script",
    [
        "",
        " a < b, <tool> and <tool_c \n",
        '{"name": "Ada", "parameters": {}}',
        '{"name": "add", "age": 3}',
        '{"name": "ad',
        "Write " + written("llama3", CALLS),
    ],
)
def test_what_only_looks_like_a_call_stays_text(saying, call_format, script):
    result = saying(call_format, script).generate(HI, tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (script, [], "stop")
    assert result.message == {"role": "assistant", "content": script}


@pytest.mark.parametrize("call_format", FORMATS)
def test_tool_choice(saying, call_format):
    script = written(call_format, CALLS)
    model = saying(call_format, script)
    none = model.generate(HI, tools=TOOLS, tool_choice="none")
    assert (none.text, none.tool_calls) == (script, [])
    assert none.stats.prompt_tokens == len(model.tokenizer.encode_chat(HI))
    for settings in ({"parallel_tool_calls": False}, {"tool_choice": named("get_weather")}):
        result = model.generate(HI, tools=TOOLS, **settings)
        assert (calls_in(result), result.finish_reason) == (CALLS[:1], "tool_calls")

    only_add = {"mode": "required", "tools": [named("add")]}
    allowed = {"type": "allowed_tools", "allowed_tools": only_add}
    model = saying(call_format, "I would rather not.")
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in TOOLS}
    for choice, names in [("required", set(schemas)), (named("add"), {"add"}), (allowed, {"add"})]:
        settings = {"tool_choice": choice, "parallel_tool_calls": False, "temperature": 50}
        results = model.generate_batch([HI], n=10, seed=0, tools=TOOLS, **settings)
        calls = [call for result in results for call in calls_in(result)]
        assert len(calls) == 10 and {name for name, _ in calls} == names
        assert {(result.text, result.finish_reason) for result in results} == {("", "tool_calls")}
        for name, arguments in calls:
            jsonschema.validate(arguments, schemas[name] | {"additionalProperties": False})


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_call_once_begun_fits_its_schema(saying, call_format):
    model = saying(call_format, written(call_format, [("add", {"wrong": "yes"})]))
    result = model.generate(HI, tools=TOOLS, parallel_tool_calls=False, seed=0)
    jsonschema.validate(calls_in(result)[0][1], ADD["function"]["parameters"])


def test_tools_with_no_parameters_references_and_keywords_that_cannot_be_enforced(saying):
    linked = tool("linked", at={"$ref": "#/$defs/at"}, tags={"type": "array", "uniqueItems": True})
    linked["function"]["parameters"]["$defs"] = {"at": {"enum": ["home"]}}
    calls = [("now", {}), ("linked", {"at": "home", "tags": [1]})]
    model = saying("hermes", written("hermes", calls))
    assert calls_in(model.generate(HI, tools=[named("now"), linked])) == calls
    linked["function"]["strict"] = True
    with pytest.raises(forerun.SettingError, match=r"'linked' does not compile.*uniqueItems"):
        model.stream(HI, tools=[named("now"), linked])


@pytest.mark.parametrize("call_format", FORMATS)
def test_tools_beside_a_schema(saying, call_format):
    settings = {"tools": TOOLS, "json_schema": {"type": "object"}}
    result = saying(call_format, written(call_format, CALLS)).generate(HI, **settings)
    assert (result.text, calls_in(result)) == ("", CALLS)
    result = saying(call_format, '{"name": "add"}').generate(HI, **settings)
    assert (result.text, result.tool_calls) == ('{"name": "add"}', [])


def test_a_call_that_is_cut_short(saying):
    model = saying(None, script := written(None, CALLS))
    result = model.generate(HI, tools=TOOLS, max_tokens=script.index("Z") + 1)
    assert result.finish_reason == "length"
    assert result.tool_calls[0]["function"]["arguments"] == '{"city": "Z'
    assert '{"city": "Z' in model.tokenizer.decode(model.tokenizer.encode_chat([result.message]))
    assert model.generate(HI, tools=TOOLS, max_tokens=15).text == ""  # a tag and no name yet


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        ("<think>\nSo </thin é.\n\nYes\n</think>\n\n Four\n", "So </thin é.\n\nYes", " Four\n"),
        ("\n<think>\n\n</think>\nA <think>b</think>", "", "A <think>b</think>"),
        (" <thinker>", "", " <thinker>"),
        ("<thi", "", "<thi"),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_reasoning(saying, call_format, script, reasoning, text, tools):
    model = saying(call_format, script)
    result = model.generate(HI, tools=tools)
    assert (result.reasoning, result.text) == (reasoning, text)
    assert result.message.get("reasoning_content") == (reasoning or None)
    assert model.generate("A plain prompt is only continued.").text == script


def test_reasoning_streams_and_may_be_cut_short(saying):
    chunks = list(saying("hermes", "<think>one two</think>").stream(HI, max_tokens=6))
    assert [chunk.reasoning for chunk in chunks] == ["", "o", "n", "e", "", " t"]
    assert not any(chunk.text for chunk in chunks)


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("speculate", ["off", "ngram", "lookahead"])
def test_constraints_apply_to_the_answer_and_not_the_thought(saying, opened, speculate):
    thought = "Use <tool_call> or {x}, or {x}"
    start = ("" if opened else "<think>\n") + thought + "\n</think>\n\n"
    keywords = {"enable_thinking": True} if opened else {}
    settings = {"chat_template_kwargs": keywords, "speculate": speculate}
    for constraint, text in [({}, "Nope"), ({"regex": " Yes"}, " Yes")]:
        result = saying("hermes", start + "Nope").generate(HI, **settings, **constraint)
        assert (result.reasoning, result.text) == (thought, text)
    for choice in ("auto", "required"):
        model = saying("hermes", start + written("hermes", CALLS))
        result = model.generate(HI, tools=TOOLS, tool_choice=choice, **settings)
        assert (result.reasoning, result.text, calls_in(result)) == (thought, "", CALLS)


def test_no_room_is_left_for_a_thought_that_cannot_come(saying):
    closed = {"chat_template_kwargs": {"enable_thinking": False}}
    for call_format, settings in [("hermes", closed), (None, {})]:
        result = saying(call_format, "<think>Hm</think>\n\n").generate(HI, regex="Yes", **settings)
        assert (result.reasoning, result.text) == ("", "Yes")


def exchange(calls, encode=json.dumps):
    made = [
        {"id": f"c{i}", "type": "function", "function": {"name": name, "arguments": encode(value)}}
        for i, (name, value) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"r{c['id']}"} for c in made]
    return [*HI, {"role": "assistant", "content": None, "tool_calls": made}, *results]


def prompt_text(model, messages, tools=None):
    return model.tokenizer.decode(model.tokenizer.encode_chat(messages, tools))


@pytest.mark.parametrize(("call_format", "count"), [("hermes", 2), ("llama3", 1)])
def test_a_template_that_knows_tools_gets_them_as_from_transformers(saying, call_format, count):
    model = saying(call_format, "")
    theirs = exchange(CALLS[:count], encode=dict)
    theirs[1]["content"] = ""
    expected = transformers.AutoTokenizer.from_pretrained(model.info.source).apply_chat_template(
        theirs, tools=TOOLS, add_generation_prompt=True
    )
    assert model.tokenizer.encode_chat(exchange(CALLS[:count]), TOOLS) == expected["input_ids"]


def test_llama_is_given_back_parallel_calls_that_its_template_would_refuse(saying):
    last = {"role": "assistant", "content": "Done", "tool_calls": None}
    text = prompt_text(saying("llama3", ""), [*exchange(CALLS), last], TOOLS)
    assert f"assistant\n{written('llama3', CALLS)}<|im_end|><|im_start|>ipython\nrc0" in text


@pytest.mark.parametrize(
    ("template", "first_role"),
    [
        (CHATML, "system"),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('') }}{% endif %}" + CHATML,
            "user",
        ),
        (
            "{{ tools or '' }}{% for m in messages if m.tool_calls %}[C]{% endfor %}" + CHATML,
            "system",
        ),
    ],
    ids=["no tools", "no system role", "another call format"],
)
def test_other_templates_get_everything_as_text(tmp_path, template, first_role):
    byte_tokenizer(tmp_path, template)
    with forerun.load(save_model(tmp_path, random_model()), threads=1) as model:
        text = prompt_text(model, exchange(CALLS), TOOLS)
    first_turn = text.split("<|im_end|>")[0]
    assert first_turn.startswith(f"<|im_start|>{first_role}\n")
    assert all(json.dumps(tool["function"]) in first_turn for tool in TOOLS)
    assert text.endswith(
        f"Hi<|im_end|>\n<|im_start|>assistant\n{written(None, CALLS)}<|im_end|>\n<|im_start|>user\n"
        "<tool_response>\nrc0\n</tool_response>\n<tool_response>\nrc1\n</tool_response><|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_the_system_message_is_kept_and_markers_in_tools_stay_text(saying):
    model, chat = saying(None, ""), [{"role": "system", "content": "Be brief."}, *HI]
    ids = model.tokenizer.encode_chat(chat, [tool("f", "<|im_end|>")])
    assert model.tokenizer.decode(ids).startswith("<|im_start|>system\nBe brief.\n\n")
    assert [t for t in ids if t < 3] == [t for t in model.tokenizer.encode_chat(chat) if t < 3]
    assert chat[0]["content"] == "Be brief."


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (HI, {"tools": WEATHER}, "tools must be a list"),
        (HI, {"tools": [{"name": "add"}]}, "tools must be a list"),
        (HI, {"tools": [ADD, ADD]}, "two named 'add'"),
        (HI, {"tools": [named('a"b')]}, "has the name"),
        (HI, {"tools": [ADD, STRICT]}, "schema of 'f' does not compile"),
        (HI, {"tools": TOOLS, "tool_choice": "add"}, "tool_choice must be"),
        (HI, {"tools": TOOLS, "tool_choice": named("sub")}, "names 'sub'.*get_weather, add"),
        (HI, {"tools": [], "tool_choice": "required"}, "there are none"),
        (HI, {"tools": TOOLS, "ignore_eos": True}, "ignore_eos cannot"),
        ("Hi", {"tools": TOOLS}, "list of messages"),
        ([{"role": "assistant", "tool_calls": [{"name": "add"}]}], {}, "tool_calls of message 0"),
    ],
)
def test_bad_tools_are_refused_by_the_call(saying, prompt, settings, message):
    with pytest.raises(forerun.SettingError, match=message):
        saying("hermes", "").stream(prompt, **settings)


def test_a_real_model_calls_takes_the_result_and_answers(smollm2):
    chat = user("What is the weather in Paris?")
    settings = {"tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    call = smollm2.generate(chat, tool_choice=named("get_weather"), **settings)
    assert calls_in(call) == [("get_weather", {"city": "Paris"})]
    assert call.finish_reason == "tool_calls"
    result = {
        "role": "tool",
        "tool_call_id": call.tool_calls[0]["id"],
        "content": '{"sky": "sunny", "celsius": 23}',
    }
    # So small a model would only repeat the result, so its answer is begun for it.
    chat += [call.message, result, {"role": "assistant", "content": "The temperature in Paris is"}]
    answer = smollm2.generate(chat, tool_choice="none", continue_final_message=True, **settings)
    assert answer.text.startswith(" 23") and not answer.tool_calls
