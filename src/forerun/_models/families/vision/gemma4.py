"""Gemma 4: a picture keeps its shape, and is scaled up or down to fill a budget of tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import NormConfig
from forerun._models.blocks.mlp import MlpConfig
from forerun._models.config import Config
from forerun._models.encoder import Batch, Runner
from forerun._models.families import gemma2
from forerun._models.ops import Activation
from forerun._models.vision import keys
from forerun._models.vision.base import Markers, PictureLayout
from forerun._models.vision.clipping import clip_names
from forerun._models.vision.pixels import BICUBIC, Grid, Pixels, pooled, read_pixels
from forerun._models.vision.source import VisionBuilder, VisionFamily, VisionSource
from forerun._models.vision.tower import Projector, Tower, TowerConfig, axial_rope
from forerun._models.weight import Weight

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from PIL.Image import Image

_START, _ROW, _END = "<|image>", "<|image|>", "<image|>"
_BUDGETS, _USUAL_BUDGET = (70, 140, 280, 560, 1120), 280
_ROPE_BASE = 100.0
_DEFAULTS = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
_DEFAULTS |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
_LINEARS = ("query", "key", "value", "output", "gate", "up", "down")
_HF_LAYERS = {
    role: f"encoder.{name}{'.linear' * (role in _LINEARS)}"
    for role, name in gemma2.FAMILY.hf.tensors.items()
    if "{}" in name
}
_HF_TENSORS = keys.under(
    "vision_tower.",
    _HF_LAYERS
    | clip_names(_HF_LAYERS, ".linear")
    | {
        "patch": "patch_embedder.input_proj",
        "positions": "patch_embedder.position_embedding_table",
        "mean": "std_bias",
        "scale": "std_scale",
    },
) | {"projection": "embed_vision.embedding_projection"}
_GGUF_TENSORS = keys.MMPROJ_TENSORS | clip_names(keys.MMPROJ_TENSORS)
_GGUF_TENSORS |= {"mean": "v.std_bias", "scale": "v.std_scale", "projection": "mm.input_projection"}


@dataclass(frozen=True, kw_only=True)
class Budgeted:
    """All that does not depend on whether there is a tower."""

    deepstack: ClassVar[int] = 0

    markers: Markers
    bidirectional: bool
    pixels: Pixels
    merge: int
    budget: int
    positions: Weight  # flattened: a row for each column of patches, and one for each line
    epsilon: float
    projector: Projector
    weights: tuple[Weight, ...] = field(repr=False)

    def layout(self, width: int, height: int) -> PictureLayout:
        lines, columns, _ = self._grid(width, height)
        return PictureLayout(_START + _ROW * (lines * columns) + _END)

    def _grid(self, width: int, height: int) -> Grid:
        block = self.merge * self.pixels.patch_size
        factor = math.sqrt(self.budget * block**2 / (height * width))
        lines, columns = int(factor * height / block), int(factor * width / block)
        if not lines or not columns:
            long = min(max(width, height) // min(width, height), self.budget)
            lines, columns = (1, long) if width > height else (long, 1)
        return Grid(lines, columns, self.merge)

    def _write(self, image: "Image", grid: Grid, rows: "NDArray[np.float32]") -> None:
        block = self.merge * self.pixels.patch_size
        image = self.pixels.resized(image, grid.width * block, grid.height * block)
        self.pixels.write(image, grid, rows)

    def _projected(self, runner: Runner, states: "NDArray[np.float32]") -> "NDArray[np.float32]":
        """After an RMSNorm that has no weights."""
        import numpy as np

        squares = np.square(states, dtype=np.float64).mean(axis=1, keepdims=True)
        states /= np.sqrt(squares + self.epsilon).astype(np.float32)
        return self.projector.run(runner, states)


@dataclass(frozen=True, kw_only=True)
class Gemma4Vision(Budgeted):
    tower: Tower
    standardizing: tuple[Weight, Weight] | None  # a mean to subtract, and then a factor

    def encode(self, runner: Runner, image: "Image") -> "NDArray[np.float32]":
        import numpy as np

        grid, tower = self._grid(*image.size), self.tower
        places = grid.places()[:, ::-1]  # the column comes first
        rows, positions = tower.inputs(grid.patches)
        self._write(image, grid, rows)
        across, down = runner.floats(self.positions).reshape(2, -1, tower.hidden_size)
        np.add(across[places[:, 0]], down[places[:, 1]], out=positions)
        batch = Batch([grid.patches], positions=places, supplied=rows)
        states = pooled(runner.run(tower.stage(runner), batch)[0], self.merge)
        states *= math.sqrt(tower.hidden_size)
        if self.standardizing:
            states -= runner.floats(self.standardizing[0])
            states *= runner.floats(self.standardizing[1])
        return self._projected(runner, states)


def read_markers(source: VisionSource) -> Markers:
    """A picture's rows have the per-layer embedding of the padding token."""
    text = source.text
    padding = text.get("pad_token_id", text.values.get("tokenizer.ggml.padding_token_id"))
    return Markers(_ROW, _ROW, padding if padding in range(source.model.vocab_size) else 0)


