"""A prompt in the forms that the engine needs."""

import array
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from forerun._cache.hashes import PageHashes
from forerun._cache.layout import SLACK
from forerun._formats.pictures import Picture

NO_ADAPTER = -1
_ROW_KEY, _LEAD_KEY, _TOKEN_BITS = 1 << 30, 1 << 29, 19


class PlacedPicture(NamedTuple):
    picture: Picture
    runs: tuple[range, ...]  # the slots of its rows, in order
    grid: tuple[int, int] | None  # as in its layout
    bidirectional: bool  # a row sees all of its run, which therefore has to be in one step


class Sharing(NamedTuple):
    """Whose cached work a prompt may use."""

    salt: bytes = b""  # that of the prompts with the same salt
    private: bool = False  # no later prompt will have this salt
    adapter: int = NO_ADAPTER  # which the salt stands for too


class SharedPrompt:
    """What a prompt's samples share. Made on the caller's thread, since that reads every token."""

    def __init__(
        self,
        tokens: list[int],
        sharing: Sharing,
        page_tokens: int,
        pictures: Sequence[PlacedPicture] = (),
    ) -> None:
        self.tokens = tokens  # never changed
        self.sharing, self.pictures = sharing, pictures
        self.packed = array.array("i", tokens)
        self.keys = _keys(tokens, pictures) if pictures else tokens  # the cache goes by these
        self._page_tokens, self._hashes = page_tokens, PageHashes(sharing.salt)
        self._hashes.chain(self.keys if pictures else self.packed, page_tokens)

    @property
    def salt(self) -> bytes:
        return self.sharing.salt

    def hashes(self) -> PageHashes:
        """For one sequence to extend."""
        return self._hashes.copy()

    def draft_hashes(self, page_tokens: int) -> PageHashes:
        """A draft model sees no pictures, and an exported program's has other pages than it."""
        is_alike = page_tokens == self._page_tokens and not self.pictures
        return self.hashes() if is_alike else PageHashes(self.salt)


def _keys(tokens: list[int], pictures: Sequence[PlacedPicture]) -> list[int]:
    """The tokens, with 30 more bits of a picture's digest in place of each of its rows.

    A match may end after any row, and in a large batch two pictures would have the same first key.
    So each of the last few tokens before the rows keeps its id, and gets 10 more bits beside it.
    """
    keys = tokens[:]
    for placed in pictures:
        slots = [slot for run in placed.runs for slot in run]
        stream = hashlib.shake_128(placed.picture.digest).digest(4 * (len(slots) + SLACK))
        bits = array.array("I", stream).tolist()
        for slot in range(max(0, slots[0] - SLACK), slots[0]):
            if not keys[slot] >> _TOKEN_BITS:
                keys[slot] |= _LEAD_KEY | bits.pop() >> 22 << _TOKEN_BITS
        for slot, number in zip(slots, bits, strict=False):
            keys[slot] = _ROW_KEY | number >> 2
    return keys
