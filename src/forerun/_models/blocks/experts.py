"""A mixture of experts: each row goes through a few of many MLPs, and perhaps a shared one."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.ops import (
    Activation,
    Clamp,
    ExpertsParams,
    Linear,
    Norm,
    Ops,
    Routing,
    Value,
)

MOST_EXPERTS = 1 << 14


@dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    count: int
    used: int
    intermediate_size: int
    norm: NormConfig
    activation: Activation = "silu"
    clamp: Clamp | None = None
    bias: bool = False  # in the router too
    sigmoid: bool = False  # see Routing for these four
    normalized: bool = True
    choice_bias: bool = False
    expert_scales: bool = False
    weight_scale: float = 1.0  # on the routed experts' sum
    shared_size: int = 0  # the intermediate size of an expert that every row goes through
    shared_gated: bool = False  # a sigmoid of the input weighs that expert
    residual_scale: float = 1.0
    bare: bool = False  # no norm before and no residual, since another block wraps it

    def build(self, builder: Builder) -> "Experts":
        hidden_size, size = builder.hidden_size, self.shared_size
        shared: tuple[Linear, ...] = ()
        if size:
            shared = builder.linears({"shared_gate": size, "shared_up": size}, hidden_size, False)
            shared += (builder.linear("shared_down", hidden_size, size),)
        return Experts(
            norm=None if self.bare else builder.norm("mlp_norm", self.norm),
            routers=self.routers(builder),
            params=self.params(builder),
            shared=shared,
            residual_scale=self.residual_scale,
        )

    def routers(self, builder: Builder) -> tuple[Linear, ...]:
        outputs = {"router": self.count} | ({"shared_router": 1} if self.shared_gated else {})
        return builder.linears(outputs, builder.hidden_size, self.bias, use="router")

    def params(self, builder: Builder) -> ExpertsParams:
        hidden_size, size, count = builder.hidden_size, self.intermediate_size, self.count
        first = {"expert_gate": size, "expert_up": size}
        gate, up = builder.experts(count, first, hidden_size, self.bias)
        (down,) = builder.experts(count, {"expert_down": hidden_size}, size, self.bias)
        routing = Routing(
            self.used,
            self.sigmoid,
            self.normalized,
            self.weight_scale * self.residual_scale,
            builder.vector("choice", count, kind="bias") if self.choice_bias else None,
            builder.vector("expert_scales", count) if self.expert_scales else None,
        )
        return ExpertsParams(gate, up, down, self.activation, self.clamp, routing)


@dataclass(frozen=True, kw_only=True)
class Experts:
    name: ClassVar[str] = "experts"
    cache: ClassVar[None] = None

    norm: Norm | None  # None: it is bare
    routers: tuple[Linear, ...]  # for the routed experts, and then for a gated shared one
    params: ExpertsParams
    shared: tuple[Linear, ...]  # the shared expert's gate, up and down; or empty
    residual_scale: float

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        scores, *shared_score = ops.project(x, self.norm, self.routers)
        routed = ops.experts(x if self.norm else None, x, self.norm, scores, self.params)
        if not self.shared:
            return routed
        gate, up, down = self.shared
        hidden = ops.ffn_up(x, self.norm, gate, up, self.params.activation)
        if shared_score:
            hidden = ops.activate(shared_score[0], "sigmoid", hidden)
        return ops.linear_residual(routed, hidden, down, None, self.residual_scale)
