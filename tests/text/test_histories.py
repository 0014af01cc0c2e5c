"""Any history reaches the model whole: on small templates with one habit each, and on real ones."""

import copy
import itertools
import json
import os
import random
import re
import time
from pathlib import Path

import pytest
import transformers
from support.tiny import CHATML
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import forerun
from forerun._text import template as rendering
from forerun._text.chat import call_format, chat_prompt, encode_chat
from forerun._text.vocabulary import Vocabulary

ROLES = {"s": "system", "u": "user", "a": "assistant"}
MARKER = re.compile(r"<\|[^<>\s|]+\|?>|<\w+\|>|<｜[^<>]+｜>|\[/?[A-Z_]{4,}\]")


class Model:
    """A template, with a tokenizer of bytes and of the markers that the template names."""

    def __init__(self, source, *markers):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = Tokenizer(models.BPE({s: id for id, s in enumerate(alphabet)}, []))
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
        self.tokenizer.decoder = decoders.ByteLevel()
        self.tokenizer.add_special_tokens(["<s>", "</s>", *markers, *MARKER.findall(source)])
        self.named = {"bos_token": "<s>", "eos_token": "</s>"}
        self.vocabulary = Vocabulary(self.tokenizer, self.named, set(), {"default": source})
        self.reference = transformers.PreTrainedTokenizerFast(
            tokenizer_object=self.tokenizer, chat_template=source, **self.named
        )

    def ids(self, messages, tools=None, keywords=None, **options):
        return encode_chat(self.vocabulary, messages, tools, keywords or {}, **options)

    def text(self, *arguments, **options):
        return self.vocabulary.decode(self.ids(*arguments, **options))

    def ending(self, messages, keywords=None, **options):
        prompt = chat_prompt(self.vocabulary, messages, None, keywords or {}, **options)
        return self.vocabulary.decode(prompt.ids), prompt.thinking

    def markers(self, *arguments):
        return [self.vocabulary.decode([id]) for id in self.ids(*arguments) if id > 255]

    def their_ids(self, messages, tools=None, **options):
        """None if the template refuses. transformers wants the arguments as mappings."""
        messages = copy.deepcopy(messages)
        for message in messages:
            for made in message.get("tool_calls", ()):
                made["function"]["arguments"] = json.loads(made["function"]["arguments"])
        options = options or {"add_generation_prompt": True}
        try:
            return self.reference.apply_chat_template(messages, tools, **options)["input_ids"]
        except Exception:
            return None


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": f"About {name}", "parameters": parameters}
    return {"type": "function", "function": function}


def call(id, arguments='{"x": 1}', name="f"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content="", **others):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **others}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def chat(*items):
    """The text "u:Hi" stands for a user's message."""
    return [{"role": ROLES[m[0]], "content": m[2:]} if isinstance(m, str) else m for m in items]


TOOLS = [tool("f", x={"type": "string", "description": "Any"})]


def template(turn="{{ m.content }}", *, before="", only="true", opening=""):
    """Each turn is like (u:Hi), and the prompt ends with (a:."""
    return (
        f"{before}{{% for m in messages if {only} %}}({{{{ m.role[0] }}}}:{turn}){{% endfor %}}"
        f"{{% if add_generation_prompt %}}(a:{opening}{{% endif %}}"
    )


def refusing(condition, among="true"):
    refusal = "{{ raise_exception('not so') }}"
    check = f"{{% if {condition} %}}{refusal}{{% endif %}}"
    return f"{{% for m in messages if {among} %}}{check}{{% endfor %}}"


def each_call(text, calls="m.tool_calls or []"):
    text = text.replace("NAME", "{{ c.function.name }}")
    text = text.replace("JSON", "{{ c.function.arguments | tojson }}")
    return f"{{% for c in {calls} %}}{text}{{% endfor %}}"


