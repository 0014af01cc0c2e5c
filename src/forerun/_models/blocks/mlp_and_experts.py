"""Gemma 4's mixture: a dense MLP and experts side by side, each between norms of its own."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from forerun._models.blocks.base import Builder
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.blocks.mlp import Mlp, MlpConfig
from forerun._models.ops import ExpertsParams, Linear, Norm, Ops, Value


@dataclass(frozen=True)
class MlpAndExpertsConfig:
    mlp: MlpConfig
    experts: ExpertsConfig

    @property
    def parts(self) -> tuple[MlpConfig, ExpertsConfig]:
        return self.mlp, self.experts

    def build(self, builder: Builder) -> "MlpAndExperts":
        norm = self.mlp.norm
        return MlpAndExperts(
            mlp=replace(self.mlp, post_norm=False).build(builder),
            mlp_post_norm=builder.norm("dense_post_norm", norm),
            router_norm=builder.norm("router_norm", norm),
            routers=self.experts.routers(builder),
            router_scale=1 / math.sqrt(builder.hidden_size),
            experts_norm=builder.norm("experts_norm", norm),
            params=self.experts.params(builder),
            experts_post_norm=builder.norm("experts_post_norm", norm),
            post_norm=builder.norm("mlp_post_norm", norm),
        )


@dataclass(frozen=True, kw_only=True)
class MlpAndExperts:
    name: ClassVar[str] = "mlp_and_experts"
    cache: ClassVar[None] = None

    mlp: Mlp
    mlp_post_norm: Norm
    router_norm: Norm
    routers: tuple[Linear, ...]
    router_scale: float
    experts_norm: Norm
    params: ExpertsParams
    experts_post_norm: Norm
    post_norm: Norm

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        mlp = self.mlp
        hidden = ops.ffn_up(x, mlp.norm, mlp.gate, mlp.up, mlp.activation)
        dense = ops.linear_residual(None, hidden, mlp.down, self.mlp_post_norm, 1.0)
        (scores,) = ops.project(x, self.router_norm, self.routers, self.router_scale)
        routed = ops.experts(None, x, self.experts_norm, scores, self.params)
        both = ops.normalize(routed, self.experts_post_norm, residual=dense)
        return ops.normalize(both, self.post_norm, residual=x)
