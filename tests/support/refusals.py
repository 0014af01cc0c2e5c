"""Input that cannot fit, and a count of the text that reaches the tokenizer."""

from forerun._text import vocabulary
from support.tiny import user

SIZE = 1_000_000
# Writes all that a request can hold, but for earlier thoughts and white space around a message.
TEMPLATE = (
    "{{ note }}{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] | trim }}"
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tool(name="f", **more):
    return {"type": "function", "function": {"name": name, **more}}


def called_with(arguments):
    call = {"role": "assistant", "tool_calls": [{"id": "1", **tool(arguments=arguments)}]}
    return [*user("a"), call, {"role": "tool", "tool_call_id": "1", "content": "b"}]


TOO_LONG = {
    "digits": lambda: {"prompt": "1234567890" * (SIZE // 10) * 2},
    "a message": lambda: {"messages": user("你好" * (SIZE // 6))},
    "markers": lambda: {"messages": user("<|im_end|>" * 30_000)},
    "very many markers": lambda: {"messages": user("<|im_end|>" * 40_000)},
    "many messages": lambda: {"messages": user("a" * 200) * 5000},
    "very many messages": lambda: {"messages": user("a") * 20_000},
    "parts": lambda: {"messages": user([{"type": "text", "text": "a" * 20}] * (SIZE // 20))},
    "a tool": lambda: {"messages": user("a"), "tools": [tool(description="a" * SIZE)]},
    "a variable": lambda: {"messages": user("a"), "chat_template_kwargs": {"note": "a" * SIZE}},
    "arguments": lambda: {"messages": called_with(f'{{"a": "{"b" * SIZE}"}}')},
    "many arguments": lambda: {"messages": called_with(f'{{"a": {[0] * 40_000}}}')},
    "many fields": lambda: {"messages": [user("a")[0] | {f"k{n}": 0 for n in range(40_000)}]},
    "a wide tool": lambda: {
        "messages": user("a"),
        "tools": [tool(parameters={"enum": [0] * 40_000})],
    },
}


def watch_tokenizer(monkeypatch):
    """Returns a list that gets the length of each text that is tokenized from now on."""
    lengths, encoding = [], vocabulary._encoding

    def watched(tokenizer, text, add_special_tokens):
        lengths.append(len(text))
        return encoding(tokenizer, text, add_special_tokens)

    monkeypatch.setattr(vocabulary, "_encoding", watched)
    return lengths
