"""Proves that a text has too many tokens, at a small part of the cost of tokenizing it.

It follows the tokenizer up to the point where the text is the tokens' spellings in a row, and
asks `TokenCover` about that. What the tokenizer might drop is left out of both the text and the
spellings, so the bound holds for every text. A tokenizer that it cannot follow gets no bound.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, models

from forerun._text.literals import any_of, byte_of_symbol
from forerun._text.steps import Step, flat_steps
from forerun._text.token_cover import SEPARATOR, TokenCover

Markers = Mapping[str, AddedToken]  # by spelling

_PIECE = 2**16  # characters worked on at a time
_CUT_TOKENS = 64  # given up at each cut, which may split a token or what a normalizer would join
_BATCH = 2**14  # tokens
_LONG_TOKEN = 32  # characters
_MARKER = SEPARATOR.decode(errors="surrogateescape")  # stands for one, and is in no other token

_FORMS = {"NFC", "NFD", "NFKC", "NFKD"}
# What these make of a character depends only on its neighbours, or on a run of white space.
_LOCAL = {*_FORMS, "Lowercase", "StripAccents", "Strip", "Prepend", "Nmt", "Precompiled"}
_LOCAL |= {"BertNormalizer", "ByteLevel"}
_RUN = re.compile(r"(\[[^]]+\]|\\?[^.^$])(\+|\{\d,\d?\})?")  # a pattern such as " {2,}"
_DROP_SPACE = {"Whitespace", "WhitespaceSplit", "BertPreTokenizer", "UnicodeScripts"}
_SPLITTERS = {*_DROP_SPACE, "ByteLevel", "Metaspace", "Split", "Digits", "Punctuation"}


def token_bound(tokenizer: Tokenizer) -> "TokenBound | None":
    model = tokenizer.model
    normalizers, splitters = flat_steps(tokenizer.normalizer), flat_steps(tokenizer.pre_tokenizer)
    is_plain_bpe = isinstance(model, models.BPE) and not (
        model.continuing_subword_prefix or model.end_of_word_suffix
    )
    can_follow = (
        (is_plain_bpe or isinstance(model, models.Unigram))  # others make any word one unknown
        and all(map(_is_local, normalizers))
        and all(s["type"] in _SPLITTERS and s.get("behavior") != "Removed" for s in splitters)
        and sum(step["type"] in ("ByteLevel", "Metaspace") for step in splitters) < 2
    )
    return TokenBound(tokenizer, normalizers, splitters) if can_follow else None


class TokenBound:
    def __init__(
        self, tokenizer: Tokenizer, normalizers: list[Step], splitters: list[Step]
    ) -> None:
        self._normalize = _normalizer(tokenizer, normalizers)
        kinds = {step["type"]: step for step in splitters}
        self._space = kinds.get("Metaspace", {}).get("replacement", " ")

        added = list(tokenizer.get_added_tokens_decoder().values())
        # These are cut out before the normalizer runs, and may take the white space beside them.
        self._markers = {t.content: t for t in added if not t.normalized and not t.single_word}
        stripping = {token.content for token in added if token.lstrip or token.rstrip}
        strips = any(step["type"] == "Strip" for step in normalizers)
        self._drops_space = bool(
            kinds.keys() & _DROP_SPACE
            or stripping - self._markers.keys()
            or (strips and any(token.single_word for token in added))
        )

        model, pieces = tokenizer.model, _pieces(tokenizer, self._markers)
        self._lost_bytes, self._unknown, self._unknown_mark = b"", None, ""
        batches = (pieces[at : at + _BATCH] for at in range(0, len(pieces), _BATCH))
        if "ByteLevel" in kinds:
            symbols = byte_of_symbol()
            self._lost_bytes = bytes(
                byte
                for symbol, byte in symbols.items()
                if byte != SEPARATOR[0] and model.token_to_id(symbol) is None
            )
            spellings = (self._spell_symbols(batch) for batch in batches)
        else:
            if not _falls_back_to_bytes(model):
                known = "".join(piece for piece in pieces if len(piece) == 1)
                self._unknown = re.compile(f"[^{re.escape(known)}{_MARKER}]")
                is_one_each = getattr(model, "unk_token", None) and not model.fuse_unk
                self._unknown_mark = "\0" if is_one_each else ""
            spellings = (SEPARATOR.join(map(self._spell, batch)) for batch in batches)
        contents = [token.content for token in added if token.content not in self._markers]
        extra = SEPARATOR.join(map(self._spell, [*contents, *map(self._normalize, contents)]))
        self._cover = TokenCover([extra, *spellings])

    def exceeds(self, text: str, most: int, aliases: Markers | None = None) -> bool:
        """Whether the text surely has more than `most` tokens. It reads only as far as needed.

        With `aliases`, those stand for the special tokens, whose own spellings are plain text.
        """
        count, size, waiting = 0, 0, []
        for piece in self._normalized(text, aliases):
            waiting.append(piece)
            size += len(piece) + 4  # so that short pieces are counted soon too
            if size >= _PIECE:
                count += self._fewest(waiting)
                if count > most:
                    return True
                size, waiting = 0, []
        return count + self._fewest(waiting) > most

    def _fewest(self, pieces: list[str]) -> int:
        return max(0, self._cover.fewest(self._spell("".join(pieces))) - _CUT_TOKENS)

    def _normalized(self, text: str, aliases: Markers | None) -> Iterator[str]:
        for between, marker in self._segments(text, aliases):
            for start in range(0, len(between), _PIECE):
                yield self._normalize(between[start : start + _PIECE])
            yield marker

    def _segments(self, text: str, aliases: Markers | None) -> Iterator[tuple[str, str]]:
        """The text before each marker, with `_MARKER`; then the rest, with nothing."""
        start, strips = 0, False
        markers = {**self._markers, **(aliases or {})}
        for match in any_of(frozenset(markers)).finditer(text):
            token = markers[match[0]]
            if aliases and token.special and match[0] not in aliases:
                continue
            between = text[start : match.start()]
            between = between.lstrip() if strips else between
            yield between.rstrip() if token.lstrip else between, _MARKER
            start, strips = match.end(), token.rstrip
        yield text[start:].lstrip() if strips else text[start:], ""

    def _spell(self, text: str) -> bytes:
        """The same change for a text and for a token: each character is mapped on its own."""
        text = text.replace(" ", self._space)
        if self._drops_space:
            text = "".join(text.replace(self._space, "").split())
        if self._unknown:
            text = self._unknown.sub(self._unknown_mark, text)
        data = text.encode(errors="surrogateescape")
        return data.translate(None, self._lost_bytes) if self._lost_bytes else data

    def _spell_symbols(self, tokens: list[str]) -> bytes:
        """Tokens of byte-level BPE. One with other characters than its symbols is never made."""
        symbols = {ord(symbol): byte for symbol, byte in byte_of_symbol().items()}
        data = (
            SEPARATOR.decode("latin-1").join(tokens).translate(symbols).encode("latin-1", "ignore")
        )
        if self._drops_space:  # a token may hold part of a character, and so of a wide space
            text = data.decode(errors="surrogateescape")
            data = "".join(text.split()).encode(errors="surrogateescape")
        return data.translate(None, self._lost_bytes)


def _is_local(step: Step) -> bool:
    if step["type"] != "Replace":
        return step["type"] in _LOCAL
    pattern = step["pattern"]
    is_short = 0 < len(pattern.get("String", "")) <= 4 or _RUN.fullmatch(pattern.get("Regex", ""))
    return bool(is_short) and len(step["content"]) <= 4


def _normalizer(tokenizer: Tokenizer, steps: list[Step]) -> Callable[[str], str]:
    """The library's, which also tracks offsets, unless Python can do the same much sooner."""
    if all(step["type"] == "Prepend" or "String" in step.get("pattern", ()) for step in steps):

        def replace(text: str) -> str:
            for step in steps:
                if step["type"] == "Prepend":
                    text = text and step["prepend"] + text
                else:
                    text = text.replace(step["pattern"]["String"], step["content"])
            return text

        return replace
    normalize: Callable[[str], str] = tokenizer.normalizer.normalize_str
    if all(step["type"] in _FORMS for step in steps):
        return lambda text: text if text.isascii() else normalize(text)
    return normalize


