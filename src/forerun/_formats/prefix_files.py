"""The files of the prefix cache on disk. Each holds one group's page, or one recurrent state.

A file is the page's tokens, then its bytes as they lie in memory, then a checksum. That also covers
what the file is for: the model, the text before the page, and the group. So a file in the wrong
place is as damaged as a torn one.

Its name is TEXT-PART-TRAIL-HASH-NUMBER. TEXT stands for the model and the text before the page.
TRAIL has a byte of a running hash for each of the page's tokens, so a listing shows which of the
pages after one text goes on longest as a prompt does. HASH is the last value of that hash.
"""

import array
import bisect
import hashlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import xxhash

from forerun._formats.packed import anonymous_memory
from forerun._formats.prefix_folder import PrefixFolder

_VERSION = 1  # of these files, and of what is in a page or a state
_CHECKSUM_BYTES = 16
_NO_TOKEN = -1
_NEIGHBOURS = 4  # names on each side that a search looks at, since some may be damaged

STATE = -1  # as a part, in place of a group's number


class Place(NamedTuple):
    """What a file is for. A state is that after exactly these tokens, which are under a page."""

    part: int
    number: int  # of the page in its text
    parent: bytes  # the key of the pages before
    tokens: tuple[int, ...]


class PrefixFiles:
    """One model's files. Nothing that is read raises an error."""

    def __init__(
        self, folder: PrefixFolder, identity: str, page_tokens: int, sizes: dict[int, int]
    ) -> None:
        """`identity` is whatever decides a page's bits apart from the text. `sizes` is by part."""
        self.folder, self._page_tokens = folder, page_tokens
        self._identity = hashlib.sha256(repr((_VERSION, identity, sizes)).encode()).digest()
        self._content_sizes = sizes
        extra = len(self._header(())) + _CHECKSUM_BYTES
        self.sizes = {part: size + extra for part, size in sizes.items()}

    def name(self, place: Place) -> str:
        key = self._key(place)
        value, trail = int.from_bytes(key[-8:]), bytearray()
        for token in place.tokens:
            value = xxhash.xxh3_64_intdigest(token.to_bytes(4), value)
            trail.append(value & 255)
        part = "state" if place.part == STATE else place.part
        return f"{key[:8].hex()}-{part}-{trail.hex()}-{value >> 32:08x}-{place.number:06}"

    def has(self, name: str, part: int) -> bool:
        return self.folder.has(name, self.sizes[part])

    def tokens_of(self, name: str, part: int) -> tuple[int, ...] | None:
        """As the file states them. Only `read` checks that."""
        header = bytearray(self._header(()))
        return (
            _tokens(header) if self.has(name, part) and self.folder.read(name, [header]) else None
        )

    def read(self, name: str, place: Place, memory: memoryview) -> bool:
        """Reads a page that starts with the place's tokens, or a state. Removes a damaged file."""
        header, checksum = bytearray(self._header(())), bytearray(_CHECKSUM_BYTES)
        if self.folder.read(name, [header, memory, checksum]):
            digest, tokens = xxhash.xxh3_128(self._key(place) + header), _tokens(header)
            digest.update(memory)
            tokens = tokens if place.part == STATE else tokens[: len(place.tokens)]
            if digest.digest() == checksum and tokens == place.tokens:
                return True
        memory[:] = bytes(len(memory))  # a page's unused slots have to hold finite numbers
        self.folder.remove(name)
        return False

    def verify(self, name: str, place: Place) -> bool:
        """As `read`, for one who has no use for the content."""
        return self.read(name, place, memoryview(anonymous_memory(self._content_sizes[place.part])))

    def write(
        self,
        name: str,
        place: Place,
        pieces: Iterable[memoryview],
        used: int,
        spared: Container[str],
    ) -> bool:
        """As `PrefixFolder.write`."""

        def content() -> Iterator[bytes | memoryview]:
            yield (header := self._header(place.tokens))
            digest = xxhash.xxh3_128(self._key(place) + header)
            for piece in pieces:
                digest.update(piece)
                yield piece
            yield digest.digest()

        return self.folder.write(name, self.sizes[place.part], content(), used, spared)

    def _key(self, place: Place) -> bytes:
        return hashlib.sha256(self._identity + place.parent + b"%d" % place.part).digest()

    def _header(self, tokens: Sequence[int]) -> bytes:
        padding = [_NO_TOKEN] * (self._page_tokens - len(tokens))
        return array.array("i", [*tokens, *padding]).tobytes()


class Catalog:
    """Finds files by their tokens. It lists a subfolder at most once, so it is for one search."""

    def __init__(self, files: PrefixFiles, ignored: Container[str] = ()) -> None:
        self._files, self._ignored = files, ignored
        self._listings: dict[str, list[str]] = {}

    def page(self, place: Place) -> tuple[str, int]:
        """The page that starts with the most of the place's tokens, and how many: perhaps none."""
        name = self._files.name(place)
        if name not in self._ignored and self._files.has(name, place.part):
            return name, len(place.tokens)
        siblings = self._siblings(name)
        # In sorted order, those whose trails agree longest with its own are beside it.
        at = bisect.bisect(siblings, name)
        near = siblings[max(0, at - _NEIGHBOURS) : at + _NEIGHBOURS]
        for other in sorted(near, key=lambda other: -_common(other, name)):
            is_usable = other not in self._ignored and _common(_trail(other), _trail(name)) >= 2
            if is_usable and (tokens := self._files.tokens_of(other, place.part)):
                return other, _common(tokens, place.tokens)
        return name, 0

    def beginnings(self, place: Place) -> Iterator[tuple[str, int]]:
        """The files whose tokens all start the place's, with their counts. The longest first."""
        if not self._siblings(self._files.name(place._replace(tokens=()))):
            return
        for count in reversed(range(len(place.tokens) + 1)):
            name = self._files.name(place._replace(tokens=place.tokens[:count]))
            if name not in self._ignored and self._files.has(name, place.part):
                yield name, count

    def _siblings(self, name: str) -> list[str]:
        """The same part's files after the same text, sorted."""
        text, part, _ = name.split("-", 2)
        if (names := self._listings.get(name[0])) is None:
            names = self._listings[name[0]] = self._files.folder.names(name)
        first, end = (bisect.bisect(names, f"{text}-{part}{mark}") for mark in "-.")
        return names[first:end]


def _trail(name: str) -> str:
    """Two digits for each token."""
    return name.split("-")[2]


def _tokens(header: bytearray) -> tuple[int, ...]:
    return tuple(itertools.takewhile(_NO_TOKEN.__ne__, array.array("i", header)))


def _common(a: Sequence[object], b: Sequence[object]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
