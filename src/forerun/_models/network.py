"""A model's blocks and weights, arranged for the forward pass."""

import functools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from forerun._errors import ModelError
from forerun._formats.handles import ModelFile
from forerun._models.adapter import Adapter
from forerun._models.blocks.base import Block, Builder, WeightSource, WeightSpec
from forerun._models.caches import CacheGroup, CacheLayer
from forerun._models.draft_head import DraftHead
from forerun._models.model_config import ModelConfig
from forerun._models.ops import Linear, Norm
from forerun._models.vision.base import Vision
from forerun._models.weight import Weight


@dataclass(frozen=True)
class ModelInfo:
    """What a model's user sees of its shape. An exported program keeps only this."""

    family: str
    layers: int
    parameters: int
    vocab_size: int
    context: int


@dataclass(frozen=True, kw_only=True)
class Network:
    family: str
    config: ModelConfig
    context: int  # the most positions that this load will use
    embedding: Weight
    positions: Weight | None
    layers: tuple[tuple[Block, ...], ...]
    final_norm: Norm | None
    head: Linear
    cache_groups: tuple[CacheGroup, ...]
    state_size: int  # floats in a sequence's recurrent state
    weights: tuple[Weight, ...]  # each once, in the order of use
    stacks: tuple[tuple[Linear, ...], ...]  # the projections of each input; a backend may fuse them
    specs: Mapping[Weight, WeightSpec] = field(repr=False)  # how the blocks asked for each weight
    draft_head: DraftHead | None = None
    vision: Vision | None = None
    adapters: tuple[Adapter, ...] = ()  # a span chooses one by its place here

    @functools.cached_property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    @property
    def caches(self) -> list[CacheLayer]:
        return [block.cache for block in self.blocks if isinstance(block.cache, CacheLayer)]

    @property
    def files(self) -> list[ModelFile]:
        """Those that hold its weights. They can be read only until the load or export ends."""
        return files_of(self.weights)

    @property
    def info(self) -> ModelInfo:
        layers, parameters = len(self.layers), sum(weight.size for weight in self.weights)
        return ModelInfo(self.family, layers, parameters, self.config.vocab_size, self.context)

    def require_blocks(self, known: Collection[str], who: str, remedy: str) -> None:
        """Lets a backend or an export refuse, by name, a block that it has no code for."""
        for block in self.blocks:
            if block.name not in known:
                raise ModelError(
                    f"this {self.family} model has {block.name} blocks, which {who} does not "
                    f"support; {remedy}"
                )


def files_of(weights: Iterable[Weight]) -> list[ModelFile]:
    pieces = (piece for weight in weights for piece in weight.pieces)
    return list(dict.fromkeys(part.file for each in pieces for part in (each, *each.parts)))


def build_network(family: str, config: ModelConfig, context: int, source: WeightSource) -> Network:
    builder = Builder(config.hidden_size, context, source)
    embedding = builder.matrix("embedding", config.vocab_size)
    positions = None
    if config.learned_positions:
        positions = builder.matrix("positions", config.max_positions)
    layers = builder.layers(config.layers)
    final_norm = builder.norm("final_norm", config.final_norm) if config.final_norm else None
    head = embedding if config.tied_head else builder.matrix("head", config.vocab_size)
    return Network(
        family=family,
        config=config,
        context=context,
        embedding=embedding,
        positions=positions,
        layers=layers,
        final_norm=final_norm,
        head=Linear(head),
        cache_groups=builder.cache_groups,
        state_size=builder.state_size,
        weights=tuple(builder.weights),
        stacks=tuple(builder.stacks),
        specs=builder.specs,
    )
