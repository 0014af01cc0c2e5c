"""From the text on both sides of a gap to the ids of a prompt."""

from collections.abc import Sequence
from typing import NamedTuple

from forerun._errors import setting_error
from forerun._text.infill_formats import InfillFormat
from forerun._text.room import Room
from forerun._text.vocabulary import Vocabulary, wrapping

# The layout needs names that no request gives. These are llama.cpp's, so that answers compare.
_REPOSITORY, _EDITED_FILE = "myproject", "filename"


class OtherFile(NamedTuple):
    """Text from elsewhere in the project, which the model reads first."""

    name: str
    text: str


class InfillIds(list[int]):
    """A prompt that has the marks of a gap, so that any such mark ends its answer."""

    dropped_files = 0  # the first ones, for lack of room
    gap_start = 0  # the tokens before it stay the same while the user types


def infill_ends(vocabulary: Vocabulary) -> set[int]:
    return {_id(vocabulary, mark) for mark in required_format(vocabulary).marks}


def infill_ids(
    vocabulary: Vocabulary,
    prefix: str,
    suffix: str,
    room: Room,
    files: Sequence[OtherFile] = (),
    answer_tokens: int = 1,
) -> InfillIds:
    """Of `files`, only as many of the last are kept as leave room for `answer_tokens`."""
    format = required_format(vocabulary)

    def marked(mark: str, text: str = "", *, starts_text: bool = False) -> list[int]:
        ids = vocabulary.encode_plain(text, starts_text=starts_text)
        return [_id(vocabulary, mark), *ids] if mark else ids

    vocabulary.refuse_if_far_too_long(prefix + suffix, room)
    before, after = marked(format.prefix, prefix, starts_text=True), marked(format.suffix, suffix)
    gap = after + before if format.suffix_first else before + after + marked(format.middle)
    start = wrapping(vocabulary.tokenizer)[0]

    opening = marked(format.repository, f"{_REPOSITORY}\n") if format.repository else []
    closing = marked(format.file, f"{_EDITED_FILE}\n" if format.file else "\n\n")
    left = room.tokens - answer_tokens - sum(map(len, (start, opening, closing, gap)))
    kept: list[list[int]] = []
    for name, text in reversed(files):
        headed = f"{name}\n{text}" if format.file else f"\n\n--- {name} ---\n\n{text}"
        if vocabulary.is_far_too_long(headed, room):
            break
        ids = marked(format.file, headed)
        if (left := left - len(ids)) < 0:
            break
        kept.append(ids)
    others = [*opening, *(id for ids in reversed(kept) for id in ids), *closing] if kept else []
    prompt = InfillIds(start + others + gap)
    prompt.dropped_files, prompt.gap_start = len(files) - len(kept), len(prompt) - len(gap)
    return prompt


def required_format(vocabulary: Vocabulary) -> InfillFormat:
    if not vocabulary.infill_format:
        raise setting_error(
            "suffix",
            "this model has no tokens for filling in the middle, which a suffix needs; use a model "
            "that has them, such as Qwen2.5-Coder, Qwen3 or Granite",
        )
    return vocabulary.infill_format


def _id(vocabulary: Vocabulary, mark: str) -> int:
    id: int | None = vocabulary.tokenizer.token_to_id(mark)
    assert id is not None
    return id
