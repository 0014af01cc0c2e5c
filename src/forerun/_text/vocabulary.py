"""A tokenizer, with what generation needs beyond encoding and decoding."""

import bisect
import contextlib
import functools
import itertools
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Encoding, Tokenizer, processors

from forerun._cache.prefix_index import common_length
from forerun._errors import ModelError, SettingError
from forerun._models.vision.base import Vision
from forerun._text.infill_formats import InfillFormat, infill_format
from forerun._text.literals import any_of, byte_of_symbol
from forerun._text.room import Room
from forerun._text.thought_formats import ThoughtFormat, thought_format

if TYPE_CHECKING:
    from forerun._text.token_bound import TokenBound

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_SHORT_BYTES = 2**17  # a text this short is cheap to tokenize, whether it fits or not
# The tokenizer takes hundreds of bytes for each token. Of texts with more characters than these,
# it gets only two at a time, and only one.
_MEDIUM_CHARACTERS, _LONG_CHARACTERS = 10_000, 2**19
_LARGE_PICTURE = 4096, 4096  # its layout has every marker that any has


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
        self.default_system: str | None = None  # the model's own, if it is not in its template
        self._vision: Vision | None = None
        self.picture_row = ""  # the token that spells each of a picture's rows
        self._bytes: dict[int, bytes] = {}
        # A random string that no input will contain. It marks placeholders in rendered text.
        self._nonce = "Z" + secrets.token_hex(12)
        self._medium_turn, self._long_turn = threading.Semaphore(2), threading.Lock()

    @property
    def vision(self) -> Vision | None:
        """How pictures appear in a prompt, if they may."""
        return self._vision

    @vision.setter
    def vision(self, vision: Vision | None) -> None:
        """Its markers become control tokens, which no message's text can spell."""
        self._vision = vision
        if not vision:
            return
        picture, row, row_id = vision.markers
        spelt = picture + vision.layout(*_LARGE_PICTURE).text.replace(row, "")
        if row_id is not None and self.tokenizer.token_to_id(row) is None:
            # A file may lack a token that the model never looks up.
            row = self.tokenizer.id_to_token(row_id) or row
        self.picture_row = row
        added = self.tokenizer.get_added_tokens_decoder().values()
        texts = {*re.findall(r"<[^<>\s]+>", spelt), row} - {t.content for t in added if t.special}
        changed = [
            AddedToken(text, special=True, normalized=False)
            for text in sorted(texts)
            if self.tokenizer.token_to_id(text) is not None
        ]
        if changed:
            self.tokenizer.add_tokens(changed)
            for name, member in vars(Vocabulary).items():
                if isinstance(member, functools.cached_property):
                    vars(self).pop(name, None)

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._encode(self.tokenizer, text, add_special_tokens)

    def refuse_if_far_too_long(self, text: str, room: Room, *, aliased: bool = False) -> None:
        """Does not tokenize the text, so one that passes may still be too long."""
        if self.is_far_too_long(text, room, aliased=aliased):
            raise room.early_refusal(room.most_counted(text))

    def is_far_too_long(self, text: str, room: Room, *, aliased: bool = False) -> bool:
        most = room.most_counted(text)
        if _utf8_size(text) <= max(most, _SHORT_BYTES):
            return False
        aliases = {self._alias(m): t for m, (_, t) in self._markers.items()} if aliased else None
        return bool(self._bound and self._bound.exceeds(text, most, aliases))

    def encode_continuation(self, text: str) -> list[int]:
        """Ids that add exactly `text`, even if the tokenizer starts every text with a space."""
        return self._continuation(text, lambda text: self.encode(text, False))

    def encode_plain(self, text: str, *, starts_text: bool) -> list[int]:
        """Reads control markers and the marks of a gap as the characters that spell them."""
        tokenizer, real_ids = self._plain_tokenizer

        def encode(text: str) -> list[int]:
            return [real_ids.get(token, token) for token in self._encode(tokenizer, text, False)]

        return encode(text) if starts_text else self._continuation(text, encode)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text: perhaps a leading space, perhaps part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token)
        return self._bytes[token]

    def escaped(self, data: Any, room: Room | None = None) -> Any:
        """A copy with placeholders for control markers, which `encode_rendered` reads as text."""
        count = itertools.count(1)

        def escape(match: re.Match[str]) -> str:
            if room and next(count) > room.values:
                raise room.chat_refusal(room.values, "control markers in its text")
            return f"{self._nonce}t{self._markers[match[0]][0]}Z"

        return map_strings(data, functools.partial(self._marker_pattern.sub, escape))

    def resolved(self, text: str, room: Room | None) -> tuple[str, bool]:
        """Text made from `escaped` data as it is tokenized, and whether that takes aliases.

        With `room`, it is refused if it is far too long.
        """
        if aliased := f"{self._nonce}t" in text:
            spelt = self.tokenizer.id_to_token
            text = self._marker_pattern.sub(lambda match: self._alias(match[0]), text)
            text = re.sub(rf"{self._nonce}t(\d+)Z", lambda m: spelt(int(m[1])) or m[0], text)
        if room:
            self.refuse_if_far_too_long(text, room, aliased=aliased)
        return text, aliased

    def encode_rendered(self, text: str, room: Room | None = None) -> list[int]:
        """The ids of text that was made from `escaped` data: any marker in it is trusted."""
        text, aliased = self.resolved(text, room)
        if not aliased:
            return self.encode(text, False)
        tokenizer, real_ids = self._alias_tokenizer
        return [real_ids.get(token, token) for token in self._encode(tokenizer, text, False)]

    def tokens_before(self, text: str, ids: list[int], offsets: Iterable[int]) -> Iterator[int]:
        """For each offset in rendered text, how many of its `ids` stay if the rest is changed.

        Only the text since the last control marker is tokenized again.
        """
        control = {id for id, _ in self._markers.values()}
        matches = list(self._marker_pattern.finditer(text))
        places = [at for at, token in enumerate(ids) if token in control]
        if [ids[at] for at in places] != [self._markers[match[0]][0] for match in matches]:
            matches = []  # as with unknown tokens, the two cannot be paired
        for offset in offsets:
            passed = bisect.bisect(matches, offset, key=re.Match.end)
            start, first = (matches[passed - 1].start(), places[passed - 1]) if passed else (0, 0)
            piece = self.encode_rendered(text[start:offset])
            if piece and piece[-1] not in control:
                piece.pop()  # other text might join it
            yield first + common_length(piece, ids[first : first + len(piece)])

    @functools.cached_property
    def added_tokens(self) -> frozenset[str]:
        return frozenset(t.content for t in self.tokenizer.get_added_tokens_decoder().values())

    @functools.cached_property
    def thought_format(self) -> ThoughtFormat | None:
        return thought_format(self.templates.values(), sorted(self.added_tokens))

    @functools.cached_property
    def infill_format(self) -> InfillFormat | None:
        token_of = self.tokenizer.token_to_id
        return infill_format(self.named_tokens, lambda mark: token_of(mark) is not None)

    def _continuation(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        ids = encode(text)
        if b"".join(map(self.token_bytes, ids)) == text.encode():
            return ids
        lead, both = encode("\n"), encode("\n" + text)
        return both[len(lead) :] if both[: len(lead)] == lead else ids

    def _encode(self, tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        """Long texts take turns, so that their memory does not add up."""
        turn = self._long_turn if len(text) > _LONG_CHARACTERS else self._medium_turn
        with turn if len(text) > _MEDIUM_CHARACTERS else contextlib.nullcontext():
            return list(_encoding(tokenizer, text, add_special_tokens).ids)

    @functools.cached_property
    def _bound(self) -> "TokenBound | None":
        from forerun._text.token_bound import token_bound  # NumPy is slow to import

        return token_bound(self.tokenizer)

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
            if all(symbol in byte_of_symbol() for symbol in piece):
                return bytes(byte_of_symbol()[symbol] for symbol in piece)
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
        return any_of(frozenset(self._markers))

    def _alias(self, marker: str) -> str:
        return f"{self._nonce}c{self._markers[marker][0]}Z"

    @functools.cached_property
    def _alias_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """A copy that reads markers as text and aliases as markers, with the aliases' real ids.

        Encoding the text between markers piece by piece would get the spaces around them wrong.
        """
        added = self.tokenizer.get_added_tokens_decoder()
        aliases = {
            id: AddedToken(
                self._alias(marker),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for marker, (id, token) in self._markers.items()
        }
        return self._copy_with([*sorted(added.items()), *aliases.items()])

    @functools.cached_property
    def _plain_tokenizer(self) -> tuple[Tokenizer, dict[int, int]]:
        """Qwen's files do not call the marks of a gap special, so they are left out by name."""
        marks = self.infill_format.marks if self.infill_format else frozenset()
        added = sorted(self.tokenizer.get_added_tokens_decoder().items())
        return self._copy_with([(id, token) for id, token in added if token.content not in marks])

    def _copy_with(self, pairs: list[tuple[int, AddedToken]]) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer with only these added tokens, and their real ids by the ids that it gives."""
        own = self.tokenizer
        copy = Tokenizer(own.model)  # which is shared: reading a large one again takes seconds
        copy.normalizer, copy.pre_tokenizer = own.normalizer, own.pre_tokenizer
        copy.encode_special_tokens = True
        copy.add_tokens([token for _, token in pairs])
        ids = {token.content: id for id, token in pairs}
        return copy, {id: ids[t.content] for id, t in copy.get_added_tokens_decoder().items()}


def _utf8_size(text: str) -> int:
    try:
        return len(text) if text.isascii() else len(text.encode())
    except UnicodeError as error:
        raise SettingError(f"the text is not valid Unicode ({error}); use UTF-8") from None


@contextlib.contextmanager
def tokenizing(what: str) -> Iterator[None]:
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # a panic in the library is no Exception
        raise ModelError(
            f"the model's tokenizer failed on {what} ({error}); "
            "name another with the tokenizer option"
        ) from None


def _encoding(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Encoding:
    _utf8_size(text)
    with tokenizing("this text"):
        if len(text) > _MEDIUM_CHARACTERS:  # unlike encode, this lets other threads run meanwhile
            return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, str):
        return change(data)
    if isinstance(data, dict | Mapping):  # the first is much quicker to test
        return {map_strings(k, change): map_strings(v, change) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [map_strings(item, change) for item in data]
    return data