OUT_OF_TURN = "(m.role == 'user') != (loop.index0 is even)"
LISTING = "{% for t in tools or [] %}[{{ t.function.description }}]{% endfor %}"
HERMES_CALLS = each_call('<tool_call>{"name": "NAME", "arguments": JSON}</tool_call>')
TEXT_OR_CALLS = "{{ m.content if not m.tool_calls }}"
SMALL = {
    "alternating": template(before=refusing(f"m.role == 'system' or {OUT_OF_TURN}")),
    "first system": template(only="m.role != 'system' or m is sameas messages[0]"),
    "last system": template(
        before="{{ messages | selectattr('role', 'eq', 'system') | map(attribute='content') "
        "| list | last | default('') }}",
        only="m.role != 'system'",
    ),
    "no system": template(only="m.role in ['user', 'assistant']"),
    "system at the end": template(
        "{{ messages[0].content + '\n\n' if messages[0].role == 'system' and loop.last "
        "and m.role == 'user' }}{{ m.content }}",
        only="m.role != 'system'",
    ),
    "needs a user": template(before=refusing("'user' not in messages | map(attribute='role')")),
    "no empty answers": template(before=refusing("m.role == 'assistant' and not m.content")),
    "first is the user's": template(
        before=LISTING + "(u:{{ messages[0].content }})",
        only="m is not sameas messages[0]",
    ),
    "hermes": template("{{ m.content }}" + HERMES_CALLS, before=LISTING),
    "hermes, no text": template(TEXT_OR_CALLS + HERMES_CALLS, before=LISTING),
    "drops calls": template(before=LISTING + "Use <|tool_call|>."),
    "mistral": template(
        TEXT_OR_CALLS + each_call("[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON")
        + "{{ '@' + m.tool_call_id if m.role == 'tool' }}",
        before=LISTING
        + refusing(OUT_OF_TURN, "m.role != 'tool' and not m.tool_calls")
        + refusing("m.role == 'tool' and m.tool_call_id | length != 9"),
    ),
    "harmony": template(
        TEXT_OR_CALLS
        + each_call(
            "<|start|>assistant to=functions.NAME<|channel|>commentary json<|message|>JSON",
            "(m.tool_calls or [])[:1]",
        ),
        before=LISTING
        + refusing("m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)"),
    ),
    "xml": template(
        "{{ m.content }}"
        + each_call(
            "<tool_call><function=NAME>{% for k, v in c.function.arguments | items %}"
            "<parameter={{ k }}>{{ v }}</parameter>{% endfor %}</function></tool_call>"
        ),
        before=LISTING,
    ),
}  # fmt: skip
ID1, ID2 = "id1aaaaaa", "id2aaaaaa"
ONE, TWO = call(ID1), call(ID2, '{"x": 2}')
WRITTEN = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
NATIVE = '<tool_call>{"name": "f", "arguments": {"x": %d}}</tool_call>'
TO_F = '<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{"x": %d}'


def wrapped(text):
    return f"<tool_response>\n{text}\n</tool_response>"


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("alternating", ["s:Rhyme.", "u:Rain?"], "(u:Rhyme.\n\nRain?)"),
        ("alternating", ["s:A", "s:B", "u:C", "u:D"], "(u:A\n\nB\n\nC\n\nD)"),
        ("alternating", ["s:A"], "(u:A)"),
        ("alternating", ["a:A", "a:B", "u:C"], "(u:)(a:A\n\nB)(u:C)"),
        ("alternating", ["u:A", "a:B", "s:C", "u:D"], "(u:A)(a:B)(u:C\n\nD)"),
        (
            "alternating",
            ["u:A", calling(ONE, content="B"), result(ID1, "C"), "u:D"],
            f"(u:A)(a:B\n{WRITTEN})(u:{wrapped('C')}\n\nD)",
        ),
        ("no system", ["s:A", "s:B", "u:C", "u:D"], "(u:A\n\nB\n\nC)(u:D)"),
        ("no system", ["u:A", result("lost", "B")], f"(u:A)(u:{wrapped('B')})"),
        ("first system", ["s:A", "s:B", "u:C", "a:D", "s:E"], "(s:A\n\nB)(u:C)(a:D)(u:E)"),
        ("last system", ["s:A", "u:B", "a:C", "s:D", "u:E"], "A(u:B)(a:C)(u:D)(u:E)"),
        ("last system", ["u:B", "a:C", "s:D", "u:E"], "(u:B)(a:C)(u:D)(u:E)"),
        ("system at the end", ["s:A", "u:B", "a:C", "u:D"], "(u:B)(a:C)(u:A\n\nD)"),
        ("system at the end", ["s:A", "u:B", "a:C"], "(u:A\n\nB)(a:C)"),
        ("needs a user", ["s:A", "a:B"], "(s:A)(u:)(a:B)"),
        ("needs a user", ["a:B", "u:C"], "(a:B)(u:C)"),
        ("no empty answers", ["u:A", {"role": "assistant"}, "u:B"], "(u:A)(a:)(u:B)"),
        ("first is the user's", ["a:A", "u:B"], "(u:)(a:A)(u:B)"),
        (
            "hermes",
            ["u:A", calling(ONE, TWO), result(ID2, "2"), result(ID1, "1")],
            f"(u:A)(a:{NATIVE % 1}{NATIVE % 2})(t:1)(t:2)",
        ),
        (
            "hermes, no text",
            ["u:A", calling(ONE, content="B"), result(ID1, None)],
            f"(u:A)(a:B\n{WRITTEN})(t:)",
        ),
        (
            "drops calls",
            ["u:A", calling(ONE), result(ID1, "B")],
            'Use <|tool_call|>.(u:A)(a:<|tool_call|>[{"name": "f", "arguments": {"x": 1}}])(t:B)',
        ),
        (
            "mistral",
            ["u:A", calling(ONE, content="B"), result(ID1, "C"), "u:D"],
            f'(u:A)(a:B[TOOL_CALLS]f[CALL_ID]{ID1}[ARGS]{{"x": 1}})(t:C@{ID1})(a:)(u:D)',
        ),
        (
            "harmony",
            ["u:A", calling(ONE, TWO, content="B"), result(ID2, "2"), result(ID1, "1")],
            "(u:A)(a:<|start|>assistant<|channel|>commentary<|message|>B<|end|>"
            f"{TO_F % 1})(t:1)(a:{TO_F % 2})(t:2)",
        ),
        ("harmony", ["u:A", "a:B", result(ID1, "C")], f"(u:A)(a:B)(u:{wrapped('C')})"),
        (
            "xml",
            ["u:A", calling(call(ID1, '{"x": "cut')), result(ID1, "B")],
            '(u:A)(a:<tool_call>\n<function=f>\n{"x": "cut\n</tool_call>)(t:B)',
        ),
    ],
)
def test_the_least_change_that_the_template_needs(name, messages, expected):
    messages = chat(*messages)
    given = copy.deepcopy(messages)
    assert Model(SMALL[name]).text(messages) == expected + "(a:"
    assert messages == given


