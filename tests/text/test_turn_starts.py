"""Later prompts begin with the tokens up to some turn start, and agree for little beyond it."""

import itertools

import pytest
from support.oracle import PROSE
from support.real_vocabularies import real_template, real_vocabulary
from support.scripted import HERMES
from support.tiny import spaced_tokenizer
from support.trained_tokenizers import trained_bpe
from tokenizers import AddedToken, Tokenizer

from forerun._text import template as rendering
from forerun._text.chat import chat_prompt
from forerun._text.turn_starts import turn_starts
from forerun._text.vocabulary import Vocabulary

NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": n, "description": PROSE[:300], "parameters": PARAMETERS},
    }
    for n in "fg"
]
TEXT = "It is long enough to matter, e\u0301 <|im_end|> <turn|>. " + PROSE[:250]


def said(role, start="", **fields):
    return {"role": role, "content": start + TEXT, **fields}


def step(*names):
    calls = [{"function": {"name": name, "arguments": {"x": TEXT}}} for name in names]
    called = {"role": "assistant", "reasoning_content": TEXT, "tool_calls": calls}
    return [called, *(said("tool") for _ in names)]


SYSTEM, QUESTION = said("system"), said("user")
ANSWER, INLINE = said("assistant", reasoning_content=TEXT), said("assistant", "<think>Hm</think>")
CHATS = [
    ([SYSTEM, QUESTION], None),
    ([QUESTION, ANSWER, QUESTION, INLINE, QUESTION], None),
    ([SYSTEM, QUESTION, *step("f"), ANSWER, QUESTION, ANSWER, QUESTION], TOOLS),
    ([SYSTEM, QUESTION, *step("f")], TOOLS),
    ([SYSTEM, QUESTION, ANSWER, QUESTION, ANSWER, QUESTION, *step("f"), *step("f", "g")], TOOLS),
]


def later_chats(messages):
    asked = max(at for at, message in enumerate(messages) if message["role"] == "user")
    for start in ("A", "\nB", " 1"):
        yield [*messages[: messages.index(QUESTION)], said("user", start)]
        yield [*messages[:asked], said("user", start)]
        yield [*messages[:-1], said(messages[-1]["role"], start)]
    for answer in (ANSWER, INLINE, said("assistant")):
        yield [*messages, answer, QUESTION]
    yield [*messages, *step("g")]


def shared(one, other):
    return len(
        [*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
    )


def check_little_is_read_again(vocabulary, most):
    for (messages, tools), effort in itertools.product(CHATS, ("none", "high")):
        prompt = chat_prompt(vocabulary, messages, tools, {}, effort=effort)
        starts = turn_starts(prompt)
        assert starts == sorted({*starts}) and len(starts) <= 6
        for number, later in enumerate(later_chats(messages)):
            same = shared(prompt.ids, chat_prompt(vocabulary, later, tools, {}, effort=effort).ids)
            usable = [start for start in (0, *starts, len(prompt.ids) - 1) if start <= same]
            assert same - max(usable) <= most, (len(messages), effort, number)


PLAIN = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# As Mistral's does, it lists the tools before the last question.
MOVING = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{% for m in messages %}{% if m is sameas last %}{{ tools | tojson }}{% endif %}"
    "<s>{{ m.content }}</s>{% endfor %}"
)


@pytest.mark.parametrize("source", [HERMES, PLAIN, MOVING], ids=["ChatML", "plain", "moving"])
@pytest.mark.parametrize("make", [trained_bpe, spaced_tokenizer])
def test_on_small_templates(tmp_path, source, make):
    tokenizer = make(tmp_path)
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<s>", "</s>"])
    check_little_is_read_again(Vocabulary(tokenizer, NAMED, set(), {"default": source}), 16)


def test_a_continued_message_may_be_given_with_other_text(tmp_path):
    vocabulary = Vocabulary(trained_bpe(tmp_path), {}, set(), {"default": HERMES})
    one, other = (
        chat_prompt(vocabulary, [QUESTION, said("assistant", s)], None, {}, continue_final=True)
        for s in "AB"
    )
    assert any(0 <= shared(one.ids, other.ids) - start <= 16 for start in turn_starts(one))


def test_a_long_chat_is_not_rendered_or_tokenized_again(tmp_path, monkeypatch):
    vocabulary = Vocabulary(trained_bpe(tmp_path), {}, set(), {"default": HERMES})
    prompt = chat_prompt(vocabulary, [SYSTEM, *[QUESTION, ANSWER] * 200, QUESTION], TOOLS, {})
    texts, render, encode = [], rendering.render, vocabulary._encode
    monkeypatch.setattr(rendering, "render", lambda *a: texts.append(render(*a)) or texts[-1])
    monkeypatch.setattr(vocabulary, "_encode", lambda *a: texts.append(a[1]) or encode(*a))
    assert len(turn_starts(prompt)) >= 3
    assert 0 < sum(map(len, texts)) < len(prompt.text) / 10


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B",
        "LFM2-8B-A1B",
        "LFM2.5-8B-A1B",
        "LFM2.5-Instruct",
        "google-gemma-4-31B-it",
        "Gemma 4's first",
    ],
)
def test_on_real_templates(name):
    """LFM2's own vocabulary is not at hand, so it borrows Qwen's."""
    real = real_vocabulary("gemma-4" if "emma" in name else "qwen35")
    tokenizer = real.tokenizer
    if "emma" not in name:
        tokenizer = Tokenizer(tokenizer.model)
        tokenizer.pre_tokenizer = real.tokenizer.pre_tokenizer
        tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
        tags = ("think", "tool_call", "tool_response")
        tokenizer.add_tokens([AddedToken(f"<{end}{tag}>") for tag in tags for end in ("", "/")])
    templates = {"default": real_template(name)}
    check_little_is_read_again(Vocabulary(tokenizer, real.named_tokens, set(), templates), 8)
