"""Gated DeltaNet: linear attention that keeps one matrix for each head, instead of a KV cache."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import StatePart
from forerun._models.ops import (
    Activation,
    ConvolutionParams,
    DeltaRuleParams,
    Linear,
    Norm,
    Ops,
    Value,
)


@dataclass(frozen=True, kw_only=True)
class DeltaRuleConfig:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    norm: NormConfig
    activation: Activation = "silu"  # after the convolution
    gate_activation: Activation = "silu"
    # As llama.cpp's converter leaves it: value heads in another order, and rates that are no logs.
    converted: bool = False
    bare: bool = False  # no norm before and no residual, since another block wraps it

    def build(self, builder: Builder) -> "DeltaRule":
        heads, hidden_size = self.value_heads, builder.hidden_size
        value_size = heads * self.value_dim
        channels = 2 * self.key_heads * self.key_dim + value_size
        sizes = {"delta_qkv": channels, "delta_gate": value_size, "beta": heads, "alpha": heads}
        return DeltaRule(
            norm=None if self.bare else builder.norm("attention_norm", self.norm),
            inputs=builder.linears(sizes, hidden_size, False),
            convolution=ConvolutionParams(
                builder.state((self.taps - 1) * channels),
                self.taps,
                1,
                builder.vector("conv", channels, self.taps),
                None,
                self.activation,
            ),
            params=DeltaRuleParams(
                builder.state(heads * self.key_dim * (self.value_dim + -self.value_dim % 16)),
                self.key_heads,
                heads,
                self.key_dim,
                self.value_dim,
                self.converted,
                builder.vector("rates", heads),
                not self.converted,
                builder.vector("time_step", heads, kind="bias"),
            ),
            head_norm=builder.norm("delta_norm", self.norm, self.value_dim),
            gate_activation=self.gate_activation,
            output=builder.linear("delta_output", hidden_size, value_size),
        )


@dataclass(frozen=True, kw_only=True)
class DeltaRule:
    name: ClassVar[str] = "delta_rule"

    norm: Norm | None  # None: it is bare
    inputs: tuple[Linear, ...]
    convolution: ConvolutionParams
    params: DeltaRuleParams
    head_norm: Norm
    gate_activation: Activation
    output: Linear

    @property
    def cache(self) -> StatePart:
        return self.params.state

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        qkv, gate, beta, alpha = ops.project(x, self.norm, self.inputs)
        mixed = ops.delta_rule(ops.convolve(qkv, self.convolution), beta, alpha, self.params)
        if select_rows:
            x, mixed, gate = map(ops.select_rows, (x, mixed, gate))
        mixed = ops.normalize(mixed, self.head_norm, self.params.value_dim)
        mixed = ops.activate(gate, self.gate_activation, mixed)
        return ops.linear_residual(x if self.norm else None, mixed, self.output, None, 1.0)
