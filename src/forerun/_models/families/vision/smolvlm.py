"""SmolVLM and Idefics3: SigLIP on each tile of a picture, and then on a small copy of it all."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from forerun._models.config import Config
from forerun._models.encoder import Runner
from forerun._models.vision import keys
from forerun._models.vision.base import Markers, PictureLayout
from forerun._models.vision.pixels import LANCZOS
from forerun._models.vision.siglip import SIGLIP_TENSORS, Siglip, build_siglip, mmproj_names
from forerun._models.vision.source import VisionBuilder, VisionFamily, VisionSource
from forerun._models.vision.tower import Projector, TowerConfig
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_ROW, _AROUND = "<image>", "<fake_token_around_image>"
_USUAL_TILES = 4  # along the longer side, in every published model
_LONGEST = 4096  # pixels: the processor goes no further, whatever its config says
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 16, "image_size": 224, "patch_size": 32}


@dataclass(frozen=True, kw_only=True)
class SmolVlm:
    markers: ClassVar[Markers] = Markers(_ROW, _ROW)
    bidirectional: ClassVar[bool] = False
    deepstack: ClassVar[int] = 0

    siglip: Siglip
    projector: Projector
    longest: int  # pixels: every picture is first scaled to this
    splits: bool
    max_tokens: int
    weights: tuple[Weight, ...] = field(repr=False)

    def layout(self, width: int, height: int) -> PictureLayout:
        _, (across, down) = self._plan(width, height)
        rows, text = _ROW * self.siglip.blocks, ""
        if across * down > 1:
            for line in range(1, down + 1):
                tiles = (f"{_AROUND}<row_{line}_col_{n + 1}>{rows}" for n in range(across))
                text += "".join(tiles) + "\n"
            text += "\n"
        return PictureLayout(f"{text}{_AROUND}<global-img>{rows}{_AROUND}")

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        import numpy as np

        states = self.siglip.states(runner, self._squares(image))
        return np.concatenate([self.projector.run(runner, each) for each in states])

    def _squares(self, image: "Image") -> Iterator["Image"]:
        resized, size = self.siglip.pixels.resized, self.siglip.size
        scaled, (across, down) = self._plan(*image.size)
        image = resized(resized(image, *scaled), across * size, down * size)
        if across * down > 1:
            for top, left in itertools.product(*(range(0, n * size, size) for n in (down, across))):
                yield image.crop((left, top, left + size, top + size))
        yield resized(image, size, size)

    def _plan(self, width: int, height: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """The size that it is scaled to, and how many tiles that is then stretched over."""
        size, longest = self.siglip.size, self.longest
        while True:
            scaled = _scaled(width, height, longest)
            across, down = _tiles(*scaled, size) if self.splits else (1, 1)
            if across * down == 1 or (across * down + 1) * self.siglip.blocks <= self.max_tokens:
                return scaled, (across, down)
            longest = (max(across, down) - 1) * size


def _other_side(length: int, width: int, height: int) -> int:
    """If the longer side gets this length. It is rounded just as the processor rounds it."""
    ratio = width / height
    return int(length / ratio if width >= height else length * ratio)


def _scaled(width: int, height: int, longest: int) -> tuple[int, int]:
    other = _other_side(longest, width, height)
    other = min(max(1, other + other % 2), longest)
    return (longest, other) if width >= height else (other, longest)


def _tiles(width: int, height: int, size: int) -> tuple[int, int]:
    along = math.ceil(max(width, height) / size)
    other = max(1, math.ceil(_other_side(along * size, width, height) / size))
    return (along, other) if width >= height else (other, along)


def _build(
    source: VisionSource,
    config: Config,
    tower: TowerConfig,
    names: Mapping[str, str],
    merge: int,
    longest: int,
) -> SmolVlm:
    builder = VisionBuilder(source, tower.hidden_size, names)
    siglip = build_siglip(source, builder, config, tower, merge, LANCZOS)
    output = builder.linear("projection", source.model.hidden_size, tower.hidden_size * merge**2)
    return SmolVlm(
        siglip=siglip,
        projector=Projector(output),
        longest=min(longest, _LONGEST),
        splits=source.processor.flag("do_image_splitting", True),
        max_tokens=source.token_limit(siglip.blocks),
        weights=builder.finish(),
    )


def _read_hf(source: VisionSource) -> SmolVlm:
    config, processor = keys.vision_config(source, _DEFAULTS), source.processor
    size, tile = config.count("image_size"), processor.section("max_image_size")
    if tile.count("longest_edge", size) != size:
        raise tile.invalid("longest_edge", f"the encoder's image_size, {size}")
    names = keys.under("vision_model.", SIGLIP_TENSORS)
    names["projection"] = "connector.modality_projection.proj"
    longest = processor.section("size").count("longest_edge", _USUAL_TILES * size)
    merge = source.config.count("scale_factor", 2)
    return _build(source, config, keys.hf_tower(config), names, merge, longest)


def _read_gguf(source: VisionSource) -> SmolVlm:
    config, tower = source.config, keys.mmproj_tower(source.config)
    names = mmproj_names(source, tower) | {"projection": "mm.model.fc"}
    longest = config.count("preproc_image_size", _USUAL_TILES * config.count("image_size"))
    return _build(source, config, tower, names, config.count("projector.scale_factor"), longest)


FAMILY = VisionFamily(
    model_types=("idefics3", "smolvlm"),
    read_hf=_read_hf,
    projector_type="idefics3",
    architectures=("llama",),
    tokens=(_ROW, _AROUND),
    read_gguf=_read_gguf,
)
