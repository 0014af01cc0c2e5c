"""From a picture to rows of patches, and the glue on those rows.

Patches go block by block, and within a block line by line. A block is the square of patches that
becomes one row of the language model, so to join or pool them moves nothing.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from forerun._models.config import Config

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's numbers, which preprocessor configs use too


class Grid(NamedTuple):
    height: int  # in blocks
    width: int
    merge: int  # patches along a block's side

    @property
    def patches(self) -> int:
        return self.height * self.width * self.merge**2

    def places(self) -> "NDArray[np.int64]":
        """(patches, 2): each patch's line and column."""
        import numpy as np

        line, column, down, across = np.indices((self.height, self.width, self.merge, self.merge))
        places = line * self.merge + down, column * self.merge + across
        return np.stack(places, axis=-1).reshape(-1, 2)


@dataclass(frozen=True, kw_only=True)
class Pixels:
    """A byte of a channel becomes byte * scale + offset."""

    scales: tuple[float, ...]
    offsets: tuple[float, ...]
    resample: int
    patch_size: int
    channels_last: bool = False  # within a patch
    frames: int = 1  # how often each channel is repeated, for a kernel that was made for video

    @property
    def width(self) -> int:
        return 3 * self.frames * self.patch_size**2

    def resized(self, image: "Image", width: int, height: int) -> "Image":
        if image.size == (width, height):
            return image
        return image.resize((width, height), self.resample)

    def write(self, image: "Image", grid: Grid, out: "NDArray[np.float32]") -> None:
        """Into the first `width` columns of `out`. Pixels beyond the grid are left out."""
        import numpy as np

        size, merge = self.patch_size, grid.merge
        pixels = np.asarray(image)[: grid.height * merge * size, : grid.width * merge * size]
        blocks = pixels.reshape(grid.height, merge, size, grid.width, merge, size, 3)
        if self.channels_last:
            patches = blocks.transpose(0, 3, 1, 4, 2, 5, 6)
            channels = np.tile(np.arange(3), size * size)
        else:
            patches = blocks.transpose(0, 3, 1, 4, 6, 2, 5).repeat(self.frames, axis=4)
            channels = np.arange(3).repeat(self.width // 3)
        scales, offsets = np.array([self.scales, self.offsets], np.float32)[:, channels]
        columns = out[:, : self.width]
        np.multiply(patches.reshape(-1, self.width), scales, out=columns)
        columns += offsets


def read_pixels(
    processor: Config, patch_size: int, resample: int, *, normalized: bool = True
) -> Pixels:
    """`resample` and `normalized` are used if the processor's config does not say."""
    if not processor.flag("do_resize", True):
        raise processor.unsupported("pictures that are not resized (do_resize)")
    factor = 1.0
    if processor.flag("do_rescale", True):
        factor = processor.number("rescale_factor", 1 / 255)
    means, deviations = [0.0] * 3, [1.0] * 3
    if processor.flag("do_normalize", normalized):
        means = _channels(processor, "image_mean", 0.5 if normalized else 0.0, -1e6)
        deviations = _channels(processor, "image_std", 0.5 if normalized else 1.0, 1e-6)
    return Pixels(
        scales=tuple(factor / deviation for deviation in deviations),
        offsets=tuple(-mean / each for mean, each in zip(means, deviations, strict=True)),
        resample=processor.count("resample", resample, least=0, most=5),
        patch_size=patch_size,
    )


def _channels(processor: Config, key: str, default: float, least: float) -> list[float]:
    values = processor.get(key, default)
    values = values if isinstance(values, list) else [values] * 3
    if len(values) != 3 or not all(type(v) in (int, float) and least <= v < 1e6 for v in values):
        raise processor.invalid(key, f"three numbers from {least:g} to a million")
    return values


def square_side(config: Config, key: str, default: int) -> int:
    side = math.isqrt(count := config.count(key, default))
    if side * side != count:
        raise config.invalid(key, "a square number")
    return side


def pooled(patches: "NDArray[np.float32]", merge: int) -> "NDArray[np.float32]":
    """The mean of each block."""
    blocks = patches.reshape(-1, merge * merge, patches.shape[1])
    total = blocks[:, 0].copy()
    for number in range(1, merge * merge):
        total += blocks[:, number]
    total /= merge * merge
    return total