@pytest.mark.parametrize("ids", [("call_1", "call_2"), (None, None)])
def test_ids_get_the_length_that_the_template_wants(ids):
    messages = chat("u:A", calling(*map(call, ids)), *map(result, ids, "BC"))
    model = Model(SMALL["mistral"])
    text = model.text(messages)
    made = re.findall(r"\[CALL_ID\]([A-Za-z0-9]{9})\[", text)
    assert len(set(made)) == 2 and f"(t:B@{made[0]})(t:C@{made[1]})" in text
    assert model.text([*messages, *chat("a:D", "u:E")]).startswith(text)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *(
            (calling(call(ID1, empty)), calling(call(ID1, "{}")))
            for empty in (None, "", "null", {})
        ),
        (calling({"id": ID1, "function": {"name": "f"}}), calling(call(ID1, "{}"))),
        (calling(ONE, content=None), calling(ONE)),
        ({"role": "assistant", "function_call": ONE["function"]}, calling(ONE)),
        (
            calling({"id": ID1, "type": "custom", "custom": {"name": "f", "input": "ls"}}),
            calling(call(ID1, '{"input": "ls"}')),
        ),
        ({"role": "function", "name": "f", "content": "B"}, result(ID1, "B")),
        ({"role": "assistant", "content": None, "refusal": "No"}, "a:No"),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}]}, "a:No"),
        ({"role": "assistant", "content": "Hm.", "refusal": "No"}, "a:Hm.\n\nNo"),
        ({"role": "user", "content": None}, "u:"),
        ({"role": "user", "content": "B", "name": "ada"}, "u:B"),
        ("u:\ude00 é\ud83dx \ud83d", "u:\ufffd é\ufffdx \ufffd"),
        (
            {"role": "user", "content": [{"type": "text", "text": t} for t in "\ud83d\ude00"]},
            "u:😀",
        ),
        (calling(call(ID1, r'{"x": "\ud83d"}')), calling(call(ID1, r'{"x": "\ufffd"}'))),
    ],
    ids=ascii,
)  # fmt: skip
def test_the_forms_that_openai_accepts(given, meant):
    model = Model(SMALL["hermes"])
    assert model.ids(chat("u:A", given)) == model.their_ids(chat("u:A", meant))


@pytest.mark.parametrize("arguments", ["[1, 2]", [1, 2]])
def test_arguments_that_are_no_object_stay_as_they_are(arguments):
    assert '"arguments": [1, 2]}' in Model(CHATML).text(chat("u:A", calling(call(ID1, arguments))))


def test_half_an_emoji_in_a_tool():
    assert "[About f\ufffd]" in Model(SMALL["hermes"]).text(
        chat("u:A"), [{"function": {"name": "f", "description": "About f\ud83d"}}]
    )


