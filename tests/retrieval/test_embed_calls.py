"""`Model.embed` and `rerank`, their handles, and what a load says of an encoder."""

import concurrent.futures
import gc
import subprocess
import sys

import numpy as np
import pytest
from support.encoders import MINILM, TEXTS, WORDS

import forerun
from forerun._api.card import model_card
from forerun._api.model import runtime_of
from forerun._api.preview import preview
from forerun._events import Embedded, Failure
from forerun._ledger import LEDGER

MIXED = [" ".join(WORDS[n : n + 1 + n * 7 % 45]) for n in range(40)]


def test_a_vector_has_the_same_bits_in_any_batch(minilm):
    together = minilm.embed(MIXED)
    assert (together.dtype, together.shape) == (np.float32, (40, 384))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert np.concatenate(list(pool.map(minilm.embed, MIXED))).tobytes() == together.tobytes()
    with forerun.load(MINILM, threads=3, prefill_chunk=70, max_batch=3) as other:
        assert other.embed(MIXED[::-1])[::-1].tobytes() == together.tobytes()


def test_dimensions_cut_and_normalise_again(minilm):
    start = minilm.embed(TEXTS)[:, :50]
    unit = start / np.linalg.norm(start, axis=1, keepdims=True)
    np.testing.assert_allclose(minilm.embed(TEXTS, dimensions=50), unit, atol=1e-6)
    assert (minilm.embed(TEXTS, dimensions=384) == minilm.embed(TEXTS)).all()


def test_the_forms_of_input(minilm, reranker):
    expected, ids = minilm.embed(TEXTS), [minilm.tokenizer.encode(text) for text in TEXTS]
    for given in iter(TEXTS), tuple(TEXTS), np.array(TEXTS), ids, [np.array(ids[0]), *TEXTS[1:]]:
        assert (minilm.embed(given) == expected).all()
    for alone in TEXTS[1], ids[1]:
        assert np.array_equal(minilm.embed(alone), expected[1:2])
    assert minilm.embed([]).shape == (0, 384)
    assert minilm.embed([], dimensions=8).shape == (0, 8)
    assert reranker.rerank("a", []).shape == (0,)
    query, *documents = (each[1:-1] for each in ids)
    assert (reranker.rerank(query, documents) == reranker.rerank(TEXTS[0], TEXTS[1:])).all()


@pytest.mark.parametrize(
    ("texts", "arguments", "message"),
    [
        (None, {}, "texts must be a list of strings, not NoneType"),
        (b"a", {}, "not bytes"),
        ({"a", "b"}, {}, "not set"),
        (["a", None], {}, r"texts\[1\] must be a string"),
        (["a", 3], {}, r"texts\[1\] must be a string"),
        ([["a"]], {}, "a list with str in it"),
        (["a", "\ud800"], {}, r"texts\[1\] is not valid Unicode"),
        ([[1, 30522]], {}, "30522 is out of range"),
        (["a"], {"dimensions": 0}, "dimensions"),
        (["a"], {"dimensions": 385}, "dimensions.*384"),
        (["a"], {"truncate": "yes"}, "truncate"),
        (["a"], {"prompt_name": "query"}, "no prompt named 'query'.*name none"),
    ],
)
def test_bad_input_is_named(minilm, texts, arguments, message):
    with pytest.raises(forerun.SettingError, match=message):
        minilm.embed(texts, **arguments)


def test_a_long_text_is_refused_or_cut(minilm, reranker):
    fits, over = "cat " * 254, "cat " * 254 + "dog"
    with pytest.raises(forerun.ContextLengthError, match=r"texts\[1\] has 257.*256.*512") as caught:
        minilm.embed([fits, over])
    assert (caught.value.prompt_tokens, caught.value.context) == (257, 256)
    spread = over.replace(" ", " " * 100)  # its first piece has too few tokens
    cut = minilm.embed([over, spread, minilm.tokenizer.encode(over)], truncate=True)
    assert (cut == minilm.embed([fits])).all()
    with forerun.load(MINILM, context=300) as longer:
        assert (longer.embed([over]) != cut[0]).any()
    with pytest.raises(forerun.ContextLengthError, match=r"the query with documents\[0\] has 513"):
        reranker.rerank(over, [over])


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_a_huge_text_takes_little_memory(embedders):
    script = """
import forerun, re, sys
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
model = forerun.load(sys.argv[1])
texts = [piece * 20_000_000 for piece in ("a b", " ", "x", "你")]
model.embed(["a"])
before = peak()
for text in texts:
    assert model.embed([text], truncate=True).shape == (1, 72)
    try:
        model.embed([text])
    except forerun.ContextLengthError as error:
        print(error)
print(peak() - before)
"""
    command = [sys.executable, "-c", script, embedders("bert")]
    *errors, kilobytes = subprocess.check_output(command, text=True).splitlines()
    assert ["more than 190 tokens" in error for error in errors] == [True, False, False, True]
    assert "characters" in errors[1]
    assert int(kilobytes) < 100_000


