"""Every message of a chat, and the part of them that the model still sees."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

PICTURE = "image_url"  # the type of such a part

_SYSTEM_ROLES = ("system", "developer")
_MOST_RESERVED = 1024  # tokens kept free for an answer whose length is not set


@dataclass
class Conversation:
    """A turn is a user's message and everything up to the next one."""

    messages: list[Message] = field(default_factory=list)
    dropped: int = 0  # the oldest turns: saved, but no longer sent

    @property
    def system(self) -> str | None:
        return text_of(self.messages[0]) if self._has_system() else None

    @system.setter
    def system(self, text: str | None) -> None:
        new = [] if text is None else [{"role": "system", "content": text}]
        self.messages = new + self.messages[self._has_system() :]

    @property
    def turn_starts(self) -> list[int]:
        return [index for index, message in enumerate(self.messages) if message["role"] == "user"]

    def prompt(self, dropped: int | None = None) -> list[Message]:
        """The messages that the model sees. System messages are kept even in dropped turns."""
        dropped = self.dropped if dropped is None else dropped
        first = self.turn_starts[dropped] if dropped else 0
        kept = [message for message in self.messages[:first] if message["role"] in _SYSTEM_ROLES]
        return kept + self.messages[first:]

    def fit(self, count: Callable[[list[Message]], int], room: int, wanted: int | None) -> None:
        """Drops turns, never the last, if an answer of `wanted` tokens might not fit in `room`."""
        limit = room - max(1, min(wanted or _MOST_RESERVED, room // (2 if wanted else 4)))
        if count(self.prompt()) <= limit:
            return
        # A drop invalidates the prefix cache, so make room for several turns at once.
        self.dropped = bisect.bisect_left(
            range(len(self.turn_starts) - 1),
            True,
            lo=self.dropped,
            key=lambda dropped: count(self.prompt(dropped)) <= limit * 3 // 4,
        )

    def _has_system(self) -> bool:
        return bool(self.messages) and self.messages[0]["role"] in _SYSTEM_ROLES


def text_of(message: Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part[part["type"]] for part in content if part["type"] != PICTURE)


def pictures_in(*messages: Message) -> int:
    contents = (message.get("content") for message in messages)
    return sum(part["type"] == PICTURE for c in contents if isinstance(c, list) for part in c)


def without_pictures(messages: list[Message]) -> list[Message]:
    return [m | {"content": text_of(m)} if pictures_in(m) else m for m in messages]


def with_answer(messages: list[Message], reasoning: str, text: str) -> list[Message]:
    """A last message that is an assistant's grows by the answer."""
    *earlier, reply = messages
    if reply["role"] != "assistant":
        earlier, reply = messages, {"role": "assistant"}
    if pictures_in(reply):
        reply = reply | {"content": [*reply["content"], {"type": "text", "text": text}]}
    else:
        reply = reply | {"content": text_of(reply) + text}
    if reasoning:
        reply["reasoning_content"] = (reply.get("reasoning_content") or "") + reasoning
    return [*earlier, reply]
