"""Reads a picture with Pillow, and gives its pixels as a person sees them."""

import contextlib
import importlib
import io
import zlib

from PIL import Image

_ORIENTATION = 0x0112  # EXIF's tag
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_GREY_STEPS = {"L;2": 85, "L;4": 17}  # from a PNG's few bits to eight


def opened(data: bytes, plugin: str) -> Image.Image:
    """Only the header is read.

    Image.open would import every plugin, and judge the size by a setting of the whole process.
    """
    module = importlib.import_module(f"PIL.{plugin}ImagePlugin")
    image: Image.Image = getattr(module, f"{plugin}ImageFile")(io.BytesIO(data))
    if image.format == "PNG" and (exif := _exif_chunk(data)):
        image.info.setdefault("exif", exif)
    return image


def upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if _orientation(image) in _SIDEWAYS else image.size


def decoded(image: Image.Image) -> Image.Image:
    """Like `as_seen`, for one that was just `opened`. It always has the `upright_size`."""
    return _turned(_orientation(image), _flattened(image))


def as_seen(image: Image.Image) -> Image.Image:
    """Upright, in sRGB and on white. It may be the image itself, which is never changed."""
    colours = _flattened(image)  # first, since loading it may bring more metadata to light
    return _turned(_orientation(image), colours)


def _exif_chunk(png: bytes) -> bytes | None:
    """It may lie behind the pixels, where Pillow finds it only by decoding them."""
    if (start := png.rfind(b"eXIf")) < 0:
        return None
    end = start + 4 + int.from_bytes(png[start - 4 : start])
    is_chunk = zlib.crc32(png[start:end]).to_bytes(4) == png[end : end + 4]
    return png[start + 4 : end] if is_chunk else None


def _turned(orientation: int, image: Image.Image) -> Image.Image:
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def _flattened(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    colours, alpha = _eight_bits(image)
    colours = _in_srgb(colours, profile)
    if alpha:
        colours = Image.composite(colours, Image.new("RGB", image.size, "white"), alpha)
    return colours


def _orientation(image: Image.Image) -> int:
    if image.format != "TIFF":  # which Pillow turns by itself
        with contextlib.suppress(Exception):  # viewers ignore damaged EXIF data too
            # Not PNG's own method, which decodes the picture to look behind it.
            return int(Image.Image.getexif(image).get(_ORIENTATION, 1))
    return 1


def _eight_bits(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    """The colours, in the mode L, RGB or CMYK, and any alpha channel."""
    key = _transparent_colour(image)
    image.load()
    if image.mode.startswith(("I", "F")):
        return _deep_grey(image, key)
    if image.mode == "CMYK":
        return image, None
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode), None
    if key != image.info.get("transparency"):
        image = image.copy()
        image.info["transparency"] = key
    image = image.convert("RGBA")
    return image.convert(mode), image.getchannel("A")


def _transparent_colour(image: Image.Image) -> object:
    """Pillow gives a PNG's pixels in eight bits, but this colour as the file has it."""
    key, tiles = image.info.get("transparency"), getattr(image, "tile", None)
    stored = tiles[0].args if image.format == "PNG" and tiles else ""
    if isinstance(key, tuple) and stored == "RGB;16B":
        return tuple(value >> 8 for value in key)
    if isinstance(key, int) and (scaled := key * _GREY_STEPS.get(stored, 1)) <= 255:
        return scaled
    return key


def _deep_grey(image: Image.Image, key: object) -> tuple[Image.Image, Image.Image | None]:
    """Pillow's own conversion clips at 255. Floats and 32 bits have no fixed value for white."""
    import numpy as np

    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    brightest = float(values.max())
    usual = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((white for white in usual if brightest <= white), brightest)
    alpha = Image.fromarray(values != key).convert("L") if isinstance(key, int) else None
    values *= 255 / white
    return Image.fromarray(values.clip(0, 255).round().astype(np.uint8)), alpha


def _in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        with contextlib.suppress(OSError, ValueError, ImageCms.PyCMSError):  # as viewers do
            own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            # Between two spellings of sRGB, a conversion would only add rounding errors.
            if not (own.profile.profile_description or "").startswith("sRGB"):
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
