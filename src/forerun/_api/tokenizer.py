"""`model.tokenizer`."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from forerun._api.runtime import Runtime, chat_ids
from forerun._errors import SettingError
from forerun._settings.generation import ReasoningEffort


class Tokenizer:
    """Converts between text and a model's token ids."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text, with the model's start token if it uses one."""
        if not isinstance(text, str):
            raise SettingError(f"text must be a string, not {type(text).__name__}")
        return self._runtime.vocabulary.encode(text, bool(add_special_tokens))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of some ids, control markers included."""
        return self._runtime.vocabulary.decode(self._runtime.token_ids(ids))

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        **template_kwargs: Any,
    ) -> list[int]:
        """The ids of a chat, ready for the assistant's turn. Markers in messages stay text.

        `continue_final_message` and `reasoning_effort` mean what the settings do.
        """
        self._runtime.require_use("completion")
        settings = {"continue_final_message": template_kwargs.pop("continue_final_message", None)}
        # Any other value is a variable that only the template can know.
        if template_kwargs.get("reasoning_effort") in get_args(ReasoningEffort):
            settings["reasoning_effort"] = template_kwargs.pop("reasoning_effort")
        settings |= {"tools": tools, "chat_template_kwargs": template_kwargs}
        return chat_ids(self._runtime.vocabulary, messages, settings)
