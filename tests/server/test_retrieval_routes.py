"""Embedding and reranking, beside a chat model on one server."""

import base64
import json
import threading

import numpy as np
import pytest
from support import ollama_site
from support.encoders import (
    QUERY,
    TEXTS,
    assert_same_vectors,
    bert,
    cross_encoder,
    cross_encoder_scores,
    pooled_by,
    qwen3_embedding,
    sentence_transformer,
    write_modules,
)
from support.engine import loop_of, wait_until
from support.server import CHAT, entry_of, error_of, serving_entries
from support.tiny import user

import forerun
from forerun._server import limits

EMBEDDINGS, RERANK, EMBED = "/v1/embeddings", "/v1/rerank", "/api/embed"
LONG = "the sea " * 400


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_folder):
    new = tmp_path_factory.mktemp
    prompts = {"query": "query: "}
    folders = {
        "both": qwen3_embedding(new("both")),
        "vectors": write_modules(
            bert(new("vectors")), pooled_by("mean_tokens"), normalize=False, prompts=prompts
        ),
        "ranks": cross_encoder(new("ranks"), "bert"),
        "chat": tiny_folder,
    }
    models = {name: forerun.load(at, quant="none", threads=1) for name, at in folders.items()}
    order = ["ranks", "vectors", "both", "chat"]
    with serving_entries([entry_of(models[name], name) for name in order]) as site:
        site.folders, site.models = folders, models
        yield site
    for model in models.values():
        model.close()


def vectors(site, input, model="vectors", **fields):
    answer = site.openai.embeddings.create(model=model, input=input, **fields)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return np.array([item.embedding for item in answer.data], np.float32)


@pytest.mark.parametrize("name", ["vectors", "both"])
def test_vectors_are_the_references_and_have_pythons_bits_in_every_form(site, name):
    ours = vectors(site, TEXTS, name)  # the client asks for Base64
    assert_same_vectors(ours, sentence_transformer(site.folders[name]).encode(TEXTS))
    np.testing.assert_array_equal(ours, site.models[name].embed(TEXTS))
    np.testing.assert_array_equal(ours, vectors(site, TEXTS, name, encoding_format="float"))
    np.testing.assert_array_equal(ours[1:2], vectors(site, TEXTS[1], name))
    body = {"model": name, "input": TEXTS[0], "encoding_format": "base64"}
    packed = site.http.post(EMBEDDINGS, json=body).json()["data"][0]["embedding"]
    assert base64.b64decode(packed) == ours[0].astype("<f4").tobytes()
    for route in ("/embedding", "/embeddings"):
        rows = site.http.post(route, json={"model": name, "content": TEXTS[0]}).json()
        assert rows == [{"index": 0, "embedding": [ours[0].tolist()]}]


def test_ids_dimensions_prompts_and_usage(site):
    ids = sentence_transformer(site.folders["vectors"]).tokenizer(TEXTS)["input_ids"]
    counted = site.metric("forerun_input_tokens_total", use="embedding")
    usage = site.openai.embeddings.create(model="vectors", input=TEXTS).usage
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert site.metric("forerun_input_tokens_total", use="embedding") - counted == sum(
        map(len, ids)
    )
    whole = vectors(site, TEXTS)
    np.testing.assert_array_equal(vectors(site, ids), whole)
    np.testing.assert_array_equal(vectors(site, ids[2]), whole[2:3])
    np.testing.assert_array_equal(vectors(site, TEXTS, dimensions=5), whole[:, :5])
    prompted = vectors(site, "sea", extra_body={"prompt_name": "query"})
    np.testing.assert_array_equal(prompted, vectors(site, "query: sea"))
    half = site.http.post(EMBEDDINGS, content=json.dumps({"input": ["a \ud83d"]})).json()
    assert half["data"][0]["embedding"] == vectors(site, "a \ufffd")[0].tolist()


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": ["a", LONG]}, "input", "input[1]"),
        ({"input": []}, "input", "at least 1"),
        ({"input": ["a"] * 2049}, "input", "2048"),
        ({"input": [[10**6]]}, "input", "out of range"),
        ({"input": ["a", 1]}, "input[1]", "string"),
        ({"dimensions": 73}, "dimensions", "72"),
        ({"prompt_name": "passage"}, "prompt_name", "'query'"),
        ({"input_type": "query"}, "input_type", "prompt_name"),
        ({"dimension": 3}, "dimension", "did you mean"),
    ],
)
def test_refusals(site, fields, param, words):
    error = error_of(site.http.post(EMBEDDINGS, json={"input": "a"} | fields), 400)
    assert error["param"] == param and words in error["message"]


