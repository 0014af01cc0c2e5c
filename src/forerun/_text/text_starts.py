"""Tokenizes many texts at once, and of a long one only as much as a model could read."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from forerun._text.vocabulary import tokenizing

# Cutting a text changes its last tokens. WordPiece reads up to 100 characters as one word.
_UNSURE_TOKENS = 128
_CHARACTERS_A_TOKEN = 8  # a first guess, on the safe side
_COUNTED = 1 << 16  # a text of this many characters is counted exactly for an error's message
_AT_ONCE = 1 << 18  # characters; the tokenizer takes hundreds of bytes for each


class TextStart(NamedTuple):
    ids: list[int]  # without special tokens
    text: str | None  # what was read; None if the ids were given
    whole: bool = True


def most_characters(tokens: int) -> int:
    """No text is read beyond this. One that has too few tokens by then is mostly blank."""
    return max(_AT_ONCE, 64 * tokens)


def text_starts(
    tokenizer: Tokenizer, texts: Sequence[str], prefix: str, tokens: int, *, count: bool
) -> Iterator[TextStart]:
    """Of each text with the prefix before it: all of it, or more than `tokens` tokens.

    The exception is a text that goes on beyond `most_characters`.
    """
    enough = tokens + _UNSURE_TOKENS
    size = max(_CHARACTERS_A_TOKEN * enough, _COUNTED if count else 0)
    for group in _groups(texts, size):
        starts = [text[:size] for text in group]
        found = _encoded(tokenizer, [prefix + start for start in starts] if prefix else starts)
        for text, start, ids in zip(group, starts, found, strict=True):
            while len(ids) <= enough and len(start) < min(len(text), most_characters(tokens)):
                start = text[: min(4 * len(start), most_characters(tokens))]
                (ids,) = _encoded(tokenizer, [prefix + start])
            yield TextStart(ids, start, len(start) == len(text))


def _groups(texts: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    first = characters = 0
    for stop, text in enumerate(texts, 1):
        characters += min(len(text), size) + 16
        if characters >= _AT_ONCE or stop == len(texts):
            yield texts[first:stop]
            first, characters = stop, 0


def _encoded(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    with tokenizing("these texts"):
        return [each.ids for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
