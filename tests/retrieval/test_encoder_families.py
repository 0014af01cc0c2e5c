"""Tiny random models of each family, against sentence-transformers and transformers."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.encoders import (
    EMBEDDERS,
    NOMIC_KEYS,
    QUERY,
    TEXTS,
    WORDS,
    assert_same_vectors,
    cosines,
    cross_encoder,
    cross_encoder_scores,
    pooled_by,
    random_encoder,
    sentence_transformer,
    word_pieces,
    write_modules,
)
from support.tiny import edit_json

import forerun

LONG = " ".join(WORDS)


def embedded(folder, texts=TEXTS, **arguments):
    with forerun.load(folder, quant="none") as model:
        return model.embed(texts, **arguments)


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_family(embedders, name):
    folder, texts = embedders(name), [*TEXTS, LONG]
    reference = sentence_transformer(folder)
    expected = reference.encode(texts)
    assert_same_vectors(embedded(folder, texts, truncate=True), expected)
    with forerun.load(folder, threads=2) as model, forerun.load(folder, threads=1) as other:
        vectors = model.embed(texts, truncate=True)
        assert cosines(vectors, expected).min() > 0.99
        alone = np.concatenate([other.embed([text], truncate=True) for text in texts])
        assert vectors.tobytes() == alone.tobytes()
        assert model.info.embedding_size == expected.shape[1]
        assert "embedding" in model.info.capabilities
    if reference.prompts.get("query"):
        expected = reference.encode(TEXTS, prompt_name="query")
        assert_same_vectors(embedded(folder, prompt_name="query"), expected)


@pytest.mark.parametrize("name", ["bert", "embedding_gemma", "qwen3_embedding"])
@pytest.mark.slow
def test_the_current_layout(embedders, name, tmp_path):
    sentence_transformer(embedders(name)).save(str(tmp_path), create_model_card=False)
    expected = sentence_transformer(tmp_path).encode([*TEXTS, LONG])
    assert_same_vectors(embedded(tmp_path, [*TEXTS, LONG], truncate=True), expected)


def test_texts_go_through_the_chat_template_if_the_files_say_so(own_copy):
    folder, way = own_copy("qwen3_embedding"), {"method": "forward"}
    way["method_output_name"] = "last_hidden_state"
    edit_json(
        folder / "sentence_bert_config.json",
        modality_config={"text": way, "message": way | {"format": "flat"}},
        module_output_name="token_embeddings",
        processing_kwargs={"chat_template": {"add_generation_prompt": True}},
    )
    expected = sentence_transformer(folder).encode(TEXTS[:4], prompt_name="query")
    assert_same_vectors(embedded(folder, TEXTS[:4], prompt_name="query"), expected)


@pytest.mark.parametrize("name", ["bert", "qwen3_embedding"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_a_default_prompt(own_copy, name, include_prompt):
    modes = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"
    pooling = pooled_by(*modes, "lasttoken", include_prompt=include_prompt)
    prompts = {"prompts": {"ask": "the question is: "}, "default_prompt_name": "ask"}
    folder = write_modules(own_copy(name), pooling, normalize=False, **prompts)
    expected = sentence_transformer(folder).encode(TEXTS)
    with forerun.load(folder, quant="none", prefill_chunk=16) as model:
        assert_same_vectors(model.embed(TEXTS).reshape(-1, 72), expected.reshape(-1, 72), 0.01)
        assert (model.embed(TEXTS, dimensions=9) == model.embed(TEXTS)[:, :9]).all()
        assert any("the question is" in note for note in model.info.notes)


def test_dense_layers_and_lower_case(own_copy):
    dense = [(72, 50, True, "activation.Tanh"), (50, 21, True, "activation.GELU")]
    folder = write_modules(own_copy("bert"), pooled_by("mean_tokens"), dense)
    word_pieces(folder, lower_case=False)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    assert_same_vectors(embedded(folder), sentence_transformer(folder).encode(TEXTS))


def test_a_plain_encoder_is_pooled_by_the_mean_with_a_note(tmp_path):
    """This one also has a head for masked words, and the oldest names for its norms."""
    random_encoder("bert", transformers.AutoModelForMaskedLM).save_pretrained(tmp_path)
    word_pieces(tmp_path)
    expected = sentence_transformer(tmp_path).encode([*TEXTS, LONG])
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(tmp_path / "model.safetensors").items()
    }
    save_file({name: tensor.clone() for name, tensor in old.items()}, tmp_path / "old")
    (tmp_path / "old").replace(tmp_path / "model.safetensors")
    with forerun.load(tmp_path, quant="none") as model:
        assert_same_vectors(model.embed([*TEXTS, LONG], truncate=True), expected)
        assert "mean" in model.info.notes[0]


def test_the_transformer_in_a_folder_of_its_own(own_copy, tmp_path):
    expected = embedded(folder := own_copy("bert"))
    outer = tmp_path / "outer"
    shutil.move(folder, outer / "0_Transformer")
    shutil.move(outer / "0_Transformer/1_Pooling", outer)
    modules = json.loads((outer / "0_Transformer/modules.json").read_text())
    modules[0]["path"] = "0_Transformer"
    (outer / "modules.json").write_text(json.dumps(modules))
    (outer / "config.json").write_text('{"__version__": "1.0.2"}')
    assert (embedded(outer) == expected).all()


@pytest.mark.parametrize("lower_case", [True, False])
def test_a_folder_with_only_vocab_txt(own_copy, lower_case):
    word_pieces(folder := own_copy("bert"), lower_case)
    expected = transformers.AutoTokenizer.from_pretrained(folder)
    (folder / "tokenizer.json").unlink()
    pieces = (folder / "vocab.txt").read_bytes()
    (folder / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + pieces.replace(b"\n", b"\r\n"))
    with forerun.load(folder) as model:
        for text in [*TEXTS, "a [SEP] 你好\x00b"]:
            assert model.tokenizer.encode(text) == expected.encode(text)


def test_nomic_in_each_of_its_forms(own_copy, tmp_path):
    folder = own_copy("nomic")
    expected = embedded(folder)
    assert "emb_ln.weight" in load_file(folder / "model.safetensors")
    theirs = NOMIC_KEYS | {"model_type": "nomic_bert", "vocab_size": 440, "type_vocab_size": 2}
    (folder / "config.json").write_text(json.dumps(theirs))
    edit_json(folder / "sentence_bert_config.json", max_seq_length=8192)
    assert (embedded(folder) == expected).all()
    assert forerun.load(folder).info.context == 8192
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1000.0}
    for scaling in {"rotary_scaling_factor": 2}, {"rope_parameters": dynamic}:
        (folder / "config.json").write_text(json.dumps(theirs | scaling))
        assert (embedded(folder) == expected).all()
        assert forerun.load(folder).info.context == 2048
    random_encoder("nomic_bert").save_pretrained(folder, save_original_format=False)
    assert "layers.0.self_attn.q_proj.weight" in load_file(folder / "model.safetensors")
    assert (embedded(folder) == expected).all()


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "roberta", "nomic_bert"])
def test_a_cross_encoder(tmp_path, model_type):
    folder, documents = cross_encoder(tmp_path, model_type), [*TEXTS, LONG, LONG[::2]]
    with forerun.load(folder, quant="none", context=151) as model:
        assert (model.info.capabilities, model.info.embedding_size) == (["rerank"], None)
        for query in QUERY, LONG[:400]:
            expected = cross_encoder_scores(folder, query, documents, max_length=151)
            scores = model.rerank(query, documents, truncate=True)
            np.testing.assert_allclose(scores, expected, atol=5e-3)
            assert model.rerank(query, documents[2], truncate=True)[0] == scores[2]


def test_a_reranker_made_of_pooling_and_a_dense_layer(own_copy):
    dense = [(72, 1, True, "linear.Identity")]
    folder = own_copy("bert")
    write_modules(folder, pooled_by("mean_tokens"), dense, False, model_type="CrossEncoder")
    edit_json(folder / "2_Dense/config.json", module_output_name="scores")
    scores = forerun.load(folder, quant="none").rerank(QUERY, TEXTS)
    np.testing.assert_allclose(scores, cross_encoder_scores(folder, QUERY, TEXTS), atol=2e-3)


REFUSALS = [
    ("bert", "config.json", {"position_embedding_type": "alibi"}, "'alibi'"),
    ("bert", "config.json", {"hidden_act": "relu"}, "'relu'"),
    ("bert", "config.json", {"num_hidden_layers": 1}, r"encoder\.layer\.1\."),
    ("bert", "config.json", {"num_attention_heads": 5}, "num_attention_heads"),
    ("bert", "config.json", {"model_type": "mpnet"}, "'mpnet'.*nomic_bert"),
    ("bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode.*median"),
    ("bert", "sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ("bert", "config_sentence_transformers.json", {"default_prompt_name": "x"}, "its prompts"),
    ("nomic", "config.json", {"moe_every_n_layers": 2}, "nomic-embed-text-v2-moe"),
    ("nomic", "config.json", {"prenorm": True}, "prenorm"),
    ("embedding_gemma", "2_Dense/config.json", {"use_residual": True}, "use_residual"),
    ("embedding_gemma", "3_Dense/config.json", {"in_features": 72}, "in_features.*130"),
]


@pytest.mark.parametrize(("name", "file", "changes", "message"), REFUSALS)
def test_what_cannot_be_run_is_refused_by_name(own_copy, name, file, changes, message):
    edit_json((folder := own_copy(name)) / file, **changes)
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, "'LSTM'"),
        ({"type": "pylate.models.Dense"}, "'pylate.models.Dense'"),
        ({"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}, "after 'Pooling'"),
        ({"path": "../elsewhere"}, "not a folder within"),
        ({"type": 3}, "list of modules"),
    ],
)
def test_an_unknown_module_is_refused_by_name(own_copy, change, message):
    path = own_copy("bert") / "modules.json"
    *modules, last = json.loads(path.read_text())
    path.write_text(json.dumps([*modules, last | change]))
    with pytest.raises(forerun.ModelError, match=message):
        forerun.load(path.parent)


def test_a_classifier_with_several_labels_is_no_reranker(tmp_path):
    with pytest.raises(forerun.ModelError, match="3 labels"):
        forerun.load(cross_encoder(tmp_path, "bert", labels=3))


def test_damaged_weights_give_an_error_and_no_vector(own_copy):
    path = own_copy("bert") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    tensors["encoder.layer.1.output.LayerNorm.bias"][3] = torch.nan
    save_file(tensors, path)
    with pytest.raises(forerun.ModelError, match="not finite"):
        embedded(path.parent)
