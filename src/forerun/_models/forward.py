"""The forward pass of every family, written once against a few fused operations."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from forerun._models.architecture import Activation
from forerun._models.network import Attention, Linear, Network, Norm
from forerun._models.weight import Weight

Rows = TypeVar("Rows")  # a backend's value of shape (rows of the step, some width)


class Ops(Protocol[Rows]):
    """A backend executes these, or records them. It knows the step's tokens and positions.

    `attend` may overwrite its queries and keys, and `add` its stream.
    """

    def embed(self, table: Weight, scale: float, positions: Weight | None) -> Rows:
        """table[token] * scale + positions[position]"""

    def project(self, x: Rows, norm: Norm, linears: Sequence[Linear]) -> Sequence[Rows]:
        """linear(norm(x)) for each linear."""

    def attend(self, queries: Rows, keys: Rows, values: Rows, attention: Attention) -> Rows:
        """Head norms and rope; caches the keys and values; attends from each row of `queries`."""

    def expand(
        self, x: Rows, norm: Norm, gate: Linear | None, up: Linear, activation: Activation
    ) -> Rows:
        """activation(gate(norm(x))) * up(norm(x)); without a gate, activation(up(norm(x)))."""

    def add(self, residual: Rows, x: Rows, linear: Linear, norm: Norm | None, scale: float) -> Rows:
        """stream + norm(linear(x) * scale)"""

    def outputs(self, x: Rows) -> Rows:
        """Only the rows whose logits are wanted."""

    def head(self, x: Rows, norm: Norm, linear: Linear, scale: float, cap: float | None) -> Rows:
        """linear(norm(x)) * scale, then cap * tanh(that / cap)."""


def forward(ops: Ops[Rows], network: Network) -> Rows:
    """The logits of a step's output rows."""
    a = network.architecture
    x = ops.embed(network.embedding, a.embedding_scale, network.positions)
    for layer in network.layers:
        projections = layer.query, layer.key, layer.value
        queries, keys, values = ops.project(x, layer.attention_norm, projections)
        if layer is network.layers[-1]:
            # All that other rows still owe is their keys and values.
            x, queries = ops.outputs(x), ops.outputs(queries)
        mixed = ops.attend(queries, keys, values, layer.attention)
        x = ops.add(x, mixed, layer.output, layer.attention_post_norm, a.residual_scale)
        hidden = ops.expand(x, layer.mlp_norm, layer.gate, layer.up, a.activation)
        x = ops.add(x, hidden, layer.down, layer.mlp_post_norm, a.residual_scale)
    return ops.head(x, network.final_norm, network.head, a.logit_scale, a.logit_cap)
