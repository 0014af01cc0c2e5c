"""The pictures of one request. Every chat passes through here on its way to a model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forerun._errors import setting_error
from forerun._formats.pictures import MOST_BYTES, MOST_PICTURES, MOST_PIXELS, is_data_url
from forerun._server import limits
from forerun._server.fields import Object
from forerun._server.notes import Notes

Messages = Sequence[Mapping[str, Any]]

# For the lists of models. The sizes are those of files, and not of their Base64.
PICTURE_LIMITS = {
    "count": MOST_PICTURES,
    "pixels": MOST_PIXELS,
    "bytes": min(MOST_BYTES, limits.PICTURE_BYTES * 3 // 4),
    "total_bytes": limits.PICTURE_BYTES * 3 // 4,
}
UNSEEN = "[A picture is left out here, because this model cannot see pictures.]"


def picture_at(url: str, detail: object = None) -> Object:
    """Unlike a part of the type `image`, this one can never name a file."""
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def picture_in(text: str) -> Object:
    """From Base64. Clients also send a data URL in its place."""
    return picture_at(text if is_data_url(text) else f"data:;base64,{text}")


def content_of(pieces: Sequence[str | Object]) -> str | list[Object]:
    """A message's content, from texts and picture parts."""
    if len(texts := [piece for piece in pieces if isinstance(piece, str)]) == len(pieces):
        return "".join(texts)
    return [{"type": "text", "text": p} if isinstance(p, str) else p for p in pieces]


def urls_in(messages: Messages) -> Iterator[str]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (part["image_url"]["url"] for part in content if part["type"] != "text")


class Pictures:
    def __init__(self, model: str, *, sees: bool) -> None:
        self._model, self._sees = model, sees
        self.notes = Notes()
        self.size = 0  # of the Base64 that the model has been given

    def admitted(self, messages: Messages) -> Messages:
        """For a model without vision, a tool's picture becomes a line that says so.

        An agent keeps that result in its history, so a refusal would end its session. OpenAI takes
        no picture from a tool, so its clients send one as a user's message after the results.
        """
        chat, self.size = list(messages), 0
        for at, message in enumerate(messages):
            if isinstance(content := message.get("content"), list):
                by_tool = _is_result(message) or (at > 0 and _is_result(messages[at - 1]))
                chat[at] = {**message, "content": [self._part(part, by_tool) for part in content]}
            if message.get("images"):
                problem = 'a picture goes in a message\'s content here, and not in "images"'
                if message["role"] == "user":
                    raise setting_error("prompt", f"{problem}; send a part of the type image_url")
                self.notes.add(f"{problem}, where the model does not see it")
        return chat

    def _part(self, part: Object, by_tool: bool) -> Object:
        if part["type"] == "text":
            return part
        given = part["image_url"]
        if self._sees:
            if given.get("detail") not in (None, "auto"):
                self.notes.add("detail has no effect: --image-max-tokens sets a picture's size")
            self.size += len(given["url"])
            return picture_at(given["url"])
        if not by_tool:
            raise setting_error(
                "prompt",
                f"{self._model} cannot see pictures; leave them out of the chat, or use a model "
                'that has "vision" among its capabilities in /v1/models',
            )
        self.notes.add("this model cannot see the pictures from tools, and is told so instead")
        return {"type": "text", "text": UNSEEN}


def _is_result(message: Mapping[str, Any]) -> bool:
    return message["role"] in ("tool", "function")
