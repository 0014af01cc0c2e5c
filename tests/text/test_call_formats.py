"""Each family's calls, from scripted models through the real engine and under the real grammar."""

import json
import random

import jsonschema
import pytest
from support.spellings import json_text, written
from support.tiny import user

FORMATS = [
    "hermes",
    "xml",
    "gemma4",
    "harmony",
    "mistral list",
    "mistral args",
    "python",
    "llama3",
    "granite3",
]
HI = user("Hi")
PIECES = [
    *"ab Z09_-\"'\\/\n\t\r{}[](),:=<>&\x01\x7füЖ東\u2028😀",
    *("  ", "\n\n", "\\u00fc", "null", "True", "12", "</parameter>", "</tool_call>", "<think>"),
    *("[TOOL_CALLS]", "<|end|>", "<|start|>assistant", "<tool_call|>", "<|tool_call_end|>"),
]
KEYS = ["table", "skip", "take", "path", "größe", "user_id", "x"]


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


NOTE = tool("note", ["text"], text={"type": "string"}, pinned={"type": "boolean"})
SET = tool("set", ["level"], level={"enum": [1, 2]}, on={"type": "boolean"})
TOOLS = [NOTE, SET, tool("set.all")]


def calls_in(result):
    functions = [call["function"] for call in result.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def as_answer(call_format, text):
    return "<|channel|>final<|message|>" * (call_format == "harmony") + text


def drawn(chance, depth=0):
    """A value, and a schema that it fits."""
    kinds = ["string", "string", "enum", "bounded", "integer", "number", "boolean", "null"]
    kind = chance.choice(kinds + ["array", "object"] * (depth < 2))
    if kind == "object":
        return drawn_object(chance, depth + 1)
    if kind == "array":
        items = [drawn(chance, depth + 1) for _ in range(chance.randrange(3))]
        schema = {"items": {"anyOf": [schema for _, schema in items]}} if items else {}
        return [value for value, _ in items], {"type": kind} | schema
    text = "".join(chance.choices(PIECES, k=chance.randrange(6)))
    if kind == "enum":
        return text, {"type": "string", "enum": ["Zug", text]}
    if kind == "bounded":
        return text, {"type": "string", "minLength": len(text), "maxLength": len(text)}
    values = {
        "string": text,
        "integer": chance.choice([0, -7, 2**63]),
        "number": chance.choice([0.5, -1e-05, 1e20, 3]),
        "boolean": chance.random() < 0.5,
        "null": None,
    }
    return values[kind], {"type": kind}


def drawn_object(chance, depth=0):
    properties = {key: drawn(chance, depth) for key in chance.sample(KEYS, chance.randrange(5))}
    given = [key for key in properties if chance.random() < 0.8]
    schema = {
        "type": "object",
        "properties": {key: schema for key, (_, schema) in properties.items()},
        "required": [key for key in given if chance.random() < 0.5],
    }
    return {key: properties[key][0] for key in given}, schema


@pytest.mark.parametrize("call_format", FORMATS)
@pytest.mark.parametrize("seed", range(20))
def test_whatever_a_model_writes_comes_back_equal(saying, call_format, seed):
    chance, tools, calls = random.Random(f"{call_format}{seed}"), [], []
    for name in ["get", "get_all"][: 1 if call_format == "harmony" else chance.choice([1, 2])]:
        arguments, schema = drawn_object(chance)
        function = {"name": name, "parameters": schema, "strict": chance.random() < 0.5}
        tools.append({"type": "function", "function": function})
        calls.append((name, arguments))
    script = written(call_format, calls, chance)
    settings = {"tool_choice": chance.choice(["auto", "required"]), "max_tokens": 4 * len(script)}
    result = saying(call_format, script).generate(HI, tools=[*tools, SET], **settings)
    assert (result.text, result.finish_reason) == ("", "tool_calls"), script
    assert json.dumps(calls_in(result), sort_keys=True) == json.dumps(calls, sort_keys=True), script


def test_granite_3_1_spells_its_tag_another_way(saying):
    script = '<tool_call>[{"name": "note", "arguments": {"text": "a"}}]'
    result = saying("granite3", script).generate(HI, tools=TOOLS, max_tokens=200)
    assert (result.text, calls_in(result)) == ("", [("note", {"text": "a"})])


@pytest.mark.parametrize("seed", range(20))
def test_any_escapes_in_an_answer_come_back_equal(saying, seed):
    chance = random.Random(seed)
    text = "Zürich 😀" + "".join(chance.choices(PIECES, k=5))
    script = f'{{"town": {json_text(text, chance)}}}'
    town = chance.choice([{}, {"type": "string"}, {"type": "string", "maxLength": len(text)}])
    for schema in ({"type": "object"}, {"type": "object", "properties": {"town": town}}):
        answer = saying(None, script).generate(HI, json_schema=schema, max_tokens=400).text
        assert json.loads(answer) == {"town": text}


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_string_streams_while_it_is_written(saying, call_format):
    text = "  def f():\n\n    pass  \n"
    model = saying(call_format, written(call_format, [("note", {"text": text})], random.Random(0)))
    deltas = [delta for chunk in model.stream(HI, tools=TOOLS) for delta in chunk.tool_calls]
    pieces = [delta["function"]["arguments"] for delta in deltas]
    assert json.loads("".join(pieces)) == {"text": text}
    assert len(pieces) > 0.7 * len(text)


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_list_streams_while_it_is_written(saying, call_format):
    rows = list(range(20))
    model = saying(call_format, written(call_format, [("f", {"rows": rows})], random.Random(0)))
    chunks = model.stream(HI, tools=[tool("f", rows={"type": "array"})])
    pieces = [delta["function"]["arguments"] for chunk in chunks for delta in chunk.tool_calls]
    assert json.loads("".join(pieces)) == {"rows": rows}
    assert len(pieces) > len(rows)


@pytest.mark.parametrize("call_format", FORMATS)
def test_a_model_that_has_to_call_makes_calls_that_fit(saying, call_format):
    """The script is never allowed, so random weights choose among all that the grammar allows."""
    settings = {"tool_choice": "required", "temperature": 50, "max_tokens": 3000, "seed": 0}
    settings["reasoning_effort"] = "none"  # a random thought never ends
    tools = {tool["function"]["name"]: tool for tool in TOOLS[1:]}
    results = saying(call_format, "").generate_batch([HI], n=12, tools=TOOLS[1:], **settings)
    assert {(result.text, result.finish_reason) for result in results} == {("", "tool_calls")}
    calls = [call for result in results for call in calls_in(result)]
    assert {name for name, _ in calls} == set(tools)
    for name, arguments in calls:
        schema = tools[name]["function"]["parameters"] | {"additionalProperties": False}
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("call_format", FORMATS)
def test_no_part_of_a_required_call_is_ever_text(saying, call_format):
    script = written(call_format, [("set", {"level": 1})], random.Random(1))
    model = saying(call_format, script)
    whole = model.generate(HI, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    for limit in range(1, len(whole.tokens)):
        result = model.generate(HI, tools=TOOLS, tool_choice="required", max_tokens=limit)
        assert (result.text, result.finish_reason) == ("", "length")


@pytest.mark.parametrize("call_format", FORMATS)
def test_text_is_text_and_a_call_may_follow_it(saying, call_format):
    text = 'Use set(level=1), [set] or {"name": "set"} <b>\n'
    result = saying(call_format, as_answer(call_format, text)).generate(HI, tools=TOOLS)
    assert (result.text, result.tool_calls, result.finish_reason) == (text, [], "stop")

    calls = [("set", {"level": 2})]
    call = written(call_format, calls, random.Random(0))
    if call_format == "harmony":
        script = f"<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{call}"
    elif call_format == "llama3":
        script = "One moment. <|python_tag|>" + call.removeprefix("<|python_tag|>")
    else:
        script = f"One moment.\n\n{call}"
    result = saying(call_format, script).generate(HI, tools=TOOLS)
    assert (result.text, calls_in(result)) == ("One moment.", calls)


@pytest.mark.parametrize("call_format", FORMATS)
def test_calls_beside_a_constraint(saying, call_format):
    calls = [("set", {"level": 2})]
    call = written(call_format, calls, random.Random(0))
    settings = {"tools": TOOLS, "json_schema": {"type": "object"}}
    assert calls_in(saying(call_format, call).generate(HI, **settings)) == calls
    answer = json.dumps({"name": "[TOOL_CALLS]set[ARGS]{} <|tool_call>call:set{} <|end|>"})
    result = saying(call_format, as_answer(call_format, answer)).generate(HI, **settings)
    assert (result.text, result.tool_calls) == (answer, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "\n a</parameter>\n</b> \n", "\n a</parameter>\n</b> \n"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "nullable", "nullable"),
        ({"type": ["string", "array"]}, "[draft]", "[draft]"),
        ({"$ref": "#/$defs/count"}, "12", 12),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"type": "boolean"}, "False", False),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "1, 2", "1, 2"),
        ({}, "a]", "a]"),
    ],
)
def test_raw_values_are_typed_by_the_schema(saying, schema, text, value):
    offered = tool("f", v=schema)
    offered["function"]["parameters"]["$defs"] = {"count": {"type": "integer"}}
    script = f"<tool_call>\n<function=f>\n<parameter=v>\n{text}\n</parameter>\n</function>\n"
    result = saying("xml", script + "</tool_call>").generate(HI, tools=[offered], max_tokens=300)
    assert json.dumps(calls_in(result)) == json.dumps([("f", {"v": value})])


@pytest.mark.parametrize(
    ("call_format", "script", "reasoning"),
    [
        ("xml", "<function=set>\n<parameter=level>\n1\n</function>\n</tool_call>", ""),
        (
            "xml",
            "<think>Go.\n<tool_call>\n<function=set><parameter=level>1</parameter></function>"
            "</tool_call>",
            "Go.",
        ),
        ("mistral list", '[TOOL_CALLS][{"arguments": {"level": 1}, "name": "set"}]', ""),
        (
            "mistral list",
            '[TOOL_CALLS][{"name": "set", "arguments": {"level": 1}, "id": "a1B2c3D4e"}]',
            "",
        ),
        ("hermes", '<tool_call>{\n  "name":"set",\n  "arguments":{"level":1}\n}</tool_call>', ""),
    ],
)
def test_other_ways_in_which_models_write_calls(saying, call_format, script, reasoning):
    result = saying(call_format, script).generate(HI, tools=TOOLS, max_tokens=200)
    assert (result.reasoning, result.text) == (reasoning, "")
    assert calls_in(result) == [("set", {"level": 1})]
