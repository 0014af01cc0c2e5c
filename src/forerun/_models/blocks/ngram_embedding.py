"""Qwen4's n-gram embedding: rows of a huge hashed table, gated into each residual stream."""

from dataclasses import dataclass
from typing import ClassVar

from forerun._errors import ModelError
from forerun._models.blocks.base import Builder, NormConfig
from forerun._models.caches import StatePart
from forerun._models.ops import (
    ConvolutionParams,
    Linear,
    NgramHashing,
    NgramParams,
    Norm,
    Ops,
    Value,
)
from forerun._models.weight import Weight


@dataclass(frozen=True, kw_only=True)
class NgramEmbeddingConfig:
    longest: int  # tokens in an n-gram
    heads: int  # for all lengths together
    head_dim: int
    boundary: int  # see NgramParams
    hashing: NgramHashing | None  # None: it is among the weights
    taps: int
    streams: int
    norm: NormConfig

    def build(self, builder: Builder) -> "NgramEmbedding":
        hidden_size, hashing = builder.hidden_size, self.hashing or self._stored_hashing(builder)
        width, spans = self.streams * hidden_size, list(zip(*hashing[1:], strict=True))
        if min(*hashing.multipliers, *hashing.sizes) < 1 or min(hashing.offsets) < 0:
            raise ModelError(
                "the model's n-gram table has sizes or multipliers below 1; convert it again"
            )
        sizes = {"ngram_key": width, "ngram_value": hidden_size}
        return NgramEmbedding(
            table=builder.table("ngram_table", max(map(sum, spans)), self.head_dim),
            params=NgramParams(builder.state(self.longest - 1), hashing, self.boundary),
            inputs=builder.linears(sizes, self.heads * self.head_dim, False),
            key_norm=builder.norm("ngram_key_norm", self.norm, width),
            query_norm=builder.norm("ngram_query_norm", self.norm, width),
            conv_norm=builder.norm("ngram_conv_norm", self.norm, width),
            convolution=ConvolutionParams(
                builder.state((self.taps - 1) * self.longest * width),
                self.taps,
                self.longest,
                builder.vector("ngram_conv", width, self.taps),
                None,
                "silu",
            ),
            streams=self.streams,
        )

    def _stored_hashing(self, builder: Builder) -> NgramHashing:
        counts = {"multipliers": self.longest, "sizes": self.heads, "offsets": self.heads}
        read = builder.source.integers
        return NgramHashing(*(read(f"ngram_{k}", builder.layer, n) for k, n in counts.items()))


@dataclass(frozen=True, kw_only=True)
class NgramEmbedding:
    name: ClassVar[str] = "ngram_embedding"

    table: Weight
    params: NgramParams
    inputs: tuple[Linear, ...]  # a key for each stream, and one value
    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    convolution: ConvolutionParams
    streams: int

    @property
    def cache(self) -> StatePart:
        return self.convolution.state

    def run(self, ops: Ops[Value], x: Value, *, select_rows: bool) -> Value:
        count, size = self.streams, self.key_norm.weight.size // self.streams
        keys, value = ops.project(ops.look_up_ngrams(self.table, self.params), None, self.inputs)
        keys = ops.normalize(keys, self.key_norm, size)
        match = ops.match_streams(keys, ops.normalize(x, self.query_norm, size), count)
        gated = ops.spread(None, value, count, ops.activate(match, "sigmoid"), 1.0)
        smoothed = ops.convolve(ops.normalize(gated, self.conv_norm, size), self.convolution)
        x = ops.add(x, ops.add(gated, smoothed))
        return ops.select_rows(x) if select_rows else x
