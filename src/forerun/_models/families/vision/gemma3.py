"""Gemma 3: SigLIP on the whole picture, stretched to a square, and the mean of each block."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from forerun._models.blocks.base import NormConfig
from forerun._models.config import Config
from forerun._models.encoder import Runner
from forerun._models.vision import keys
from forerun._models.vision.base import Markers, PictureLayout
from forerun._models.vision.pixels import BILINEAR, pooled, square_side
from forerun._models.vision.siglip import SIGLIP_TENSORS, Siglip, build_siglip, mmproj_names
from forerun._models.vision.source import VisionBuilder, VisionFamily, VisionSource
from forerun._models.vision.tower import Projector, TowerConfig
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_START, _ROW, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
_DEFAULTS |= {"num_attention_heads": 12, "image_size": 224, "patch_size": 16}
_HF_PROJECTOR = {
    "projection_norm": "multi_modal_projector.mm_soft_emb_norm",
    "projection": "multi_modal_projector.mm_input_projection_weight",
}
_GGUF_PROJECTOR = {"projection_norm": "mm.soft_emb_norm", "projection": "mm.input_projection"}


@dataclass(frozen=True, kw_only=True)
class Gemma3Vision:
    bidirectional: ClassVar[bool] = True
    deepstack: ClassVar[int] = 0

    markers: Markers
    siglip: Siglip
    projector: Projector
    weights: tuple[Weight, ...] = field(repr=False)

    def layout(self, width: int, height: int) -> PictureLayout:
        return PictureLayout(f"\n\n{_START}{self.markers.row * self.siglip.blocks}{_END}\n\n")

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        siglip = self.siglip
        (states,) = siglip.states(runner, [siglip.pixels.resized(image, siglip.size, siglip.size)])
        return self.projector.run(runner, pooled(states, siglip.grid.merge))


def _build(
    source: VisionSource,
    config: Config,
    tower: TowerConfig,
    names: Mapping[str, str],
    merge: int,
    row: str,
    norm_addend: float = 0.0,
) -> Gemma3Vision:
    addends = {"projection_norm": norm_addend}
    builder = VisionBuilder(source, tower.hidden_size, names, norm_addends=addends)
    siglip = build_siglip(source, builder, config, tower, merge, BILINEAR)
    source.token_limit(siglip.blocks)  # it has one size only
    norm = builder.norm("projection_norm", NormConfig(tower.attention.norm.epsilon))
    output = builder.transposed("projection", source.model.hidden_size, tower.hidden_size)
    return Gemma3Vision(
        markers=Markers(_START, row, 0),  # the embedding may end before the row's own token
        siglip=siglip,
        projector=Projector(output, norm),
        weights=builder.finish(),
    )


def _read_hf(source: VisionSource) -> Gemma3Vision:
    config, wanted = keys.vision_config(source, _DEFAULTS), source.processor.section("size")
    size, side = config.count("image_size"), square_side(source.config, "mm_tokens_per_image", 256)
    for key in "height", "width":
        if wanted.count(key, size) != size:
            raise wanted.invalid(key, f"the encoder's image_size, {size}")
    merge, rest = divmod(size // config.count("patch_size"), side)
    if rest or not merge:
        raise source.config.invalid("mm_tokens_per_image", "a number that divides the patches")
    nested = any(name.startswith("vision_tower.vision_model.") for name in source.tensors)
    names = keys.under("vision_tower." + "vision_model." * nested, SIGLIP_TENSORS) | _HF_PROJECTOR
    return _build(source, config, keys.hf_tower(config), names, merge, _ROW, norm_addend=1.0)


def _read_gguf(source: VisionSource) -> Gemma3Vision:
    config, tower = source.config, keys.mmproj_tower(source.config)
    names = mmproj_names(source, tower) | _GGUF_PROJECTOR
    row = _ROW if source.has_token(_ROW) else "<pad>"  # many files end just before that token
    return _build(source, config, tower, names, config.count("projector.scale_factor", 4), row)


FAMILY = VisionFamily(
    model_types=("gemma3",),
    read_hf=_read_hf,
    projector_type="gemma3",
    architectures=("gemma3",),
    tokens=(_START, _END),
    read_gguf=_read_gguf,
)
