"""The sizes and switches that decide a model's arithmetic, whatever file they came from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from forerun._errors import ModelError, SettingError
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig, NormConfig
from forerun._models.blocks.delta_rule import DeltaRuleConfig
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.config import Config
from forerun._models.rope import RopeConfig

Layers = Sequence[tuple[BlockConfig, ...]]
Kind = TypeVar("Kind")


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    max_positions: int  # as the file states it
    layers: Layers
    final_norm: NormConfig | None
    rope: RopeConfig | None  # the main one, whose scaling may stretch the context
    tied_head: bool
    learned_positions: bool = False  # a table with a row for each position, instead of rope
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def contexts(self) -> tuple[int, int]:
        """The default context, and the longest one."""
        length = self.max_positions
        return self.rope.contexts(length) if self.rope else (length, length)

    def choose_context(self, asked: int | None) -> int:
        usual, longest = self.contexts
        if asked is not None and asked > longest:
            raise SettingError(
                f"context is {asked}, but the model was made for {longest} tokens; "
                "ask for at most that"
            )
        return asked or usual

    def blocks(self, kind: type[Kind]) -> list[Kind]:
        """Those within other blocks too."""
        outer = [block for layer in self.layers for block in layer]
        every = [each for block in outer for each in (block, *getattr(block, "parts", ()))]
        return [block for block in every if isinstance(block, kind)]


def checked(model: ModelConfig, source: Config) -> ModelConfig:
    """Refuses values that are each in range, but do not work together."""
    if not model.blocks(AttentionConfig):
        raise source.unsupported("a model without any attention layer")
    for experts in set(model.blocks(ExpertsConfig)):
        if experts.used > experts.count:
            raise ModelError(
                f"{source.path} uses {experts.used} experts out of {experts.count}; mend the config"
            )
    for rule in set(model.blocks(DeltaRuleConfig)):
        if rule.value_heads % rule.key_heads:
            raise ModelError(
                f"{source.path} has {rule.value_heads} linear value heads, which cannot be "
                f"grouped over {rule.key_heads} key heads; mend the config"
            )
    for block in set(model.blocks(AttentionConfig)):
        if block.indexer and block.rope and block.rope.dimensions > block.indexer.head_dim:
            raise source.unsupported("an indexer with heads smaller than the rope")
        if block.num_heads % block.num_kv_heads:
            raise ModelError(
                f"{source.path} has {block.num_heads} attention heads, which cannot be grouped "
                f"over {block.num_kv_heads} key-value heads; mend the config"
            )
        for context in model.contexts:
            if not all(frequency < 1e6 for frequency in block.rope_for(context).frequencies):
                raise source.unsupported("rope scaling factors that are nearly zero")
    return model


def dense_layers(
    attention: AttentionConfig,
    mlp: BlockConfig,
    slides: Sequence[bool],
    *,
    window: int | None = None,
    local_rope: RopeConfig | None = None,
    rotates: Sequence[bool] | None = None,
) -> Layers:
    """A layer of attention and an MLP for each flag in `slides`.

    The layers that slide get the window, and `local_rope` if there is one. Those that `rotates`
    turns off get no rope.
    """
    local = replace(attention, window=window, rope=local_rope or attention.rope)
    blocks = [local if slide else attention for slide in slides]
    return tuple(
        (block if rotate else replace(block, rope=None), mlp)
        for block, rotate in zip(blocks, rotates or [True] * len(blocks), strict=True)
    )


def with_mixers(model: ModelConfig, blocks: Sequence[BlockConfig | None]) -> ModelConfig:
    """Puts these in place of each layer's attention. None leaves a layer as it is."""
    pairs = zip(blocks, model.layers, strict=True)
    return replace(model, layers=tuple((new or old[0], old[1]) for new, old in pairs))


def with_feed_forward(model: ModelConfig, blocks: Sequence[BlockConfig | None]) -> ModelConfig:
    """Puts these in place of each layer's MLP. None leaves a layer as it is."""
    pairs = zip(blocks, model.layers, strict=True)
    return replace(model, layers=tuple((old[0], new or old[1]) for new, old in pairs))


def all_but_every(nth: int, layers: int) -> list[bool]:
    """A flag for each layer, which is off for every nth layer. With 0, all are on."""
    return [not nth or (layer + 1) % nth != 0 for layer in range(layers)]