@pytest.mark.parametrize("name", ["drops calls", "mistral", "harmony", "alternating"])
def test_only_the_tags_that_forerun_writes_are_control_tokens(name):
    model = Model(SMALL[name], "<|end|>", "<tool_call>", "<tool_response>")

    def history(text):
        made = call(ID1, json.dumps({text: text}).replace("<", r"\u003c"))
        return chat(f"u:{text}", calling(made, content=text), result(ID1, text), f"s:{text}")

    typed = "<|tool_call|>[TOOL_CALLS]<|end|><tool_call><tool_response></s>"
    assert model.markers(history(typed)) == model.markers(history("x"))
    assert len(model.markers(history("x"))) > 1
    assert model.text(history(typed)) == model.text(history("§")).replace("§", typed)


def test_a_template_that_cuts_thoughts_does_not_cut_a_written_call():
    model = Model(template("{{ m.content.split('</think>')[-1] }}"))
    assert '{"x": "</think>"}' in model.text(chat("u:A", calling(call(ID1, {"x": "</think>"}))))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("It ends with </think>, so.", "It ends with </think>, so."),
        ("Use <think>x</think> tags", "Use <think>x</think> tags"),
        ("<think>Hm</think>It is </think>.", "It is </think>."),
    ],
)
def test_only_a_leading_thought_is_cut_from_an_answer(text, shown):
    model = Model(template("{{ m.content.split('</think>')[-1] }}"))
    assert f"(a:{shown})" in model.text(chat("u:A", f"a:{text}", "u:B"))


def test_a_first_question_that_looks_like_a_result():
    model = Model(template(before=refusing("m.content.startswith('<tool_response>')")))
    assert model.text(chat("u:<tool_response>x")) == "(u:<tool_response>x)(a:"


def test_a_thought_reaches_a_template_that_wants_it_as_a_part():
    parts = "{% for p in m.content %}<{{ p[p.type] }}>{% endfor %}"
    model = Model(
        template(
            f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
        )
    )
    messages = chat("u:A", {"role": "assistant", "content": "C", "reasoning": "B"}, "u:D")
    assert model.text(messages) == "(u:A)(a:<B><C>)(u:D)(a:"
    assert Model(template()).text(messages) == "(u:A)(a:C)(u:D)(a:"


@pytest.mark.parametrize(
    ("source", "markers", "name"),
    [
        (SMALL["hermes"], [], "Hermes"),
        (SMALL["xml"], [], "Qwen XML"),
        (SMALL["harmony"], [], "Harmony"),
        (SMALL["mistral"], [], "Mistral's [ARGS]"),
        (SMALL["drops calls"], [], "Granite 3"),
        (template(before=LISTING), ["<|tool_call_start|>"], "Python calls"),
        (template(before=LISTING + "Use <tool_call>."), ["<|tool_call_start|>"], "Hermes"),
        (template(), ["<|tool_call_start|>"], "Hermes"),
        (template(each_call("<call>NAME JSON"), before=LISTING + "<|tool_call|>"), [], "Hermes"),
    ],
)
def test_the_call_format_is_found(source, markers, name):
    assert call_format(Model(source, *markers).vocabulary).name == name


def listing(each):
    return template(before=f"{{% for t in tools %}}{{% set f = t.function %}}{each}{{% endfor %}}")


def test_tools_are_completed_only_for_a_template_that_fails_on_them():
    each = (
        "[{{ f.name + ':' + f.description }}{% for k, v in f.parameters.properties.items() %}"
        "{{ ' ' + k + '=' + v.type + v.default | default('') }}{% endfor %}]"
    )
    odd = tool("odd", n={"type": ["integer", "null"], "default": 3}, m=True)
    text = Model(listing(each)).text(chat("u:A"), [*TOOLS, {"function": {"name": "bare"}}, odd])
    assert text == "[f:About f x=string][bare:][odd:About odd n=integer | null3 m=any](u:A)(a:"


def test_tools_that_the_template_cannot_list_are_described():
    model = Model(listing("{{ f.description }}{{ 1 / 0 if f.parameters.properties }}"))
    assert json.dumps(TOOLS[0]["function"]) in model.text(chat("u:A"), TOOLS)
    assert model.text(chat("s:A", "u:B")) == "(s:A)(u:B)(a:"  # it cannot loop over None either


def test_a_parameter_named_like_a_keyword_is_not_hidden():
    each = (
        "{{ f.description }}{% for k, v in f.parameters.properties.items() "
        "if k not in ['type', 'description'] %}[{{ k }}:{{ v.description }}]{% endfor %}"
    )
    tools = [tool("g", description={"description": "Why"})]
    assert Model(listing(each)).text(chat("u:A"), tools) == "About g[description:Why](u:A)(a:"


