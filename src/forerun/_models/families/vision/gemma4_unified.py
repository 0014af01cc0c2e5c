"""Gemma 4 12B, which has no tower: each large patch is projected straight into a row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from forerun._models.blocks.base import NormConfig
from forerun._models.encoder import Batch, EncoderOps, Runner, Stage
from forerun._models.families.vision import gemma4
from forerun._models.ops import Linear, Norm
from forerun._models.vision import keys
from forerun._models.vision.pixels import BICUBIC, read_pixels
from forerun._models.vision.source import VisionBuilder, VisionSource
from forerun._models.vision.tower import Projector

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_NORM = NormConfig(1e-5, centred=True)
_HF_EMBEDDER = {
    "pixel_norm": "patch_ln1",
    "patch": "patch_dense",
    "patch_norm": "patch_ln2",
    "positions": "pos_embedding",
    "final_norm": "pos_norm",
}
# As it was published, and as transformers' own modules are named.
_HF_TENSORS = (
    keys.under("vision_embedder.", _HF_EMBEDDER)
    | {"projection": "embed_vision.embedding_projection"},
    keys.under("embed_vision.", _HF_EMBEDDER)
    | {"projection": "embed_vision.multimodal_embedder.embedding_projection"},
)
_GGUF_TENSORS = {
    "pixel_norm": "v.patch_norm.1",
    "patch": "v.patch_embd",
    "patch_norm": "v.patch_norm.2",
    "positions": "v.position_embd",
    "final_norm": "v.patch_norm.3",
    "projection": "mm.input_projection",
}


@dataclass(frozen=True, kw_only=True)
class UnifiedVision(gemma4.Budgeted):
    pixel_norm: Norm
    patch: Linear
    patch_norm: Norm
    final_norm: Norm
    converted: bool  # the table of positions is (2, places, width), and not (places, 2, width)

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        import numpy as np

        grid, (size, width) = self._grid(*image.size), self.patch.weight.shape
        rows = np.empty((grid.patches, width + size), np.float32)
        self._write(image, grid, rows)
        table, (lines, columns) = runner.floats(self.positions), grid.places().T
        if self.converted:
            across, down = table.reshape(2, -1, size)
        else:
            across, down = table.reshape(-1, 2, size).swapaxes(0, 1)
        np.add(across[columns], down[lines], out=rows[:, width:])
        (states,) = runner.run(Stage(self._forward), Batch([grid.patches], supplied=rows))
        return self._projected(runner, states)

    def _forward(self, ops: EncoderOps[Any]) -> list[Any]:
        size, width = self.patch.weight.shape
        (x,) = ops.project(ops.supplied(0, width), self.pixel_norm, [self.patch])
        x = ops.normalize(x, self.patch_norm, None, ops.supplied(width, size))
        return [ops.normalize(x, self.final_norm)]


def _build(
    source: VisionSource,
    names: tuple[Mapping[str, str], ...],
    size: int,
    patch: int,
    places: int,
    epsilon: float,
    *,
    converted: bool,
) -> UnifiedVision:
    builder = VisionBuilder(source, size, *names)
    pixels = read_pixels(source.processor, patch, BICUBIC, normalized=False)
    table = (2, places, size) if converted else (places, 2, size)
    return UnifiedVision(
        markers=gemma4.read_markers(source),
        bidirectional=gemma4.sees_ahead(source, default="vision"),
        pixels=replace(pixels, channels_last=not converted),
        merge=1,
        budget=gemma4.read_budget(source, places),
        positions=builder.vector("positions", *table),
        epsilon=epsilon,
        pixel_norm=builder.norm("pixel_norm", _NORM, pixels.width),
        patch=builder.kernel("patch", pixels.width, bias=True),
        patch_norm=builder.norm("patch_norm", _NORM),
        final_norm=builder.norm("final_norm", _NORM),
        converted=converted,
        projector=Projector(builder.linear("projection", source.model.hidden_size, size)),
        weights=builder.finish(),
    )


def _read_hf(source: VisionSource) -> UnifiedVision:
    config = source.config.section("vision_config")
    size, places = config.count("mm_embed_dim", 3840), config.count("mm_posemb_size", 1120)
    patch = config.count("patch_size", 16) * config.count("pooling_kernel_size", 3)
    epsilon = config.number("rms_norm_eps", 1e-6)
    return _build(source, _HF_TENSORS, size, patch, places, epsilon, converted=False)


def _read_gguf(source: VisionSource) -> UnifiedVision:
    config, (_, places, size) = source.config, source.shape("v.position_embd.weight", 3)
    patch = config.count("patch_size") * config.count("projector.scale_factor", 3)
    epsilon = config.number("attention.layer_norm_epsilon", 1e-6)
    return _build(source, (_GGUF_TENSORS,), size, patch, places, epsilon, converted=True)


FAMILY = replace(
    gemma4.FAMILY,
    model_types=("gemma4_unified",),
    read_hf=_read_hf,
    projector_type="gemma4uv",
    read_gguf=_read_gguf,
)
