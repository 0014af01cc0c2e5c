"""Tells a picture file's type by its first bytes, whatever it is called."""

import re
from typing import NamedTuple

SIGNATURE_BYTES = 64  # are enough to tell


class PictureType(NamedTuple):
    name: str
    media_type: str
    signature: bytes  # a pattern
    plugin: str | None = None  # Pillow's, if it is one that is read


_TYPES = (
    PictureType("PNG", "image/png", rb"\x89PNG\r\n\x1a\n", "Png"),
    PictureType("JPEG", "image/jpeg", rb"\xff\xd8\xff", "Jpeg"),
    PictureType("WebP", "image/webp", rb"RIFF....WEBP", "WebP"),
    PictureType("GIF", "image/gif", rb"GIF8[79]a", "Gif"),
    PictureType("BMP", "image/bmp", rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", "Bmp"),
    PictureType("TIFF", "image/tiff", rb"II[*+]\0|MM\0[*+]", "Tiff"),
    PictureType("AVIF", "image/avif", rb"\0\0..ftyp(....){0,8}avi[fs]", "Avif"),
    PictureType("HEIC", "image/heic", rb"\0\0..ftyp(hei[cxms]|hev[cx]|m[is]f1)"),
    PictureType("JPEG XL", "image/jxl", rb"\xff\n|\0\0\0\x0cJXL "),
)
READABLE = ", ".join(kind.name for kind in _TYPES if kind.plugin)


def picture_type(data: bytes) -> PictureType | None:
    """Of a file that starts so. None for anything but a raster picture, such as SVG or PDF."""
    return next((kind for kind in _TYPES if re.match(kind.signature, data, re.DOTALL)), None)