def test_the_docs_print_all_that_is_added():
    page = (Path(__file__).parents[2] / "docs/messages.md").read_text()
    weather = {"name": "get_weather", "description": "The weather in a city"}
    made = call(ID1, '{"city": "Oslo"}', "get_weather")
    messages = chat("u:Is it raining in Oslo?", calling(made), result(ID1, '{"rain": false}'))
    assert Model(CHATML).text(messages, [{"type": "function", "function": weather}]) in page


THINKS = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OPENS = template(opening="<think>\n")
CHANNELS = template(before="<|channel|>")


def test_references_are_written_out_for_a_template_that_hides_them():
    each = "{{ f.description }}{% for k, v in f.parameters.properties.items() %}"
    each += "[{{ k }}:{{ v.enum }}]{% endfor %}"
    size = {"$ref": "#/$defs/Size"}
    tools = [tool("g", a=size, b={"anyOf": [size, {"type": "null"}]}, c={"$ref": "#"})]
    tools[0]["function"]["parameters"]["$defs"] = {"Size": {"enum": [1, 2]}}
    text = Model(listing(each)).text(chat("u:A"), tools)
    assert text == "About g[a:[1, 2]][b:[1, 2]][c:](u:A)(a:"


def answer(content, thought=None):
    return chat("u:A", {"role": "assistant", "content": content, "reasoning_content": thought})


@pytest.mark.parametrize(
    ("source", "last", "expected", "thinking"),
    [
        (template("{{ m.content | trim }}"), [" one, \n"], "(a: one, \n", "no"),
        (template(), ["A)(a:A"], "(a:A)(a:A", "no"),
        (template(), [""], "(a:", "maybe"),
        (OPENS, [None], "(a:<think>\n", "begun"),
        (OPENS, ["B"], "(a:B", "no"),
        (OPENS, ["", "So "], "(a:<think>\nSo ", "begun"),
        (OPENS, ["<think>So"], "(a:<think>So", "begun"),
        (OPENS, ["B", "So"], "(a:<think>\nSo\n</think>\n\nB", "no"),
        (OPENS, ["B", "A"], "(a:<think>\nA\n</think>\n\nB", "no"),
        (template(opening="<think></think>"), ["", "So"], "(a:<think>So", "begun"),
        (template(opening=THINKS), ["", "So"], "(a:<think>\nSo", "begun"),
        (
            template("{{ '<think>' + m.thinking + '</think>' if m.thinking }}{{ m.content }}"),
            ["B", "So"],
            "(a:<think>So</think>B",
            "no",
        ),
        (
            CHANNELS,
            ["B", "So"],
            "(a:<|channel|>analysis<|message|>So<|end|>"
            "<|start|>assistant<|channel|>final<|message|>B",
            "no",
        ),
    ],
)
def test_continuing_the_last_message(source, last, expected, thinking):
    text, state = Model(source).ending(answer(*last), continue_final=True)
    assert (text.partition("(u:A)")[2], state) == (expected, thinking)


@pytest.mark.parametrize(
    ("source", "messages", "message"),
    [
        (CHATML, chat("u:A"), "an assistant's message last, but the role is 'user'"),
        (CHATML, chat("u:A", calling(ONE)), "has tool_calls"),
        (CHATML, answer("", "So"), "does not think"),
        (template(only="m.role == 'user'"), answer("B"), "leaves the last message out"),
    ],
)
def test_what_cannot_be_continued(source, messages, message):
    with pytest.raises(forerun.SettingError, match=f"continue_final_message.*{message}"):
        Model(source).ids(messages, continue_final=True)


EFFORTS = ["none", "minimal", "low", "medium", "high"]
PICKY = "{{ 1 / 0 if reasoning_effort not in ['no_think', 'low', 'high'] }}{{ reasoning_effort }}"


@pytest.mark.parametrize(
    ("opening", "endings"),
    [
        ("", [""] * 5),
        ("{{ enable_thinking }}", ["False", *["True"] * 4]),
        ("{{ 'on' if thinking else 'off' }}", ["off", *["on"] * 4]),
        ("{{ reasoning_effort | default('medium') }}", ["low", "low", "low", "medium", "high"]),
        ("{{ reasoning_effort if reasoning_effort != 'minimal' }}", ["", "", *EFFORTS[2:]]),
        (PICKY, ["no_think", "low", "low", "high", "high"]),
        ("{% set thinking = 1 %}{{ thinking }}", ["1"] * 5),
        ("<think>\n", ["<think>\n\n</think>\n\n", *["<think>\n"] * 4]),
    ],
)
def test_the_effort_is_mapped_onto_what_the_template_reads(opening, endings):
    model = Model(template(opening=opening))
    texts = [model.text(chat("u:A"), effort=effort) for effort in EFFORTS]
    assert texts == [f"(u:A)(a:{ending}" for ending in endings]


