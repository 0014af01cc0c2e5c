"""The sizes and switches that decide a model's arithmetic, whatever file they came from."""

from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Rope:
    """Dimension i of a head turns with dimension i + len(frequencies). No frequencies: no rope."""

    frequencies: tuple[float, ...] = ()  # radians a position, each exactly a float32
    magnitude: float = 1.0  # multiplies the cosines and sines


@dataclass(frozen=True, kw_only=True)
class Architecture:
    family: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int  # the most positions that this load will use
    ropes: tuple[Rope, ...]  # for each layer
    windows: tuple[int | None, ...]  # for each layer: positions seen, a row's own included
    tied_head: bool
    norm_epsilon: float
    attention_scale: float
    activation: Activation = "silu"
    gated: bool = True
    layer_norm: bool = False  # centred and with a bias, instead of root-mean-square
    head_norms: bool = False  # on each query and key head
    post_norms: bool = False  # on what attention and the MLP add to the stream
    learned_positions: int = 0  # rows of the position table
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention_cap: float | None = None
    logit_cap: float | None = None

    @property
    def layers(self) -> int:
        return len(self.ropes)
