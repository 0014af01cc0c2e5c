"""A body as it came. Only pictures may make it large, so they are found while it arrives.

The rest is then parsed without them. Otherwise one emoji would make the whole text four times as
large, and every check would have to go through all the Base64.
"""

import base64
import json
import re
from collections.abc import Iterator

from forerun._formats.picture_types import picture_type
from forerun._server import limits
from forerun._server.errors import ApiError

# Where a picture has been taken out. It is no JSON, but Python's parser asks what it stands for.
STAND_IN = "-Infinity"

_LOOKAHEAD = 2048  # more than the start of a picture's string, or an escape
_MOST_SPANS = 4096
# In valid JSON, such a quote can only open a string. A picture under 1 KiB counts as text.
_START = re.compile(rb'"(?<!\\")((?i:data):[ !#-+.-~-]{0,256}+,)?+([\w+/\\ -]{1024})')
# Some encoders break Base64 into lines, or escape its signs.
_BASE64 = re.compile(rb"(?:[\w+/= -]++|\\[/nr]|\\u00[0-7][0-9a-fA-F])*+")
_ESCAPE = re.compile(rb"\\(?:u00(..)|[nr])?")


class RawBody:
    def __init__(self, declared_size: int, *, takes_pictures: bool) -> None:
        """The size is 0 if it was not stated."""
        self.data = bytearray()
        self._takes_pictures = takes_pictures
        self._searches = takes_pictures and not 0 < declared_size <= limits.BODY_BYTES
        self._spans: list[tuple[int, int]] = []  # of strings like pictures, with their quotes
        self._spanned = 0
        self._opened: int | None = None  # the start of such a string that has not ended yet
        self._at = 0  # how far the search has come
        self._require_small(declared_size)

    @property
    def is_large(self) -> bool:
        return len(self.data) > limits.BODY_BYTES

    def add(self, piece: bytes) -> None:
        self.data += piece
        self._require_small(len(self.data))
        if self._searches:
            while self._go_on() if self._opened is not None else self._find_start():
                pass
            unended = 0 if self._opened is None else len(self.data) - self._opened
            self.require_little_text(self._spanned + unended + _LOOKAHEAD)

    def require_little_text(self, in_pictures: int) -> None:
        if len(self.data) - in_pictures > limits.BODY_BYTES:
            raise self._too_large()

    def split(self) -> tuple[bytearray, Iterator[str]]:
        """The JSON, and the strings that its `STAND_IN`s stand for."""
        if not self.is_large:
            return self.data, iter(())
        self.require_little_text(self._spanned)
        edges = [0, *(edge for span in self._spans for edge in span), len(self.data)]
        texts = (self.data[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        view = memoryview(self.data)
        strings = (json.loads(str(view[start:stop], "utf-8")) for start, stop in self._spans)
        return bytearray(f" {STAND_IN} ".encode()).join(texts), strings

    def _find_start(self) -> bool:
        found = len(self._spans) < _MOST_SPANS and _START.search(self.data, self._at)
        if not found:
            self._at = max(self._at, len(self.data) - _LOOKAHEAD)
            return False
        self._at = found.start(2)
        if found[1] or _starts_a_picture(found[2]):
            self._opened = found.start()
        return True

    def _go_on(self) -> bool:
        run = _BASE64.match(self.data, self._at)
        assert run and self._opened is not None
        self._at = run.end()
        if self.data.startswith(b'"', self._at):
            self._at += 1
            self._spans.append((self._opened, self._at))
            self._spanned += self._at - self._opened
        elif len(self.data) - self._at < len(r"\u0000"):
            return False
        self._opened = None
        return True

    def _require_small(self, size: int) -> None:
        if size > limits.BODY_BYTES + limits.PICTURE_BYTES * self._takes_pictures:
            raise self._too_large()

    def _too_large(self) -> ApiError:
        limit = f"{limits.BODY_BYTES:,} bytes"
        if self._takes_pictures:
            limit += f", and {limits.PICTURE_BYTES:,} more for pictures"
        message = f"the body is over the limit of {limit}; send less"
        return ApiError(message, status=413, code="request_too_large")


def _starts_a_picture(text: bytes) -> bool:
    plain = _ESCAPE.sub(lambda escape: b"+" if escape[1] else b"", text[:512])
    digits = plain.replace(b" ", b"")[:64].ljust(64, b"A")
    return picture_type(base64.urlsafe_b64decode(digits)) is not None