def test_the_highest_effort_may_have_another_name():
    levels = "reasoning_effort | default('low') not in ('xhigh', 'medium', 'low')"
    model = Model(template(before=refusing(levels), opening="{{ reasoning_effort }}"))
    texts = [model.text(chat("u:A"), effort=effort) for effort in ("medium", "high")]
    assert texts == ["(u:A)(a:medium", "(u:A)(a:xhigh"]


@pytest.mark.parametrize(
    ("ids", "results", "expected"),
    [
        ([None, None], [{}, {}], "f=0 g=1"),
        ([None, None], [{"tool_name": "g"}, {"tool_name": "f"}], "f=1 g=0"),
        ([None, None], [{"tool_call_id": "x", "name": "g"}, {"tool_call_id": "y"}], "f=1 g=0"),
        (["", ""], [{"tool_call_id": ""}] * 2, "f=0 g=1"),
        (["same", "same"], [{"tool_call_id": "same"}] * 2, "f=0 g=1"),
        (["a", "b"], [{}, {}], "f=0 g=1"),
        (["a", "b"], [{"tool_call_id": "b"}, {"tool_call_id": "c"}], "g=0 unknown=1"),
    ],
    ids=str,
)
def test_results_get_their_calls_names_without_proper_ids(ids, results, expected):
    """As Gemma 4's does, the template takes the name of the last call that has the result's id."""
    named = (
        "{% set calls = messages[1].tool_calls | selectattr('id', 'eq', m.tool_call_id) | list %}"
        "{{ calls[-1].function.name if calls else m.name }}="
    )
    turn = f"{{% if m.role == 'tool' %}}{named}{{% endif %}}{{{{ m.content }}}}{HERMES_CALLS}"
    calls = [call(id, name=name) for id, name in zip(ids, "fg", strict=True)]
    results = [{"role": "tool", "content": str(n)} | fields for n, fields in enumerate(results)]
    text = Model(template(turn, before=LISTING)).text(chat("u:A", calling(*calls), *results), TOOLS)
    assert " ".join(re.findall(r"t:(\w+=\d)", text)) == expected


def test_keywords_win_over_the_effort_where_they_can():
    model, messages = Model(template(opening=THINKS)), chat("u:A")
    assert model.ending(messages, effort="high")[1] == "maybe"
    assert model.ending(messages, effort="none")[1] == "no"
    assert model.ending(messages, {"enable_thinking": False}, effort="high")[1] == "no"
    with pytest.raises(forerun.SettingError, match='"none" contradicts enable_thinking'):
        model.ids(messages, None, {"enable_thinking": True}, effort="none")


def test_keywords_that_the_template_never_reads():
    keywords = {"thinking": False, "enable_thinking": False, "strftime_now": str, "m": 1}
    prompt = chat_prompt(Model(template(opening=THINKS)).vocabulary, chat("u:A"), None, keywords)
    assert prompt.unread == ["thinking", "m"]


@pytest.mark.parametrize(
    ("messages", "most"),
    [
        (chat(*["u:A", "a:B"] * 50, "u:C"), 1),
        (chat("s:A", *["u:A", "a:B"] * 50, "u:C"), 3),
        (chat(*["u:A", calling(ONE), result(ID1, "B"), "s:C", "a:D"] * 200), 30),
    ],
    ids=["plain", "with system", "an agent's"],
)
def test_probes_are_few_and_are_not_repeated(monkeypatch, messages, most):
    model, render, renders = (
        Model(f"{{# {time.time_ns()} #}}" + SMALL["hermes"]),
        rendering.render,
        [],
    )
    monkeypatch.setattr(rendering, "render", lambda *given: renders.append(1) or render(*given))
    model.ids(messages)
    first = len(renders)
    model.ids(messages)
    assert first <= most and len(renders) == first + 1


