"""The pictures of a request."""

import os
import re
from pathlib import Path
from typing import Any

from forerun import SettingError

Message = dict[str, Any]

_PATH_KEYS = ("image", "path")
_URL = re.compile(r"(?i)data:|\w+://")


def with_images(prompt: object, images: object) -> list[Message]:
    """The message for a prompt and its `images`."""
    images = [images] if isinstance(images, str) else images
    if not (isinstance(prompt, str) and isinstance(images, list)):
        raise SettingError(
            'images goes with a prompt, as in {"prompt": "What is it?", "images": ["cat.png"]}; '
            "in messages, a picture is a part of the content"
        )
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": prompt}]}]


def anchored(messages: list[Message], folder: Path) -> list[Message]:
    """With pictures' paths that mean the same to a worker, whose own folder is another."""
    return [
        message | {"content": [_anchored(part, folder) for part in message["content"]]}
        if isinstance(message.get("content"), list)
        else message
        for message in messages
    ]


def _anchored(part: Any, folder: Path) -> Any:
    if not (isinstance(part, dict) and part.get("type") == "image"):
        return part
    return part | {
        key: str(folder / os.path.expanduser(path))  # noqa: PTH111 - Path's raises for a bad user
        for key in _PATH_KEYS
        if isinstance(path := part.get(key), str) and path and not _URL.match(path)
    }
