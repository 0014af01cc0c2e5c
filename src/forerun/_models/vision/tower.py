"""The vision transformer that all families share."""

import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from forerun._models.blocks.attention import Attention, AttentionConfig
from forerun._models.blocks.mlp import Mlp, MlpConfig
from forerun._models.encoder import Batch, EncoderOps, Runner, Stage
from forerun._models.ops import Linear, Norm, Ops
from forerun._models.rope import Rope, RopeConfig
from forerun._models.vision.clipping import Clip, ClippedOps, find_clips
from forerun._models.vision.source import VisionBuilder

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, kw_only=True)
class TowerConfig:
    hidden_size: int
    layers: int
    attention: AttentionConfig
    mlp: MlpConfig
    rope: Rope = Rope()
    final_norm: bool = True
    clipped: bool = False  # each projection has bounds for its input and its output

    def build(self, builder: VisionBuilder, kernels: Sequence[Linear]) -> "Tower":
        layers, clips = [], list[Clip]()
        for builder.layer in range(self.layers):
            attention, mlp = self.attention.build(builder), self.mlp.build(builder)
            attention = replace(attention, params=attention.params._replace(rope=self.rope))
            layers.append((attention, mlp))
            clips += find_clips(builder, attention, mlp) if self.clipped else ()
        builder.layer = None
        norm = builder.norm("final_norm", self.attention.norm) if self.final_norm else None
        return Tower(tuple(kernels), tuple(layers), norm, tuple(clips))


@dataclass(frozen=True)
class Tower:
    """Each row is supplied with a patch's pixels, and after them its position's embedding."""

    kernels: tuple[Linear, ...]  # the sum of their results is a patch's embedding
    layers: tuple[tuple[Attention, Mlp], ...]
    final_norm: Norm | None
    clips: tuple[Clip, ...]

    @property
    def hidden_size(self) -> int:
        return self.kernels[0].weight.shape[0]

    def inputs(self, patches: int) -> "tuple[NDArray[np.float32], NDArray[np.float32]]":
        """Empty rows to supply, and a view of their columns for the position."""
        import numpy as np

        pixels = self.kernels[0].weight.shape[1]
        rows = np.empty((patches, pixels + self.hidden_size), np.float32)
        return rows, rows[:, pixels:]

    def stage(self, runner: Runner, taps: Collection[int] = ()) -> Stage:
        """Its results are the last states, and then those after each layer in `taps`."""
        bounds = {clip.linear: clip.bounds(runner) for clip in self.clips}

        def forward(ops: EncoderOps[Any]) -> list[Any]:
            width = self.kernels[0].weight.shape[1]
            pixels, x = ops.supplied(0, width), ops.supplied(width, self.hidden_size)
            for kernel in self.kernels:
                x = ops.linear_residual(x, pixels, kernel, None, 1.0)
            layer_ops = cast(Ops[Any], ClippedOps(ops, bounds)) if bounds else ops
            tapped = []
            for number, layer in enumerate(self.layers):
                for block in layer:
                    x = block.run(layer_ops, x, select_rows=False)
                tapped += [x] * (number in taps)
            return [ops.normalize(x, self.final_norm) if self.final_norm else x, *tapped]

        return Stage(forward, (self.layers[0][0].params.cache.spec,))


@dataclass(frozen=True)
class Projector:
    """Into the language model's width: a norm, a layer with GELU if there is one, a projection."""

    output: Linear
    norm: Norm | None = None
    up: Linear | None = None

    def run(self, runner: Runner, rows: "NDArray[np.float32]") -> "NDArray[np.float32]":
        """Rows that are narrower than its input are joined with those after them."""
        width = (self.up or self.output).weight.shape[1]

        def forward(ops: EncoderOps[Any]) -> Sequence[Any]:
            x = ops.supplied(0, width)
            if not self.up:
                return ops.project(x, self.norm, [self.output])
            return ops.project(ops.ffn_up(x, self.norm, None, self.up, "gelu"), None, [self.output])

        joined = rows.reshape(-1, width)
        return runner.run(Stage(forward), Batch([len(joined)], supplied=joined))[0]


def axial_rope(base: float, head_dim: int, parts: int) -> Rope:
    """Half of the pairs turn with a row's first position, and half with its second."""
    each = array.array("f", RopeConfig(base, head_dim // 2).plain_frequencies())
    return Rope((*each, *each), axes=(0,) * len(each) + (1,) * len(each), parts=parts)