def test_ollama_cuts_by_default_says_so_and_normalises(site):
    client = ollama_site.client_of(site)
    expected = sentence_transformer(site.folders["vectors"]).encode(
        ["a", LONG], normalize_embeddings=True
    )
    np.testing.assert_allclose(client.embed("vectors", ["a", LONG]).embeddings, expected, atol=2e-3)
    for route, more in ((EMBED, {}), (EMBEDDINGS, {"truncate": True})):
        response = site.http.post(route, json={"input": ["a", LONG], **more})
        assert response.headers["forerun-note"] == "truncate cut input[1] to 190 tokens"
    assert "forerun-note" not in site.http.post(EMBED, json={"input": "a"}).headers
    refused = site.http.post(EMBED, json={"input": LONG, "truncate": False})
    assert "at most 190" in ollama_site.error_of(refused)
    (short,) = client.embed("vectors", "a", dimensions=4).embeddings
    assert len(short) == 4 and np.linalg.norm(short) == pytest.approx(1)
    assert client.embeddings("vectors", "a").embedding == vectors(site, "a")[0].tolist()
    assert client.embed("vectors", "").embeddings == client.embeddings("vectors").embedding == []
    shown = client.show("vectors")
    assert shown.capabilities == ["embedding"] and shown.modelinfo["bert.embedding_length"] == 72


def test_reranking_in_each_form(site, monkeypatch):
    scores = cross_encoder_scores(site.folders["ranks"], QUERY, TEXTS)
    order, body = np.argsort(-scores).tolist(), {"query": QUERY, "documents": TEXTS}
    answer = site.http.post(RERANK, json=body).json()
    results = answer["results"]
    assert [result["index"] for result in results] == order
    assert [result["document"] for result in results] == [{"text": TEXTS[at]} for at in order]
    np.testing.assert_allclose([r["relevance_score"] for r in results], scores[order], atol=3e-3)
    assert answer["model"] == "ranks" and answer["usage"]["total_tokens"] > 0
    objects = body | {"documents": [{"text": text, "id": 1} for text in TEXTS]}
    for route in ("/rerank", "/reranking", "/v1/reranking"):
        response = site.http.post(route, json=objects)
        assert response.json() == answer and "'id'" in response.headers["forerun-note"]
    (top,) = site.http.post(RERANK, json=body | {"top_n": 1, "return_documents": False}).json()[
        "results"
    ]
    assert top == {"index": order[0], "relevance_score": results[0]["relevance_score"]}
    tei = {"query": QUERY, "texts": TEXTS, "raw_scores": False, "return_text": True}
    sigmoid = pytest.approx(1 / (1 + np.exp(-top["relevance_score"])))
    best = {"index": order[0], "score": sigmoid, "text": TEXTS[order[0]]}
    assert site.http.post("/rerank", json=tei).json()[0] == best
    assert site.http.post(RERANK, json=body | {"documents": []}).json()["results"] == []
    for documents, words in (([LONG], "documents[0]"), ([{"image": "a.png"}], "only text")):
        error = site.http.post(RERANK, json=body | {"documents": documents}).json()["error"]
        assert error["code"] == 400 and words in error["message"]
    assert site.http.post(RERANK, json=body | {"documents": [LONG], "truncate": True}).is_success
    monkeypatch.setattr(limits, "REPEATED_QUERY", 2 * len(QUERY))
    assert "allows 2 documents" in site.http.post(RERANK, json=body).json()["error"]["message"]


def test_each_route_takes_the_first_model_that_is_made_for_it(site):
    def answering(route, **body):
        return site.http.post(route, json=body).json()["model"]

    assert answering(CHAT, messages=user("a"), max_tokens=1) == "chat"
    assert answering("/api/generate", prompt="a", stream=False, num_predict=1) == "chat"
    assert answering(EMBEDDINGS, input="a") == answering(EMBED, input="a") == "vectors"
    cards = site.http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards] == ["chat", "ranks", "vectors", "both"]
    assert [card["capabilities"] for card in cards[1:3]] == [["rerank"], ["embedding"]]


def test_a_model_says_what_it_is_for_in_each_protocols_form(site):
    chat = {"model": "vectors", "messages": user("a"), "max_tokens": 1, "stream": True}
    responses = [site.http.post(route, json=chat) for route in (CHAT, "/v1/messages", "/api/chat")]
    responses.append(site.http.post("/v1/responses", json={"model": "vectors", "input": "a"}))
    for response in responses:
        assert response.status_code == 400 and str(site.folders["vectors"]) not in response.text
        assert "is an embedding model" in response.text and "ask for 'chat'" in response.text
    assert error_of(responses[0], 400)["param"] == "model"
    assert responses[1].json()["type"] == "error" and ollama_site.error_of(responses[2])
    error = error_of(site.http.post(EMBEDDINGS, json={"model": "chat", "input": "a"}), 400)
    assert "is a language model" in error["message"]
    ranked = site.http.post(RERANK, json={"model": "vectors", "query": "a", "documents": ["a"]})
    assert ranked.json()["error"]["type"] == "not_supported_error"


def test_a_corpus_takes_one_place_in_the_queue_and_ends_when_its_client_leaves(site, monkeypatch):
    loop, release, passes = loop_of(site.models["vectors"]), threading.Event(), []
    encode = loop._encode

    def held(inputs):
        passes.append(len(inputs))
        release.wait(30)
        return encode(inputs)

    monkeypatch.setattr(loop, "_encode", held)
    with site.send(EMBEDDINGS, {"input": [TEXTS[-1]] * 2048}):
        wait_until(lambda: passes)
        assert site.http.post(CHAT, json={"messages": user("a"), "max_tokens": 1}).is_success
    wait_until(lambda: not site.service.requests)
    release.set()
    wait_until(lambda: not loop.tasks)
    assert sum(passes) < 100
