"""Whole chats through each family's real template, with a model that writes as that family does."""

import json
import re
from typing import NamedTuple

import jsonschema
import pytest
from support import scripted
from support.oracle import PROSE
from support.real_vocabularies import real_template, real_vocabulary, vocabulary_file
from support.tiny import byte_tokenizer, random_model, save_model, save_tokenizer, user

import forerun
from forerun._text.token_bound import token_bound

pytestmark = pytest.mark.slow

MARKER = r"<\|[^<>\s|]+\|?>|<\w+\|>|\[/?[A-Z_]{4,}\]"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


class Family(NamedTuple):
    """What the model writes, and what its template makes of the result "Rain"."""

    answer: str
    call: str
    result: str
    thought: str = ""  # comes before the answer or the call


CITY = "<parameter=city>\nOslo\n</parameter>\n"
XML = f"<tool_call>\n<function=weather>\n{CITY}</function>\n</tool_call>"
JSON = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PYTHON = "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|><|im_end|>"
QWEN = Family("Wet<|im_end|>", XML + "<|im_end|>", "<tool_response>\nRain\n</tool_response>")
LFM2 = Family("Wet<|im_end|>", PYTHON, "<|im_start|>tool\nRain<|im_end|>")
MISTRAL = Family("Wet</s>", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>', "Rain[/TOOL_RESULTS]")
GEMMA4 = Family(
    "Wet<turn|>",
    '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
    '<tool_call|><|tool_response>response:weather{value:<|"|>Rain<|"|>}<tool_response|>',
    "<|channel>thought\nHm\n<channel|>",
)
FAMILIES = {
    "Qwen-Qwen3-0.6B": QWEN._replace(call=JSON + "<|im_end|>", thought="<think>\nHm\n</think>\n\n"),
    "Qwen3-Coder": QWEN,
    "Qwen3.5-4B": QWEN._replace(thought="Hm\n</think>\n\n"),
    "ibm-granite-granite-4.0": Family("Wet<|end_of_text|>", JSON + "<|end_of_text|>", QWEN.result),
    "LFM2-8B-A1B": LFM2._replace(result="<|tool_response_start|>Rain<|tool_response_end|>"),
    "LFM2.5-Instruct": LFM2,
    "LFM2.5-8B-A1B": LFM2._replace(thought="<think>Hm</think>"),
    "Mistral-Small-3.2-24B-Instruct-2506": MISTRAL,
    "mistralai-Ministral-3-14B-Reasoning-2512": MISTRAL._replace(thought="[THINK]Hm[/THINK]"),
    "google-gemma-4-31B-it": GEMMA4,
    "Gemma 4's first": GEMMA4,
    "openai-gpt-oss-120b": Family(
        "<|channel|>final<|message|>Wet<|return|>",
        "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
        '{"city": "Oslo"}<|call|>',
        '<|start|>functions.weather to=assistant<|channel|>commentary<|message|>"Rain"<|end|>',
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant",
    ),
}


def tiny_model(folder, vocab_size, **options):
    weights = random_model(vocab_size=vocab_size, max_position_embeddings=8192)
    return forerun.load(save_model(folder, weights), threads=1, **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_with_a_tool_and_thoughts(tmp_path, name):
    family, source, prompts, script = FAMILIES[name], real_template(name), [], []
    tokenizer = byte_tokenizer(tmp_path)
    tokenizer.add_special_tokens(["<s>", "</s>", *re.findall(MARKER, source + "".join(family))])
    save_tokenizer(tmp_path, tokenizer, bos_token="<s>", eos_token="</s>", chat_template=source)
    with tiny_model(tmp_path, tokenizer.get_vocab_size()) as model:
        scripted._follow(model, lambda prompt: prompts.append(prompt) or script.pop() + "Too much")
        settings = {"tools": TOOLS, "reasoning_effort": "high"}
        thought = "Hm" if family.thought else ""

        script.append(family.thought + family.call)
        made = model.generate(user("Oslo?"), **settings)
        assert (made.text, (made.reasoning or "").strip()) == ("", thought)
        (call,) = made.tool_calls
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

        asked = {"role": "assistant", "tool_calls": [call], "reasoning_content": thought}
        result = {"role": "tool", "tool_call_id": call["id"], "content": "Rain"}
        script.append(family.thought + family.answer)
        answer = model.generate([*user("Oslo?"), asked, result], **settings)
        assert (answer.text, answer.finish_reason) == ("Wet", "stop")
        assert family.result in prompts[-1]

        script.append(family.answer)
        answer = model.generate(user("Oslo?"), reasoning_effort="none")
        assert (answer.text, answer.finish_reason) == ("Wet", "stop") and not answer.reasoning
    assert {prompt.count("<s>") for prompt in prompts} == {int("bos_token" in source)}


@pytest.mark.parametrize(("name", "end"), [("gemma-4", "<turn|>"), ("qwen35", "<|im_end|>")])
def test_a_real_vocabulary_streams_and_follows_constraints(tmp_path, name, end):
    vocabulary, script = real_vocabulary(name), []
    size, path = vocabulary.tokenizer.get_vocab_size(), vocabulary_file(name)
    text = " हिन्दी  \U0010fffd😀\n\n\t</s> q\u0301"
    schema = {"type": "object", "properties": {"𐀀 a": {"const": text}, "n": {"enum": [1, 20]}}}
    schema |= {"required": ["𐀀 a", "n"], "additionalProperties": False}
    with tiny_model(tmp_path, size, tokenizer=path) as model:
        jsonschema.validate(json.loads(model.generate(user("Hi"), json_schema=schema).text), schema)
        scripted._follow(model, lambda prompt: script.pop())
        script.append(f"A{text}{end}Too much")
        pieces = [piece.text for piece in model.stream(user("Hi"))]
        assert "".join(pieces) == f"A{text}" and len(pieces) > 5

    bound, long = token_bound(vocabulary.tokenizer), (PROSE + text) * 40
    count = len(vocabulary.encode(long, False))
    assert bound.exceeds(long, count // 2) and not bound.exceeds(long, count)
