"""The dense feed-forward block."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.ops import Activation, Linear, Norm, Ops, Value


@dataclass(frozen=True, kw_only=True)
class MlpConfig:
    intermediate_size: int
    norm: NormConfig
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    post_norm: bool = False  # a norm on what the block adds to the residual stream
    residual_scale: float = 1.0

    def build(self, builder: Builder) -> "Mlp":
        hidden_size, size = builder.hidden_size, self.intermediate_size
        norm = builder.norm("mlp_norm", self.norm)
        roles = ("gate", "up") if self.gated else ("up",)
        first = builder.linears(dict.fromkeys(roles, size), hidden_size, self.bias)
        return Mlp(
            norm=norm,
            gate=first[0] if self.gated else None,
            up=first[-1],
            activation=self.activation,
            down=builder.linear("down", hidden_size, size, self.bias),
            post_norm=builder.norm("mlp_post_norm", self.norm) if self.post_norm else None,
            residual_scale=self.residual_scale,
        )


@dataclass(frozen=True, kw_only=True)
class Mlp:
    name: ClassVar[str] = "mlp"
    cache: ClassVar[None] = None

    norm: Norm
    gate: Linear | None
    up: Linear
    activation: Activation
    down: Linear
    post_norm: Norm | None
    residual_scale: float

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        hidden = ops.ffn_up(x, self.norm, self.gate, self.up, self.activation)
        return ops.linear_residual(x, hidden, self.down, self.post_norm, self.residual_scale)
