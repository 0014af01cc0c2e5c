"""From OpenAI-style messages to the ids of a prompt."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forerun._cache.prefix_index import common_length
from forerun._errors import ForerunError, ModelError, SettingError
from forerun._settings.generation import KEYWORDS
from forerun._settings.structure import TOOLS
from forerun._text.call_formats import HERMES, LLAMA3, CallFormat
from forerun._text.thought_formats import THINK, Thinking, ThoughtFormat, thinking_after
from forerun._text.tool_prompts import Message, describe_tools, tool_support, with_calls_written
from forerun._text.vocabulary import Vocabulary

_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # the first wins, as in transformers


class ChatPrompt(NamedTuple):
    ids: list[int]
    thinking: Thinking  # at the prompt's end
    unread: list[str]  # the given keywords that the template never reads


def chat_prompt(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    keywords: Mapping[str, Any],
    *,
    continue_final: bool = False,
    effort: str | None = None,
) -> ChatPrompt:
    ids = encode_chat(vocabulary, messages, tools, keywords)
    format = thought_format_of(vocabulary) or THINK
    return ChatPrompt(ids, thinking_after(vocabulary.decode(ids[-32:]), format), [])


def call_format(vocabulary: Vocabulary) -> CallFormat:
    probed = tool_support(chat_template(vocabulary, with_tools=True)).format
    return LLAMA3 if probed.separator.startswith(";") else HERMES


def thought_format_of(vocabulary: Vocabulary) -> ThoughtFormat | None:
    return vocabulary.thought_format


def encode_chat(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    keywords: Mapping[str, Any],
    *,
    continue_final: bool = False,
    effort: str | None = None,
) -> list[int]:
    from forerun._text.template import render  # Jinja is slow to import

    checked, keywords = _checked_chat(messages), KEYWORDS.check("chat_template_kwargs", keywords)
    offered = None if tools is None else TOOLS.check("tools", tools) or None
    source = chat_template(vocabulary, with_tools=bool(offered))
    if offered or any(m["role"] == "tool" or "tool_calls" in m for m in checked):
        support = tool_support(source)
        checked = with_calls_written(checked, support)
        if offered and not support.lists_tools:
            checked, offered = _instructed(checked, describe_tools(offered, support), source), None
    fixed = {"add_generation_prompt": True, "documents": None, **vocabulary.named_tokens}
    given = {**keywords, "messages": checked, "tools": offered}
    return vocabulary.encode_rendered(lambda data: render(source, fixed | data), given)


def turn_starts(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    keywords: Mapping[str, Any],
    ids: list[int],
    *,
    continue_final: bool = False,
    effort: str | None = None,
) -> list[int]:
    """Where the first user message, the last one, and a final tool result begin in `ids`.

    A new chat with the same system text parts from this one at the first, and an edit at the
    others. Templates mark no such place, so the chat is encoded again with other content there.
    """
    turns = [index for index, message in enumerate(messages) if message["role"] == "user"]
    starts = []
    results = [len(messages) - 1] if messages[-1]["role"] == "tool" else []
    for index in {*turns[:1], *turns[-1:], *results}:
        other = [*messages[:index], {**messages[index], "content": "?"}]
        with contextlib.suppress(ForerunError):  # the template may refuse the shorter chat
            starts.append(common_length(ids, encode_chat(vocabulary, other, tools, keywords)))
    return starts


def with_instruction(
    vocabulary: Vocabulary, messages: Sequence[Mapping[str, Any]], text: str
) -> list[Message]:
    """Adds text to the system message, or to the first one if the template has no such role."""
    return _instructed(_checked_chat(messages), text, chat_template(vocabulary, with_tools=False))


def chat_template(vocabulary: Vocabulary, *, with_tools: bool) -> str:
    templates = vocabulary.templates
    source = (with_tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise ModelError("the model has no chat template; give a plain prompt (--raw) instead")
    return source


def _instructed(messages: list[Message], text: str, source: str) -> list[Message]:
    first, *others = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *others]
    if tool_support(source).has_system:
        return [{"role": "system", "content": text}, *messages]
    return [first | {"content": f"{text}\n\n{first['content']}"}, *others]


def _checked_chat(messages: object) -> list[Message]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise SettingError("a chat must be a list of at least one message")
    return [_checked(message, index) for index, message in enumerate(messages)]


def _checked(message: object, index: int) -> Message:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise SettingError(f'message {index} must be like {{"role": "user", "content": "Hello"}}')
    checked = {key: value for key, value in message.items() if value is not None}
    if checked["role"] == "developer":  # OpenAI's later name for it
        checked["role"] = "system"
    if thoughts := [checked[key] for key in _THOUGHT_KEYS if key in checked]:
        checked.setdefault("thinking", thoughts[0])
        checked["reasoning_content"] = thoughts[0]
    content = message.get("content")
    # Templates test whether this key is present, so an empty one has to be removed.
    if calls := checked.pop("tool_calls", None):
        calls = calls if isinstance(calls, list | tuple) else [None]
        checked["tool_calls"] = [_checked_call(call, index) for call in calls]
        content = "" if content is None else content
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, index) for part in content)
    if not isinstance(content, str):
        raise SettingError(f"the content of message {index} must be a string or text parts")
    return checked | {"content": content}


def _checked_call(call: Any, index: int) -> dict[str, Any]:
    """Templates expect the arguments as a mapping. Those that were cut short stay as text."""
    match call:
        case {"function": {"name": str(), "arguments": str() | Mapping() as given} as function}:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                text = given if isinstance(given, str) else json.dumps(dict(given))
                return {**call, "function": {**function, "arguments": _parsed(text)}}
    raise SettingError(
        f"the tool_calls of message {index} must be a list of calls like "
        '{"function": {"name": "add", "arguments": "{}"}}'
    )


def _parsed(arguments: str) -> dict[str, Any] | str:
    try:
        value = json.loads(arguments or "{}")
    except ValueError:
        return arguments
    return value if isinstance(value, dict) else arguments


def _text_of(part: object, index: int) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise SettingError(f"message {index} has a part that is not text; only text is supported")
