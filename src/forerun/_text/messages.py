"""Checks OpenAI-style messages, and gives them the one form that chat templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from forerun._errors import SettingError
from forerun._settings.sizes import JSON_VALUES, count_json, count_values
from forerun._settings.structure import without_lone_surrogates
from forerun._text.picture_marks import PictureMarks
from forerun._text.picture_parts import PICTURE_TYPES
from forerun._text.room import Room
from forerun._text.vocabulary import map_strings

Message = dict[str, Any]

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")  # the first wins, as in transformers
_PLAIN_ROLES = ("user", "assistant", "system")
_ROLES = {"developer": "system", "function": "tool"}  # OpenAI's later and earlier names


def checked_chat(
    messages: object, marks: PictureMarks, room: Room | None = None, tools: object = None
) -> list[Message]:
    """Copies, in which content is text and any `tool_calls` are a list that is not empty.

    Pictures go to `marks`. With `room`, the chat and the tools that go with it are first held to
    its limits.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise SettingError("a chat must be a list of at least one message")
    if room:
        _require_small(messages, tools, room)
    return [_checked(message, index, marks) for index, message in enumerate(messages)]


def thought_of(message: Message) -> str:
    thought = message.get("reasoning_content")
    return thought if isinstance(thought, str) else ""


def joined(*texts: str, gap: str = "\n\n") -> str:
    return gap.join(filter(None, texts))


def _require_small(messages: Sequence[Any], tools: object, room: Room) -> None:
    """Checking and rendering take time for each message and value, so these are counted first."""
    if len(messages) > room.messages:
        _checked(messages[0], 0, PictureMarks())  # a list of something else is told so
        raise room.chat_refusal(room.messages, "messages")
    left = room.values - count_values(tools, room.values)
    unwritten = JSON_VALUES  # a client's own data, such as embeddings, which take no room
    for message in messages:
        if left < 0 or not isinstance(message, dict | Mapping):
            break
        left -= len(message) - ("role" in message) - ("content" in message)
        for key, value in message.items() if left >= 0 else ():
            if key in ("tool_calls", "function_call"):
                left -= count_values(value, left)
                left -= _values_in_arguments(value) if left >= 0 else 0
            elif key not in ("role", "content"):
                unwritten -= count_values(value, unwritten)
                if unwritten < 0:
                    raise SettingError(
                        f"the messages' other fields, such as {str(key)[:100]!r}, have over "
                        f"{JSON_VALUES:,} values; leave them out"
                    )
    if left < 0:
        raise room.chat_refusal(room.values, "fields and values in its tools and calls")


def _values_in_arguments(calls: object) -> int:
    """Of the arguments that are still JSON text."""
    count = 0
    for call in calls if isinstance(calls, list | tuple) else [{"function": calls}]:
        match call:
            case {"function": {"arguments": str(text)}}:
                count += count_json(text)[0]
    return count


def _checked(message: object, index: int, marks: PictureMarks) -> Message:
    if type(message) is dict and len(message) == 2:  # the usual form needs little
        role, content = message.get("role"), message.get("content")
        if role in _PLAIN_ROLES and type(content) is str:
            return message | {"content": without_lone_surrogates(content)}
    if not isinstance(message, dict | Mapping) or not isinstance(message.get("role"), str):
        raise SettingError(f'message {index} must be like {{"role": "user", "content": "Hello"}}')
    checked = {key: value for key, value in message.items() if value is not None}
    role = checked["role"] = _ROLES.get(checked["role"], checked["role"])
    if thoughts := [checked[key] for key in THOUGHT_KEYS if key in checked]:
        checked.setdefault("thinking", thoughts[0])
        checked["reasoning_content"] = thoughts[0]
    # Templates test whether this key is present, so an empty one has to be removed.
    calls = checked.pop("tool_calls", None) or []
    calls = list(calls) if isinstance(calls, list | tuple) else [None]
    if function := checked.pop("function_call", None):
        calls.append({"type": "function", "function": function})
    if calls:
        checked["tool_calls"] = [_checked_call(call, index) for call in calls]
    # In any other message, content that is not even named is more likely misspelt.
    may_be_empty = "content" in message or role in ("assistant", "tool")
    content = checked.get("content", "" if may_be_empty else None)
    if isinstance(content, list | tuple):
        content = "".join(_text_of(part, index, marks) for part in content)
    if not isinstance(content, str):
        raise SettingError(f"the content of message {index} must be a string or a list of parts")
    refusal = checked.pop("refusal", "")
    if not isinstance(refusal, str):
        raise SettingError(f"the refusal of message {index} must be a string")
    checked["content"] = content if refusal == content else joined(content, refusal)
    try:
        return dict(map_strings(checked, without_lone_surrogates))
    except RecursionError:
        raise SettingError(f"there are too many levels of nesting in message {index}") from None


def _checked_call(call: Any, index: int) -> dict[str, Any]:
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:
            function = {"name": name, "arguments": {"input": text}}
            others = {key: value for key, value in call.items() if key != "custom"}
            return others | {"type": "function", "function": function}
        case {"function": {"name": str()} as given}:
            with contextlib.suppress(TypeError, ValueError, RecursionError):
                arguments = _arguments(given.get("arguments"))
                return {**call, "function": {**given, "arguments": arguments}}
    raise SettingError(
        f"the tool_calls of message {index} must be a list of calls like "
        '{"function": {"name": "add", "arguments": "{}"}}'
    )


def _arguments(given: object) -> dict[str, Any] | str:
    """Templates expect a mapping. What was cut short, or is no object, stays as text."""
    given = dict(given) if isinstance(given, Mapping) else given
    text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    try:
        value = json.loads(text.strip() or "null")
    except ValueError:
        return text
    return {} if value is None else value if isinstance(value, dict) else text


def _text_of(part: Any, index: int, marks: PictureMarks) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind in PICTURE_TYPES:
            return marks.add(part, index)
    raise SettingError(
        f"message {index} has a part that is not text or a picture; the types are text, image_url "
        "and image"
    )
