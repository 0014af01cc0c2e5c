"""The arithmetic of fitting, against PyTorch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.tuned_heads import network_of, next_state, noisy_tensors

from forerun._tune import fitting
from forerun._tune.corpus import TOP, record_type
from forerun._tune.head_file import Head
from forerun._tune.judging import judge
from forerun._tune.layers import Pass
from forerun._tune.whitening import Basis, Whitening


def skewed(rng, rows, columns):
    """Correlated columns, of unlike sizes and far from zero."""
    mixed = rng.normal(size=(rows, columns)) @ rng.normal(size=(columns, columns))
    return ((mixed + 9) * rng.lognormal(size=columns) / 20).astype(np.float32)


def test_gradients_are_autograds():
    rng, tensors = np.random.default_rng(0), noisy_tensors(40)
    inputs, slope = (rng.standard_normal((7, n), np.float32) for n in (120, 40))
    leaves = {name: torch.tensor(tensor, requires_grad=True) for name, tensor in tensors.items()}
    next_state(leaves, *torch.tensor(inputs).chunk(3, 1)).backward(torch.tensor(slope))
    gradients = Pass(tensors, inputs, inputs[:, :40]).gradients(slope)
    assert gradients.keys() == leaves.keys()
    for name, leaf in leaves.items():
        np.testing.assert_allclose(gradients[name], leaf.grad, atol=2e-4, err_msg=name)


def test_folding_keeps_the_function_and_can_be_undone():
    rng, tensors = np.random.default_rng(0), noisy_tensors(40)
    states, words = skewed(rng, 300, 40), skewed(rng, 300, 40)
    basis = Basis(Whitening(states), Whitening(words))
    standard = basis.states.standardized(states)
    white = basis.embeddings.whitened(basis.embeddings.standardized(words))
    inputs = np.hstack([basis.states.whitened(standard), white, white[::-1]])
    folded = basis.fold(tensors)
    plain = Pass(folded, np.hstack([states, words, words[::-1]]), states).result
    expected = Pass(tensors, inputs, standard).result
    np.testing.assert_allclose(basis.states.standardized(plain), expected, atol=1e-3)
    for name, tensor in basis.unfold(folded).items():
        np.testing.assert_allclose(tensor, tensors[name], atol=1e-4, err_msg=name)


def random_records(rng, count):
    records = np.zeros(count, record_type(72))
    records["token"], records["previous"] = rng.integers(259, size=(2, count))
    records["top"] = rng.random((count, 259)).argsort()[:, :TOP]
    records["logprobs"] = -np.sort(rng.exponential(4, (count, TOP)))
    records["state"], records["continued"][:-1] = skewed(rng, count, 72) / 2, True
    return records


@pytest.mark.parametrize(("columns", "draws", "error"), [(10**6, 1, 1e-4), (130, 300, 0.1)])
def test_the_loss_on_sampled_tokens_is_the_cross_entropy(
    tiny_folder, tiny_reference, monkeypatch, columns, draws, error
):
    monkeypatch.setattr(fitting, "_COLUMNS", columns)
    rng = np.random.default_rng(0)
    records = random_records(rng, 300)
    fitter = fitting.Fitter(network_of(tiny_folder), records, None, None, 1, rng)
    whitening, wanted = fitter._basis.states, records[:4]
    given = whitening.standardized(records["state"][-4:].astype(np.float32))
    slope = np.mean([fitter._distillation_slope(given, wanted, rng) for _ in range(draws)], 0)

    leaf = torch.tensor(given, requires_grad=True)
    state = leaf * torch.tensor(whitening.spread) + torch.tensor(whitening.mean)
    logits = state @ tiny_reference.lm_head.weight.detach().T
    chances = torch.softmax(torch.tensor(wanted["logprobs"].astype("f4")) / fitting._TEMPERATURE, 1)
    targets = torch.zeros(4, 259).scatter(1, torch.tensor(wanted["top"].astype(int)), chances)
    torch.nn.functional.cross_entropy(logits, targets, reduction="sum").backward()
    assert np.linalg.norm(slope - leaf.grad.numpy()) < error * leaf.grad.norm()


def test_judging_finds_the_accuracy_and_the_sharpness(tiny_folder, tiny_reference):
    """The head passes its state on, and the likeliest tokens are drawn from twice its logits."""
    rng, network = np.random.default_rng(0), network_of(tiny_folder)
    records = random_records(rng, 4000)
    records["held_out"], records["state"] = True, rng.normal(size=(4000, 72))
    logits = records["state"][:-1].astype("f4") @ tiny_reference.lm_head.weight.detach().numpy().T
    records["top"][1:, 0] = (2 * logits + rng.gumbel(size=logits.shape)).argmax(1)
    tensors = {name: 0 * t + (name == "carry") for name, t in noisy_tensors(72).items()}
    with ThreadPoolExecutor(1) as pool:
        verdict = judge(Head(tensors, np.arange(259)), network, records, pool)
    accuracy = np.mean(logits.argmax(1) == records["top"][1:, 0])
    assert verdict.accuracy == pytest.approx(accuracy, abs=1e-3)
    assert verdict.sharpness == pytest.approx(2, rel=0.15)
