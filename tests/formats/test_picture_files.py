"""A picture comes out as a person sees it, from any form in which it is given."""

import base64
import io
import os
import random
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile
from support.fake_vision import file_of, noise

from forerun import SettingError
from forerun._formats import pictures
from forerun._formats.pictures import Picture, is_picture_file, picture_part
from forerun._text.picture_parts import picture_of

RED, BLUE, WHITE = [255, 0, 0], [0, 0, 255], [255, 255, 255]
LOSSLESS = {"PNG": {}, "WEBP": {"lossless": True}, "BMP": {}, "TIFF": {}}
FORMATS = LOSSLESS | {"GIF": {}, "JPEG": {"quality": 100, "subsampling": 0}}
FORMATS |= {"AVIF": {"quality": 100, "subsampling": "4:4:4"}}


def seen(source):
    picture = Picture(source)
    image = picture.decode()
    assert (image.mode, image.size) == ("RGB", picture.size)
    return np.asarray(image).astype(int)


def raw_png(width, height, depth, colour, lines, **chunks):
    """Written by the specification, since Pillow cannot write most of these."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + line for line in lines))
    chunks = {"IHDR": header, **chunks, "IDAT": data, "IEND": b""}
    typed = [name.encode() + body for name, body in chunks.items()]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in typed)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def words(*values):
    return struct.pack(f">{len(values)}H", *values)


def blocks():
    """Six plain areas, which survive lossy formats."""
    return np.kron(np.asarray(noise(3, 2)), np.ones((16, 16, 1), np.uint8))


@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format):
    data = file_of(Image.fromarray(blocks()), format, **FORMATS[format])
    assert abs(seen(data) - blocks()).max() <= (0 if format in LOSSLESS else 3)
    assert picture_part(data)["image_url"]["url"].startswith(f"data:image/{format.lower()};base64,")


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
def test_every_exif_orientation_is_undone(format):
    upright = blocks()
    across = upright.transpose(1, 0, 2)
    # By EXIF's table of which sides the stored first row and first column are.
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [across, across[::-1], across[::-1, ::-1], across[:, ::-1]]
    for orientation, pixels in enumerate(stored, 1):
        (exif := Image.Exif())[0x0112] = orientation
        data = file_of(Image.fromarray(pixels), format, exif=exif, **FORMATS[format])
        for source in data, Image.open(io.BytesIO(data)):
            assert abs(seen(source) - upright).max() <= 3, orientation


def test_exif_data_behind_a_pngs_pixels():
    (exif := Image.Exif())[0x0112] = 6
    data = file_of(Image.fromarray(np.rot90(upright := blocks())), "PNG", exif=exif)
    start, stop = data.index(b"eXIf") - 4, data.index(b"IDAT") - 4
    data = data[:start] + data[stop:-12] + data[start:stop] + data[-12:]
    for source in data, Image.open(io.BytesIO(data)):
        assert Picture(source).size == upright.shape[1::-1]
        assert (seen(source) == upright).all()
    assert seen(file_of(noise(5, 3)) + b"\0\0\0\2eXIf and no checksum").shape == (3, 5, 3)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_exif_data_is_ignored(exif):
    assert seen(file_of(noise(5, 3), "JPEG", exif=exif)).shape == (3, 5, 3)


@pytest.mark.parametrize(
    ("depth", "colour", "line", "chunks", "expected"),
    [
        (8, 6, bytes([0, 0, 0, 0, 255, 0, 0, 102]), {}, [WHITE, [255, 153, 153]]),
        (8, 4, bytes([0, 0, 9, 255]), {}, [WHITE, [9] * 3]),
        (8, 3, b"\0\1", {"PLTE": bytes(RED + BLUE), "tRNS": b"\0"}, [WHITE, BLUE]),
        (8, 3, b"\0\1", {"PLTE": bytes(RED + BLUE), "tRNS": b"\xff\x66"}, [RED, [153, 153, 255]]),
        (8, 2, bytes(RED + BLUE), {"tRNS": words(*RED)}, [WHITE, BLUE]),
        (8, 0, b"\7\x09", {"tRNS": words(7)}, [WHITE, [9] * 3]),
        (1, 0, b"\x40", {}, [[0] * 3, WHITE]),
        (1, 0, b"\x40", {"tRNS": words(0)}, [WHITE, WHITE]),
        (2, 0, b"\x60", {"tRNS": words(1)}, [WHITE, [170] * 3]),
        (4, 0, b"\x12", {"tRNS": words(1)}, [WHITE, [34] * 3]),
        (16, 0, words(257 * 100, 200), {}, [[100] * 3, [1] * 3]),
        (16, 0, words(1000, 1001), {"tRNS": words(1000)}, [WHITE, [4] * 3]),
        (16, 4, words(0, 0, 257 * 9, 65535), {}, [WHITE, [9] * 3]),
        (16, 2, words(65535, 0, 0, 0, 257 * 9, 0), {}, [RED, [0, 9, 0]]),
        (16, 2, words(9000, 0, 0, 0, 0, 65535), {"tRNS": words(9000, 0, 0)}, [WHITE, BLUE]),
        (16, 6, words(0, 0, 0, 0, 0, 0, 65535, 65535), {}, [WHITE, BLUE]),
    ],
)
def test_every_kind_of_png(depth, colour, line, chunks, expected):
    data = raw_png(2, 1, depth, colour, [line], **chunks)
    assert seen(data).tolist() == seen(Image.open(io.BytesIO(data))).tolist() == [expected]


@pytest.mark.parametrize(
    "values",
    [np.float32([0, 0.4, 1]), np.float32([np.nan, 102, 255]), np.int32([-5, 26214, 65535])],
)
def test_deep_grey_is_scaled(values):
    assert seen(file_of(Image.fromarray(values[None]), "TIFF"))[0, :, 0].tolist() == [0, 102, 255]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk(format):
    data = file_of(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format)
    assert abs(seen(data) - RED).max() <= 2


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_colour_profile_is_applied_unless_it_is_damaged(format):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"bXYZ", b"rXYZ").replace(b"?XYZ", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    for profile, expected in (srgb, RED), (swapped, BLUE), (b"nonsense", RED):
        red = Image.new("RGB", (8, 8), "red")
        data = file_of(red, format, icc_profile=profile, **FORMATS[format])
        assert abs(seen(data) - expected).max() <= 3


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_an_animation_gives_its_first_frame(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    data = file_of(first, format, save_all=True, append_images=[second])
    assert abs(seen(data) - RED).max() <= 3


@pytest.mark.parametrize("format", ["GIF", "WEBP", "TIFF", "AVIF"])
def test_transparency_is_white_in_other_formats(format):
    assert seen(file_of(Image.new("RGBA", (8, 8)), format)).min() == 255


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGBA", "CMYK", "YCbCr", "HSV", "LAB"])
def test_an_image_in_any_mode(mode):
    black = Image.new("RGB", (2, 2)).convert(mode)
    assert seen(black).max() <= 1


def test_an_image_is_copied_and_left_as_it_was():
    image = noise(4, 4)
    before, picture = image.tobytes(), Picture(image)
    assert image.tobytes() == before
    image.putpixel((0, 0), (1, 2, 3))
    assert picture.decode().tobytes() == before
    assert Picture(image).digest != picture.digest == Picture(noise(4, 4)).digest


def test_images_with_the_same_bytes_may_differ():
    red, blue = Image.new("P", (2, 3)), Image.new("P", (2, 3))
    red.putpalette(RED)
    blue.putpalette(BLUE)
    images = red, blue, Image.new("RGB", (2, 3)), Image.new("RGB", (3, 2))
    assert len({Picture(image).digest for image in images}) == 4


@pytest.mark.parametrize("format", FORMATS)
def test_size_and_digest_need_no_decoding(format, monkeypatch):
    data = file_of(noise(7, 5), format)
    monkeypatch.setattr(ImageFile.ImageFile, "load_prepare", None)
    assert Picture(data).size == (7, 5)
    with pytest.raises(SettingError):  # so decoding would have shown
        Picture(data).decode()


def test_every_form_of_a_part(tmp_path, monkeypatch):
    data = file_of(noise(9, 9))
    (path := tmp_path / "a picture.jpg").write_bytes(data)
    monkeypatch.setenv("HOME", str(tmp_path))
    text = base64.b64encode(data).decode()
    url = f"data:image/png;base64,{text}"
    urls = [url, f"DATA:;charset=x;BASE64,{text.rstrip('=')}", f"data:image/jpeg;base64,{text}\n"]
    urls += ["data:;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n")]
    urls += ["data:;base64," + base64.urlsafe_b64encode(data).decode()]
    forms = [{"type": "image_url", "image_url": {"url": u, "detail": "auto"}} for u in urls]
    forms += [{"type": "image_url", "image_url": url}, picture_part(path), picture_part(data)]
    sources = [data, bytearray(data), path, str(path), "~/a picture.jpg", url, noise(9, 9)]
    forms += [{"type": "image", "image": source} for source in sources]
    others = {"path": str(path), "url": url, "base64": text}
    forms += [{"type": "image", key: value} for key, value in others.items()]
    for part in forms:
        assert picture_of(part, "it").decode().tobytes() == noise(9, 9).tobytes()


def test_a_url_is_only_ever_data(tmp_path):
    (path := tmp_path / "real.png").write_bytes(file_of(noise(2, 2)))
    for url in str(path), path.as_uri(), "https://example.invalid/a.png":
        for part in {"type": "image_url", "image_url": {"url": url}}, {"type": "image", "url": url}:
            with pytest.raises(SettingError, match="never fetches a URL or opens a path"):
                picture_of(part, "it")


EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n%%EndComments\n%%EOF\n"


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({}, "must be like"),
        ({"image": 5}, "must be like"),
        ({"image": b"a", "path": "b"}, "with one path"),
        ({"type": "image_url", "image_url": {}}, "must be like"),
        ({"image": "https://example.invalid/a.png"}, "never fetches"),
        ({"image": "no\x1bsuch.png"}, r"'no\\x1bsuch.png', cannot be read: No such file"),
        ({"image": "."}, "cannot be read: Is a directory"),
        ({"image": "a\0"}, "cannot be read"),
        ({"image": b""}, "is empty"),
        ({"image": b"<svg/>"}, "not in a known format; save it as one of PNG, JPEG"),
        ({"image": EPS}, "not in a known format"),
        ({"image": Image.open(io.BytesIO(EPS))}, "is an EPS file"),
        ({"image": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"}, "is a HEIC file; save it as"),
        ({"image": b"\x89PNG\r\n\x1a\n"}, "is damaged"),
        ({"image": Image.new("RGB", (0, 3))}, "has no pixels"),
        ({"url": "data:image/png,abc"}, "must be a data URL like"),
        ({"url": "data:image/png;base64,a*b"}, "not valid Base64"),
        ({"base64": "é"}, "not valid Base64"),
        ({"image": b"a", "max_pixels": 5}, "cannot have max_pixels.*image_max_tokens"),
    ],
)
def test_a_bad_part_is_named(part, message):
    with pytest.raises(SettingError, match=f"^picture 3.*{message}"):
        picture_of({"type": "image"} | part, "picture 3")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_is_a_setting_error(format):
    data, chance, refused = file_of(noise(20, 20), format), random.Random(0), 0
    for _ in range(40):
        changed = bytearray(data[: chance.choice([len(data), chance.randrange(1, len(data))])])
        changed[chance.randrange(len(changed))] ^= 1 << chance.randrange(8)
        try:
            picture = Picture(bytes(changed), "that one")
            if max(picture.size) < 1000:
                assert picture.decode().size == picture.size
        except SettingError as error:
            assert str(error).startswith("that one ")
            refused += 1
    assert refused >= 10


@pytest.mark.filterwarnings("error")
def test_pixels_are_limited_by_the_header_alone():
    usual = Image.MAX_IMAGE_PIXELS
    assert Picture(raw_png(9248, 6936, 8, 2, [])).size == (9248, 6936)
    for side in 9000, 10_000, 60_000:  # Pillow's own guard would be silent, warn, and raise
        with pytest.raises(SettingError, match=f"{side} by {side} pixels, and the limit is 80 mil"):
            Picture(raw_png(side, side, 8, 2, []))
    assert usual == Image.MAX_IMAGE_PIXELS


@pytest.mark.slow
def test_a_phones_photo():
    (exif := Image.Exif())[0x0112] = 6
    image = Picture(file_of(Image.new("RGB", (8064, 6048), "white"), "JPEG", exif=exif)).decode()
    assert (image.size, image.getpixel((6047, 8063))) == ((6048, 8064), (255, 255, 255))


def test_bytes_are_limited_before_base64_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_BYTES", 1 << 20)
    data = file_of(noise(2, 2)).ljust(1 << 20)
    assert Picture.from_base64(base64.encodebytes(data).decode()).size == (2, 2)
    (path := tmp_path / "large.png").write_bytes(data + b" ")
    for part in {"image": path}, {"image": data + b" "}, {"url": "data:;base64," + "*" * 1_400_000}:
        with pytest.raises(SettingError, match="more than 1 MiB"):
            picture_of({"type": "image"} | part, "it")


def test_a_picture_file_is_known_by_its_content(tmp_path):
    (tmp_path / "picture.txt").write_bytes(file_of(noise(2, 2), "BMP"))
    (tmp_path / "text.png").write_text("BMW and GIF, in a line of some length")
    os.mkfifo(tmp_path / "pipe")
    names = ["picture.txt", "text.png", "pipe", "absent", "."]
    assert [name for name in names if is_picture_file(tmp_path / name)] == ["picture.txt"]


def test_a_chat_of_text_does_not_import_pillow():
    code = "import sys, forerun._api.loading; assert 'PIL' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
