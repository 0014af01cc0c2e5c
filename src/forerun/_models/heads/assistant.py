"""Gemma 4's assistants: a few narrow layers that attend to the model's own keys and values."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from forerun._errors import ModelError
from forerun._formats.files import damaged
from forerun._formats.gguf import GgufFile
from forerun._formats.handles import ModelFiles
from forerun._formats.safetensors import read_folder
from forerun._models.blocks.attention import Attention, AttentionConfig
from forerun._models.blocks.base import Block, Builder
from forerun._models.caches import CacheLayer
from forerun._models.config import Config
from forerun._models.draft_head import Clusters, DraftHead, HeadOps, WrongHead
from forerun._models.families import gemma4
from forerun._models.finder import Finder
from forerun._models.from_folder import language_config
from forerun._models.from_gguf import read_form
from forerun._models.heads.short_list import short_list
from forerun._models.model_config import ModelConfig, checked
from forerun._models.network import Network
from forerun._models.ops import Linear, Norm, Value
from forerun._models.weight import Weight

_HF = {
    "head": "lm_head",
    "before": "pre_projection",
    "after": "post_projection",
    "centroids": "masked_embedding.centroids",
    "ordering": "masked_embedding.token_ordering",
}
_GGUF = {"before": "nextn.pre_projection", "after": "nextn.post_projection"}
_PREFIX = "assistant."


@dataclass(frozen=True, kw_only=True)
class AssistantLayers:
    embedding: Weight  # the model's
    embedding_scale: float
    before: Linear
    blocks: tuple[Block, ...]
    final_norm: Norm
    after: Linear

    def run(self, ops: HeadOps[Value], states: Value) -> tuple[Value, Value]:
        both = ops.join(ops.embed(self.embedding, self.embedding_scale, None), states)
        x = ops.linear_residual(None, both, self.before, None, 1.0)
        for block in self.blocks:
            x = block.run(ops, x, select_rows=False)
        x = ops.normalize(x, self.final_norm)
        return ops.linear_residual(None, x, self.after, None, 1.0), x

    def follow(self, ops: HeadOps[Value], states: Value) -> None:
        """It has no cache."""


@dataclass(frozen=True)
class StoredAssistant:
    finder: Finder
    config: ModelConfig  # its own, read as that of a small Gemma 4
    model_width: int
    tensors: Collection[str]  # all of which it has to use
    clusters: tuple[int, int] | None = None  # how many there are, and how many are scored

    def attach(self, network: Network, source: str, wanted: Collection[int]) -> Network:
        """`wanted` are tokens for the short list."""
        config, width = self.config, self.model_width
        builder, blocks = Builder(config.hidden_size, network.context, self.finder), list[Block]()
        before = builder.linear("before", config.hidden_size, 2 * width)
        for builder.layer, (attention, *others) in enumerate(config.layers):
            if not isinstance(attention, AttentionConfig):
                raise ModelError(f"{source} has per-layer embeddings, which no assistant may have")
            builder.attention_caches[builder.layer] = _lent_cache(network, attention, source)
            blocks.append(replace(attention, lender=builder.layer).build(builder))
            blocks += (block.build(builder) for block in others)
        builder.layer = None
        assert config.final_norm
        layers = AssistantLayers(
            embedding=network.embedding,
            embedding_scale=network.config.embedding_scale,
            before=before,
            blocks=tuple(blocks),
            final_norm=builder.norm("final_norm", config.final_norm),
            after=builder.linear("after", width, config.hidden_size),
        )
        output = builder.matrix("embedding" if config.tied_head else "head", config.vocab_size)
        if self.clusters:
            clusters = Clusters(builder.matrix("centroids", self.clusters[0]), self.clusters[1])
            tokens = self.finder.integers("ordering", None, config.vocab_size)
            if not 0 <= min(tokens) <= max(tokens) < config.vocab_size:
                raise damaged(self.finder.place, "its token_ordering is not a list of tokens")
        else:
            clusters, tokens = None, short_list(network, config.hidden_size, wanted)
        self.finder.require_used(builder.weights, self.tensors, "an assistant")
        head = DraftHead(
            kind="assistant",
            source=source,
            layers=layers,
            weights=tuple(builder.weights),
            stacks=tuple(builder.stacks),
            output=output,
            short_list=tokens,
            clusters=clusters,
        )
        return replace(network, draft_head=head)


def _lent_cache(network: Network, own: AttentionConfig, source: str) -> CacheLayer:
    """That of the model's last layer of the same kind: sliding or full."""
    built = [block for block in network.blocks if isinstance(block, Attention)]
    pairs = zip(network.config.blocks(AttentionConfig), built, strict=True)
    caches = {bool(config.window): block.params.cache for config, block in pairs}
    cache = caches.get(bool(own.window))
    if (
        not cache
        or (cache.spec.kv_heads, cache.spec.head_dim) != (own.num_kv_heads, own.head_dim)
        or cache.spec.window == 1  # it would see nothing
    ):
        raise WrongHead(
            f"{source} is the assistant of a model with other attention heads; name the one that "
            "was published with this model"
        )
    return cache


def in_folder(folder: Path, whole: Config, files: ModelFiles) -> StoredAssistant:
    family, config = language_config(whole.with_value("model_type", gemma4.FAMILY.name))
    config = config.without("num_kv_shared_layers")  # that is all of them
    own, tensors = checked(family.hf.read(config), config), read_folder(folder, files)
    own = replace(own, tied_head="lm_head.weight" not in tensors)
    names = {role: f"model.{name}" for role, name in family.hf.tensors.items()} | _HF
    clusters = None
    if whole.flag("use_ordered_embeddings"):
        count = whole.count("num_centroids", 2048)
        if own.vocab_size % count:
            raise whole.invalid("num_centroids", "a divisor of the vocabulary's size")
        clusters = count, whole.count("centroid_intermediate_top_k", 32, most=count)
    return StoredAssistant(
        Finder(folder, tensors, [names], prefix=_PREFIX),
        own,
        whole.count("backbone_hidden_size", 1536),
        [name for name in tensors if name.startswith("model.layers.")],
        clusters,
    )


def in_gguf(file: GgufFile) -> StoredAssistant:
    """llama.cpp's converter leaves the clusters out."""
    name = gemma4.ASSISTANT_ARCHITECTURE
    form = replace(gemma4.FAMILY.gguf, architecture=name)
    config = Config(file.path, file.metadata, f"{name}.")
    # Both keys count all of its layers.
    metadata = config.without("nextn_predict_layers", "attention.shared_kv_layers").values
    return StoredAssistant(
        Finder(file.path, file.tensors, [{**form.tensors, **_GGUF}], prefix=_PREFIX),
        read_form(form, file, metadata),
        config.count("embedding_length_out"),
        [name for name in file.tensors if name.startswith("blk.")],
    )
