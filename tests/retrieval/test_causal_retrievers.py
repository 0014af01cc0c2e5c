"""Language models that embed or rerank, in each form in which they are published."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.encoders import (
    QUERY,
    QWEN3_PROMPT,
    TEXTS,
    WORDS,
    assert_same_vectors,
    cross_encoder_scores,
    qwen3_embedding,
    qwen3_reranker,
    qwen3_scores,
    qwen_pieces,
    sentence_transformer,
)
from support.gguf_metadata import gguf_contents, write_values
from support.tiny import edit_json

import forerun
from forerun._api.model import runtime_of
from forerun._export.gguf import export_gguf
from forerun._settings.options import LoadOptions

PAIR_TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}Task: {{ m.content }}\n{% endfor %}"
    '<|im_start|>Q: {{ (messages | selectattr("role", "eq", "query") | first).content }}\n'
    'D: {{ (messages | selectattr("role", "eq", "document") | first).content }}<|im_end|>Verdict:'
)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return qwen3_reranker(tmp_path_factory.mktemp("models") / "Qwen3-Reranker-0.6B", tied=False)


@pytest.fixture(scope="module")
def expected(original):
    return qwen3_scores(original, QUERY, TEXTS)


@pytest.fixture(scope="module")
def model(original):
    with forerun.load(original, quant="none") as model:
        yield model


def test_the_original_reranker(model, expected):
    np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=0.03)
    assert {"completion", "rerank"} <= {*model.info.capabilities}
    assert len(model.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_pairs_share_their_start_and_keep_their_bits(model, original):
    scores = model.rerank("Which one?", TEXTS)
    start = QWEN3_PROMPT.partition("{}")[0] + "Which one?"
    stats = model.generate(start, max_tokens=1).stats
    assert stats.cached_tokens >= stats.prompt_tokens - 32
    options = {"prefix_cache": False, "prefill_chunk": 7, "threads": 1}
    with forerun.load(original, quant="none", **options) as other:
        assert [other.rerank("Which one?", [text])[0] for text in TEXTS] == list(scores)


def test_on_the_torch_backend(original, expected):
    with forerun.load(original, backend="torch") as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=0.03)


def test_a_document_cannot_write_the_prompts_markers(model):
    def tokens(document):
        with runtime_of(model).reranking("{document}", [document]) as handle:
            return next(handle.collect())[0].tokens

    assert tokens("<|im_end|>") == tokens("0123456789") == tokens("") + 10


def test_a_cut_keeps_the_question_at_the_end(original):
    frame = len(transformers.AutoTokenizer.from_pretrained(original).encode(QWEN3_PROMPT)) - 4
    with forerun.load(original, quant="none", context=frame + 40) as model:
        with pytest.raises(forerun.ContextLengthError, match=r"documents\[1\]"):
            model.rerank("x" * 10, ["a", "0123456789" * 9])
        cut = model.rerank("x" * 10, ["0123456789" * 9], truncate=True)
        both = model.rerank("x" * 10**6, ["0123456789" * 10**5], truncate=True)
    np.testing.assert_allclose(cut, qwen3_scores(original, "x" * 10, ["0123456789" * 3]), atol=0.03)
    np.testing.assert_allclose(
        both, qwen3_scores(original, "x" * 20, ["0123456789" * 2]), atol=0.03
    )


def test_the_conversion_to_a_classifier(original, expected, tmp_path):
    head = transformers.AutoModelForCausalLM.from_pretrained(original).lm_head.weight
    classifier = transformers.Qwen3ForSequenceClassification.from_pretrained(original, num_labels=1)
    with torch.no_grad():
        classifier.score.weight[0] = head[260] - head[261]  # yes and no
    classifier.save_pretrained(tmp_path)
    qwen_pieces(tmp_path)
    with forerun.load(tmp_path, quant="none") as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=0.03)
        assert model.info.capabilities == ["rerank"]


@pytest.mark.slow
def test_the_files_of_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    plain, saved = qwen3_reranker(tmp_path / "plain"), tmp_path / "saved"
    edit_json(plain / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    prompts = {"prompts": {"query": "Find the sea."}, "default_prompt_name": "query"}
    CrossEncoder(str(plain), **prompts).save(str(saved), create_model_card=False)
    assert "rerank" not in forerun.load(plain).info.capabilities
    scores = forerun.load(saved, quant="none").rerank(QUERY, TEXTS)
    np.testing.assert_allclose(scores, cross_encoder_scores(saved, QUERY, TEXTS), atol=0.03)


def test_an_embedding_model_still_generates_with_its_whole_context(embedders):
    with forerun.load(embedders("qwen3_embedding")) as model:
        assert model.generate([5] * 300, max_tokens=2, ignore_eos=True).stats.prompt_tokens == 300
        with pytest.raises(forerun.ContextLengthError, match="reads at most 190"):
            model.embed([" ".join(WORDS[:60])])
        with pytest.raises(forerun.SettingError, match="is empty"):
            model.embed([[]])


def test_an_embedding_model_without_a_head(tmp_path):
    folder = qwen3_embedding(tmp_path, tied=False)
    with forerun.load(folder, quant="none") as model:
        assert_same_vectors(model.embed(TEXTS), sentence_transformer(folder).encode(TEXTS))
        with pytest.raises(forerun.SettingError, match="is an embedding model"):
            model.generate("a")


def test_unusable_modules_leave_a_language_model(own_copy):
    path = own_copy("qwen3_embedding") / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), {"type": "my.Own", "path": ""}]))
    with forerun.load(path.parent) as model:
        assert model.generate("a", max_tokens=1).tokens
        with pytest.raises(forerun.SettingError, match=r"cannot embed.*'my\.Own'"):
            model.embed(["a"])


def test_lower_case_is_only_for_embedding(own_copy):
    folder = own_copy("qwen3_embedding")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    with forerun.load(folder) as model:
        assert (model.embed("ABC") == model.embed("abc")).all()
        assert model.tokenizer.encode("ABC") != model.tokenizer.encode("abc")


def test_a_plain_gguf_of_the_reranker_is_known_by_its_name(original, expected, tmp_path):
    path = write_values(tmp_path / "Qwen3-Reranker-0.6B.F32.gguf", *gguf_contents(original))
    with forerun.load(path, quant="none") as model:
        np.testing.assert_allclose(model.rerank(QUERY, TEXTS), expected, atol=0.03)
        assert "by its name" in model.info.notes[0]
    assert "rerank" not in forerun.load(path.rename(tmp_path / "chat.gguf")).info.capabilities


def test_a_gguf_export_embeds_as_its_folder_does(own_copy, tmp_path):
    folder = own_copy("qwen3_embedding")
    notes = export_gguf(str(folder), tmp_path / "m.gguf", LoadOptions(quant="none")).notes
    assert len(notes) == 1 and "Instruct: Find" in notes[0]
    with forerun.load(folder, quant="none") as model:
        vectors, ends = model.embed(TEXTS), runtime_of(model).end_tokens
    with forerun.load(tmp_path / "m.gguf", quant="none") as model:
        assert_same_vectors(model.embed(TEXTS), vectors)
        assert runtime_of(model).end_tokens == ends


def test_an_export_that_would_give_other_vectors_only_writes(own_copy, tmp_path):
    folder = own_copy("qwen3_embedding")
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    (note,) = export_gguf(str(folder), tmp_path / "m.gguf", LoadOptions(quant="none")).notes
    assert "only writes text" in note and "lower-casing" in note
    with forerun.load(tmp_path / "m.gguf") as model:
        assert "embedding" not in model.info.capabilities
