"""compile=True: whole graphs, made while loading and never again."""

import functools

import pytest
import torch
from support.families import FULL, LINEAR_ATTENTION, family_model
from support.tiny import random_model, save_model
from support.torch_devices import GPUS, load_torch

import forerun


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("one-layer"), random_model(num_hidden_layers=1))


@pytest.fixture(scope="module")
def windowed_folder(tmp_path_factory):
    """Two cache groups."""
    model = family_model("gemma2", num_hidden_layers=2)
    return save_model(tmp_path_factory.mktemp("windowed"), model)


def crowd(model):
    """Requests that join and leave, cross a bucket of keys, and differ in every setting."""
    kinds = [
        {"temperature": 0, "frequency_penalty": -1},
        {"top_k": 9, "top_p": 0.9, "logprobs": 1},
        {"speculate": "lookahead", "lookahead": (2, 3, 2), "logit_bias": {5: 9}},
        {"speculate": "ngram", "repetition_penalty": 0.5},
        {"min_p": 0.1, "accumulate_tokens": 8},
    ]
    requests = [
        forerun.Request([9] * (1 + 62 * i), max_tokens=8 + 4 * i, seed=i, ignore_eos=True, **kind)
        for i, kind in enumerate(kinds)
    ]
    results = model.generate_batch(requests[2:3]) + model.generate_batch(requests)
    return [result.tokens for result in results]


def compile_with(monkeypatch, backend):
    """Returns a list of the keywords that torch.compile is given."""
    calls, real = [], functools.partial(torch.compile, backend=backend)

    def spy(function, **keywords):
        calls.append(keywords)
        return real(function, **keywords | {"mode": None})

    monkeypatch.setattr(torch, "compile", spy)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("model", ["folder", "windowed_folder"])
def test_nothing_recompiles_as_requests_join(model, monkeypatch, request):
    graphs, folder = [], request.getfixturevalue(model)
    calls = compile_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph.forward)
    with load_torch(folder, max_autotune=True) as compiled, load_torch(folder) as plain:
        assert len(graphs) == 8  # the model and the sampler, for one or many lines and rows
        assert crowd(compiled) == crowd(plain)
    assert len(graphs) == 8
    assert all(call["fullgraph"] and "max-autotune" in call["mode"] for call in calls)


def test_a_failing_compiler_is_explained(folder, monkeypatch):
    def fail(graph, inputs):
        raise RuntimeError("no working C++ compiler")

    compile_with(monkeypatch, fail)
    with pytest.raises(forerun.SettingError, match=r"no working C\+\+ .*leave compile out"):
        load_torch(folder, compile=True)


@pytest.mark.slow
@pytest.mark.timeout(1500)  # with an empty compiler cache it takes minutes
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_compiled_kernels_give_the_same_tokens(folder, device):
    with load_torch(folder, device, compile=True) as compiled, load_torch(folder) as plain:
        assert crowd(compiled) == crowd(plain)


@pytest.fixture(scope="module")
def hybrid_folder(tmp_path_factory):
    """Every operation with a state, an indexer, a table, and experts enough for both their ways."""
    layers = {"num_hidden_layers": 2, "layer_types": [LINEAR_ATTENTION, FULL], "ple_layer_ids": [1]}
    model = family_model("qwen4_exp", num_experts=24, **layers)
    return save_model(tmp_path_factory.mktemp("hybrid"), model)


@pytest.mark.slow
def test_nothing_recompiles_with_experts_and_states(hybrid_folder, monkeypatch):
    graphs = []
    compile_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph.forward)
    with load_torch(hybrid_folder, compile=True) as compiled, load_torch(hybrid_folder) as plain:
        assert len(graphs) == 8 + 3  # with several rows, experts are either copied out or all run
        assert crowd(compiled) == crowd(plain)
    assert len(graphs) == 8 + 3


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("device", GPUS)
def test_compiled_kernels_for_experts_and_states(hybrid_folder, device):
    compiled = load_torch(hybrid_folder, device, compile=True)
    with compiled, load_torch(hybrid_folder) as plain:
        assert crowd(compiled) == crowd(plain)
