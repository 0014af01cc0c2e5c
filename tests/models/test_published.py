"""Each family against what is published of real models whose weights the tests do not have."""

import collections
import dataclasses
import json
import math
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.shapes import Asked
from forerun._formats.handles import ModelFiles
from forerun._models.blocks.attention import AttentionConfig
from forerun._models.families import gguf_family
from forerun._models.from_folder import read_config
from forerun._models.from_gguf import config_from_metadata
from forerun._models.model_config import checked
from forerun._models.network import build_network

FACTS = {p.stem: json.loads(p.read_text()) for p in Path(__file__).parent.glob("published/*.json")}


def with_whole(*parts):
    whole = (
        n for n, f in FACTS.items() if all(p in f and p not in f.get("partial", ()) for p in parts)
    )
    return sorted(whole)


def from_config(name, folder):
    (folder / "config.json").write_text(json.dumps(FACTS[name]["config"]))
    family, config = read_config(folder / "config.json", ModelFiles())
    return checked(family.hf.read(config), config)


def parameters(config):
    """Without the n-gram table, whose size is among the weights."""
    network = build_network("", config, config.max_positions, Asked())
    return sum(weight.size for weight in network.weights if weight.name != "ngram_table")


@pytest.mark.parametrize("name", with_whole("config"))
def test_a_config_calls_for_the_weights_that_transformers_builds(tmp_path, name):
    ours = from_config(name, tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
    with torch.device("meta"):
        body = transformers.AutoModel.from_config(config)
    tensors = body.state_dict().items()
    theirs = sum(t.numel() for k, t in tensors if t.is_floating_point() and "ngram_emb" not in k)
    assert parameters(ours) == theirs + (not ours.tied_head) * ours.vocab_size * ours.hidden_size


def facts_of(value, roughly):
    """All that decides the arithmetic, flattened, with ropes as their frequencies."""
    if isinstance(value, AttentionConfig):
        yield from facts_of(value.rope_for(4096), roughly)
        value = dataclasses.replace(value, rope=None)
    if dataclasses.is_dataclass(value):
        # The converter rearranges the delta rule's weights, and moves the hashing to the metadata.
        # It may also take another of the end tokens as the n-grams' boundary.
        value = [v for k, v in vars(value).items() if k not in ("converted", "hashing", "boundary")]
    if isinstance(value, list | tuple):
        for item in value:
            yield from facts_of(item, roughly)
    else:
        yield pytest.approx(value, rel=1e-5) if isinstance(value, float) and roughly else value


def from_metadata(name, like):
    """What the sources cut short or leave to the tensors is taken from the config's reading."""
    facts, attentions = FACTS[name], like.blocks(AttentionConfig)
    metadata, form = dict(facts["gguf"]), gguf_family(facts["gguf"]["general.architecture"]).gguf
    layers = [[b for b in layer if isinstance(b, AttentionConfig)] for layer in like.layers]
    for key, cut in facts.get("truncated", {}).items():
        if key.endswith("sliding_window_pattern"):
            metadata[key] = [bool(attention.window) for attention in attentions]
        elif key.endswith("head_count_kv"):
            metadata[key] = [own[0].num_kv_heads if own else 0 for own in layers]
        else:
            metadata[key] = (cut["start"][:4] * cut["length"])[: cut["length"]]
            continue
        assert metadata[key][: len(cut["start"])] == cut["start"]
    shapes = {"token_embd.weight": (facts.get("tokens", like.vocab_size),)}
    for number, attention in enumerate(attentions):
        shapes |= {f"blk.{number}.attn_k.weight": ()} if attention.keys_as_values else {}
        shapes |= {"blk.0.attn_q.bias": ()} if attention.qkv_bias else {}
        shapes |= {"blk.0.attn_output.bias": ()} if attention.output_bias else {}
    still = like.rope.still_pairs
    factors = {"rope_freqs.weight": [1.0] * (like.rope.dimensions // 2 - still) + [1e30] * still}
    return config_from_metadata(form, Path(name), metadata, shapes, factors if still else {})


@pytest.mark.parametrize("name", with_whole("config", "gguf"))
def test_a_models_config_and_its_gguf_metadata_give_the_same_layers(tmp_path, name):
    config = from_config(name, tmp_path)
    converted = from_metadata(name, config)
    assert len(config.layers) == len(converted.layers)
    for one, other in zip(config.layers, converted.layers, strict=True):
        assert list(facts_of(other, False)) == list(facts_of(one, True))
    for key in "hidden_size", "vocab_size", "embedding_scale", "logit_scale", "logit_cap":
        assert getattr(converted, key) == pytest.approx(getattr(config, key))


@pytest.mark.parametrize("name", [n for n in with_whole("gguf") if n not in with_whole("config")])
def test_gguf_metadata_that_was_published_without_a_config(name):
    facts = FACTS[name]
    if facts.get("truncated"):
        pytest.skip("the source cut an array short")
    form = gguf_family(facts["gguf"]["general.architecture"]).gguf
    shapes = {"token_embd.weight": (facts["tokens"],), "output.weight": ()}
    config = config_from_metadata(form, Path(name), facts["gguf"], shapes, {})
    assert len(config.layers) == facts["gguf"][f"{form.architecture}.block_count"]
    if "parameters" in facts:
        assert math.isclose(parameters(config), facts["parameters"], rel_tol=0.02)


@pytest.mark.parametrize("name", [n for n in with_whole("config") if "tensors" in FACTS[n]])
def test_published_tensors_have_the_names_and_sizes_that_are_asked_for(tmp_path, name):
    config, asked = from_config(name, tmp_path), Asked()
    build_network("", config, config.max_positions, asked)
    family, _ = read_config(tmp_path / "config.json", ModelFiles())
    for format, shapes in FACTS[name]["tensors"].items():
        form, sizes = family.gguf if format == "gguf" else family.hf, collections.Counter()
        for spec in asked.specs:
            stems = {n[spec.role] for n in (form.tensors, *form.other_tensors) if spec.role in n}
            for stem in stems:
                size = math.prod(spec.shape) * (1 if "*" in stem else spec.experts or 1)
                endings = (".weight", "") if spec.kind == "weight" else (".bias", "_bias")
                for ending in endings:
                    sizes[stem.format(spec.layer).replace("*", "0") + ending] += size
        for tensor, shape in shapes.items():
            own = tensor.removeprefix("model.").removeprefix("language_model.")
            is_hashed = name.startswith("qwen") and own == "per_layer_token_embd.weight"
            assert sizes[own] == math.prod(shape) or is_hashed, tensor  # its size is in no config


@pytest.mark.parametrize("name", [n for n in with_whole("config") if "parameters" in FACTS[n]])
def test_the_published_number_of_parameters(tmp_path, name):
    count = parameters(from_config(name, tmp_path))
    assert math.isclose(count, FACTS[name]["parameters"], rel_tol=0.02)
