"""The forms in which a message's part may give a picture."""

import os
import re
from collections.abc import Mapping
from typing import Any

from forerun._errors import SettingError
from forerun._formats.pictures import Picture, is_data_url

PICTURE_TYPES = ("image_url", "image")

_SOURCE_KEYS = ("image", "path", "url", "base64")  # as in transformers
_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_width", "resized_height")


def picture_of(part: Mapping[str, Any], name: str) -> Picture:
    """Only a part of the type `image` ever names a file, so a server must not let that through."""
    if key := next((key for key in _SIZE_KEYS if part.get(key) is not None), None):
        raise SettingError(f"{name} cannot have {key}; resize it, or load with image_max_tokens")
    if part["type"] == "image_url":
        match part.get("image_url"):
            case {"url": str(url)} | str(url):
                return Picture.from_data_url(url, name)
        raise SettingError(
            f'{name} must be like {{"type": "image_url", "image_url": {{"url": "data:..."}}}}'
        )
    match [(key, part[key]) for key in _SOURCE_KEYS if part.get(key) is not None]:
        case [("url", str(url))]:
            return Picture.from_data_url(url, name)
        case [("image" | "base64", str(url))] if is_data_url(url):
            return Picture.from_data_url(url, name)
        case [("base64", str(text))]:
            return Picture.from_base64(text, name)
        case [("image" | "path", str(url))] if re.match(r"(?i)(https?|ftp|file)://", url):
            raise SettingError(
                f"{name} is a URL, which Forerun never fetches; give a path or bytes"
            )
        case [("image" | "path", str() | os.PathLike() as path)]:
            return Picture.from_path(path, name)
        case [("image", bytes() | bytearray() | memoryview() as data)]:
            return Picture(bytes(data), name)
        case [("image", image)] if _is_image(image):
            return Picture(image, name)
    raise SettingError(
        f'{name} must be like {{"type": "image", "image": ...}}, with one path, a file\'s bytes '
        "or a PIL image"
    )


def _is_image(value: object) -> bool:
    from PIL.Image import Image  # slow to import

    return isinstance(value, Image)
