"""The tensor sampler alone, against NumPy."""

import numpy as np
import pytest
import torch
from support.oracle import distribution, gumbel_noise, penalised
from support.torch_devices import GPUS

from forerun._backends.sampling import BROKEN, SETTINGS, noise_key
from forerun._backends.torch.sampler import TensorSampler

VOCABULARY = 203
OFF = dict.fromkeys(SETTINGS, 0.0) | {"top_p": 1.0, "repetition_penalty": 1.0}


@pytest.fixture(params=["cpu", *GPUS])
def device(request):
    with torch.device(request.param):
        yield


def ids(values):
    return torch.tensor(values, dtype=torch.int64)


def table(*rows):
    return torch.tensor([[(OFF | row)[name] for name in SETTINGS] for row in rows]).float()


def reset(sampler, slot, prompt=(), output=(), bias=None):
    biases = torch.tensor(list((bias or {}).values()), dtype=torch.float32)
    sampler.reset(slot, ids(prompt), ids(output), ids(list(bias or {})), biases)


def test_rows_with_their_own_settings_follow_the_oracle(device):
    random = np.random.default_rng(0)
    filters = [
        {"temperature": 0},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 2.0, "min_p": 0.3},
        {"temperature": 3.0, "top_k": 30, "top_p": 0.8, "min_p": 0.05},
    ]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": -0.2, "presence_penalty": 0.6}
    cases = [(chosen, extra) for chosen in filters for extra in ({}, penalties)]
    sampler, bias = TensorSampler(VOCABULARY, len(cases)), {7: 2.5, 9: -100.0}
    slots, streams = random.permutation(len(cases)), random.integers(2**63, size=len(cases))
    prompts = [random.integers(VOCABULARY, size=1 + 9 * i).tolist() for i in range(len(cases))]
    outputs = [[] for _ in cases]
    for slot, prompt in zip(slots, prompts, strict=True):
        reset(sampler, slot, prompt, bias=bias)

    for position in range(60):
        logits = random.normal(0, 2, (len(cases), 1, VOCABULARY)).astype(np.float32)
        allowed = random.random((len(cases), 1, 224)) < 0.8
        masks = np.packbits(allowed, -1, bitorder="little").view(np.int32)
        tokens = sampler(
            torch.tensor(logits),
            ids(slots),
            table(*(chosen | extra for chosen, extra in cases)),
            ids([[noise_key(int(stream), position)] for stream in streams]),
            torch.tensor(masks),
        )
        sampler.count(ids(slots), tokens, torch.ones_like(tokens))
        for i, (chosen, extra) in enumerate(cases):
            row = np.where(allowed[i, 0, :VOCABULARY], logits[i, 0], -np.inf)
            row = penalised(row, prompts[i], outputs[i], logit_bias=bias, **extra)
            if chosen["temperature"]:
                noise = gumbel_noise(int(streams[i]), position, VOCABULARY)
                scores = row / chosen["temperature"] + noise
                row = np.where(distribution(row, **chosen) > 0, scores, -np.inf)
            outputs[i].append(int(row.argmax()))
        assert tokens[:, 0].tolist() == [output[-1] for output in outputs]


@pytest.mark.parametrize("setting", [{"top_k": 2}, {"top_p": 0.4}, {"min_p": 0.5}], ids=str)
def test_filters_keep_ties_together(device, setting):
    logits = torch.full((1, 300, VOCABULARY), -3.0)
    logits[..., [4, 8, 150]], logits[..., 20] = 5.0, 5.5
    keys = ids([[noise_key(1, position) for position in range(300)]])
    settings = table({"temperature": 1.0} | setting)
    tokens = TensorSampler(VOCABULARY, 1)(logits, ids([0]), settings, keys)
    assert set(tokens[0].tolist()) == {4, 8, 20, 150}


def test_a_new_request_resets_only_its_own_slot(device):
    sampler = TensorSampler(VOCABULARY, 2)
    logits = torch.zeros(2, 1, VOCABULARY)
    logits[..., :4] = torch.tensor([9.0, 8.0, 7.0, 6.0])
    settings = table(*[{"repetition_penalty": 100, "presence_penalty": 1}] * 2)
    for slot in range(2):
        reset(sampler, slot, prompt=[0], output=[1], bias={2: -50})
    reset(sampler, 1, prompt=[0])
    assert sampler(logits, ids([0, 1]), settings, None).tolist() == [[3], [1]]


def test_each_row_of_a_draft_sees_its_own_path_and_twice_counts_twice(device):
    sampler, slot = TensorSampler(VOCABULARY, 1), ids([0])
    logits = torch.zeros(1, 4, VOCABULARY)
    logits[..., 5], logits[..., 6] = 4.5, 3.0
    settings = table({"frequency_penalty": 1})
    # The root, a path of 5 and 5 again, and a sibling 6.
    paths = torch.tensor([[[0, 0, 0, 0], [0, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 1]]]).bool()
    tokens = sampler(logits, slot, settings, None, None, (ids([[9, 5, 5, 6]]), paths))
    assert tokens.tolist() == [[5, 5, 6, 5]]
    sampler.count(slot, tokens, torch.tensor([[True, True, True, False]]))
    assert sampler.counts[0, 5:7].tolist() == [2, 1]


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_row_without_a_finite_best_is_broken(device, value):
    logits = torch.zeros(2, 1, VOCABULARY)
    logits[0], logits[1, 0, 3] = value, 90
    settings, keys = table(*[{"temperature": 1, "top_p": 0.5}] * 2), ids([[[1, 2]]] * 2)
    tokens = TensorSampler(VOCABULARY, 2)(logits, ids([0, 1]), settings, keys)
    assert tokens.tolist() == [[BROKEN], [3]]


def test_it_exports_as_one_graph_that_takes_any_settings():
    sampler, logits = TensorSampler(VOCABULARY, 2), torch.randn(2, 1, VOCABULARY)
    keys, masks = ids([[noise_key(3, 0)], [noise_key(4, 0)]]), torch.full((2, 1, 7), -2).int()
    graph = torch.export.export(sampler, (logits, ids([0, 1]), table({}, {}), keys, masks))
    settings = table({"temperature": 5, "top_k": 50}, {"temperature": 9, "top_p": 0.9})
    arguments = logits, ids([1, 0]), settings, keys, masks
    assert torch.equal(graph.module()(*arguments), sampler(*arguments))
