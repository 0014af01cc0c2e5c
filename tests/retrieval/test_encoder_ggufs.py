"""The files of llama.cpp's converter, against llama.cpp and against their safetensors."""

import numpy as np
import pytest
import transformers
from support.converter import convert_all
from support.encoders import (
    EMBEDDERS,
    MINILM,
    QUERY,
    QWEN3_PROMPT,
    TEXTS,
    assert_same_vectors,
    cosines,
    cross_encoder,
    cross_encoder_scores,
    qwen3_reranker,
    qwen3_scores,
)
from support.gguf_metadata import write_values
from support.real_vocabularies import real_vocabulary, vocabulary_file
from support.trained_tokenizers import awkward_texts

import forerun
from forerun._formats.gguf import read_gguf
from forerun._formats.tensors import to_floats
from forerun._text.from_gguf import vocabulary_from_gguf

pytestmark = pytest.mark.slow
DENSE = "--sentence-transformers-dense-modules"


@pytest.fixture(scope="module")
def folders(embedders, tmp_path_factory):
    from huggingface_hub import snapshot_download

    place = tmp_path_factory.mktemp("rerankers")
    made = {name: embedders(name) for name in EMBEDDERS}
    for kind in "bert", "xlm-roberta", "roberta":
        made[f"{kind} pairs"] = cross_encoder(place / kind, kind)
    made["qwen3 pairs"] = qwen3_reranker(place / "Qwen3-Reranker-8B", tied=False)
    forerun.load(MINILM).close()
    made["minilm"] = place / "minilm"
    made["minilm"].symlink_to(snapshot_download(MINILM, local_files_only=True, allow_patterns=[]))
    convert_all([*made.values(), f"{made['embedding_gemma']}::{DENSE}"])
    return made


def llama_cpp_results(path, inputs):
    """What it pools from each list of ids."""
    import llama_cpp

    model = llama_cpp.Llama(path, embedding=True, n_ctx=512, n_threads=1, verbose=False)
    is_ranking = model.pooling_type() == llama_cpp.LLAMA_POOLING_TYPE_RANK
    model.tokenize = lambda text, *_, **__: inputs[int(text)]
    results = np.array([model.embed(str(number)) for number in range(len(inputs))])
    model.close()
    return results[:, 0] if is_ranking else results


@pytest.mark.parametrize("name", [*EMBEDDERS, "minilm"])
def test_an_embedding_model(folders, name):
    path = f"{folders[name]}{DENSE * (name == 'embedding_gemma')}.gguf"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders[name])
    with forerun.load(path, quant="none") as model:
        vectors = model.embed(TEXTS)
        assert model.info.notes == []
        for text in [*TEXTS, *map(str.strip, awkward_texts(40))]:
            assert model.tokenizer.encode(text) == tokenizer.encode(text), text
    assert_same_vectors(vectors, forerun.load(folders[name], quant="none").embed(TEXTS), 1e-3)
    theirs = llama_cpp_results(path, [tokenizer.encode(text) for text in TEXTS])
    print(name, "worst cosine", cosines(vectors, theirs).min())
    assert cosines(vectors, theirs).min() > 0.9999


def test_a_quantised_file_is_run_as_it_is(folders, tmp_path):
    from benchmarks.ggufs import quantise

    path = quantise(folders["minilm"].with_suffix(".gguf"), tmp_path / "small.gguf", "Q4_0")
    with forerun.load(path) as model:
        assert model.info.weight_formats["q4"] == 6 * 12 * 384 * 384
        theirs = llama_cpp_results(str(path), [model.tokenizer.encode(text) for text in TEXTS])
        assert cosines(model.embed(TEXTS), theirs).min() > 0.998


@pytest.mark.parametrize("kind", ["xlm-roberta", "roberta"])
def test_a_cross_encoder(folders, kind):
    folder = folders[f"{kind} pairs"]
    scores = forerun.load(f"{folder}.gguf", quant="none").rerank(QUERY, TEXTS)
    np.testing.assert_allclose(scores, cross_encoder_scores(folder, QUERY, TEXTS), atol=5e-3)


def test_qwen3s_reranker(folders):
    folder = folders["qwen3 pairs"]
    with forerun.load(f"{folder}.gguf", quant="none") as model:
        scores = model.rerank(QUERY, TEXTS)
        inputs = [model.tokenizer.encode(QWEN3_PROMPT.format(QUERY, text)) for text in TEXTS]
        assert model.info.capabilities == ["rerank"]
    np.testing.assert_allclose(scores, qwen3_scores(folder, QUERY, TEXTS), atol=0.03)
    chances = llama_cpp_results(f"{folder}.gguf", inputs)
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), chances, atol=0.02)


def test_what_the_converter_left_out_is_noted(folders):
    for name, lost in ("bert pairs", "pooler"), ("embedding_gemma", "dense layers"):
        (note,) = forerun.load(f"{folders[name]}.gguf").info.notes
        assert f"left out the {lost}" in note


def test_an_early_file_with_few_keys(folders, tmp_path):
    file = read_gguf(folders["nomic"].with_suffix(".gguf"))
    later = ("add_", "normalizer", ".pre", "token_id", "pooling_type", "general.")
    metadata = {k: v for k, v in file.metadata.items() if not any(word in k for word in later)}
    tensors = {
        name: to_floats(each.read(0, each.shape[0]), each.type).reshape(each.shape)
        for name, each in file.tensors.items()
    }
    with forerun.load(
        write_values(tmp_path / "old.gguf", "nomic-bert", metadata, tensors)
    ) as model:
        assert (model.embed(TEXTS) == forerun.load(file.path).embed(TEXTS)).all()
        assert "does not say how to pool" in model.info.notes[0]


def test_word_pieces_against_llama_cpps_own_cases():
    path, vocabulary = vocabulary_file("bert-bge"), real_vocabulary("bert-bge")
    texts = path.with_suffix(".gguf.inp").read_text("utf-8").split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=False):
        assert vocabulary.encode(text, True) == [101, *map(int, line.split()), 102], text


def test_a_real_unigram_against_llama_cpp():
    import llama_cpp

    path = vocabulary_file("nomic-bert-moe")
    ours = vocabulary_from_gguf(read_gguf(path))
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    for text in ["", " a ", "ﬁn ①", *awkward_texts(100)]:
        assert ours.encode(text, True) == theirs.tokenize(text.encode()), text
