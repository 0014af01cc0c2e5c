"""LFM2's short convolution, gated before and after."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import StatePart
from forerun._models.ops import ConvolutionParams, Linear, Norm, Ops, Value

PROJECTIONS = "conv_input_gate", "conv_output_gate", "conv_input"  # the paper's B, C and x


@dataclass(frozen=True, kw_only=True)
class ShortConvConfig:
    taps: int
    norm: NormConfig
    bias: bool = False

    def build(self, builder: Builder) -> "ShortConv":
        size = builder.hidden_size
        return ShortConv(
            norm=builder.norm("attention_norm", self.norm),
            inputs=builder.linears(dict.fromkeys(PROJECTIONS, size), size, self.bias),
            params=ConvolutionParams(
                builder.state((self.taps - 1) * size),
                self.taps,
                1,
                builder.vector("conv", size, self.taps),
                builder.vector("conv", size, kind="bias") if self.bias else None,
                "identity",
            ),
            output=builder.linear("conv_output", size, size, self.bias),
        )


@dataclass(frozen=True, kw_only=True)
class ShortConv:
    name: ClassVar[str] = "short_conv"

    norm: Norm
    inputs: tuple[Linear, ...]
    params: ConvolutionParams
    output: Linear

    @property
    def cache(self) -> StatePart:
        return self.params.state

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        before, after, signal = ops.project(x, self.norm, self.inputs)
        signal = ops.convolve(ops.activate(before, "identity", signal), self.params)
        signal = ops.activate(after, "identity", signal)
        if select_rows:
            x, signal = ops.select_rows(x), ops.select_rows(signal)
        return ops.linear_residual(x, signal, self.output, None, 1.0)
