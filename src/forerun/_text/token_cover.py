"""A lower bound on how many tokens of a vocabulary it takes to cover some bytes.

Whichever token covers a position, the rest of that token is the end of some token and starts with
the text's next few bytes. A table of the n-grams inside tokens says how long such a rest can be.
Always jumping that far never falls behind the real tokens, so the jumps are no more than they are.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

SEPARATOR = b"\xff"  # between tokens; UTF-8 never has it
_TABLE_BITS = 22
_LONGEST_GRAM = 256
_ANY = 255  # in the table, for this length or more


class TokenCover:
    def __init__(self, batches: Iterable[bytes]) -> None:
        """Each batch is the bytes of some tokens, with SEPARATOR between them."""
        # By an n-gram's hash, the most bytes from its start to the end of a token that has it.
        # A collision can only lengthen a jump, which keeps the bound true.
        self._table = np.zeros(1 << _TABLE_BITS, np.uint8)
        self._longest = 1
        for batch in batches:
            data = np.frombuffer(batch + SEPARATOR, np.uint8)
            ends = np.flatnonzero(data == SEPARATOR[0])
            rests = np.repeat(ends, np.diff(ends, prepend=-1)) - np.arange(len(data))
            longest, entries = int(rests.max()), np.minimum(rests, _ANY).astype(np.uint8)
            self._longest = max(self._longest, longest)
            for size, slots in _grams(data):
                if size > longest:
                    break
                inside = np.flatnonzero(rests >= size)
                np.maximum.at(self._table, slots[inside], entries[inside])

    def fewest(self, text: bytes) -> int:
        """The text may start and end inside a token."""
        jumps = np.full(len(text), self._longest, np.int32)
        for size, slots in _grams(np.frombuffer(text, np.uint8)):
            rests, ahead = self._table[slots].astype(np.int32), jumps[: len(slots)]
            rests[rests == _ANY] = self._longest
            # A rest that is shorter than the n-gram need not start with it.
            np.minimum(ahead, np.maximum(rests, size - 1), out=ahead)
            if ahead.max() < 2 * size:  # longer n-grams would tell no more
                break
        count, at, end, lengths = 0, 0, len(text), jumps.data
        while at < end:
            at += lengths[at]
            count += 1
        return count


def _grams(data: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray[np.uint32]]]:
    """For n = 2, 4, 8 and so on: n, and the table's slot for the n bytes from each position."""
    hashes, half = data.astype(np.uint32) + np.uint32(1), 1
    while half < min(_LONGEST_GRAM, len(hashes)):
        hashes = (hashes[:-half] * np.uint32(0x21F0AAAD) + hashes[half:]) * np.uint32(0x735A2D97)
        hashes ^= hashes >> np.uint32(15)
        half *= 2
        yield half, hashes >> np.uint32(32 - _TABLE_BITS)
