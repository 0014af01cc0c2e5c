"""The fused operations that blocks are written in, and that each backend implements."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol, TypeVar

from forerun._models.caches import CacheLayer
from forerun._models.rope import Rope
from forerun._models.weight import Weight

Activation = Literal["silu", "gelu_tanh"]
Value = TypeVar("Value")  # a backend's tensor, of shape (rows of the step, some width)


class Linear(NamedTuple):
    weight: Weight
    bias: Weight | None = None


class Norm(NamedTuple):
    weight: Weight
    bias: Weight | None
    epsilon: float
    centred: bool  # LayerNorm instead of RMSNorm


class AttentionParams(NamedTuple):
    cache: CacheLayer
    scale: float
    rope: Rope
    cap: float | None
    query_norm: Norm | None
    key_norm: Norm | None


class Ops(Protocol[Value]):
    """A backend executes these, or records them. It knows the step's tokens and positions.

    An operation never changes its inputs as far as a block can tell.
    """

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Value:
        """table[token] * scale + positions[position]"""

    def project(self, x: Value, norm: Norm, linears: Sequence[Linear]) -> Sequence[Value]:
        """linear(norm(x)) for each linear."""

    def attend(self, queries: Value, keys: Value, values: Value, params: AttentionParams) -> Value:
        """Applies head norms and rope, caches the keys and values, and attends for each query."""

    def ffn_up(
        self, x: Value, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Value:
        """activation(gate(norm(x))) * up(norm(x)); without a gate, activation(up(norm(x)))."""

    def linear_residual(
        self, residual: Value, x: Value, linear: Linear, norm: Norm | None, scale: float
    ) -> Value:
        """residual + norm(linear(x) * scale)"""

    def select_rows(self, x: Value) -> Value:
        """Keeps only the output rows: those that some span wants a result for."""

    def lm_head(
        self, x: Value, norm: Norm, linear: Linear, scale: float, cap: float | None
    ) -> Value:
        """linear(norm(x)) * scale, then cap * tanh(that / cap), for the rows that need logits."""

    def hidden_states(self, x: Value, norm: Norm) -> Value:
        """norm(x), for the rows whose hidden states are wanted."""
