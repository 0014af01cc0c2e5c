"""Published weights, against sentence-transformers."""

import numpy as np
import pytest
from support.encoders import (
    CROSS_ENCODER,
    MINILM,
    MULTILINGUAL,
    WORDS,
    cosines,
    cross_encoder_scores,
    sentence_transformer,
)

import forerun

QUERY = "How many people live in Berlin?"
TEXTS = [
    "",
    " \n",
    "cat",
    "that",  # words like these lose the most in 8 bits
    "?",
    QUERY,
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 km².",
    "Berlin is well known for its museums.",
    "  Wie viele Menschen wohnen\tin Berlin? ",
    "柏林有多少人口？ Сколько людей живёт в Берлине? 😀",
    "def mean(xs):\n    return sum(xs) / len(xs)",
    "A title [SEP] and its abstract </s>",
    " ".join(WORDS[:60]),
    " ".join(WORDS * 4),  # this one has to be cut
]


@pytest.mark.parametrize("name", [MINILM, pytest.param(MULTILINGUAL, marks=pytest.mark.slow)])
def test_vectors_agree(name):
    reference = sentence_transformer(name)
    expected = reference.encode(TEXTS, batch_size=1)
    for quant, least in ("none", 0.9999), ("q8", 0.998):
        with forerun.load(name, quant=quant) as model:
            vectors = model.embed(TEXTS, truncate=True)
            assert model.info.context == reference.max_seq_length
        print(name, quant, "worst cosine", cosines(vectors, expected).min())
        assert cosines(vectors, expected).min() > least
        lengths = (np.linalg.norm(each, axis=1) for each in (vectors, expected))
        np.testing.assert_allclose(*lengths, rtol=0.02)


def test_scores_agree(reranker):
    expected = cross_encoder_scores(CROSS_ENCODER, QUERY, TEXTS)
    with forerun.load(CROSS_ENCODER, quant="none") as model:
        scores = model.rerank(QUERY, TEXTS, truncate=True)
    rounded = reranker.rerank(QUERY, TEXTS, truncate=True)
    print("worst differences", abs(scores - expected).max(), abs(rounded - expected).max())
    assert scores.dtype == np.float32
    np.testing.assert_allclose(scores, expected, atol=0.01)
    np.testing.assert_allclose(rounded, expected, atol=0.3)
    assert rounded.argmax() == 6
