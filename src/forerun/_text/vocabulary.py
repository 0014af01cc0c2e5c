"""A tokenizer, with what generation needs beyond encoding and decoding."""

import functools
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, processors

from forerun._errors import ModelError, SettingError
from forerun._text.thought_formats import ThoughtFormat, thought_format

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@functools.cache
def _byte_of_symbol() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as characters from 256 on."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


class BrokenTemplate(str):
    """The reason why a chat template could not be read, kept in its place until a chat needs it."""


def wrapping(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids that a tokenizer puts before and after a text when it adds special tokens."""
    if not tokenizer.num_special_tokens_to_add(False):
        return [], []
    encoding = _encoding(tokenizer, "a", True)
    own = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    ids = list(encoding.ids)
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else (ids, [])


def set_wrapping(
    tokenizer: Tokenizer, before: Sequence[int | None], after: Sequence[int | None]
) -> None:
    """None stands for a token that the vocabulary lacks, and is left out."""
    first, last = ([(f"<{id}>", id) for id in ids if id is not None] for ids in (before, after))
    template = [*(name for name, _ in first), "$A", *(name for name, _ in last)]
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=first + last)


class Vocabulary:
    def __init__(
        self,
        tokenizer: Tokenizer,
        named_tokens: Mapping[str, str],
        end_tokens: set[int],
        templates: Mapping[str, str],
    ) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        self.named_tokens = named_tokens  # such as bos_token, for the chat template
        self.end_tokens = end_tokens
        self.templates = templates  # by name; "default" is the usual one
        self._bytes: dict[int, bytes] = {}
        # A random string that no input will contain. It marks placeholders in rendered text.
        self._nonce = "Z" + secrets.token_hex(12)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return _encode(self.tokenizer, text, add_special_tokens)

    def encode_continuation(self, text: str) -> list[int]:
        """Ids that add exactly `text`, even if the tokenizer starts every text with a space."""
        ids = self.encode(text, False)
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        lead, both = self.encode("\n", False), self.encode("\n" + text, False)
        return both[len(lead) :] if both[: len(lead)] == lead else ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text: perhaps a leading space, perhaps part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def encode_rendered(self, render: Callable[[Any], str], data: Any) -> list[int]:
        """The ids of render(data). Control markers count only if they do not come from `data`.

        `render` gets a copy with placeholders for those, so any marker that it writes is trusted.
        """
        markers = list(self._markers)
        escaped = False

        def escape(match: re.Match[str]) -> str:
            nonlocal escaped
            escaped = True
            return f"{self._nonce}t{markers.index(match[0])}Z"

        text = render(map_strings(data, lambda text: self._marker_pattern.sub(escape, text)))
        if not escaped:
            return self.encode(text, False)
        text = self._marker_pattern.sub(lambda match: self._alias(match[0]), text)
        text = re.sub(rf"{self._nonce}t(\d+)Z", lambda match: markers[int(match[1])], text)
        tokenizer, real_ids = self._alias_tokenizer
        return [real_ids.get(token, token) for token in _encode(tokenizer, text, False)]

    @functools.cached_property
    def added_tokens(self) -> frozenset[str]:
        return frozenset(t.content for t in self.tokenizer.get_added_tokens_decoder().values())

    @functools.cached_property
    def thought_format(self) -> ThoughtFormat | None:
        return thought_format(self.templates.values(), sorted(self.added_tokens))

    def _find_bytes(self, token: int) -> bytes:
        piece = self.tokenizer.id_to_token(token)
        if piece is None:
            return b""  # models often have a few more rows than their tokenizers have tokens
        # Decoded after another token, since decoders drop the space at the very start.
        anchor, anchor_text = self._anchor
        text = self.decode([*anchor, token])[len(anchor_text) :]
        if "\ufffd" in text and "\ufffd" not in piece:
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if all(symbol in _byte_of_symbol() for symbol in piece):
                return bytes(_byte_of_symbol()[symbol] for symbol in piece)
        return text.encode()

    @functools.cached_property
    def _anchor(self) -> tuple[list[int], str]:
        ids = self.encode("a", False)
        return ids, self.decode(ids)

    @functools.cached_property
    def _markers(self) -> dict[str, tuple[int, AddedToken]]:
        added = self.tokenizer.get_added_tokens_decoder()
        return {token.content: (id, token) for id, token in added.items() if token.special}

    @functools.cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self._markers, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def _alias(self, marker: str) -> str:
        return f"{self._nonce}c{self._markers[marker][0]}Z"

    @functools.cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that reads markers as text and aliases as markers, with the aliases' real ids.

        Encoding the text between markers piece by piece would get the spaces around them wrong.
        """
        copy = Tokenizer.from_str(self.tokenizer.to_str())
        copy.encode_special_tokens = True
        copy.add_tokens(
            [
                AddedToken(
                    self._alias(marker),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for marker, (_, token) in self._markers.items()
            ]
        )
        aliases = {self._alias(marker): id for marker, (id, _) in self._markers.items()}
        added = copy.get_added_tokens_decoder().items()
        return copy, {id: aliases[token.content] for id, token in added if token.content in aliases}


def _encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    return list(_encoding(tokenizer, text, add_special_tokens).ids)


def _encoding(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    try:
        text.encode()
    except UnicodeError as error:
        raise SettingError(f"the text is not valid Unicode ({error}); use UTF-8") from None
    try:
        if len(text) > 10_000:  # unlike encode, this lets other threads run meanwhile
            return tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0]
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:  # the library raises nothing more specific
        raise ModelError(
            f"the model's tokenizer failed on this text ({error}); "
            "name another with the tokenizer option"
        ) from None


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, Mapping):
        return {map_strings(k, change): map_strings(v, change) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [map_strings(item, change) for item in data]
    return data
