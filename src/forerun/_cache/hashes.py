"""The keys by which a text's pages are found."""

import array
import bisect
import hashlib
from collections.abc import Iterator, Sequence


class PageHashes:
    """The keys of one sequence's pages. Its tokens may grow, but never change.

    A page's key is a hash of its tokens and of the previous page's key, so it stands for the whole
    text up to there. The chain starts from a salt: whatever else decides the pages' content, or
    who may share them.
    """

    def __init__(self, salt: bytes) -> None:
        self._chain = [_hash(salt)]

    @property
    def root(self) -> bytes:
        return self._chain[0]

    def copy(self) -> "PageHashes":
        """For another sequence that starts with the same tokens."""
        other = PageHashes(b"")
        other._chain = self._chain[:]
        return other

    def chain(self, tokens: Sequence[int], size: int) -> list[bytes]:
        """The root's key, and then that of each full page. Only new pages are hashed."""
        chain = self._chain
        for stop in range(len(chain) * size, len(tokens) + 1, size):
            chain.append(_key(chain[-1], tokens[stop - size : stop]))
        return chain

    def keys(self, tokens: Sequence[int], first: int, length: int, size: int) -> Iterator[bytes]:
        """From page `first` up to `length` tokens. The last page may be partly filled."""
        chain, full = self.chain(tokens, size), length // size
        yield from chain[first + 1 : full + 1]
        if length % size:
            yield _key(chain[full], tokens[full * size : length])


def common_pages(a: Sequence[bytes], b: Sequence[bytes]) -> int:
    """How many full pages two chains from one root have in common."""
    numbers = range(1, min(len(a), len(b)))
    return bisect.bisect(numbers, False, key=lambda number: a[number] != b[number])


def _key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return _hash(parent + array.array("i", tokens).tobytes())


def _hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
