"""A text encoder's network: every token sees the whole text, and there is no head."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from forerun._models.blocks.base import NormConfig, WeightSource, WeightSpec
from forerun._models.blocks.post_norm import PostNormLayer
from forerun._models.encoder import EncoderBuilder, EncoderOps
from forerun._models.family import Family
from forerun._models.model_config import ModelConfig
from forerun._models.network import Network
from forerun._models.ops import Linear, Norm
from forerun._models.retrieval.recipe import Recipe
from forerun._models.weight import Weight


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(ModelConfig):
    embedding_norm: NormConfig | None = None
    token_types: int = 0
    first_position: int = 0  # the table of positions has this many rows before the first token's


@dataclass(frozen=True)
class EncoderFamily:
    family: Family  # its forms read an `EncoderConfig`
    prefixes: tuple[str, ...]  # what a safetensors file may put before the names in its form
    # The whole names of a cross-encoder's "pooler" and "classifier"; {} is the prefix.
    classifier: Mapping[str, str] = field(default_factory=dict)
    gguf_dense: bool = False  # the original has dense layers, which a GGUF file may have lost


@dataclass(frozen=True, kw_only=True)
class EncoderNetwork(Network):
    config: EncoderConfig
    embedding_norm: Norm | None
    token_types: Weight | None  # flattened

    @property
    def sensitive(self) -> list[Weight]:
        """The last values' matrices. In 8 bits they cause a third of a short text's error."""
        return [b.qkv[-1].weight for b in self.blocks[-2:] if isinstance(b, PostNormLayer)]

    def forward(self, ops: EncoderOps[Any]) -> list[Any]:
        """Each row is supplied with the embedding of its token type."""
        x = ops.embed(self.embedding, self.config.embedding_scale, self.positions)
        if self.token_types:
            x = ops.supply(x, 0, add=True)
        if self.embedding_norm:
            x = ops.normalize(x, self.embedding_norm)
        for block in self.blocks:
            x = block.run(ops, x, select_rows=False)
        return [ops.normalize(x, self.final_norm) if self.final_norm else x]


def build_encoder(
    family: str, config: ModelConfig, asked: int | None, source: WeightSource, recipe: Recipe
) -> EncoderNetwork:
    """`asked` is the context option, which may go beyond the length that the recipe has."""
    assert isinstance(config, EncoderConfig)
    context = config.choose_context(asked)
    if not asked:
        context = min(context, recipe.longest or context)
    builder, size = EncoderBuilder(config.hidden_size, context, source), config.hidden_size
    embedding = builder.matrix("embedding", config.vocab_size)
    positions = None
    if config.learned_positions:
        shape = config.first_position + config.max_positions, size
        positions = source.weight(WeightSpec("positions", "weight", None, shape, use="float"))
        builder.weights.append(positions)
    types = builder.vector("token_types", config.token_types, size) if config.token_types else None
    first_norm = None
    if config.embedding_norm:
        first_norm = builder.norm("embedding_norm", config.embedding_norm)
    layers = builder.layers(config.layers)
    final_norm = builder.norm("final_norm", config.final_norm) if config.final_norm else None
    return EncoderNetwork(
        family=family,
        config=config,
        context=context,
        embedding=embedding,
        positions=positions,
        token_types=types,
        embedding_norm=first_norm,
        layers=layers,
        final_norm=final_norm,
        head=Linear(embedding),  # never run
        cache_groups=builder.cache_groups,
        state_size=0,
        weights=(*builder.weights, *recipe.weights),
        stacks=tuple(builder.stacks),
        specs=builder.specs,
    )
