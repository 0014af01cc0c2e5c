"""The forward pass of every family."""

from typing import cast

from forerun._models.blocks.base import Block
from forerun._models.draft_head import HeadOps
from forerun._models.encoder import EncoderOps
from forerun._models.network import Network
from forerun._models.ops import Ops, Value


def forward(ops: Ops[Value], network: Network) -> Value:
    """The residual stream after the last layer, for the step's output rows."""
    x = _embedded(ops, network)
    # Once the last cache is written, the other rows cannot affect any result.
    last_cached = next((block for block in reversed(network.blocks) if block.cache), None)
    if last_cached is None:
        x = ops.select_rows(x)
    return _layers(ops, network, x, last_cached)


def forward_with_head(ops: HeadOps[Value], network: Network) -> Value:
    """Like `forward`, and also fills the draft head's cache, if it has one."""
    head = network.draft_head
    if not (head and head.has_cache):
        return forward(ops, network)
    x = _layers(ops, network, _embedded(ops, network), None)
    head.layers.follow(ops, final_states(ops, network, x))
    return ops.select_rows(x)


def final_states(ops: Ops[Value], network: Network, x: Value) -> Value:
    return ops.normalize(x, network.final_norm) if network.final_norm else x


def logits(ops: Ops[Value], network: Network, x: Value) -> Value:
    """`x` is what `forward` returned."""
    config = network.config
    return ops.lm_head(x, network.final_norm, network.head, config.logit_scale, config.logit_cap)


def _embedded(ops: Ops[Value], network: Network) -> Value:
    x = ops.embed(network.embedding, network.config.embedding_scale, network.positions)
    return cast(EncoderOps[Value], ops).supply(x, 0, add=False) if network.vision else x


def _layers(ops: Ops[Value], network: Network, x: Value, selecting: Block | None) -> Value:
    for number, layer in enumerate(network.layers, 1):
        for block in layer:
            x = block.run(ops, x, select_rows=block is selecting)
        if network.vision and number <= network.vision.deepstack:
            start = number * network.config.hidden_size
            x = cast(EncoderOps[Value], ops).supply(x, start, add=True)
    return x
