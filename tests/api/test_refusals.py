"""Input that cannot fit is refused before it is tokenized, and input that fits never is."""

import pickle
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
from support.oracle import PROSE
from support.refusals import SIZE, TEMPLATE, TOO_LONG, tool, watch_tokenizer
from support.tiny import byte_tokenizer, random_model, save_model, spaced_tokenizer, user
from tokenizers import AddedToken, normalizers

import forerun
from forerun import ContextLengthError, SettingError
from forerun._api.model import runtime_of
from forerun._text import vocabulary
from forerun._text.allowance import Allowance

LONG_TOKEN = "=" * 500


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refusals")
    byte_tokenizer(folder, TEMPLATE)
    with forerun.load(save_model(folder, random_model()), threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    """Like SentencePiece, with a context of 128k, a long token and a marker that takes spaces."""
    folder = tmp_path_factory.mktemp("roomy")
    tokenizer = spaced_tokenizer(folder)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), tokenizer.normalizer])
    marker = AddedToken("<|user|>", special=True, rstrip=True)
    tokenizer.add_tokens([AddedToken(LONG_TOKEN, normalized=False), marker])
    tokenizer.save(str(folder / "tokenizer.json"))
    network = random_model(vocab_size=270, max_position_embeddings=2**17)
    with forerun.load(save_model(folder, network), threads=1) as model:
        yield model, tokenizer


@pytest.mark.parametrize("kind", TOO_LONG)
def test_a_huge_request_never_reaches_the_tokenizer(model, monkeypatch, kind):
    settings, lengths = TOO_LONG[kind](), watch_tokenizer(monkeypatch)
    prompt = settings.pop("prompt", None) or settings.pop("messages")
    with pytest.raises(ContextLengthError, match=r"more than \d+ .* context is 600") as raised:
        model.generate(prompt, **settings)
    assert sum(lengths) < 100
    error = pickle.loads(pickle.dumps(raised.value))
    assert type(error.prompt_tokens) is int and error.prompt_tokens > error.context == 600


def test_every_call_refuses_early(model, monkeypatch):
    text, lengths = "7" * SIZE, watch_tokenizer(monkeypatch)
    for call in (
        lambda: model.stream(text),
        lambda: model.astream(user(text)),
        lambda: model.generate_batch(["a", text]),
        lambda: model.score(text, "a"),
        lambda: model.score(user(text), "a"),
        lambda: model.score("a", text),
    ):
        with pytest.raises(ContextLengthError, match="more than"):
            call()
    refused, answered = model.generate_batch([text, "a"], return_errors=True, max_tokens=1)
    assert isinstance(refused, ContextLengthError) and answered.tokens
    assert sum(lengths) < 100


