"""A session in Claude Code's shape, through real chat templates, reads only what is new."""

import contextlib
import re
from typing import NamedTuple

import pytest
from support import scripted
from support.families import family_model
from support.messages_api import client_of, text
from support.real_vocabularies import real_template
from support.server import serving
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model, save_tokenizer

import forerun

MARKER = r"<\|[^<>\s|]+\|?>|<\w+\|>"
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"name": name, "description": f"{name}s a file.", "input_schema": SCHEMA}
    for name in ("Read", "Edit")
]
KEEP_THOUGHTS = {
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
}


class Family(NamedTuple):
    thought: str
    call: str
    answer: str = "Done.<|im_end|>"
    model_type: str = "llama"


HERMES = '<tool_call>\n{"name": "Read", "arguments": {"path": "a.py"}}\n</tool_call><|im_end|>'
XML = (
    "<tool_call>\n<function=Read>\n<parameter=path>\na.py\n</parameter>\n</function>\n</tool_call>"
)
FAMILIES = {
    SMOLLM2: Family("", f"Reading.\n{HERMES}"),
    "HuggingFaceTB-SmolLM3-3B": Family("<think>\nHm.\n</think>\n", HERMES),
    "Qwen-Qwen3-0.6B": Family("<think>\nHm.\n</think>\n\n", f"Reading.\n{HERMES}"),
    "Qwen3.5-4B": Family("Hm.\n</think>\n\n", f"Reading.\n\n{XML}<|im_end|>", model_type="qwen3_5"),
    "google-gemma-4-31B-it": Family(
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:Read{path:<|"|>a.py<|"|>}<tool_call|><|tool_response>',
        "Done.<turn|>",
    ),
    "openai-gpt-oss-120b": Family(
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        "<|channel|>commentary to=functions.Read <|constrain|>json<|message|>"
        '{"path": "a.py"}<|call|>',
        "<|channel|>final<|message|>Done.<|return|>",
    ),
}


def load(folder, name):
    """SmolLM2 has its own tokenizer. For the others a token is a byte or a marker."""
    family, options, size = FAMILIES[name], {"tokenizer": SMOLLM2}, 49152
    if name != SMOLLM2:
        source, tokenizer = real_template(name), byte_tokenizer(folder)
        tokenizer.add_special_tokens(["<s>", *re.findall(MARKER, source + "".join(family))])
        save_tokenizer(folder, tokenizer, bos_token="<s>", chat_template=source)
        options, size = {}, tokenizer.get_vocab_size()
    sizes = {"vocab_size": size, "max_position_embeddings": 16384}
    is_plain = family.model_type == "llama"
    weights = random_model(**sizes) if is_plain else family_model(family.model_type, **sizes)
    return forerun.load(save_model(folder, weights), threads=1, **options)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name != SMOLLM2)) for name in FAMILIES],
)
def site(request, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(load(tmp_path_factory.mktemp("agent"), request.param))
        site = stack.enter_context(serving(model))
        site.family, site.prompts = FAMILIES[request.param], []
        site.anthropic = stack.enter_context(client_of(site))
        scripted._follow(model, lambda prompt: site.prompts.append(prompt) or site.script)
        yield site


def ask(site, chat, rules, **others):
    header = f"x-anthropic-billing-header: cc_version=2.1.280; cch={len(site.prompts):05x};"
    *earlier, last = chat
    with site.anthropic.beta.messages.stream(
        model="claude-sonnet-4-5",
        max_tokens=32000,
        system=[text(header), text("You are a coding agent.", **CACHED), text(rules, **CACHED)],
        messages=[*earlier, last | {"content": [block | CACHED for block in last["content"]]}],
        tools=TOOLS,
        thinking={"type": "adaptive", "display": "omitted"},
        output_config={"effort": "high"},
        metadata={"user_id": str(len(site.prompts))},
        extra_query={"beta": "true"},
        **others,
    ) as stream:
        assert "x-anthropic-billing-header" in stream.response.headers["forerun-note"]
        return stream.get_final_message()


@pytest.mark.parametrize(
    ("reminders", "others"), [("kept", KEEP_THOUGHTS), ("cleared", {}), ("none", {})]
)
def test_each_turn_reuses_the_one_before(site, reminders, others):
    """The fixed text is short here, so that it cannot hide a chat that is read again."""
    family, chat, before = site.family, [], None
    rules = f"\nReminders: {reminders}." + " Keep to the task." * 150
    for step, does in enumerate(["call", "call", "answer", "call", "answer", "answer"]):
        if before is None or before.stop_reason == "end_turn":
            blocks = [text("<system-reminder>Be exact.</system-reminder>\n"), text(f"Task {step}")]
        else:
            lines = f"{step}: x = x + 1\n" * 30
            blocks = [
                {"type": "tool_result", "tool_use_id": before.content[-1].id, "content": lines}
            ]
        chat.append({"role": "user", "content": blocks})
        reminder = f"<total_tokens>{9000 - step} tokens left</total_tokens>"
        if reminders != "none":
            clearing = {"clear_at": "next_user_message"} if reminders == "cleared" else {}
            chat.append({"role": "system", "content": [text(reminder)], **clearing})
        site.script = family.thought + getattr(family, does)
        answer = ask(site, chat, rules, **others)

        prompt, usage = site.prompts[-1], answer.usage
        assert answer.stop_reason == ("tool_use" if does == "call" else "end_turn")
        assert "billing" not in prompt and (reminder in prompt[-120:]) == (reminders != "none")
        if before:
            total = before.usage.input_tokens + before.usage.cache_read_input_tokens
            assert usage.cache_read_input_tokens >= 0.95 * total, (step, site.prompts[-2:])
        chat.append({"role": "assistant", "content": answer.content})
        before = answer
