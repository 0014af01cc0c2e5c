"""`model.tokenizer`."""

from collections.abc import Mapping, Sequence
from typing import Any

from forerun._api.runtime import Runtime
from forerun._errors import SettingError
from forerun._text.chat import encode_chat, with_instruction
from forerun._text.vocabulary import BrokenTemplate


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
        """The ids of a chat, ready for the assistant's turn. Markers in messages stay text."""
        return self._encode_chat(messages, tools, template_kwargs)

    def _encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None,
        variables: Mapping[str, Any],
    ) -> list[int]:
        """For variables of any name, even that of a parameter."""
        return encode_chat(self._runtime.vocabulary, messages, tools, variables)

    def _with_instruction(
        self, messages: Sequence[Mapping[str, Any]], text: str
    ) -> list[dict[str, Any]]:
        return with_instruction(self._runtime.vocabulary, messages, text)

    def _bytes(self, token: int) -> bytes:
        """How a token is spelled: perhaps with a leading space, perhaps part of a character."""
        return self._runtime.vocabulary.token_bytes(token)

    def _is_end(self, token: int) -> bool:
        return token in self._runtime.end_tokens

    def _description(self) -> dict[str, str | None]:
        """The named tokens and the chat template, as in a tokenizer_config.json."""
        vocabulary = self._runtime.vocabulary
        template = vocabulary.templates.get("default")
        if isinstance(template, BrokenTemplate):
            template = None
        return {"eos_token": None, **vocabulary.named_tokens, "chat_template": template}