@pytest.mark.parametrize("unit", ["1", " ", "ab", "你好", "😀", "e\u0301", "<s>", "=" * 499 + "a"])
def test_any_text_is_refused_early_even_with_a_long_context_and_token(roomy, monkeypatch, unit):
    lengths = watch_tokenizer(monkeypatch)
    with pytest.raises(ContextLengthError, match=r"more than .* context is 131072"):
        roomy[0].generate(unit * (SIZE // len(unit)))
    assert not lengths


@pytest.mark.parametrize("text", [LONG_TOKEN * 400, "<|user|>" + " " * 200_000 + "a"], ids=[1, 2])
def test_a_long_text_of_few_tokens_fits(roomy, text):
    model, tokenizer = roomy
    assert model.generate(text, max_tokens=1).stats.prompt_tokens == len(tokenizer.encode(text))


def test_what_a_template_drops_does_not_count(model):
    def answer(thought, gap):
        thinking = {"role": "assistant", "content": f"<think>{thought}</think>b"}
        chat = [*user("a"), thinking | {"reasoning_content": thought}, *user(f"{gap}c{gap}")]
        result = model.generate(chat, seed=1, max_tokens=5)
        return result.stats.prompt_tokens, result.tokens

    assert answer("hm<|im_end|>" * 1000 + "m" * SIZE, " " * SIZE) == answer("", "")


def test_markers_in_a_message_count_as_the_text_that_they_are(roomy):
    model = roomy[0]
    ids = runtime_of(model).fitting_ids(user("<s>" * 20_000))
    assert len(ids) == 60_000 + len(model.tokenizer.encode_chat(user("")))
    with pytest.raises(ContextLengthError, match="more than 131072 tokens"):
        model.generate(user("<s>" * 100_000))


def test_a_long_chat_that_fits_has_the_ids_of_transformers(roomy):
    model, chat = roomy[0], user("ab " * 80) * 1201
    reference = transformers.AutoTokenizer.from_pretrained(model.info.source)
    expected = reference.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert runtime_of(model).fitting_ids(chat) == expected


def test_a_long_chat_is_rendered_only_until_it_cannot_fit(model, monkeypatch):
    written, write = [], Allowance.write
    monkeypatch.setattr(Allowance, "write", lambda *call: written.append(call[1]) or write(*call))
    with pytest.raises(ContextLengthError, match="more than"):
        model.generate(user("x" * 400) * 10_000)
    assert 0 < written.count("x" * 400) < 1000


def test_a_prompt_that_is_a_little_too_long_is_told_its_count(model, roomy):
    for loaded, text, tokens in ((model, "a" * 30_000, 30_000), (roomy[0], "1" * 140_000, 140_002)):
        with pytest.raises(ContextLengthError, match=f"has {tokens} tokens") as raised:
            loaded.generate(text)
        assert raised.value.prompt_tokens == tokens


def test_few_long_tokens_that_do_not_fit_are_not_counted(roomy, monkeypatch):
    model, lengths = forerun.load(roomy[0].info.source, context=500), watch_tokenizer(monkeypatch)
    with pytest.raises(ContextLengthError, match="more than 500 tokens"):
        model.generate(LONG_TOKEN * 8000)
    assert not lengths


def test_only_two_texts_of_middling_length_are_tokenized_at_once(model, monkeypatch):
    pair, inside, most = threading.Barrier(2, timeout=60), [], []
    encoding = vocabulary._encoding

    def counted(*arguments):
        inside.append(None)
        pair.wait()
        result = encoding(*arguments)
        most.append(len(inside))
        inside.pop()
        return result

    monkeypatch.setattr(vocabulary, "_encoding", counted)
    with ThreadPoolExecutor(8) as pool:
        assert {len(ids) for ids in pool.map(model.tokenizer.encode, ["a" * 20_000] * 8)} == {
            20_000
        }
    assert max(most) == 2


def test_a_client_s_own_data_in_messages_takes_no_room(model):
    chat = [message | {"embedding": [0.1] * 1536} for message in user("a") * 30]
    assert runtime_of(model).fitting_ids(chat) == model.tokenizer.encode_chat(user("a") * 30)
    with pytest.raises(SettingError, match="such as 'embedding', have over 2,097,152 values"):
        model.generate(chat * 50)


def test_the_tokenizer_itself_takes_any_length(model):
    assert len(model.tokenizer.encode("a" * 140_000)) == 140_000


def test_a_real_vocabulary_is_told_a_true_bound(smollm2, monkeypatch):
    text, lengths = PROSE * (400_000 // len(PROSE)), watch_tokenizer(monkeypatch)
    with pytest.raises(ContextLengthError) as raised:
        smollm2.generate(text)
    assert not lengths
    stated = int(re.search(r"more than (\d+) tokens", str(raised.value))[1])
    assert stated < raised.value.prompt_tokens <= len(smollm2.tokenizer.encode(text))


class Counted(list):
    """Counts the items that are read in a loop."""

    read = 0

    def __iter__(self):
        for item in super().__iter__():
            self.read += 1
            yield item


def test_too_many_ids_are_refused_by_their_number(model):
    ids = Counted([5] * 300_000)
    for call, tokens in (
        (lambda: model.generate(ids), 300_000),
        (lambda: model.logits(ids), 300_000),
        (lambda: model.score([1, 2], ids), 300_002),
        (lambda: model.generate(np.zeros(700, int)), 700),
        (lambda: model.generate(range(10**12)), 10**12),
    ):
        with pytest.raises(ContextLengthError, match=f"has {tokens} tokens"):
            call()
    assert ids.read == 0


@pytest.mark.parametrize(("item", "words"), [(1.0, "with float in it"), ({"role": 1}, "message 0")])
def test_a_list_of_wrong_items_is_refused_at_the_first(model, item, words):
    items = Counted([item] * 300_000)
    with pytest.raises(SettingError, match=words):
        model.generate(items)
    assert items.read <= 1


@pytest.mark.parametrize(
    ("name", "make", "limit"),
    [
        ("tools", lambda: [tool(f"f{n}") for n in range(4097)], "4,096 tools"),
        ("tools", lambda: [tool(parameters={"enum": [0] * 2**17})], "131,072 values"),
        ("tool_choice", lambda: {"allowed_tools": [0] * 2**17}, "131,072 values"),
        ("json_schema", lambda: {"enum": [0] * 2**17}, "131,072 values"),
        ("json_schema", lambda: {"const": "a" * 2**21}, "2,097,152 characters"),
        ("regex", lambda: "a" * (2**21 + 1), "2,097,152 characters"),
        ("grammar", lambda: f'root ::= "{"a" * 2**21}"', "2,097,152 characters"),
        ("chat_template_kwargs", lambda: {"note": [[0] * 2**9] * 2**9}, "131,072 values"),
        ("stop", lambda: ["a"] * (2**14 + 1), "16,384 strings"),
        ("stop", lambda: "a" * (2**21 + 1), "2,097,152 characters"),
        ("logit_bias", lambda: dict.fromkeys(range(260), 1), "259 token ids"),
    ],
)
def test_a_setting_has_a_limit(model, name, make, limit):
    with pytest.raises(SettingError, match=f"{name} is too large, with over {limit}"):
        model.generate(user("a"), **{name: make()})
