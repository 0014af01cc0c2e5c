"""A real model against transformers in float32."""

import numpy as np
import pytest
from scipy.special import log_softmax
from support.oracle import PROSE, greedy_loop, mean_kl, reference_logits
from support.tiny import SMOLLM2

import forerun
from forerun import _native


@pytest.fixture(scope="module")
def exact():
    with forerun.load(SMOLLM2, quant="none") as model:
        yield model


@pytest.fixture(scope="module")
def ids(exact):
    return exact.tokenizer.encode(PROSE)


@pytest.fixture(scope="module")
def expected(smollm2_reference, ids):
    return reference_logits(smollm2_reference, ids)


def test_float_weights(exact, ids, expected):
    logits = exact.logits(ids)
    assert (logits.dtype, logits.shape) == (np.float32, expected.shape)
    assert mean_kl(expected, logits) < 1e-4


@pytest.mark.parametrize("isa", _native.instruction_sets())
def test_q8(isa, ids, expected, monkeypatch):
    monkeypatch.setenv("FORERUN_ISA", isa)
    with forerun.load(SMOLLM2) as model:
        assert model.info.instruction_set == isa
        assert list(model.info.weight_formats) == ["q8", "f32"]
        assert mean_kl(expected, model.logits(ids)) < 0.006


@pytest.mark.parametrize(
    "penalty",
    [{}, {"repetition_penalty": 1.5}, {"frequency_penalty": 0.8}, {"presence_penalty": 1.5}],
    ids=str,
)
def test_greedy_text_matches_a_plain_loop(exact, smollm2_reference, penalty):
    prompt = exact.tokenizer.encode("The cat sat. The cat sat. The cat")
    result = exact.generate(prompt, temperature=0, max_tokens=20, ignore_eos=True, **penalty)
    assert result.tokens == greedy_loop(smollm2_reference, prompt, 20, **penalty)
    plain = exact.generate(prompt, temperature=0, max_tokens=20, ignore_eos=True)
    assert (result.tokens == plain.tokens) == (not penalty)


def test_score(exact, ids, expected):
    entries = exact.score(ids[:5], ids[5:], logprobs=2)
    logprobs = log_softmax(expected[4:-1], axis=-1)
    assert [entry.token for entry in entries] == ids[5:]
    wanted = logprobs[np.arange(len(entries)), ids[5:]]
    assert [entry.logprob for entry in entries] == pytest.approx(wanted, abs=0.05)
    assert [entry.top[0][1] for entry in entries] == pytest.approx(logprobs.max(-1), abs=0.05)


def test_logits_have_the_same_bits_for_any_threads_and_chunks(smollm2, ids):
    ids = (ids * 3)[:280]  # past the first segment of attention
    expected = smollm2.logits(ids).tobytes()
    for threads, chunk in [(1, 512), (2, 1), (3, 7), (3, 512)]:
        with forerun.load(SMOLLM2, threads=threads, prefill_chunk=chunk) as model:
            assert model.logits(ids).tobytes() == expected
