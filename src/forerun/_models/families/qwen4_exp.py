"""Qwen4: a Qwen3.5 with experts, plus several residual streams, sparse attention and n-grams."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from forerun._models import gguf_keys, hf_keys
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.blocks.base import BlockConfig
from forerun._models.blocks.delta_rule import DeltaRuleConfig
from forerun._models.blocks.experts import ExpertsConfig
from forerun._models.blocks.hyper_connection import HyperConnectionConfig, Streams
from forerun._models.blocks.indexer import IndexerConfig
from forerun._models.blocks.ngram_embedding import NgramEmbeddingConfig
from forerun._models.config import Config
from forerun._models.families import qwen3_5, qwen3_5_moe
from forerun._models.family import Family, GgufHeader
from forerun._models.model_config import ModelConfig
from forerun._models.ops import NgramHashing

_LONGEST_NGRAM = 8


def _assemble(
    model: ModelConfig,
    mixers: Sequence[AttentionConfig | DeltaRuleConfig],
    experts: ExpertsConfig,
    streams: int,
    rank: int,
    ngrams: Mapping[int, NgramEmbeddingConfig],
) -> ModelConfig:
    def wrapped(role: str, inner: BlockConfig | None) -> HyperConnectionConfig:
        return HyperConnectionConfig(
            role=role, count=streams, rank=rank, norm=experts.norm, inner=inner
        )

    layers: list[tuple[BlockConfig, ...]] = [
        (
            *([ngrams[number]] if number in ngrams else []),
            wrapped("mixer_streams", replace(mixer, bare=True)),
            wrapped("mlp_streams", replace(experts, bare=True)),
        )
        for number, mixer in enumerate(mixers)
    ]
    layers[0] = (Streams(streams), *layers[0])
    layers[-1] = (*layers[-1], wrapped("final_streams", None))
    return replace(model, layers=tuple(layers), final_norm=None)


def _indexer(config: Config, heads: str, head_dim: str, budget: str, ratio: int) -> IndexerConfig:
    if (tokens := config.count(budget)) % ratio:
        raise config.invalid(budget, f"a multiple of the compression ratio, {ratio}")
    return IndexerConfig(
        num_heads=config.count(heads, most=1024),
        head_dim=config.count(head_dim, most=4096),
        block_size=ratio,
        blocks=tokens // ratio,
    )


def _layers(config: Config, key: str, first: int, count: int) -> list[int]:
    """Counted from 0, whatever the file counts from."""
    numbers = [number - first for number in config.items(key, int)] if config.get(key) else []
    if not all(0 <= number < count for number in numbers):
        raise config.invalid(key, f"a list of layers from {first} to {first + count - 1}")
    return numbers


def _read_hf(config: Config) -> ModelConfig:
    (attention, delta_rule), experts = qwen3_5.hf_mixers(config), qwen3_5_moe.hf_experts(config)
    if config.count("indexer_kv_heads") != 1:
        raise config.unsupported("an indexer with several key heads")
    ratio = config.count("indexer_compress_ratio", most=64)
    indexer = _indexer(config, "indexer_n_heads", "indexer_head_dim", "indexer_budget", ratio)
    gate = config.text("output_gate_type", config.text("hidden_act", "silu"))
    if gate not in ("silu", "sigmoid"):
        raise config.unsupported(f"the output gate {gate!r}")
    delta_rule = replace(delta_rule, gate_activation="silu" if gate == "silu" else "sigmoid")
    recurrent = qwen3_5.hf_recurrent(config, "indexed_attention")
    mixers = [delta_rule if flag else replace(attention, indexer=indexer) for flag in recurrent]

    model, streams = (
        hf_keys.dense_model(config, attention, experts),
        config.count("hc_count", most=64),
    )
    ngrams = {}
    for number in _layers(config, "ple_layer_ids", 1, len(mixers)):
        longest = config.count("ngram_size", least=2, most=_LONGEST_NGRAM)
        heads = (longest - 1) * config.count("heads_per_ngram", most=1024)
        if (
            not 0
            <= min(ids := config.token_ids("eos_token_id") or {-1})
            <= max(ids)
            < model.vocab_size
        ):
            raise config.invalid("eos_token_id", "a token, since n-grams start again after it")
        ends = config.get("eos_token_id")
        ngrams[number] = NgramEmbeddingConfig(
            longest=longest,
            heads=heads,
            head_dim=config.count("ple_embed_dim", model.hidden_size, least=heads) // heads,
            boundary=ends[0] if isinstance(ends, list) else ends,
            hashing=None,
            taps=config.count("ple_conv_kernel_size", most=64),
            streams=streams,
            norm=attention.norm,
        )
    return _assemble(model, mixers, experts, streams, config.count("hc_lowrank"), ngrams)


def _read_gguf(header: GgufHeader) -> ModelConfig:
    config, experts = header.config, qwen3_5_moe.gguf_experts(header)
    attention, delta_rule = qwen3_5.gguf_mixers(header)
    ratios = config.counts("attention.compress_ratios", config.count("block_count"), 0, least=0)
    keys = [f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k")]
    mixers: list[AttentionConfig | DeltaRuleConfig] = []
    for number, recurrent in enumerate(qwen3_5.gguf_recurrent(header)):
        if recurrent:
            mixers.append(replace(delta_rule, gate_activation="sigmoid"))
        elif not ratios[number]:  # some converters write that, and llama.cpp then attends to all
            mixers.append(attention)
        elif ratios[number] <= 64:
            indexer = _indexer(config, keys[0], keys[1], keys[2], ratios[number])
            mixers.append(replace(attention, indexer=indexer))
        else:
            raise config.invalid("attention.compress_ratios", "at most 64")

    streams, ngrams = config.count("hyper_connection.count", most=64), {}
    numbers = _layers(config, "ple.layers", 0, len(mixers))
    if len(numbers) > 1:
        raise config.unsupported("n-gram embeddings in several layers")
    for number in numbers:
        longest = config.count("ple.ngram_size", least=2, most=_LONGEST_NGRAM)
        heads = (longest - 1) * config.count("ple.heads_per_ngram", most=1024)
        ngrams[number] = NgramEmbeddingConfig(
            longest=longest,
            heads=heads,
            head_dim=config.count("embedding_length_per_layer_input"),
            boundary=config.count("ple.eos_token_id", least=0),
            hashing=NgramHashing(
                tuple(config.items("ple.layer_multipliers", int, longest)),
                tuple(config.items("ple.head_vocab_sizes", int, heads)),
                tuple(config.items("ple.head_offsets", int, heads)),
            ),
            taps=config.count("ple.conv_kernel", most=64),
            streams=streams,
            norm=attention.norm,
        )
    model = gguf_keys.dense_model(header.without("expert_count"), attention, experts)
    rank = config.count("hyper_connection.low_rank")
    return _assemble(model, mixers, experts, streams, rank, ngrams)


def _stream_names(places: Sequence[str], parts: Sequence[str]) -> dict[str, str]:
    return {
        f"{where}_streams_{role}": place + part
        for where, place in zip(("mixer", "mlp", "final"), places, strict=True)
        for role, part in zip(("norm", "down", "up", "inject"), parts, strict=True)
    }


_BASE = qwen3_5_moe.FAMILY
_INDEXER, _PLE = "layers.{}.self_attn.indexer.", "layers.{}.ple."
_HASHED = _PLE + "ple_embedding."

FAMILY = Family(
    "qwen4_exp",
    replace(
        _BASE.hf,
        model_types=("qwen4_exp_text", "qwen4_exp"),
        read=_read_hf,
        defaults={
            **_BASE.hf.defaults,
            "partial_rotary_factor": None,
            "num_experts": 512,
            "num_experts_per_tok": 10,
            "hc_count": 4,
            "hc_lowrank": 320,
            "ple_conv_kernel_size": 4,
            "ngram_size": 3,
            "heads_per_ngram": 8,
        },
        tensors={
            **_BASE.hf.tensors,
            **_stream_names(
                [
                    "layers.{}.attn_hyper_connection.",
                    "layers.{}.mlp_hyper_connection.",
                    "hyper_connection_mixer.",
                ],
                ["hc_norm", "input_mix_weight_down", "input_mix_weight_up", "block_inject_weight"],
            ),
            **dict.fromkeys(("index_query", "index_key"), _INDEXER + "index_qk_proj"),
            "index_query_norm": _INDEXER + "q_layernorm",
            "index_key_norm": _INDEXER + "k_layernorm",
            "ngram_table": _HASHED + "ngram_embedding.shard_*",
            "ngram_multipliers": _HASHED + "layer_multipliers",
            "ngram_sizes": _HASHED + "ngram_heads_vocab_sizes",
            "ngram_offsets": _HASHED + "ngram_heads_offsets",
            "ngram_key": _PLE + "key_proj",
            "ngram_value": _PLE + "value_proj",
            "ngram_key_norm": _PLE + "norm_key",
            "ngram_query_norm": _PLE + "norm_query",
            "ngram_conv_norm": _PLE + "norm_conv",
            "ngram_conv": _PLE + "conv1d",
        },
        other_tensors=(*_BASE.hf.other_tensors, {"ngram_table": _HASHED + "ngram_embedding"}),
    ),
    replace(
        _BASE.gguf,
        architecture="qwen4exp",
        read=_read_gguf,
        tensors={
            **_BASE.gguf.tensors,
            **_stream_names(
                ["blk.{}.hc_attn_", "blk.{}.hc_ffn_", "output_hc_"],
                ["norm", "down", "up", "inject"],
            ),
            "index_query": "blk.{}.indexer.q_proj",
            "index_key": "blk.{}.indexer.k_proj",
            "index_query_norm": "blk.{}.indexer.q_norm",
            "index_key_norm": "blk.{}.indexer.k_norm",
            "ngram_table": "per_layer_token_embd",
            "ngram_key": "blk.{}.ple_key",
            "ngram_value": "blk.{}.ple_value",
            "ngram_key_norm": "blk.{}.ple_norm_key",
            "ngram_query_norm": "blk.{}.ple_norm_query",
            "ngram_conv_norm": "blk.{}.ple_norm_conv",
            "ngram_conv": "blk.{}.ple_conv1d",
        },
        other_tensors=(
            *_BASE.gguf.other_tensors,
            {
                f"{where}_streams_{role}": f"blk.{{}}.hc_{place}_down_inject"
                for where, place in (("mixer", "attn"), ("mlp", "ffn"))
                for role in ("down", "inject")
            },
        ),
    ),
)
