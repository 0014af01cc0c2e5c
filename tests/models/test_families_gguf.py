"""Each family as GGUF: read from llama.cpp's converter, and written for llama.cpp."""

import copy

import numpy as np
import pytest
from support.converter import convert_all
from support.families import CASES, FULL, LLAMA3, SLIDING, YARN, family_model, longrope
from support.gguf_metadata import gguf_contents, write_values
from support.oracle import PROSE, mean_kl, reference_logits
from support.tiny import edit_json, save_model
from support.trained_tokenizers import SIZE, awkward_texts, trained_bpe, trained_sentencepiece

import forerun
from forerun._models.from_gguf import open_gguf
from forerun._models.to_gguf import gguf_metadata

IDS = np.random.default_rng(0).integers(0, 259, 300).tolist()
SENTENCEPIECE = {"llama": True, "mistral": True, "phi3": True, "gemma2": False, "gemma3": False}
# Further switches that GGUF can express, though the converter drops some of them.
MORE = {
    "gemma2-27b": ("gemma2", {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "gemma3-pattern": ("gemma3", {"num_hidden_layers": 2, "layer_types": [FULL, SLIDING]}),
    "qwen2-magnitude": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 0.8}}),
    "llama-longrope": (
        "llama",
        {"rope_parameters": longrope(8) | {"original_max_position_embeddings": 99}},
    ),
}


def build(folder, name):
    base, config = MORE.get(name, (name, {}))
    if name == "phi3":
        config = {"sliding_window": 400}  # llama.cpp reads Phi-3's window, but does not apply it
    reference = family_model(base, vocab_size=SIZE, **copy.deepcopy(config))
    if name == "gemma2-27b":  # or so many layers would magnify every rounding
        for key, parameter in reference.named_parameters():
            parameter.data = parameter.data * 0.1 - 0.95 if ".post_" in key else parameter.data
    trained_bpe(folder)
    save_model(folder, reference)
    return reference


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Name -> the reference, and the file written from its folder."""
    root, files = tmp_path_factory.mktemp("written"), {}
    for name in [*CASES, *MORE]:
        reference = build(root / name, name)
        files[name] = reference, write_values(root / f"{name}.gguf", *gguf_contents(root / name))
    return files


@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_a_written_file_reads_back_as_the_same_model(written, name):
    reference, path = written[name]
    with forerun.load(path, quant="none", context=300) as model:
        assert mean_kl(reference_logits(reference, IDS), model.logits(IDS)) < 3e-4
    architecture, metadata, _ = gguf_contents(path.with_suffix(""))
    again, own = gguf_metadata(open_gguf(path, 10))
    assert again == architecture
    assert own == {k: pytest.approx(v) for k, v in metadata.items() if "tokenizer" not in k}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, *MORE])
def test_llama_cpp_runs_a_written_file(written, name):
    import llama_cpp

    reference, path = written[name]
    options = {"n_ctx": 512, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    peer = llama_cpp.Llama(str(path), logits_all=True, **options)
    peer.eval(IDS)
    assert mean_kl(reference_logits(reference, IDS), np.array(peer.scores[: len(IDS)])) < 1e-3
    assert peer.tokenize(PROSE.encode()) == forerun.load(path).tokenizer.encode(PROSE)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, files = tmp_path_factory.mktemp("converted"), {}
    for name in CASES:
        folder = root / name
        reference = family_model(name, vocab_size=SIZE)
        if name in SENTENCEPIECE:
            encode = trained_sentencepiece(folder, SENTENCEPIECE[name]).encode
            reference.save_pretrained(folder)
        else:
            tokenizer = trained_bpe(folder)
            encode = lambda text, tokenizer=tokenizer: tokenizer.encode(text).ids  # noqa: E731
            save_model(folder, reference)
        if name == "phi4-mini":  # by which the converter tells it from Phi-3
            edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
        files[name] = reference, encode, root / f"{name}.gguf"
    convert_all([root / name for name in CASES])
    return files


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_file_from_llama_cpps_converter(converted, name):
    reference, encode, path = converted[name]
    with forerun.load(path, quant="none", context=300) as model:
        assert mean_kl(reference_logits(reference, IDS), model.logits(IDS)) < 3e-4
        for text in [PROSE, *awkward_texts(100)]:
            assert model.tokenizer.encode(text, add_special_tokens=False) == encode(text)
    with forerun.load(path, quant="none") as model:  # longrope's other factors
        assert mean_kl(reference_logits(reference, IDS[:99]), model.logits(IDS[:99])) < 3e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3", "gpt2", "gemma3"])
def test_quantised_fused_tensors_run_as_they_are(converted, name):
    from benchmarks.ggufs import quantise

    _, _, source = converted[name]
    path = quantise(source, source.with_name(f"{name}-q5.gguf"), "Q5_0")
    with forerun.load(path) as packed, forerun.load(path, quant="none") as widened:
        assert next(iter(packed.info.weight_formats)) == "q5"
        assert mean_kl(widened.logits(IDS), packed.logits(IDS)) < 0.05


@pytest.mark.parametrize(
    ("name", "config", "feature"),
    [
        ("gemma2", {"query_pre_attn_scalar": 99}, "attention_scale"),
        ("gemma2", {"attn_logit_softcapping": None}, "attention_cap"),
        ("gemma2", {"tie_word_embeddings": False}, "untied_head"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen2", {"rope_parameters": dict(LLAMA3)}, "rope scaling"),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4}}, "ropes"),
        ("qwen3", {"attention_bias": True}, "qkv_bias"),
        ("smollm3", {"no_rope_layer_interval": 2}, "ropes"),
        ("llama", {"hidden_act": "gelu_new"}, "activation"),
    ],
    ids=str,
)
def test_what_gguf_cannot_express_is_refused_by_name(tmp_path, name, config, feature):
    save_model(tmp_path, family_model(name, **config))
    with pytest.raises(forerun.ModelError, match=f"cannot express this model's {feature};"):
        gguf_contents(tmp_path)


def test_a_window_that_gguf_cannot_express_becomes_the_context(tmp_path):
    reference = family_model("mistral", sliding_window=70)
    path = write_values(tmp_path / "m.gguf", *gguf_contents(save_model(tmp_path, reference)))
    with forerun.load(path, quant="none") as model:
        assert model.info.context == 70
        assert mean_kl(reference_logits(reference, IDS[:70]), model.logits(IDS[:70])) < 3e-4


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"qwen2.expert_count": 8}, {}, "mixture of experts"),
        ({"qwen2.attention.causal": False}, {}, r"attention\.causal"),
        ({"qwen2.attention.value_length": 8}, {}, "keys and values of different lengths"),
        ({"qwen2.attention.head_count": [6, 6]}, {}, r"qwen2\.attention\.head_count.*whole number"),
        ({"qwen2.rope.scaling.type": "odd"}, {}, "rope scaling of type 'odd'"),
        ({"qwen2.rope.scaling.type": "longrope"}, {}, "longrope without"),
        ({"qwen2.rope.scaling.yarn_ext_factor": 0.5}, {}, "yarn_ext_factor"),
        ({}, {"output.bias": np.ones(SIZE)}, r"tensor output\.bias"),
        ({}, {"rope_freqs.weight": np.zeros(8)}, "not 8 positive numbers"),
    ],
)
def test_metadata_that_is_not_implemented(written, tmp_path, metadata, tensors, message):
    name, own_metadata, own_tensors = gguf_contents(written["qwen2"][1].with_suffix(""))
    path = write_values(tmp_path / "m.gguf", name, own_metadata | metadata, own_tensors | tensors)
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(path)
