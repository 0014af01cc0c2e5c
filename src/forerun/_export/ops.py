"""What the operations of .onnx and .pte exports have in common, and those that they lack."""

from abc import abstractmethod
from typing import NoReturn

from torch import Tensor

from forerun._backends.torch.layers import TensorOps
from forerun._errors import ModelError
from forerun._models.ops import (
    AttentionParams,
    ConvolutionParams,
    DeltaRuleParams,
    ExpertsParams,
    IndexerParams,
    NgramParams,
    Norm,
)
from forerun._models.weight import Weight


class ProgramOps(TensorOps):
    @abstractmethod
    def _store_and_attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, params: AttentionParams
    ) -> Tensor:
        """Each input is (lines, rows, heads, head_dim)."""

    def _mix(
        self,
        queries: Tensor,
        fresh: tuple[Tensor, Tensor] | None,
        params: AttentionParams,
        selection: Tensor | None,
    ) -> Tensor:
        if fresh is None:
            _refuse("borrowed keys and values")
        if params.sinks is not None:
            _refuse("attention sinks")
        return self._store_and_attend(queries, *fresh, params)

    def select_blocks(self, queries: Tensor, keys: Tensor, params: IndexerParams) -> Tensor:
        _refuse("sparse attention")

    def look_up(self, table: Weight, scale: float) -> Tensor:
        _refuse("a table that stays on disk")

    def look_up_ngrams(self, table: Weight, params: NgramParams) -> Tensor:
        _refuse("n-gram embeddings")

    def experts(
        self,
        residual: Tensor | None,
        x: Tensor,
        norm: Norm | None,
        scores: Tensor,
        params: ExpertsParams,
    ) -> Tensor:
        _refuse("experts")

    def convolve(self, x: Tensor, params: ConvolutionParams) -> Tensor:
        _refuse("a recurrent state")

    def delta_rule(
        self, qkv: Tensor, beta: Tensor, alpha: Tensor, params: DeltaRuleParams
    ) -> Tensor:
        _refuse("a recurrent state")


def _refuse(what: str) -> NoReturn:
    raise ModelError(
        f"this model has {what}, which an export does not support; run it from its own files"
    )
