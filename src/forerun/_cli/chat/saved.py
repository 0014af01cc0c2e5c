"""Saved chats: a JSON list of OpenAI-style messages, which every later release must open."""

import json
import os
from pathlib import Path

from forerun import ForerunError
from forerun._cli.chat.conversation import PICTURE, Message
from forerun._cli.inputs import read_input, typed_path
from forerun._formats.atomic import explaining_writes, replacing
from forerun._formats.pictures import is_data_url
from forerun._text.picture_parts import PICTURE_TYPES

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def read_chat(name: str) -> list[Message]:
    """Keys that we do not know are kept, so that saving again loses none."""
    path = typed_path(name)
    try:
        value = json.loads(read_input(str(path)))
    except (ValueError, RecursionError) as error:
        raise ForerunError(f"{name} is not valid JSON ({error}); mend it") from None
    messages = value.get("messages") if isinstance(value, dict) else value
    if not isinstance(messages, list):
        raise ForerunError(f"{name} is not a saved chat; it must be a list like [{_EXAMPLE}]")
    for number, message in enumerate(messages, 1):
        if _points_elsewhere(message):
            raise ForerunError(
                f"message {number} of {name} has a picture that is not in the file, and a saved "
                "chat never opens a path or a URL; put it there as "
                '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
            )
        if not _is_message(message):
            raise ForerunError(
                f"message {number} of {name} needs a role and text, as in {_EXAMPLE}"
            )
    return messages


def write_chat(name: str, messages: list[Message]) -> None:
    """Replaces the file atomically, but refuses if it holds something other than a chat."""
    path, text = typed_path(name), json.dumps(messages, ensure_ascii=False, indent=2) + "\n"
    with explaining_writes(name):
        if path.exists():
            _require_replaceable(name, path)
        with replacing(path) as partial:
            # For half a surrogate pair, Python's escape is also JSON's.
            partial.write_bytes(text.encode(errors="backslashreplace"))


def _is_message(message: object) -> bool:
    match message:
        case {"role": str(), "content": str()}:
            return True
        case {"role": str(), "content": list(parts)}:
            return all(_is_text(part) or _is_picture(part) for part in parts)
        case {"role": str(), "tool_calls": [_, *_], **rest}:
            return rest.get("content") is None
        case {"role": "assistant" | "tool" | "function", "content": None}:
            return True
    return False


def _is_text(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()} | {"type": "refusal", "refusal": str()}:
            return True
    return False


def _is_picture(part: object) -> bool:
    match part:
        case {"type": kind, "image_url": {"url": str(url)} | str(url)} if kind == PICTURE:
            return is_data_url(url)
    return False


def _points_elsewhere(message: object) -> bool:
    match message:
        case {"content": list(parts)}:
            named = (p for p in parts if isinstance(p, dict) and p.get("type") in PICTURE_TYPES)
            return not all(map(_is_picture, named))
    return False


def _require_replaceable(name: str, path: Path) -> None:
    if not path.is_file():
        raise ForerunError(f"{name} is not a regular file; give a name such as chat.json")
    if not os.access(path, os.W_OK):
        raise ForerunError(f"{name} is read-only; give another name")
    try:
        if path.stat().st_size:
            read_chat(name)
    except ForerunError:
        raise ForerunError(
            f"{name} exists and is not a saved chat; give another name, or delete it first"
        ) from None
