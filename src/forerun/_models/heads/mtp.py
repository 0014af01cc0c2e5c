"""Qwen3.5's multi-token prediction (MTP) layer: one more layer of attention, with its own cache.

Its row at a position is that position's token, beside the hidden state of the position before.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from forerun._formats.tensors import StoredTensor
from forerun._models.blocks.attention import Attention, AttentionConfig
from forerun._models.blocks.base import Block, Builder
from forerun._models.caches import StatePart
from forerun._models.draft_head import DraftHead, HeadOps
from forerun._models.family import GGUF_FUSED_EXPERTS, GGUF_FUSED_QKV, Family
from forerun._models.finder import Finder
from forerun._models.heads.short_list import short_list
from forerun._models.model_config import ModelConfig
from forerun._models.network import Network
from forerun._models.ops import Linear, Norm, Value
from forerun._models.weight import Weight

_HF_PREFIXES = ("mtp.", "model.mtp.")
_HF = {
    "token_norm": "pre_fc_norm_embedding",
    "state_norm": "pre_fc_norm_hidden",
    "join": "fc",
    "final_norm": "norm",
}
_GGUF = {
    "token_norm": "blk.{}.nextn.enorm",
    "state_norm": "blk.{}.nextn.hnorm",
    "join": "blk.{}.nextn.eh_proj",
    "final_norm": "blk.{}.nextn.shared_head_norm",
}


@dataclass(frozen=True, kw_only=True)
class MtpLayers:
    embedding: Weight  # the model's
    token_norm: Norm
    state_norm: Norm
    join: Linear
    attention: Attention
    feed_forward: Block
    final_norm: Norm
    last_state: StatePart  # the hidden state of the sequence's latest row

    def run(self, ops: HeadOps[Value], states: Value) -> tuple[Value, Value]:
        x = self.attention.run(ops, self._input(ops, states), select_rows=False)
        state = ops.normalize(self.feed_forward.run(ops, x, select_rows=False), self.final_norm)
        return state, state

    def follow(self, ops: HeadOps[Value], states: Value) -> None:
        x, attention = self._input(ops, ops.delay(states, self.last_state)), self.attention
        keys, values = ops.project(x, attention.norm, attention.qkv[-2:])
        ops.store(keys, values, attention.params)

    def _input(self, ops: HeadOps[Value], states: Value) -> Value:
        tokens = ops.normalize(ops.embed(self.embedding, 1.0, None), self.token_norm)
        both = ops.join(tokens, ops.normalize(states, self.state_norm))
        return ops.linear_residual(None, both, self.join, None, 1.0)


@dataclass(frozen=True)
class StoredMtp:
    """The layer in a model's files. Of several, only the first is used."""

    finder: Finder
    layer: int  # its number in the tensors' names
    config: ModelConfig  # of the model that it came with
    tensors: Collection[str]  # all of which it has to use

    def attach(self, network: Network, source: str, wanted: Collection[int]) -> Network:
        """`wanted` are tokens for the short list."""
        size, norm, layers = self.config.hidden_size, self.config.final_norm, self.config.layers
        mixer, feed_forward = next(x for x in layers if isinstance(x[0], AttentionConfig))
        assert norm and isinstance(mixer, AttentionConfig)
        builder = Builder(size, network.context, self.finder)
        builder.go_on_from(network.cache_groups, network.state_size)
        builder.layer = self.layer
        own = MtpLayers(
            embedding=network.embedding,
            token_norm=builder.norm("token_norm", norm),
            state_norm=builder.norm("state_norm", norm),
            join=builder.linear("join", size, 2 * size),
            attention=mixer.build(builder),
            feed_forward=feed_forward.build(builder),
            final_norm=builder.norm("final_norm", norm),
            last_state=builder.state(size),
        )
        self.finder.require_used(builder.weights, self.tensors, "a prediction layer")
        head = DraftHead(
            kind="mtp",
            source=source,
            layers=own,
            weights=tuple(builder.weights),
            stacks=tuple(builder.stacks),
            output=network.head.weight,
            short_list=short_list(network, size, wanted),
            has_cache=True,
        )
        return replace(
            network,
            draft_head=head,
            cache_groups=builder.cache_groups,
            state_size=builder.state_size,
        )


def in_folder(
    folder: Path, family: Family, config: ModelConfig, tensors: Mapping[str, StoredTensor]
) -> StoredMtp | None:
    prefix = next((p for p in _HF_PREFIXES if f"{p}{_HF['join']}.weight" in tensors), None)
    if not (family.has_mtp and prefix):
        return None
    form = family.hf
    names = [
        {role: prefix + name for role, name in each.items()}
        for each in ({**form.tensors, **_HF}, *form.other_tensors)
    ]
    addends = {role: form.norm_addend for role in names[0] if role.endswith("norm")}
    further = tuple(f"{prefix}layers.{number}" for number in range(1, 10))
    own = [name for name in tensors if name.startswith(prefix) and not name.startswith(further)]
    return StoredMtp(
        Finder(folder, tensors, names, norm_addends=addends, prefix="mtp."), 0, config, own
    )


def in_gguf(
    path: Path, family: Family, config: ModelConfig, tensors: Mapping[str, StoredTensor]
) -> StoredMtp | None:
    form, layer = family.gguf, len(config.layers)
    own = [name for name in tensors if name.startswith(f"blk.{layer}.")]
    if not (family.has_mtp and own):
        return None
    names = {**form.tensors, **_GGUF}, *form.other_tensors, GGUF_FUSED_QKV | GGUF_FUSED_EXPERTS
    return StoredMtp(Finder(path, tensors, names, prefix="mtp."), layer, config, own)
