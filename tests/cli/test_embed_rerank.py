"""`forerun embed` and `forerun rerank`."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from support.command import FORERUN, assert_one_line_error
from support.encoders import QUERY, TEXTS, cross_encoder, embedding_gemma
from support.fake_hub import FakeHub

import forerun
from forerun._api import fetching
from forerun._cli import texts


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with forerun.load(embedding_gemma(tmp_path_factory.mktemp("embedder"))) as model:
        yield model


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    with forerun.load(cross_encoder(tmp_path_factory.mktemp("reranker"), "bert")) as model:
        yield model


def column(done, key):
    return [json.loads(line).get(key) for line in done.stdout.splitlines()]


def test_vectors_are_exactly_those_of_python(call, embedder):
    many = [f"Text {n}" for n in range(600)]
    Path("many").write_text("\n".join(many))
    flags = "-m", embedder.info.source, "--dimensions=9", "--prompt-name=query"
    done = call("embed", *TEXTS, *flags, "--file", "many", "-", stdin="Last\n")
    expected = embedder.embed([*TEXTS, *many, "Last"], dimensions=9, prompt_name="query")
    assert column(done, "embedding") == expected.tolist()
    assert column(done, "index") == list(range(606)) and "606 texts" in done.stderr
    assert column(done, "line") == [None] * 5 + list(range(1, 601)) + [1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(call, embedder, monkeypatch, encoding):
    monkeypatch.setattr(texts, "_BLOCK_BYTES", 5)
    data, command = (
        "Café é\r\n\r\n two\rend".encode(encoding),
        ("embed", "-m", embedder.info.source),
    )
    expected = embedder.embed(["Café é", "", " two", "end", "Café é\n\n two\nend"]).tolist()
    assert column(call(*command, stdin=data), "embedding") == expected[:4]
    assert column(call(*command, "--whole", stdin=data), "embedding") == expected[4:]


@pytest.mark.parametrize(("bad", "words"), [(b"7 " * 400, "add --truncate"), (b"\xe9", "UTF-8")])
def test_a_bad_line_is_named_after_the_results_before_it(call, embedder, bad, words):
    done = call("embed", "-m", embedder.info.source, stdin=b"Good\n" * 300 + bad + b"\nMore")
    assert (done.returncode, column(done, "index")) == (1, list(range(300)))
    assert "line 301 of standard input" in done.stderr and words in done.stderr


def test_truncating_is_reported(call, embedder):
    done = call("embed", "-m", embedder.info.source, "--truncate", "A", "7 " * 400)
    assert column(done, "embedding") == embedder.embed(["A", "7 " * 400], truncate=True).tolist()
    assert column(done, "truncated") == [False, True] and "1 text had to be cut" in done.stderr


def test_each_line_is_answered_before_the_next_is_written(embedder):
    command = [*FORERUN, "embed", "-q", "-m", embedder.info.source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as it:
        for text in TEXTS:
            print(text, file=it.stdin, flush=True)
            assert json.loads(it.stdout.readline())["embedding"] == embedder.embed(text)[0].tolist()
    assert it.returncode == 0


def test_no_room_to_cut_into(call, reranker):
    done = call("rerank", "a", "b", "-m", reranker.info.source, "--truncate", "--context=3")
    assert_one_line_error(done, 1, "document 1", "raise context")
    assert "--truncate" not in done.stderr


def test_reranking(call, reranker):
    command, scores = ("rerank", QUERY, "-m", reranker.info.source), reranker.rerank(QUERY, TEXTS)
    done = call(*command, *TEXTS)
    assert (column(done, "score"), column(done, "text")) == (scores.tolist(), TEXTS)
    best = call(*command, "--top=3", stdin="\n".join(TEXTS))
    assert column(best, "index") == (-scores).argsort()[:3].tolist()


def test_the_config_files_model_is_not_the_default_here(call, monkeypatch):
    Path("config").write_text('model = "./chat-model"')
    monkeypatch.setenv("FORERUN_CONFIG", "config")
    done = call("rerank", "Who lives in Berlin?", "Cats purr.", "Berliners do.", "--top=1")
    assert column(done, "text") == ["Berliners do."]
    assert len(column(call("embed", "Hello"), "embedding")[0]) == 384


def test_wrong_usage(call, embedder, tiny_folder):
    model = "-m", embedder.info.source
    for arguments, status, words in [
        (["embed", *model, "--dimensions=999"], 2, "dimensions must be"),
        (["embed", *model, "--prompt-name=x"], 2, "'query', 'document'"),
        (["embed", *model, "A", "--file=absent"], 1, "cannot read absent"),
        (["embed", *model, "A", "--whole"], 2, "--whole is for files"),
        (["embed", "A", "-m", tiny_folder], 2, "`forerun run`"),
        (["rerank", *model], 2, "give a query"),
        (["rerank", "Q", "A", *model], 2, "`forerun embed`"),
    ]:
        assert_one_line_error(call(*arguments), status, words)
    assert_one_line_error(call("embed", *model, stdin=b"\x1f\x8b\x08\x01\0"), 1, "binary")


@pytest.mark.parametrize("command", [["generate", "Hi"], ["chat"], ["bench"], ["eval", "--text=-"]])
def test_other_commands_say_what_an_encoder_is_for(call, reranker, command):
    done = call(*command, "-m", reranker.info.source)
    assert_one_line_error(done, 2, "is a reranker", "`forerun rerank`")


def test_the_wrong_kind_of_model_is_not_downloaded(call, tiny_folder, tmp_path, monkeypatch):
    with FakeHub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path)
        hub.repositories["a/b"] = {file.name: file.read_bytes() for file in tiny_folder.iterdir()}
        done = call("embed", "A", "-m", "a/b")
        hub.shutdown()
    assert_one_line_error(done, 2, "a/b is a language model")
    assert not hub.weight_bytes


def test_the_load_time_includes_the_download(call, tiny_folder, tmp_path, monkeypatch):
    clock, download, late = time.perf_counter, fetching.download_or_earlier, []

    def slow_download(*arguments, **keywords):
        late.append(1000)
        return download(*arguments, **keywords)

    monkeypatch.setattr(fetching, "download_or_earlier", slow_download)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(late))
    with FakeHub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path)
        hub.repositories["a/b"] = {file.name: file.read_bytes() for file in tiny_folder.iterdir()}
        done = call("generate", "Hi", "-m", "a/b", "--max-tokens=1", "--json")
        hub.shutdown()
    assert json.loads(done.stdout)["stats"]["load_ms"] > 1e6


def test_a_chat_keeps_its_model_in_place_of_an_encoder(call, embedder, tiny_folder):
    lines = f"/model {embedder.info.source}\nHi"
    done = call("chat", "-m", tiny_folder, "--max-tokens=1", stdin=lines)
    assert "`forerun embed`" in done.stderr and "again" not in done.stderr and "seed" in done.stderr
