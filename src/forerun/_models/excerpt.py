"""A small network cut from a large one, on which two backends can be compared cheaply."""

from collections.abc import Hashable, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig, WeightSpec
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.blocks.ngram_embedding import NgramEmbedding
from forerun._models.blocks.per_layer import PerLayerEmbeddingConfig
from forerun._models.network import Network, build_network
from forerun._models.tables import can_map
from forerun._models.weight import Weight

_VOCABULARY = 512


def excerpt(network: Network) -> Network:
    """The first layer of each kind, with the first tokens and the first few experts.

    Its weights are the model's own, as wide as they are there. What it writes is nonsense.
    """
    chosen = _first_of_each_kind(network)
    layers = [
        tuple(
            _cut(config)
            for config, block in zip(network.config.layers[n], network.layers[n], strict=True)
            # Any token may need any row of this table, so it could only be loaded whole.
            if not isinstance(block, NgramEmbedding) or can_map(block.table)
        )
        for n in chosen
    ]
    vocab_size = min(network.config.vocab_size, _VOCABULARY)
    config = replace(network.config, layers=layers, vocab_size=vocab_size)
    return build_network(network.family, config, network.context, _Source(network, chosen))


def _first_of_each_kind(network: Network) -> list[int]:
    """The layers that bring a new block, a new shape of cache or a new stored type."""
    chosen, seen = [], set[Hashable]()
    for number, layer in enumerate(network.config.layers):
        alone = replace(network.config, layers=[layer])
        attention = alone.blocks(AttentionConfig)
        kinds: set[Hashable] = {(type(b), *map(type, getattr(b, "parts", ()))) for b in layer}
        kinds |= {(each.head_dim, each.num_kv_heads, each.window) for each in attention}
        kinds |= {w.stored.type for w, spec in network.specs.items() if spec.layer == number}
        if kinds - seen and all(each.lender is None for each in attention):
            chosen.append(number)
            seen |= kinds
    return chosen


def _cut(config: Any) -> BlockConfig:
    cut: BlockConfig
    if isinstance(config, ExpertsConfig):
        cut = replace(config, count=min(config.count, 2 * config.used))
    elif isinstance(config, PerLayerEmbeddingConfig):
        cut = replace(config, vocab_size=min(config.vocab_size, _VOCABULARY))
    else:
        values = {field.name: getattr(config, field.name) for field in fields(config)}
        inner = {k: v for k, v in values.items() if is_dataclass(v) and hasattr(v, "build")}
        cut = replace(config, **{name: _cut(part) for name, part in inner.items()})
    return cut


class _Source:
    """Hands out a built network's weights again, or their first rows."""

    def __init__(self, network: Network, layers: Sequence[int]) -> None:
        self._network, self._layers = network, layers
        self._weights = {(s.role, s.kind, s.layer, s.half): w for w, s in network.specs.items()}

    def weight(self, spec: WeightSpec) -> Weight:
        layer = None if spec.layer is None else self._layers[spec.layer]
        weight = self._weights[spec.role, spec.kind, layer, spec.half]
        if can_map(weight):
            return weight
        whole = self._network.specs[weight]
        wanted, asked = (each.shape[0] * max(each.experts, 1) for each in (spec, whole))
        shape = weight.shape[0] * wanted // asked, *weight.shape[1:]
        return replace(weight, shape=shape, experts=weight.experts and spec.experts)

    def integers(self, role: str, layer: int | None, count: int) -> tuple[int, ...]:
        blocks = self._network.layers[self._layers[layer or 0]]
        hashing = next(b.params.hashing for b in blocks if isinstance(b, NgramEmbedding))
        return tuple(getattr(hashing, role.removeprefix("ngram_")))

    def excuse(self, role: str, layer: int | None) -> None:
        pass