def _pieces(tokenizer: Tokenizer, markers: Markers) -> list[str]:
    """The model's tokens, without the markers and long tokens that it never makes from text."""
    model = tokenizer.model
    pieces = list(map(model.id_to_token, range(tokenizer.get_vocab_size(False))))
    if None in pieces:  # the ids have gaps
        pieces = list(tokenizer.get_vocab(False))
    if not isinstance(model, models.BPE) or model.dropout:
        return pieces

    def is_made(piece: str) -> bool:
        """Merges that make a token inside a word also make it alone."""
        try:
            return len(piece) == 1 or len(model.tokenize(piece)) == 1
        except Exception:  # the library raises nothing more specific
            return True

    return [p for p in pieces if (len(p) < _LONG_TOKEN and p not in markers) or is_made(p)]


def _falls_back_to_bytes(model: Any) -> bool:
    """Whether every character is a token, or else has a token for each of its bytes."""
    is_bpe = isinstance(model, models.BPE)
    if not (model.byte_fallback if is_bpe else json.loads(model.__getstate__())["byte_fallback"]):
        return False
    return all(
        model.token_to_id(f"<0x{byte:02X}>") is not None
        or (byte < 128 and model.token_to_id(chr(byte)) is not None)
        for byte in (*range(0xC0), *range(0xC2, 0xF5))  # those of UTF-8
    )