def test_a_handle_counts_tokens_and_can_go_on_past_a_refusal(minilm):
    runtime, texts = runtime_of(minilm), ["a cat", "cat " * 300, 7]
    with runtime.embedding(texts, return_errors=True, label="input") as handle:
        (good,), (long,), (bad,) = handle.collect()
    assert isinstance(good, Embedded)
    assert (good.tokens, good.truncated) == (4, False)
    assert isinstance(long, Failure)
    assert [str(each.error)[:8] for each in (long, bad)] == ["input[1]", "input[2]"]
    with runtime.embedding(texts[1], truncate=True) as handle:
        ((cut,),) = handle.collect()
    assert (cut.tokens, cut.truncated) == (256, True)


def test_a_query_passes_a_corpus_which_can_be_cancelled(minilm):
    runtime, expected = runtime_of(minilm), minilm.embed(["a cat"])
    with runtime.embedding(["cat " * 200] * 1000) as corpus:
        assert (minilm.embed(["a cat"]) == expected).all()
        assert corpus.unfinished > 500
    assert (minilm.embed(["a cat"]) == expected).all()
    assert corpus.unfinished > 500
    assert runtime.engine.load()[1] == 0


def test_a_model_says_what_it_is_for(minilm, reranker, tiny):
    chat = [{"role": "user", "content": "Hi"}]
    for model, what in (
        (minilm, "an embedding model.*use embed"),
        (reranker, "reranker.*use rerank"),
    ):
        for call, *arguments in [
            (model.generate, chat),
            (model.stream, "a"),
            (model.generate_batch, ["a"]),
            (model.score, "a", "b"),
            (model.logits, [1]),
            (model.tokenizer.encode_chat, chat),
        ]:
            with pytest.raises(forerun.SettingError, match=what):
                call(*arguments)
    with pytest.raises(forerun.SettingError, match=r"writes text and cannot embed.*MiniLM"):
        tiny.embed(["a"])
    with pytest.raises(forerun.SettingError, match="cannot rerank"):
        minilm.rerank("a", ["b"])
    with pytest.raises(forerun.SettingError, match="cannot embed"):
        reranker.embed(["a"])


def test_options_that_cannot_apply_are_refused_or_noted(embedders, tiny):
    folder, other = embedders("bert"), tiny.info.source
    refused = {"backend": "torch", "dtype": "float16", "draft_model": other, "context": 201}
    for name, value in (refused | {"draft_head": other, "image_max_tokens": 9}).items():
        with pytest.raises(forerun.SettingError, match=name):
            forerun.load(folder, **{name: value})
    for name, value in {"quant": "q4", "kv_cache": "q8", "disk_cache_bytes": 1 << 20}.items():
        (note,) = forerun.load(folder, **{name: value}).info.notes
        assert name in note
    with pytest.raises(forerun.ModelError, match="this is an embedding model"):
        forerun.load(other, draft_model=folder)


def test_the_headers_tell_what_a_load_gives(minilm, monkeypatch):
    info, card = minilm.info, model_card(MINILM, {})
    assert (info.capabilities, info.embedding_size, info.notes) == (["embedding"], 384, [])
    assert preview(MINILM, {}).info == info
    assert (card.writes, card.retrieval, card.context) == (False, "embedding", 256)
    assert (card.weight_bytes, card.parameters) == (info.weight_bytes, info.parameters)
    for module in "preview", "retrieval":
        monkeypatch.setattr(f"forerun._api.{module}.usable_memory", lambda: 180 << 20)
    assert not preview(MINILM, {"quant": "none"}).fits
    with pytest.raises(forerun.ModelError, match=r"allows 180 MiB; use quant auto"):
        forerun.load(MINILM, quant="none")


def test_closing_leaves_the_ledger(own_copy):
    model = forerun.load(name := str(own_copy("bert")))
    model.embed(TEXTS)
    assert LEDGER.bytes_of(name) > model.info.weight_bytes
    gc.disable()
    try:
        model.close()
        assert name not in LEDGER.names
    finally:
        gc.enable()
    with pytest.raises(forerun.ForerunError, match="closed"):
        model.embed(TEXTS)
