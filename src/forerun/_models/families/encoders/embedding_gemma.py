"""EmbeddingGemma: a Gemma 3 that sees in both directions, with each window centred on its token."""

from dataclasses import fields, replace

from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig
from forerun._models.config import Config
from forerun._models.families import gemma3
from forerun._models.family import Family, GgufForm
from forerun._models.model_config import ModelConfig, checked
from forerun._models.retrieval.encoder import EncoderConfig, EncoderFamily

_GEMMA3 = gemma3.FAMILY


def _centred(block: BlockConfig) -> BlockConfig:
    if not isinstance(block, AttentionConfig) or not block.window:
        return block
    return replace(block, window=block.window // 2 + 1, ahead=block.window // 2)


def _in_both_directions(model: ModelConfig, source: Config) -> EncoderConfig:
    model = checked(model, source)
    own = {each.name: getattr(model, each.name) for each in fields(ModelConfig)}
    own["layers"] = tuple(tuple(map(_centred, blocks)) for blocks in model.layers)
    return EncoderConfig(**own)


ENCODER = EncoderFamily(
    Family(
        "embedding_gemma",
        replace(
            _GEMMA3.hf,
            model_types=("gemma3_text",),
            read=lambda config: _in_both_directions(_GEMMA3.hf.read(config), config),
        ),
        GgufForm(
            architecture="gemma-embedding",
            read=lambda header: _in_both_directions(_GEMMA3.gguf.read(header), header.config),
        ),
    ),
    prefixes=("", "model."),
    gguf_dense=True,
)
