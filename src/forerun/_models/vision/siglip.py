"""SigLIP: a tower for squares of one size, with a learned embedding for each position."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from forerun._models.config import Config
from forerun._models.encoder import Batch, Runner
from forerun._models.vision.keys import MMPROJ_TENSORS
from forerun._models.vision.pixels import Grid, Pixels, read_pixels
from forerun._models.vision.source import VisionBuilder, VisionSource
from forerun._models.vision.tower import Tower, TowerConfig
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

SIGLIP_TENSORS = {
    "patch": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "attention_norm": "encoder.layers.{}.layer_norm1",
    "query": "encoder.layers.{}.self_attn.q_proj",
    "key": "encoder.layers.{}.self_attn.k_proj",
    "value": "encoder.layers.{}.self_attn.v_proj",
    "output": "encoder.layers.{}.self_attn.out_proj",
    "mlp_norm": "encoder.layers.{}.layer_norm2",
    "up": "encoder.layers.{}.mlp.fc1",
    "down": "encoder.layers.{}.mlp.fc2",
    "final_norm": "post_layernorm",
}


@dataclass(frozen=True)
class Siglip:
    pixels: Pixels
    size: int  # of a square's side, in pixels
    grid: Grid
    positions: Weight
    tower: Tower

    @property
    def blocks(self) -> int:
        return self.grid.height * self.grid.width

    def states(self, runner: Runner, squares: Iterable["Image"]) -> "Iterator[NDArray[np.float32]]":
        """(patches, hidden_size) for each. They run one at a time, and share all buffers."""
        grid, stage = self.grid, self.tower.stage(runner)
        side, (lines, columns) = grid.width * grid.merge, grid.places().T
        rows, positions = self.tower.inputs(grid.patches)
        positions[:] = runner.floats(self.positions).reshape(side, side, -1)[lines, columns]
        for square in squares:
            self.pixels.write(square, grid, rows)
            yield runner.run(stage, Batch([grid.patches], supplied=rows))[0]


def build_siglip(
    source: VisionSource,
    builder: VisionBuilder,
    config: Config,
    tower: TowerConfig,
    merge: int,
    resample: int,
) -> Siglip:
    """`config` has image_size and patch_size."""
    size, patch = config.count("image_size", most=8192), config.count("patch_size")
    if not (side := size // patch) or side % merge:
        raise config.invalid("image_size", f"a size that holds whole blocks of {merge} patches")
    kernel = builder.kernel("patch", 3, patch, patch, bias=True)
    return Siglip(
        read_pixels(source.processor, patch, resample),
        size,
        Grid(side // merge, side // merge, merge),
        builder.vector("positions", side * side, tower.hidden_size),
        tower.build(builder, [kernel]),
    )


def mmproj_names(source: VisionSource, tower: TowerConfig) -> dict[str, str]:
    """Early converters gave the MLP's two projections each other's name."""
    names, wide = MMPROJ_TENSORS, tower.mlp.intermediate_size
    if wide != tower.hidden_size and source.shape("v.blk.0.ffn_down.weight", 2)[0] == wide:
        return names | {"up": names["down"], "down": names["up"]}
    return names
