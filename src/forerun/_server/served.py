"""A loaded model under one of the server's names, with that name's defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from forerun._api.handle import RequestHandle
from forerun._api.runtime import CHAT_SETTINGS, Runtime, chat_ids
from forerun._api.tokenizer import Tokenizer
from forerun._server import limits
from forerun._server.adapters import chosen_adapter
from forerun._server.fields import UNLIMITED, Object
from forerun._server.pictures import Messages as Messages
from forerun._server.pictures import Pictures
from forerun._settings.layers import overridden

_ONLY_FOR_CHATS = (*CHAT_SETTINGS, "tools", "tool_choice", "parallel_tool_calls")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServedModel:
    """Each request has its own."""

    name: str  # as clients know it
    runtime: Runtime
    tokenizer: Tokenizer
    defaults: Mapping[str, Any]  # settings from the server's flags and the preset
    pictures: Pictures
    system: str | None = None  # the preset's or the model's, for a chat that has none

    def settings(self, given: Mapping[str, Any], messages: Messages | None) -> Object:
        """A request's settings over the defaults. `messages` is None for a raw prompt."""
        dropped = set(_ONLY_FOR_CHATS if messages is None else ())
        if messages and messages[-1].get("role") != "assistant":
            dropped.add("continue_final_message")  # as a default, it is for the chats that it suits
        kept = {name: value for name, value in self.defaults.items() if name not in dropped}
        settings = overridden(kept, given)
        if variables := kept.get("chat_template_kwargs"):
            settings["chat_template_kwargs"] = variables | settings["chat_template_kwargs"]
        if settings.get("lora"):
            settings["lora"] = chosen_adapter(self.runtime, settings["lora"])
        if settings.get("max_tokens") == UNLIMITED:
            settings["max_tokens"] = None
        return settings

    def prompt(self, messages: Messages) -> Messages:
        """A chat as the model gets it."""
        return self.with_system(self.pictures.admitted(messages))

    def with_system(self, messages: Messages) -> Messages:
        if self.system is None or (messages and messages[0].get("role") in ("system", "developer")):
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def chat(self, messages: Messages, given: Mapping[str, Any], called: float) -> RequestHandle:
        """One answer to a chat, not yet started."""
        settings = self.settings(given, messages)
        return self.runtime.generation([self.prompt(messages)], settings, called=called)

    def chat_ids(self, messages: Messages, given: Mapping[str, Any]) -> list[int]:
        """The prompt of `chat`. Clients count one to see how much to drop, so it need not fit."""
        room = dataclasses.replace(self.runtime.room, counted=limits.COUNTED)
        settings = self.settings(given, messages)
        return chat_ids(self.runtime.vocabulary, self.prompt(messages), settings, room)
