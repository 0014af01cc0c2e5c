"""The lower bound on a text's tokens, against what the tokenizer itself gives."""

import functools
import random

import pytest
from support.oracle import PROSE
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from forerun._text import token_bound as module
from forerun._text.literals import any_of
from forerun._text.token_bound import token_bound

MARKERS = [
    AddedToken("<s>", special=True),
    AddedToken("<s>x", special=True),
    AddedToken("<|user|>", special=True, rstrip=True),
    AddedToken("<mask>", special=True, lstrip=True),
    AddedToken("Think", normalized=True),
]
UNITS = [
    *("1234567890", " ", "\n", "a", "the", "你好", "😀", "e\u0301", "ﬁ", "\u3000", "\0", "\x04"),
    *("=", ". ", "THE ", "\u0338", "▁", "ÿ", " " * 40, "word", *(t.content for t in MARKERS)),
]
BYTES = p.ByteLevel(add_prefix_space=False)
SPACES = n.Sequence([n.Prepend("▁"), n.Replace(" ", "▁")])
FALLBACK = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
KINDS = {
    "byte-level": {"split": BYTES},
    "whole words": {"split": p.Sequence([p.Digits(True), p.ByteLevel()]), "ignore_merges": True},
    "missing bytes": {"split": BYTES, "alphabet": []},
    "composing": {"split": BYTES, "normalizer": n.NFC()},
    "folding": {
        "split": BYTES,
        "normalizer": n.Sequence([n.NFKD(), n.StripAccents(), n.Lowercase()]),
    },
    "trimming": {
        "split": BYTES,
        "normalizer": n.Sequence([n.Strip(), n.Replace(Regex(" {2,}"), " ")]),
    },
    "word markers": {"split": BYTES, "more": [AddedToken("word", single_word=True, rstrip=True)]},
    "sentencepiece": {"normalizer": SPACES, **FALLBACK},
    "metaspace": {"split": p.Metaspace(prepend_scheme="first", split=False), **FALLBACK},
    "unknowns": {"split": p.Whitespace(), "unk_token": "<unk>"},
    "fused unknowns": {"normalizer": SPACES, "unk_token": "<unk>", "fuse_unk": True},
    "unigram": {"split": p.Metaspace(), "normalizer": n.NFKC(), "unigram": True},
}


@functools.cache
def made(kind):
    return trained(**KINDS[kind])


def trained(split=None, normalizer=None, alphabet=None, more=(), unigram=False, **options):
    tokenizer = Tokenizer(models.Unigram() if unigram else models.BPE(**options))
    tokenizer.pre_tokenizer, tokenizer.normalizer = split, normalizer
    own = ["<unk>"] + [f"<0x{byte:02X}>" for byte in range(256) if "byte_fallback" in options]
    if alphabet is None:
        alphabet = p.ByteLevel.alphabet() if "ByteLevel" in repr(split) else []
    shared = {"vocab_size": 900, "special_tokens": own, "show_progress": False}
    trainer = (
        trainers.UnigramTrainer(unk_token="<unk>", **shared)
        if unigram
        else trainers.BpeTrainer(initial_alphabet=alphabet, **shared)
    )
    texts = [
        *(f" {word}" for word in PROSE.split()),
        " " * 600,
        "=" * 64,
        "a" * 16,
        "1234567890",
        "你好",
        "é",
    ]
    tokenizer.train_from_iterator(texts * 3, trainer)
    plain = Tokenizer(tokenizer.model)  # in which the bytes' tokens are not markers
    plain.pre_tokenizer, plain.normalizer = split, normalizer
    plain.add_tokens([*MARKERS, *more])
    return plain, token_bound(plain)


def count(tokenizer, text):
    return len(tokenizer.encode(text).ids)


@pytest.mark.parametrize("kind", KINDS)
def test_it_never_exceeds_the_real_count(kind, monkeypatch):
    monkeypatch.setattr(module, "_CUT_TOKENS", 0)  # these texts are not cut
    tokenizer, bound = made(kind)
    chance = random.Random(0)
    mixed = [
        "".join(chance.choices(chance.sample([*UNITS, *PROSE.split()[:9]], 4), k=60))
        for _ in range(150)
    ]
    for text in [PROSE, *(unit * 300 for unit in UNITS), *mixed]:
        assert not bound.exceeds(text, count(tokenizer, text)), text


@pytest.mark.parametrize("kind", KINDS)
def test_it_holds_wherever_a_text_is_cut(kind, monkeypatch):
    monkeypatch.setattr(module, "_PIECE", 1009)
    tokenizer, bound = made(kind)
    gap = " " * 9000
    for text in (f"<|user|>{gap}a", f"a{gap}<mask>", "你好e\u0301" * 900, "1" * 5000, PROSE * 3):
        assert not bound.exceeds(text, count(tokenizer, text)), text[:20]


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_close_enough_to_be_of_use(kind):
    tokenizer, bound = made(kind)
    for text in (PROSE * 5, "1 5 3 " * 900, "qz" * 2000 + "the" * 2000, "<|user|> " * 2000):
        assert bound.exceeds(text, count(tokenizer, text) // 5), text[:20]


@pytest.mark.parametrize(
    "change",
    [
        {"normalizer": n.Replace(Regex("<!--.*-->"), "")},
        {"split": p.Split(Regex("[0-9]+"), "removed")},
    ],
)
def test_a_tokenizer_that_could_drop_anything_has_no_bound(change):
    assert trained(**change)[1] is None


def test_nor_has_one_that_makes_any_word_a_token():
    assert token_bound(Tokenizer(models.WordLevel({"?": 0}, "?"))) is None


def test_ids_with_gaps_hide_no_token():
    tokenizer = Tokenizer(models.BPE({"a": 0, "aa": 5, "aaaa": 9}, [("a", "a"), ("aa", "aa")]))
    bound = token_bound(tokenizer)
    assert count(tokenizer, "a" * 4000) == 1000
    assert bound.exceeds("a" * 4000, 900) and not bound.exceeds("a" * 4000, 1000)


def test_a_long_token_that_no_merge_makes_does_not_weaken_it():
    tokenizer = Tokenizer(models.BPE({"a": 0, "a" * 1000: 1}, []))
    assert count(tokenizer, "a" * 4000) == 4000
    assert token_bound(tokenizer).exceeds("a" * 4000, 3900)


def test_the_longest_of_many_strings_is_found():
    texts = ["<a>", "<a>b", "<b>", "[.]", *("\n" * size for size in range(1, 100))]
    found = any_of(frozenset(texts)).findall("<a>b<a><c>[.][x]" + "\n" * 150)
    assert found == ["<a>b", "<a>", "[.]", "\n" * 99, "\n" * 51]
    assert not any_of(frozenset()).search("a")
