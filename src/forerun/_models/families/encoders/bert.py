"""BERT: learned positions and token types, and a LayerNorm after each sum."""

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.base import NormConfig
from forerun._models.blocks.post_norm import PostNormConfig
from forerun._models.config import Config
from forerun._models.family import GGUF_TENSORS as USUAL_GGUF_TENSORS
from forerun._models.family import Family, GgufForm, GgufHeader, HfForm
from forerun._models.retrieval.encoder import EncoderConfig, EncoderFamily

HF_TENSORS = {
    "embedding": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "query": "encoder.layer.{}.attention.self.query",
    "key": "encoder.layer.{}.attention.self.key",
    "value": "encoder.layer.{}.attention.self.value",
    "output": "encoder.layer.{}.attention.output.dense",
    "attention_post_norm": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "mlp_post_norm": "encoder.layer.{}.output.LayerNorm",
}
GGUF_TENSORS = USUAL_GGUF_TENSORS | {
    "token_types": "token_types",
    "embedding_norm": "token_embd_norm",
    "attention_post_norm": "blk.{}.attn_output_norm",
    "mlp_post_norm": "blk.{}.layer_output_norm",
}
DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
    "hidden_act": "gelu",
}


def hf_layer(config: Config) -> PostNormConfig:
    is_exact = config.get("hidden_act") in ("gelu", "gelu_python")
    return PostNormConfig(
        num_heads=config.count("num_attention_heads"),
        head_dim=_head_dim(config, "hidden_size", "num_attention_heads"),
        intermediate_size=config.count("intermediate_size"),
        norm=NormConfig(config.number("layer_norm_eps"), centred=True),
        activation="gelu" if is_exact else hf_keys.hidden_act(config),
    )


def hf_model(config: Config, layer: PostNormConfig, first_position: int = 0) -> EncoderConfig:
    positions = config.count("max_position_embeddings", least=first_position + 1)
    return EncoderConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        max_positions=positions - first_position,
        layers=((layer,),) * hf_keys.layer_count(config),
        final_norm=None,
        rope=layer.rope,
        tied_head=True,
        learned_positions=not layer.rope,
        embedding_norm=layer.norm,
        token_types=config.count("type_vocab_size", least=0),
        first_position=first_position,
    )


def read_hf(config: Config, first_position: int = 0) -> EncoderConfig:
    if (kind := config.text("position_embedding_type", "absolute")) != "absolute":
        raise config.unsupported(f"positions of the type {kind!r}")
    return hf_model(config, hf_layer(config), first_position)


def gguf_layer(header: GgufHeader) -> PostNormConfig:
    mlp = gguf_keys.mlp(header, centred=True)
    return PostNormConfig(
        num_heads=header.config.count("attention.head_count"),
        head_dim=_head_dim(header.config, "embedding_length", "attention.head_count"),
        intermediate_size=mlp.intermediate_size,
        norm=mlp.norm,
        activation="gelu",
        bias=mlp.bias,
    )


def gguf_model(header: GgufHeader, layer: PostNormConfig) -> EncoderConfig:
    """The converter has cut off the positions before the first token's."""
    config, shapes = header.config, header.shapes
    types = shapes.get("token_types.weight", ())
    return EncoderConfig(
        vocab_size=(shapes.get("token_embd.weight") or (1,))[0],
        hidden_size=config.count("embedding_length"),
        max_positions=config.count("context_length"),
        layers=((layer,),) * gguf_keys.layer_count(header),
        final_norm=None,
        rope=layer.rope,
        tied_head=True,
        learned_positions=not layer.rope,
        embedding_norm=layer.norm,
        token_types=types[0] if types[1:] else len(types),  # a single row is stored as a vector
    )


def _head_dim(config: Config, size: str, heads: str) -> int:
    head_dim, rest = divmod(config.count(size), config.count(heads))
    if rest or head_dim % 2:
        raise config.invalid(heads, f"a number that divides {size} into heads of an even size")
    return head_dim


ENCODER = EncoderFamily(
    Family(
        "bert",
        HfForm(
            model_types=("bert",),
            read=read_hf,
            defaults=DEFAULTS,
            refused=("is_decoder", "add_cross_attention"),
            tensors=HF_TENSORS,
            other_tensors=(),
        ),
        GgufForm(
            architecture="bert",
            read=lambda header: gguf_model(header, gguf_layer(header)),
            tensors=GGUF_TENSORS,
        ),
    ),
    prefixes=("", "bert."),
    classifier={"pooler": "{}pooler.dense", "classifier": "classifier"},
)
