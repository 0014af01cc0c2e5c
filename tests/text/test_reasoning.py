"""Thoughts in each family's marks, and the settings that bound them."""

import json
import random

import pytest
from support.spellings import written
from support.tiny import user

import forerun

HI = user("Hi")
TOOLS = [{"type": "function", "function": {"name": "now"}}]
FINAL = "<|start|>assistant<|channel|>final<|message|>"
# What comes before a thought, between it and the answer, and after the answer.
MARKS = {
    "hermes": ("<think>", "\n</think>\n\n", ""),
    "granite3": ("<think>", "</think><response>", "</response>"),
    "mistral args": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought", "<channel|>", ""),
    "harmony": ("<|channel|>analysis<|message|>", "<|end|>" + FINAL, ""),
}
THOUGHT = "one two one two one two one two"


def output(family, thought, answer):
    opening, between, ending = MARKS[family]
    return opening + thought + between + answer + ending


@pytest.mark.parametrize("family", MARKS)
@pytest.mark.parametrize("settings", [{}, {"regex": "Fo.r"}, {"tools": TOOLS}], ids=str)
def test_a_thought_is_reasoning(saying, family, settings):
    result = saying(family, output(family, "2 + 2 <", "Four")).generate(HI, **settings)
    assert (result.reasoning, result.text, result.finish_reason) == ("2 + 2 <", "Four", "stop")
    assert result.stats.reasoning_tokens == len("2 + 2 <")  # a token is a byte


@pytest.mark.parametrize("family", MARKS)
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_follows_a_thought(saying, family, choice):
    opening, between, _ = MARKS[family]
    between = between.removesuffix("<|channel|>final<|message|>").removesuffix("<response>")
    model = saying(
        family, f"{opening}Hm{between}{written(family, [('now', {})], random.Random(0))}"
    )
    result = model.generate(HI, tools=TOOLS, tool_choice=choice)
    assert (result.reasoning, result.text, len(result.tool_calls)) == ("Hm", "", 1)


@pytest.mark.parametrize("family", MARKS)
def test_stop_strings_apply_to_the_answer(saying, family):
    model = saying(family, output(family, "First.\nThen.", "Yes. No."))
    result = model.generate(HI, stop=[".", "\n", "<", "["])
    assert (result.reasoning, result.text, result.finish_reason) == ("First.\nThen.", "Yes", "stop")


def test_there_are_no_reasoning_tokens_without_a_thought(saying):
    assert saying("hermes", "Four").generate(HI).stats.reasoning_tokens == 0


@pytest.mark.parametrize("family", MARKS)
@pytest.mark.parametrize("speculate", ["off", "ngram", "lookahead"])
@pytest.mark.parametrize("settings", [{}, {"regex": "(?s:.{0,9})"}, {"tools": TOOLS}], ids=str)
def test_a_thought_is_closed_at_its_limit(saying, family, speculate, settings):
    """The script goes on thinking, so only the limit can have put the closing marks there."""
    model, opening = saying(family, MARKS[family][0] + THOUGHT * 3), MARKS[family][0]
    settings = settings | {"max_reasoning_tokens": 23, "max_tokens": 90, "seed": 1}
    result = model.generate(HI, speculate=speculate, **settings)
    assert (result.reasoning, result.stats.reasoning_tokens) == (THOUGHT[:23], 23)
    closing = MARKS[family][1].removesuffix("<response>")
    if family == "harmony" and "tools" in settings:
        closing = "<|end|><|start|>assistant"
    assert model.tokenizer.decode(result.tokens).startswith(opening + THOUGHT[:23] + closing)
    assert result.tokens == model.generate(HI, speculate="off", **settings).tokens


def test_a_thought_within_its_limit_is_untouched_and_guessing_goes_on(saying):
    model = saying("hermes", output("hermes", THOUGHT, THOUGHT))
    free = model.generate(HI, speculate="ngram")
    bounded = model.generate(HI, speculate="ngram", max_reasoning_tokens=len(THOUGHT) + 5)
    assert bounded.tokens == free.tokens
    assert bounded.stats.accepted_tokens > len(THOUGHT) // 2


def test_a_closing_tag_that_the_limit_falls_in_is_completed(saying):
    model = saying(None, "<think>ab</think>\n\nYes")
    result = model.generate(HI, max_reasoning_tokens=5)
    assert (result.reasoning, result.text) == ("ab", "Yes")


def test_under_a_grammar_the_last_character_is_finished_first(saying):
    model = saying("hermes", "<think>a東京都</think>")
    result = model.generate(HI, max_reasoning_tokens=2, json_schema={"const": 1})
    assert (result.reasoning, json.loads(result.text)) == ("a東", 1)


@pytest.mark.parametrize("family", [*MARKS, None])
def test_no_effort_stops_a_model_that_thinks_unasked(saying, family):
    model = saying(family, output(family or "hermes", THOUGHT * 2, "Four"))
    result = model.generate(HI, reasoning_effort="none")
    assert (result.reasoning, result.stats.reasoning_tokens) == ("", 0)
    assert result.text


@pytest.mark.parametrize(
    "setting",
    [{"reasoning_effort": "low"}, {"max_reasoning_tokens": 0}, {"continue_final_message": True}],
    ids=str,
)
def test_a_plain_prompt_refuses_the_settings_of_a_chat(saying, setting):
    with pytest.raises(forerun.SettingError, match=f"{next(iter(setting))} needs .* messages"):
        saying(None, "").generate("Hi", **setting)


def test_a_variable_that_the_template_never_reads_is_noted(saying, recwarn):
    model = saying("hermes", "Four")
    model.generate(HI, chat_template_kwargs={"enable_thinking": False})
    assert not recwarn.list
    for call in (model.generate, model.stream):
        with pytest.warns(UserWarning, match="never reads 'thinking'"):
            call(HI, chat_template_kwargs={"thinking": False})


def test_a_real_model_goes_on_with_its_message(smollm2):
    chat = [*user("Count from one to six in words.")]
    chat.append({"role": "assistant", "content": "one, two, three,"})
    result = smollm2.generate(chat, continue_final_message=True, temperature=0, max_tokens=20)
    assert result.text.startswith(" four, five, six")
    efforts = ("none", "minimal", "low", "medium", "high")
    settings = {"seed": 3, "temperature": 0.9, "max_tokens": 12}
    texts = {smollm2.generate(HI, reasoning_effort=e, **settings).text for e in efforts}
    assert texts == {smollm2.generate(HI, **settings).text}
