"""Qwen3-VL and Qwen3.5: a picture keeps its shape, and a table of positions is stretched over it.

In Qwen3-VL, the states after some of the tower's layers go to the language model too (deepstack).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from forerun._models.blocks.base import NormConfig
from forerun._models.encoder import Batch, Runner
from forerun._models.family import QKV
from forerun._models.rope import USUAL_BASE
from forerun._models.vision import keys
from forerun._models.vision.base import Markers, PictureLayout
from forerun._models.vision.pixels import BICUBIC, Grid, Pixels, read_pixels, square_side
from forerun._models.vision.source import VisionBuilder, VisionFamily, VisionSource
from forerun._models.vision.tower import Projector, Tower, TowerConfig, axial_rope
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_START, _ROW, _END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_PIXELS = 1 << 16, 1 << 24  # the fewest and the most, in every published model
_NORM = NormConfig(1e-6, centred=True)
_DEFAULTS = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
_HF_TENSORS = {
    "patch": "patch_embed.proj",
    "positions": "pos_embed",
    "attention_norm": "blocks.{}.norm1",
    **dict.fromkeys(QKV, "blocks.{}.attn.qkv"),
    "output": "blocks.{}.attn.proj",
    "mlp_norm": "blocks.{}.norm2",
    "up": "blocks.{}.mlp.linear_fc1",
    "down": "blocks.{}.mlp.linear_fc2",
    "final_norm": "merger.norm",
    "merger_up": "merger.linear_fc1",
    "merger_down": "merger.linear_fc2",
    "deepstack_norm": "deepstack_merger_list.{}.norm",
    "deepstack_up": "deepstack_merger_list.{}.linear_fc1",
    "deepstack_down": "deepstack_merger_list.{}.linear_fc2",
}
_GGUF_TENSORS = {
    **keys.MMPROJ_TENSORS,
    **dict.fromkeys(QKV, "v.blk.{}.attn_qkv"),
    "second_patch": "v.patch_embd.weight.1",
    "merger_up": "mm.0",
    "merger_down": "mm.2",
    "deepstack_norm": "v.deepstack.{}.norm",
    "deepstack_up": "v.deepstack.{}.fc1",
    "deepstack_down": "v.deepstack.{}.fc2",
}


@dataclass(frozen=True, kw_only=True)
class QwenVision:
    markers: ClassVar[Markers] = Markers(_START + _ROW + _END, _ROW)
    bidirectional: ClassVar[bool] = False

    pixels: Pixels
    merge: int
    least_pixels: int
    most_pixels: int
    positions: Weight  # (side, side, hidden_size), flattened
    tower: Tower
    taps: tuple[int, ...]
    mergers: tuple[Projector, ...]  # for the last states, and then for each tap
    weights: tuple[Weight, ...] = field(repr=False)

    @property
    def deepstack(self) -> int:
        return len(self.taps)

    def layout(self, width: int, height: int) -> PictureLayout:
        lines, columns, _ = self._grid(width, height)
        return PictureLayout(_START + _ROW * (lines * columns) + _END, (lines, columns))

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        import numpy as np

        grid, block = self._grid(*image.size), self.merge * self.pixels.patch_size
        rows, positions = self.tower.inputs(grid.patches)
        image = self.pixels.resized(image, grid.width * block, grid.height * block)
        self.pixels.write(image, grid, rows)
        side = math.isqrt(self.positions.size // self.tower.hidden_size)
        table, places = runner.floats(self.positions).reshape(side, side, -1), grid.places()
        table = _stretched(table.swapaxes(0, 1), grid.width * self.merge).swapaxes(0, 1)
        positions[:] = _stretched(table, grid.height * self.merge)[places[:, 0], places[:, 1]]
        batch = Batch([grid.patches], positions=places, supplied=rows)
        states = runner.run(self.tower.stage(runner, self.taps), batch)
        pairs = zip(self.mergers, states, strict=True)
        return np.hstack([merger.run(runner, each) for merger, each in pairs])

    def _grid(self, width: int, height: int) -> Grid:
        block = self.merge * self.pixels.patch_size
        sides, most = (height, width), self.most_pixels // block**2
        lines, columns = (round(side / block) for side in sides)
        if lines * columns * block**2 < self.least_pixels:
            growth = math.sqrt(self.least_pixels / (height * width))
            lines, columns = (math.ceil(side * growth / block) for side in sides)
        if lines * columns > most:
            shrink = math.sqrt(height * width / self.most_pixels)
            # A very thin picture keeps one line or column, and is squeezed the other way.
            lines, columns = (min(max(1, int(side / shrink / block)), most) for side in sides)
        return Grid(lines, columns, self.merge)


def _stretched(table: "NDArray[np.float32]", length: int) -> "NDArray[np.float32]":
    """Linear interpolation along the first of three axes, with both ends kept."""
    import numpy as np

    last = len(table) - 1
    below, rest = np.divmod(np.arange(length) * last, max(length - 1, 1))
    share = (rest / max(length - 1, 1)).astype(np.float32)[:, None, None]
    result: NDArray[np.float32] = table[below] * (1 - share)
    result += table[np.minimum(below + 1, last)] * share
    return result


class _Sizes(NamedTuple):
    patch: int
    frames: int  # in one kernel; 0 if each of two frames has a kernel of its own
    merge: int
    side: int  # of the table of positions
    rope_base: float
    pixels: Sequence[int]  # the fewest and the most
    taps: Mapping[int, int]  # for each tapped layer, the number in its merger's names


def _build(
    source: VisionSource, tower: TowerConfig, names: Mapping[str, str], sizes: _Sizes
) -> QwenVision:
    model, head_dim, patch = source.model, tower.attention.head_dim, sizes.patch
    if not (model.rope and model.rope.axes):
        raise source.text.unsupported("a multimodal rope without three sections")
    if head_dim % 4:
        raise source.config.unsupported(f"a picture encoder with heads of {head_dim}")
    if len(sizes.taps) > len(model.layers):
        raise source.config.unsupported("more deepstack layers than the language model has layers")
    builder = VisionBuilder(source, tower.hidden_size, names)
    frames, joined = sizes.frames or 1, tower.hidden_size * sizes.merge**2
    kernels = [builder.kernel("patch", 3, frames, patch, patch, bias=True)]
    if not sizes.frames:
        kernels.append(builder.kernel("second_patch", 3, patch, patch, bias=False))
    tower = replace(
        tower,
        attention=replace(tower.attention, norm=_NORM),
        mlp=replace(tower.mlp, norm=_NORM),
        rope=axial_rope(sizes.rope_base, head_dim, parts=1),
    )

    def merger(role: str, number: int | None) -> Projector:
        builder.layer = number
        norm = None if number is None else builder.norm(f"{role}_norm", _NORM, joined)
        up = builder.linear(f"{role}_up", joined, joined, bias=True)
        down = builder.linear(f"{role}_down", model.hidden_size, joined, bias=True)
        return Projector(down, norm, up)

    block, taps = (sizes.merge * patch) ** 2, tuple(sorted(sizes.taps))
    most = min(max(sizes.pixels[1], block), source.token_limit(1) * block)
    return QwenVision(
        pixels=replace(read_pixels(source.processor, patch, BICUBIC), frames=frames),
        merge=sizes.merge,
        least_pixels=min(sizes.pixels[0], most),
        most_pixels=most,
        positions=builder.vector("positions", sizes.side**2, tower.hidden_size),
        tower=tower.build(builder, kernels),
        taps=taps,
        mergers=(merger("merger", None), *(merger("deepstack", sizes.taps[n]) for n in taps)),
        weights=builder.finish(),
    )


def _read_hf(source: VisionSource) -> QwenVision:
    renamed = {"num_hidden_layers": "depth", "num_attention_heads": "num_heads"}
    config = replace(keys.vision_config(source, _DEFAULTS), renamed=renamed)
    tower, key, taps = keys.hf_tower(config), "deepstack_visual_indexes", list[int]()
    if source.config.text("model_type").startswith("qwen3_vl"):
        taps = config.items(key, int) if key in config else [8, 16, 24]
    if len(set(taps)) < len(taps) or not all(0 <= tap < tower.layers for tap in taps):
        raise config.invalid(key, f"a list of different layers below {tower.layers}")
    processor, size = source.processor, source.processor.section("size")
    spellings = ("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")
    sizes = _Sizes(
        patch=config.count("patch_size", 16),
        frames=config.count("temporal_patch_size", 2),
        merge=config.count("spatial_merge_size", 2),
        side=square_side(config, "num_position_embeddings", 2304),
        rope_base=keys.axial_base(config, USUAL_BASE),
        pixels=[
            processor.count(old, size.count(new, usual, most=1 << 40), most=1 << 40)
            for (old, new), usual in zip(spellings, _PIXELS, strict=True)
        ],
        taps={tap: number for number, tap in enumerate(taps)},
    )
    return _build(source, tower, keys.under("visual.", _HF_TENSORS), sizes)


def _read_gguf(source: VisionSource) -> QwenVision:
    config, tower = source.config, keys.mmproj_tower(source.config)
    taps = [n for n in range(tower.layers) if f"v.deepstack.{n}.norm.weight" in source.tensors]
    # Nothing else tells the encoder of a Qwen3-VL from that of a Qwen3.5 of the same width.
    is_vl = source.text.prefix.startswith("qwen3vl")
    if (wanted := source.text.get("n_deepstack_layers", len(taps) * is_vl)) != len(taps):
        raise source.misfit(f"it has {len(taps)} deepstack layers, not {wanted}")
    patch, names, kernel = config.count("patch_size"), _GGUF_TENSORS, "v.patch_embd.weight"
    if "v.blk.0.attn_q.weight" in source.tensors:  # ollama keeps these apart, and the kernel whole
        names = names | {role: keys.MMPROJ_TENSORS[role] for role in QKV}
    sizes = _Sizes(
        patch=patch,
        frames=0 if f"{kernel}.1" in source.tensors else source.shape(kernel, 5)[2],
        merge=config.count("spatial_merge_size", 2),
        side=config.count("image_size", least=patch) // patch,
        rope_base=USUAL_BASE,
        pixels=[
            config.count(key, usual, most=1 << 40)
            for key, usual in zip(("image_min_pixels", "image_max_pixels"), _PIXELS, strict=True)
        ],
        taps={tap: tap for tap in taps},
    )
    return _build(source, tower, names, sizes)


FAMILY = VisionFamily(
    model_types=("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
    read_hf=_read_hf,
    projector_type="qwen3vl_merger",
    architectures=("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"),
    tokens=(_START, _ROW, _END),
    read_gguf=_read_gguf,
)
