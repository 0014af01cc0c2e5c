"""Jobs that embed or rerank."""

import base64
import json
import shutil
from pathlib import Path

import pytest
from openai.types import CreateEmbeddingResponse
from support.batch import batch_here, records, write_requests
from support.command import assert_one_line_error
from support.encoders import QUERY, TEXTS, cross_encoder, embedding_gemma, qwen3_embedding
from support.tiny import user

import forerun

IN, OUT = Path("in"), Path("out")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with forerun.load(embedding_gemma(tmp_path_factory.mktemp("embedder"))) as model:
        yield model


@pytest.fixture
def batch(model, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def run(*flags, requests=None, input=IN):
        if requests is not None:
            write_requests(IN, requests)
        return batch_here(capfd, input, OUT, "-m", model.info.source, *flags)

    return run


def openai_line(name, **body):
    return {"custom_id": name, "method": "POST", "url": "/v1/embeddings", "body": body}


def test_each_form_gives_the_bits_of_embed(batch, model):
    many = [f"Text {n}" for n in range(700)]
    special = [
        {"id": "x", "input": TEXTS},
        {"text": "A", "dimensions": 8.0, "prompt_name": "document"},
        {"prompt": [5, 6, 7]},
        {"text": "7 " * 400, "truncate": True},
    ]
    assert batch("--dimensions=20", requests=special + many).returncode == 0
    listed, own, ids, cut, *rest = records(OUT)
    assert [r["embedding"] for r in rest] == model.embed(many, dimensions=20).tolist()
    assert [r["id"] for r in rest] == list(range(5, 705))
    assert (listed["id"], listed["embeddings"]) == ("x", model.embed(TEXTS, dimensions=20).tolist())
    assert [own["embedding"]] == model.embed("A", dimensions=8, prompt_name="document").tolist()
    assert [ids["embedding"]] == model.embed([[5, 6, 7]], dimensions=20).tolist()
    assert (ids["tokens"], ids["truncated"], cut["truncated"]) == (3, False, True)


def test_lines_for_openai_get_its_records(batch, model):
    lines = [
        openai_line("a", model="text-embedding-3-small", input=TEXTS),
        openai_line("b", input="A", encoding_format="base64"),
        openai_line("c", input="7 " * 400),
        openai_line("d", messages=[]) | {"url": "/v1/chat/completions"},
    ]
    assert "2 answers and 2 errors" in batch(requests=lines).stderr
    a, b, c, d = records(OUT)
    body = CreateEmbeddingResponse.model_validate(a["response"]["body"])
    assert [each.embedding for each in body.data] == model.embed(TEXTS).tolist()
    assert (a["custom_id"], a["error"], a["response"]["status_code"]) == ("a", None, 200)
    packed = b["response"]["body"]["data"][0]["embedding"]
    assert base64.b64decode(packed) == model.embed("A").tobytes()
    assert c["response"] is None and c["error"]["message"].startswith("the input has")
    assert d["custom_id"] == "d" and "/v1/embeddings" in d["error"]["message"]


def test_bad_lines_harm_no_other(batch, model):
    bad = {
        "the text has": {"text": "7 " * 400},
        "input[1] has": {"input": ["A", "7 " * 400]},
        "did you mean 'text'": {"txt": "A"},
        "no text": {"id": 1},
        "both text and input": {"text": "A", "input": "B"},
        "must be a string": {"text": 7},
        "cannot chat": {"messages": user("Hi")},
        "dimensions must be": {"text": "A", "dimensions": [0]},
        "out of range": {"text": [10**9]},
        "not valid Unicode": {"text": "\ud800"},
        "over 2,048": {"input": [""] * 2049},
        "not a JSON object": 7,
    }
    batch(requests=[line for each in bad.values() for line in ("A", each)])
    assert [r["embedding"] for r in records(OUT)[::2]] == model.embed(["A"] * len(bad)).tolist()
    for words, record in zip(bad, records(OUT)[1::2], strict=True):
        assert words in record["error"]


@pytest.mark.parametrize(
    ("name", "text", "flags", "texts"),
    [
        ("a.txt", '[1] "One",\r\n\r\n  Café', [], ['[1] "One",', "  Café"]),
        ("a.txt", '{"text": "One"}\n', [], ["One"]),
        ("a", '{"text": "One"}\n', ["--lines"], ['{"text": "One"}']),
        ("a", '[\n "One",\n {"text": "Two"}\n]', [], ["One", "Two"]),
    ],
)
def test_layouts(batch, model, name, text, flags, texts):
    Path(name).write_bytes(text.encode("utf-16"))
    batch(*flags, input=name)
    assert [r["embedding"] for r in records(OUT)] == model.embed(texts).tolist()


def test_resuming(batch, model):
    batch(requests=["A", 7, openai_line("a", input="B"), openai_line("b"), {"input": TEXTS}, "C"])
    whole = OUT.read_bytes()
    OUT.write_bytes(whole[:-50])
    done = batch()
    assert OUT.read_bytes() == whole
    assert "5 of 6 records already" in done.stderr and "4 answers and 2 errors" in done.stderr

    assert_one_line_error(batch("--dimensions=4"), 1, "no --dimensions")
    pooling = shutil.copytree(model.info.source, Path("copy")) / "1_Pooling/config.json"
    assert batch("-m", "copy").returncode == 0
    pooling.write_text(json.dumps(json.loads(pooling.read_text()) | {"include_prompt": False}))
    assert_one_line_error(batch("-m", "copy"), 1, "its pooling")


def test_what_is_wrong_with_the_job_is_not_blamed_on_lines(batch, tiny_folder):
    for flags, words in [
        (["--temperature=0"], "--temperature is not for this job"),
        (["--query=Q"], "--query is not for this job"),
        (["--prompt-name=x"], "no prompt named 'x'"),
        (["--dimensions=4", "-m", tiny_folder], "is a language model"),
    ]:
        assert_one_line_error(batch(*flags, requests=["A"]), 2, words)
    assert_one_line_error(batch(requests=[{"messages": user("Hi")}]), 2, "is an embedding model")
    assert not OUT.exists()


def test_reranking(batch, tmp_path):
    folder = cross_encoder(tmp_path / "reranker", "bert")
    lines = [{"query": "Other", "documents": [*TEXTS, {"text": "B"}]}, "A", {"document": "B"}]
    batch("-m", folder, "--query", QUERY, requests=lines)
    listed, *single = records(OUT)
    with forerun.load(folder) as model:
        assert listed["scores"] == model.rerank("Other", [*TEXTS, "B"]).tolist()
        assert [r["score"] for r in single] == model.rerank(QUERY, ["A", "B"]).tolist()


def test_a_model_that_also_writes_does_what_the_first_request_asks(batch, tmp_path):
    folder = qwen3_embedding(tmp_path / "both")
    batch("-m", folder, requests=[{"text": text} for text in TEXTS])
    with forerun.load(folder) as model:
        assert [r["embedding"] for r in records(OUT)] == model.embed(TEXTS).tolist()
    OUT.unlink()
    batch("-m", folder, "--raw", "--max-tokens=1", requests=[{"prompt": "A"}])
    assert records(OUT)[0]["finish_reason"]
