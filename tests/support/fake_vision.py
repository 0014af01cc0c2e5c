"""A picture encoder of plain NumPy, which gives any tiny text model eyes."""

import dataclasses
import functools
import hashlib
import io
from collections.abc import Callable
from unittest import mock

import numpy as np
from PIL import Image

import forerun
from forerun._api import opening
from forerun._models.vision.base import Markers, PictureLayout

ROW, ROW_ID = "<|row|>", 0  # the tiny tokenizers lack that token, as some real files do


@dataclasses.dataclass(frozen=True)
class FakeVision:
    """A row for each pixel of a small picture. Each line is a run, unless they are a grid."""

    hidden_size: int = 0
    bidirectional: bool = False
    grid: bool = False
    markers: Markers = Markers("<|picture|>", ROW, ROW_ID)
    on_encode: Callable = dataclasses.field(default=lambda runner, image: None, repr=False)
    weights, deepstack = (), 0

    def layout(self, width, height):
        row, width, height = self.markers.row, min(width, 128), min(height, 128)
        if self.grid:
            return PictureLayout(f"({row * width * height})", (height, width))
        return PictureLayout(f"({'/'.join([row * width] * height)})")

    def encode(self, runner, image):
        self.on_encode(runner, image)
        return rows_of(image, self.hidden_size)


def rows_of(image, hidden_size):
    """All of them depend on every pixel."""
    seed = int.from_bytes(hashlib.sha256(image.tobytes()).digest())
    shape = image.width * image.height, hidden_size
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def load_seeing(folder, bidirectional=False, grid=False, on_encode=None, **options):
    """The model's `encoded` lists the size of each picture that its encoder has been given."""
    encoded = []

    def watch(runner, image):
        encoded.append(image.size)
        if on_encode:
            on_encode(runner, image)

    def with_vision(checkpoint, *others):
        network = checkpoint.network
        vision = FakeVision(network.config.hidden_size, bidirectional, grid, on_encode=watch)
        network = dataclasses.replace(network, vision=vision)
        return dataclasses.replace(checkpoint, network=network)

    with mock.patch.object(opening, "with_vision", with_vision):
        model = forerun.load(folder, **{"threads": 1} | options)
    model.encoded = encoded
    return model


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    )


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@functools.cache
def png(width, height, seed=0):
    return file_of(noise(width, height, seed))


def parts(*items):
    """Strings are text, and anything else is a picture."""
    return [
        {"type": "text", "text": item}
        if isinstance(item, str)
        else {"type": "image", "image": item}
        for item in items
    ]


def showing(*items, role="user"):
    return [{"role": role, "content": parts(*items)}]
