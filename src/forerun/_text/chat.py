"""From OpenAI-style messages to the ids of a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun._errors import ModelError, SettingError
from forerun._text.vocabulary import Vocabulary


def encode_chat(
    vocabulary: Vocabulary,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    keywords: Mapping[str, Any],
) -> list[int]:
    from forerun._text.template import render  # Jinja is slow to import

    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise SettingError("a chat must be a list of at least one message")
    templates = vocabulary.templates
    source = (tools and templates.get("tool_use")) or templates.get("default")
    if not source:
        raise ModelError("the model has no chat template; give a plain prompt (--raw) instead")
    if taken := {"messages", "tools"} & keywords.keys():
        raise SettingError(f"chat_template_kwargs cannot set {taken.pop()!r}")
    checked = [_checked(message, index) for index, message in enumerate(messages)]
    fixed = {"add_generation_prompt": True, "documents": None, **vocabulary.named_tokens}
    given = {**keywords, "messages": checked, "tools": tools}
    return vocabulary.encode_rendered(lambda data: render(source, fixed | data), given)


def _checked(message: object, index: int) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise SettingError(f'message {index} must be like {{"role": "user", "content": "Hello"}}')
    content = message.get("content")
    if content is None and message.get("tool_calls"):
        content = ""
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, index) for part in content)
    if not isinstance(content, str):
        raise SettingError(f"the content of message {index} must be a string or text parts")
    return {**message, "content": content}


def _text_of(part: object, index: int) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise SettingError(f"message {index} has a part that is not text; only text is supported")
