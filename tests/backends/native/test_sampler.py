"""The native sampler, on logits of our choosing, against NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import log_softmax
from support.oracle import distribution, gumbel_noise, penalised
from support.plans import lookup_plan

from forerun import _native
from forerun._backends.protocol import Draft, Sample, Sampling, Span

OFF = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "noise_seed": 0}
OFF |= {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}


class Fixed:
    """A plan whose logits are always the same row."""

    def __init__(self, logits, isa=None):
        self.size = len(logits)
        packed = bytearray(_native.packed_bytes(_native.Format.f32, 1, self.size))
        np.frombuffer(packed, np.float32)[::16] = logits
        isa = isa or _native.instruction_sets()[0]
        matrix = _native.Matrix(memoryview(packed), _native.Format.f32, 1, self.size)
        self.plan = lookup_plan(matrix, isa)

    def sampler(self, prompt=(), logit_bias=None, **given):
        sampling = Sampling(**(OFF | given), logit_bias=list((logit_bias or {}).items()))
        return _native.Sampler(self.size, sampling, prompt)

    def step(self, sampler, **extra):
        return self.plan.run([Span([[0]], 0, [0], Sample(sampler, **extra))])[0]

    def draws(self, sampler, count):
        return [self.step(sampler).tokens[0] for _ in range(count)]


def random_logits(size, seed=0, spread=2.0):
    return (spread * np.random.default_rng(seed).normal(size=size)).astype(np.float32)


@settings(max_examples=200)
@given(
    isa=st.sampled_from(_native.instruction_sets()),
    size=st.sampled_from([7, 100, 1033, 5000]),
    spread=st.sampled_from([0.5, 3.0, 20.0]),
    noise_seed=st.integers(0, 2**64 - 1),
    filters=st.fixed_dictionaries(
        {"temperature": st.sampled_from([0.0, 0.2, 1.0, 3.0])},
        optional={
            "top_k": st.sampled_from([1, 5, 2000]),
            "top_p": st.sampled_from([0.0, 0.3, 0.9, 0.999]),
            "min_p": st.sampled_from([0.001, 0.2, 1.0]),
        },
    ),
    penalties=st.fixed_dictionaries(
        {},
        optional={
            "repetition_penalty": st.sampled_from([0.8, 1.7]),
            "frequency_penalty": st.sampled_from([-0.3, 0.9]),
            "presence_penalty": st.sampled_from([-0.4, 1.1]),
            "logit_bias": st.just({1: 4.0, 2: -100.0}),
        },
    ),
)
def test_each_token_is_the_one_numpy_picks(isa, size, spread, noise_seed, filters, penalties):
    logits = random_logits(size, noise_seed % 1000, spread)
    prompt = [int(logits.argmax()), int(logits.argmin()), 3, 3]
    fixed = Fixed(logits, isa)
    output = fixed.draws(fixed.sampler(prompt, noise_seed=noise_seed, **filters, **penalties), 12)
    for position, token in enumerate(output):
        scores = penalised(logits, prompt, output[:position], **penalties)
        if filters["temperature"]:
            with np.errstate(divide="ignore"):
                scores = np.log(distribution(scores, **filters)) + gumbel_noise(
                    noise_seed, position, size
                )
        assert token == scores.argmax()


@pytest.mark.parametrize("vary", ["position", "noise_seed"])
@pytest.mark.parametrize(
    "filters",
    [
        {"temperature": 1.0},
        {"temperature": 2.0, "top_k": 12},
        {"temperature": 1.5, "top_k": 40, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_draws_fit_their_distribution(filters, vary):
    logits, count = random_logits(60, spread=1.5), 30_000
    fixed = Fixed(logits)
    if vary == "position":
        draws = fixed.draws(fixed.sampler(noise_seed=1, **filters), count)
    else:
        draws = [fixed.step(fixed.sampler(noise_seed=i, **filters)).tokens[0] for i in range(count)]
    seen, chances = np.bincount(draws, minlength=60), distribution(logits, **filters)
    assert not seen[chances == 0].any()
    assert stats.chisquare(seen[chances > 0], count * chances[chances > 0]).pvalue > 0.001


def test_successive_draws_are_independent():
    fixed = Fixed(np.zeros(8, np.float32))
    draws = np.array(fixed.draws(fixed.sampler(noise_seed=2), 20_000))
    assert stats.chisquare(np.bincount(8 * draws[::2] + draws[1::2])).pvalue > 0.001


def test_top_k_has_no_hidden_cap():
    fixed = Fixed(np.linspace(0, -1, 40_000, dtype=np.float32))
    draws = fixed.draws(fixed.sampler(top_k=30_000), 300)
    assert 28_000 < max(draws) < 30_000


def test_logprobs_are_of_the_raw_distribution():
    logits = random_logits(1033, spread=8)
    fixed, expected = Fixed(logits), log_softmax(logits.astype(np.float64))
    sampler = fixed.sampler(temperature=0.3, top_k=2, logit_bias={5: 100.0})
    for top in (0, 3, 500):
        ((value, likeliest),) = fixed.step(sampler, top_logprobs=top).logprobs
        assert value == pytest.approx(expected[5], abs=1e-5)
        assert [token for token, _ in likeliest] == np.argsort(-logits)[:top].tolist()
        assert [v for _, v in likeliest] == pytest.approx(np.sort(expected)[::-1][:top], abs=1e-5)


def test_rewinding_takes_counts_and_noise_back():
    fixed = Fixed(random_logits(20))
    sampler = fixed.sampler(
        [1], repetition_penalty=1.5, frequency_penalty=2.0, presence_penalty=1.0
    )
    first = fixed.draws(sampler, 30)
    sampler.rewind(4)
    sampler.push(first[4])
    assert fixed.draws(sampler, 25) == first[5:]


def test_a_guess_counts_only_once_it_is_accepted():
    fixed = Fixed(np.array([9, 7.5, 0, 0], np.float32))
    sampler = fixed.sampler(temperature=0.0, frequency_penalty=1.0)
    # Plain decoding gives 0, 0, 1, 0, 1. The third and fourth guesses are wrong.
    outcome = fixed.step(sampler, draft=Draft([0, 0, 0, 0], [-1, 0, 1, 2]))
    assert outcome.tokens + fixed.draws(sampler, 2) == [0, 0, 1, 0, 1]


def test_a_mask_rules_tokens_out():
    fixed = Fixed(random_logits(70))
    mask = (1 << 3 | 1 << 69).to_bytes(12, "little")
    sampler = fixed.sampler(temperature=50.0, top_k=5, top_p=0.99)
    assert {fixed.step(sampler, masks=mask).tokens[0] for _ in range(50)} == {3, 69}


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_numbers_are_reported(temperature):
    fixed = Fixed(np.full(40, np.nan, np.float32))
    assert fixed.step(fixed.sampler(temperature=temperature, top_p=0.5), top_logprobs=2).broken