def sees_ahead(source: VisionSource, default: str | None = None) -> bool:
    """GGUF does not say. Only the sizes with per-layer embeddings read a picture in order."""
    if source.text.prefix:
        return not source.text.get("embedding_length_per_layer_input")
    return bool(source.text.values.get("use_bidirectional_attention", default) == "vision")


def read_budget(source: VisionSource, longest: int) -> int:
    """The table of positions has room for `longest` blocks along a side."""
    budget = source.processor.count("max_soft_tokens", _USUAL_BUDGET)
    if budget not in _BUDGETS:
        raise source.processor.invalid("max_soft_tokens", f"one of {_BUDGETS}")
    if source.max_tokens:
        budget = max(each for each in _BUDGETS if each <= source.token_limit(_BUDGETS[0]))
    if budget > longest:
        raise source.config.unsupported(f"{budget} tokens a picture with positions for {longest}")
    return budget


def _tower(
    config: Config,
    sizes: tuple[int, int, int, int, int, int],
    epsilon: float,
    activation: Activation = "gelu_tanh",
    base: float = _ROPE_BASE,
) -> TowerConfig:
    (hidden_size, wide, layers, heads, kv_heads, head_dim), norm = sizes, NormConfig(epsilon)
    if not 0 < head_dim <= 4096 or head_dim % 4 or not kv_heads or heads % kv_heads:
        raise config.unsupported(f"{heads} heads of {head_dim} over {kv_heads} key-value heads")
    attention = AttentionConfig(
        num_heads=heads, num_kv_heads=kv_heads, head_dim=head_dim, scale=1.0, norm=norm, rope=None
    )
    return TowerConfig(
        hidden_size=hidden_size,
        layers=layers,
        attention=replace(attention, qk_norm=True, value_norm=True, post_norm=True),
        mlp=MlpConfig(intermediate_size=wide, norm=norm, activation=activation, post_norm=True),
        rope=axial_rope(base, head_dim, parts=2),
        final_norm=False,
    )


def _build(
    source: VisionSource,
    tower: TowerConfig,
    names: Mapping[str, str],
    pixels: Pixels,
    merge: int,
    places: int,
    standardizes: bool,
) -> Gemma4Vision:
    builder, size = VisionBuilder(source, tower.hidden_size, names), tower.hidden_size
    inputs = (pixels.width,) if pixels.channels_last else (3, pixels.patch_size, pixels.patch_size)
    kernel, standardizing = builder.kernel("patch", *inputs, bias=False), None
    if standardizes:
        standardizing = builder.vector("mean", size), builder.vector("scale", size)
    return Gemma4Vision(
        markers=read_markers(source),
        bidirectional=sees_ahead(source),
        pixels=replace(  # the model itself moves its inputs from [0, 1] to [-1, 1]
            pixels,
            scales=tuple(2 * scale for scale in pixels.scales),
            offsets=tuple(2 * offset - 1 for offset in pixels.offsets),
        ),
        merge=merge,
        budget=read_budget(source, places // merge),
        positions=builder.vector("positions", 2, places, size),
        epsilon=tower.attention.norm.epsilon,
        tower=tower.build(builder, [kernel]),
        standardizing=standardizing,
        projector=Projector(builder.linear("projection", source.model.hidden_size, size)),
        weights=builder.finish(),
    )


def _read_hf(source: VisionSource) -> Gemma4Vision:
    config = keys.vision_config(source, _DEFAULTS)
    hidden_size, wide, layers, heads, kv_heads, head_dim = map(config.count, _DEFAULTS)
    tower = _tower(
        config,
        (hidden_size, wide, layers, heads, kv_heads, head_dim),
        config.number("rms_norm_eps", 1e-6),
        keys.hf_activation(config, "hidden_activation"),
        keys.axial_base(config, _ROPE_BASE),
    )
    pixels = read_pixels(
        source.processor, config.count("patch_size", 16), BICUBIC, normalized=False
    )
    return _build(
        source,
        replace(tower, clipped=config.flag("use_clipped_linears")),
        _HF_TENSORS,
        replace(pixels, channels_last=True),
        config.count("pooling_kernel_size", 3, most=8),
        config.count("position_embedding_size", 10240),
        config.flag("standardize"),
    )


def _read_gguf(source: VisionSource) -> Gemma4Vision:
    config, (head_dim,) = source.config, source.shape("v.blk.0.attn_q_norm.weight", 1)
    sizes = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    hidden_size, wide, layers, heads = map(config.count, sizes)
    kv_heads = source.shape("v.blk.0.attn_k.weight", 2)[0] // max(head_dim, 1)
    epsilon = config.number("attention.layer_norm_epsilon", 1e-6)
    tower = _tower(config, (hidden_size, wide, layers, heads, kv_heads, head_dim), epsilon)
    return _build(
        source,
        replace(tower, clipped="v.blk.0.attn_q.input_min" in source.tensors),
        _GGUF_TENSORS,
        read_pixels(config, config.count("patch_size"), BICUBIC, normalized=False),
        config.count("projector.scale_factor", 3, most=8),
        source.shape("v.position_embd.weight", 3)[1],
        "v.std_bias" in source.tensors,
    )


FAMILY = VisionFamily(
    model_types=("gemma4",),
    read_hf=_read_hf,
    projector_type="gemma4v",
    architectures=("gemma4",),
    tokens=(_START, _ROW, _END),
    read_gguf=_read_gguf,
)
