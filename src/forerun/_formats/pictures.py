"""A picture that a caller gave. docs/pictures.md states each limit."""

import binascii
import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from forerun._errors import ForerunError, SettingError
from forerun._formats.picture_types import READABLE, SIGNATURE_BYTES, picture_type

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_BYTES = 64 << 20  # of one file
MOST_PIXELS = 80_000_000
MOST_PICTURES = 100  # in one chat

_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_LONGEST_URL_HEADER = 256


class Damaged(SettingError):
    """Requests share a picture's decoding, and each has its own name for the picture."""

    reason = ""


class Picture:
    """Has its size and digest at once. A file's pixels are decoded only if they are needed."""

    def __init__(self, source: "bytes | Image", name: str = "the picture") -> None:
        """From a file's bytes, or an image, which is copied. Errors call it by this name."""
        import PIL

        from forerun._formats.pixels import as_seen, upright_size  # Pillow is slow to import

        self.name = name
        self._source: bytes | Image
        with self._reading():
            image = self._opened(source)
            self._check_size(*image.size)
            if isinstance(source, bytes):
                self.size = upright_size(image)  # (width, height)
                self._source, form, content = source, "file", source
            else:
                self._source = image = as_seen(image).copy()
                self.size, form, content = image.size, "pixels", image.tobytes()
        # Another Pillow may give other pixels, and the disk cache outlasts an upgrade.
        digest = hashlib.sha256(f"{PIL.__version__} {self.size} {form}".encode())
        digest.update(content)
        self.digest = digest.digest()  # equal only for pictures with the same pixels

    @classmethod
    def from_data_url(cls, url: str, name: str = "the picture") -> Self:
        """Its media type is ignored, since clients often give a wrong one."""
        if not is_data_url(url):
            raise SettingError(
                f"{name} is not a data URL, and Forerun never fetches a URL or opens a path for "
                'one; give the file\'s content, as in "data:image/png;base64,..."'
            )
        comma = url.find(",", 0, _LONGEST_URL_HEADER)
        if comma < 0 or not url[:comma].lower().rstrip().endswith(";base64"):
            raise SettingError(f'{name} must be a data URL like "data:image/png;base64,..."')
        return cls.from_base64(url[comma + 1 :], name)

    @classmethod
    def from_base64(cls, text: str, name: str = "the picture") -> Self:
        """It may be broken into lines, lack its padding, or have the URL-safe alphabet."""
        _require_few_bytes((len(text) - sum(map(text.count, "\r\n="))) * 3 // 4, name)
        text = text.translate(_URL_SAFE)
        try:
            data = binascii.a2b_base64(text + "=" * (-len(text) % 4), strict_mode=True)
        except ValueError:
            raise SettingError(f"{name} is not valid Base64; encode the file again") from None
        return cls(data, name)

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], name: str = "the picture") -> Self:
        name = _with_path(name, path)
        return cls(_file_bytes(path, name), name)

    def decode(self) -> "Image":
        """In RGB, as a person sees it. Raises SettingError if it is damaged."""
        from forerun._formats.pixels import decoded

        if not isinstance(self._source, bytes):
            return self._source
        with self._reading():
            return decoded(self._opened(self._source))

    def damaged(self, reason: str) -> str:
        return f"{self.name} is damaged or cut short ({reason}); save or send it again"

    def _opened(self, source: "bytes | Image") -> "Image":
        from forerun._formats.pixels import opened

        if not isinstance(source, bytes):
            if source.format == "EPS":  # loading it would run Ghostscript
                raise _unreadable(self.name, "is an EPS file")
            return source
        _require_few_bytes(len(source), self.name)
        if not (kind := picture_type(source)):
            raise _unreadable(self.name, "is not in a known format" if source else "is empty")
        if not kind.plugin:
            raise _unreadable(self.name, f"is a {kind.name} file")
        return opened(source, kind.plugin)

    def _check_size(self, width: int, height: int) -> None:
        if width * height > MOST_PIXELS:
            raise SettingError(
                f"{self.name} has {width} by {height} pixels, and the limit is "
                f"{MOST_PIXELS // 10**6} million; scale it down"
            )
        if not width * height:
            raise SettingError(f"{self.name} has no pixels")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (ForerunError, MemoryError, ImportError):
            raise
        except Exception as error:  # Pillow's plugins raise many kinds
            reason = ascii(str(error)[:200])[1:-1] or type(error).__name__
            damaged = Damaged(self.damaged(reason))
            damaged.reason = reason
            raise damaged from None


def is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def is_picture_file(path: str | os.PathLike[str]) -> bool:
    """By its first bytes. A pipe is left unread, and is taken for none."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if (path := Path(path).expanduser()).is_file():
            with path.open("rb") as file:
                return picture_type(file.read(SIGNATURE_BYTES)) is not None
    return False


def picture_part(
    source: bytes | str | os.PathLike[str], name: str = "the picture"
) -> dict[str, Any]:
    """An `image_url` part with these bytes or this file in it, once its header has been checked."""
    if not isinstance(source, bytes):
        name = _with_path(name, source)
        source = _file_bytes(source, name)
    Picture(source, name)
    kind, text = picture_type(source), binascii.b2a_base64(source, newline=False).decode()
    assert kind
    return {"type": "image_url", "image_url": {"url": f"data:{kind.media_type};base64,{text}"}}


def _with_path(name: str, path: str | os.PathLike[str]) -> str:
    text = os.fsdecode(path)
    return f"{name}, {text if len(text) <= 200 else text[:200] + '...'!r},"


def _file_bytes(path: str | os.PathLike[str], name: str) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(MOST_BYTES + 1)  # enough to be refused
    except (OSError, ValueError, RuntimeError) as error:  # the last, for ~nobody
        reason = getattr(error, "strerror", None) or error
        raise SettingError(f"{name} cannot be read: {reason}") from None


def _require_few_bytes(count: int, name: str) -> None:
    if count > MOST_BYTES:
        raise SettingError(
            f"{name} has more than {MOST_BYTES >> 20} MiB; scale it down, or save it as a JPEG"
        )


def _unreadable(name: str, what: str) -> SettingError:
    return SettingError(f"{name} {what}; save it as one of {READABLE}")