def generated(seed, ordinary):
    """A history, and for each message the words in it that the model has to see.

    An ordinary one is questions and answers, with single calls and their results between them.
    """
    chance, numbers = random.Random(seed), itertools.count()
    messages, words, ids = [], [], []

    def word():
        words[-1].append(f"w{next(numbers)}w")
        return words[-1][-1]

    def add(kind):
        words.append([])
        if kind == "t":
            messages.append(result(ids.pop(0) if ids else "orphan", word()))
        elif kind == "c":
            count = 1 if ordinary else chance.choice([1, 1, 2, 3])
            text = word() if not ordinary and chance.random() < 0.5 else ""
            ids[:] = [f"{next(numbers):0{9 if ordinary else 12}}" for _ in range(count)]
            calls = [call(id, json.dumps({"x": word()})) for id in ids]
            messages.append(calling(*calls, content=text))
        else:
            messages.extend(chat(f"{kind}:{word() if ordinary or chance.random() < 0.9 else ''}"))
        if kind in "ac" and not ordinary and chance.random() < 0.3:
            messages[-1]["reasoning_content"] = "Hm"

    if ordinary:
        rounds = ["u" + "ct" * chance.randrange(3) + "a" for _ in range(chance.randint(1, 3))]
        kinds = "s" * chance.randrange(2) + "".join(rounds)[:-1]
    else:
        kinds = chance.choices("suuaact", k=chance.randint(1, 9))
    for kind in kinds:
        add(kind)
        while kind == "c" and not ordinary and ids and chance.random() < 0.85:
            add("t")
    return messages, words, TOOLS if chance.random() < 0.7 else None


def faults(text, messages, words):
    """Words that are lost or repeated, and messages that are out of order."""
    lost = [word for own in words for word in own if text.count(word) != 1]
    # A template may move the first system messages, and a later call may follow an earlier result.
    turns = itertools.dropwhile(
        lambda m: m[0]["role"] == "system", zip(messages, words, strict=True)
    )
    firsts = [own[0] for _, own in turns if own]
    return lost + [b for a, b in itertools.pairwise(firsts) if text.find(a) > text.find(b)]


def check_nothing_is_lost(model, seeds):
    for seed in seeds:
        messages, words, tools = generated(seed, ordinary=False)
        text = model.text(messages, tools)
        assert not faults(text, messages, words), (seed, text)
        assert not tools or "About f" in text, seed
        assert not re.search("[YZ][0-9a-f]{24}", text), seed  # no placeholder is left


@pytest.mark.parametrize("name", SMALL)
def test_generated_histories_on_small_templates(name):
    check_nothing_is_lost(Model(SMALL[name]), range(25))


# The templates in llama.cpp's source that have a known call format or a supported family.
# FireFunction's is left out: it renders nothing without variables of its own.
REAL = {
    "Hermes": [
        "Bielik-11B-v3.0-Instruct",
        "MiMo-VL",
        "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
        "Qwen-QwQ-32B",
        "Qwen-Qwen2.5-7B-Instruct",
        "Qwen-Qwen3-0.6B",
        "Reka-Edge",
        "ibm-granite-granite-4.0",
        "ibm-granite-granite-4.1",
    ],
    "Qwen XML": [
        "LFM3",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "Qwen3-Coder",
        "Qwen3.5-4B",
        "StepFun3.5-Flash",
    ],
    "Gemma 4": ["google-gemma-4-31B-it"],
    "Harmony": ["llm-jp-llm-jp-4.1-8b-thinking", "openai-gpt-oss-120b"],
    "Mistral's list": ["mistralai-Mistral-Nemo-Instruct-2407"],
    "Mistral's [ARGS]": [
        "Mistral-Small-3.2-24B-Instruct-2506",
        "mistralai-Ministral-3-14B-Reasoning-2512",
        "unsloth-mistral-Devstral-Small-2507",
    ],
    "Python calls": ["LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct", "LFM2.5-VL"],
    "Llama 3": [
        "meta-llama-Llama-3.1-8B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "meta-llama-Llama-3.3-70B-Instruct",
    ],
    "Granite 3": ["ibm-granite-granite-3.3-2B-Instruct"],
    None: [  # no tools, or another format
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "google-gemma-2-2b-it",
        "llama-cpp-deepseek-r1",
        "meetkai-functionary-medium-v3.1",
        "meetkai-functionary-medium-v3.2",
        "microsoft-Phi-3.5-mini-instruct",
    ],
}
FORMAT_OF = {name: format for format, names in REAL.items() for name in names}


@pytest.fixture(scope="module", params=FORMAT_OF)
def real(request):
    from benchmarks.ggufs import llama_cpp_source

    model = Model((llama_cpp_source() / f"models/templates/{request.param}.jinja").read_text())
    model.format = FORMAT_OF[request.param]
    return model


@pytest.mark.slow
def test_real_call_formats(real):
    assert call_format(real.vocabulary).name == (real.format or "Hermes")


@pytest.mark.slow
def test_real_templates_lose_nothing(real):
    check_nothing_is_lost(real, range(150))


def left_alone(real, seed, ordinary):
    """A history, and transformers' ids for it if they hold all of it in a known format."""
    messages, words, tools = generated(seed, ordinary)
    tools = tools if real.format else None
    ids = real.their_ids(messages, tools)
    is_whole = ids and not faults(real.vocabulary.decode(ids), messages, words)
    is_foreign = not real.format and any("tool_calls" in message for message in messages)
    return messages, tools, ids if is_whole and not is_foreign else None


@pytest.mark.slow
def test_real_templates_give_the_ids_of_transformers(real):
    cases = [left_alone(real, seed, ordinary=True) for seed in range(60)]
    for messages, tools, ids in cases:
        assert ids is None or real.ids(messages, tools) == ids, messages
    assert any(ids for _, _, ids in cases)


@pytest.mark.slow
def test_real_templates_keep_earlier_tokens(real):
    def kept(ids, longer, words):
        """Whether the prompts agree up to the end of the shorter one's last word."""
        text = real.vocabulary.decode(ids)
        shared = os.path.commonprefix([text, real.vocabulary.decode(longer)])  # noqa: RUF071
        return all(word in shared for own in words for word in own if word in text)

    def template_keeps(earlier, later, tools):
        ids, longer = (real.their_ids(chat(*part), tools) for part in (earlier, earlier + later))
        return not (ids and longer) or kept(ids, longer, [["w0w", "w1w", "w2w"]])

    for seed in range(60):
        messages, words, tools = generated(seed, ordinary=False)
        # Templates drop past thoughts, and gpt-oss's takes the text beside calls for one.
        for message in messages:
            message.pop("reasoning_content", None)
            if real.format == "Harmony" and "tool_calls" in message:
                message["content"] = ""
        messages.insert(
            next(i for i, m in enumerate([*messages, {}]) if m.get("role") != "system"),
            *chat("u:Hi"),
        )
        system = ["s:w0w"] * (messages[0]["role"] == "system")
        exchange = [calling(call(ID1, '{"x": "w2w"}')), result(ID1, "B")]
        if not all(
            template_keeps([*system, "u:w1w", *earlier], ["a:C", "u:D"], tools)
            for earlier in ([], exchange)
        ):
            continue
        ends = [n for n, m in enumerate([*messages, {}]) if m.get("role") != "tool"][len(system) :]
        ends = [n for n in ends if any(m["role"] == "user" for m in messages[:n])]
        ends = [n for n in ends if messages[n - 1]["role"] != "assistant"]  # as a request ends
        prompts = [real.ids(messages[:end], tools) for end in ends]
        assert all(kept(*pair, words) for pair in itertools.pairwise(prompts)), seed


@pytest.mark.slow
def test_real_templates_take_any_tools_and_arguments(real):
    odd = tool(
        "odd",
        description={"type": ["string", "null"], "default": None},
        level={"type": "integer", "enum": [1, 2], "default": 2},
        rows={"type": "array", "items": {"anyOf": [{"type": "string"}, {"$ref": "#"}]}},
        anything={},
        place={"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
    )
    street = {"type": "object", "properties": {"street": {"type": "string"}}}
    odd["function"]["parameters"]["$defs"] = {"Place": street}
    tools = [odd, {"type": "function", "function": {"name": "bare"}}]
    calls = [call("a", None, "bare"), call("b", '{"level": "w1w'), call("c", '["w2w"]')]
    messages = chat(
        "u:A", calling(*calls), result("a", None), result("c", "w4w"), result("b", "w3w")
    )
    text = real.text(messages, tools)
    assert "street" in text
    for word in ("About odd", "level", "rows", "anything", "bare", "w1w", "w2w", "w3w", "w4w"):
        assert word in text


@pytest.mark.slow
def test_real_templates_continue_and_stop_thinking(real):
    messages = chat("s:A", "u:B", "a:C", "u:D", "a:one, two, ")
    text, thinking = real.ending(messages, continue_final=True)
    assert text.endswith("one, two, ") and thinking == "no"
    messages = chat("u:B", "a:one, two,")
    assert real.their_ids(messages, continue_final_message=True) in (
        None,
        real.ids(messages, continue_final=True),
    )
    assert real.ending(chat("u:A"), effort="none")[1] != "begun"
    assert all(real.ids(chat("u:A"), effort=effort) for effort in EFFORTS)
