"""The file of a tuned head: what the backend makes of a good one, and of bad ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from compatibility.fixed_models import DATA
from support.saved import reloaded
from support.tiny import random_model, save_model
from support.tuned_heads import network_of, next_state, noisy_tensors

import forerun
from forerun._api.model import runtime_of
from forerun._backends.protocol import HeadRow, Sample, Span
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings
from forerun._tune.head_file import Head, head_bytes, read_head
from forerun._tune.layers import Pass

SHORT_LIST = np.arange(3, 259, 5)


@pytest.fixture
def head_file(tiny_folder, tmp_path):
    path, head = tmp_path / "head.safetensors", Head(noisy_tensors(72), SHORT_LIST, 0.125)
    path.write_bytes(head_bytes(head, network_of(tiny_folder)))
    return path


def assert_guesses_by_the_formula(folder, head_file, model):
    prompt, stored = [5, 80, 33, 200], safetensors.torch.load_file(head_file)
    short_list, reference = stored.pop("short_list").long(), reloaded(folder).requires_grad_(False)
    stored = {name: tensor.float() for name, tensor in stored.items()}
    embeddings, outputs = reference.model.embed_tokens.weight, reference.lm_head.weight[short_list]
    state = reference.model(torch.tensor([prompt])).last_hidden_state[0, -1]
    ours = read_head(head_file, network_of(folder)).tensors

    backend = runtime_of(model).engine._backends[0]
    sampling = sampling_for(GenerationSettings(temperature=0), 0, 0, 259)
    sampler = backend.new_sampler(sampling, prompt)
    (outcome,) = backend.submit([Span([[0]], 0, prompt, Sample(sampler))])
    token, previous = outcome.tokens[0], prompt[-1]
    for parent in (-1, 0, 1):
        row = HeadRow(sampler, [[0]], len(prompt), token, previous, parent, [])
        (guesses,) = backend.guess([row], 2)
        given = state, embeddings[token], embeddings[previous]
        in_numpy = Pass(ours, torch.cat(given)[None].numpy(), state[None].numpy()).result[0]
        state = next_state(stored, *given)
        np.testing.assert_allclose(in_numpy, state, atol=1e-4)
        logits, places = (stored["sharpness"] * outputs @ state).topk(min(64, len(outputs)))
        assert [token for token, _ in guesses] == short_list[places[:2]].tolist()
        chances = logits.softmax(0)[:2].tolist()
        assert [chance for _, chance in guesses] == pytest.approx(chances, rel=0.02)
        token, previous = guesses[0][0], token


def test_the_backend_numpy_and_torch_guess_alike(tiny_folder, head_file):
    assert safetensors.torch.load_file(head_file)["short_list"].tolist() == SHORT_LIST.tolist()
    with forerun.load(tiny_folder, quant="none", draft_head=head_file) as model:
        assert_guesses_by_the_formula(tiny_folder, head_file, model)


def test_a_head_of_version_1_is_found_and_guesses_as_it_did(tmp_path, monkeypatch):
    """`forerun tune` left this file, under this name. It is never to be made again."""
    (stored,) = (Path(__file__).parent / "version-1").iterdir()
    shutil.copytree(stored.parent, tmp_path / "heads")
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    with forerun.load(DATA / "model", quant="none") as model:
        assert model.info.draft_head == str(tmp_path / "heads" / stored.name)
        assert_guesses_by_the_formula(DATA / "model", stored, model)


def rewrite(path, tensors, metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata() | metadata
    tensors = safetensors.torch.load(path.read_bytes()) | tensors
    kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    safetensors.torch.save_file(kept, path, metadata)


@pytest.mark.parametrize(
    ("tensors", "metadata", "words"),
    [
        ({}, {"version": "2"}, "format 2.*upgrade"),
        ({}, {"version": "one"}, "no format version"),
        ({}, {"vocab_size": "260"}, "another model"),
        ({"carry": None}, {}, "no tensor carry"),
        ({"blocks.0.gate.weight": None}, {}, "unknown tensor"),
        ({"output.bias": torch.zeros(71)}, {}, r"output.bias should be floats of shape \(72,\)"),
        ({"sharpness": torch.tensor([-1.0])}, {}, "sharpness is -1"),
        ({"sharpness": torch.tensor([torch.nan])}, {}, "sharpness is nan"),
        ({"short_list": torch.tensor([1, 259], dtype=torch.int32)}, {}, "short_list"),
        ({"short_list": torch.tensor([7, 7], dtype=torch.int32)}, {}, "short_list"),
        ({"short_list": torch.tensor([1.0, 2.0])}, {}, "short_list"),
        ({"input.weight": torch.full((64, 216), torch.inf)}, {}, "infinite"),
    ],
)
def test_a_bad_head_is_refused(tiny_folder, head_file, tensors, metadata, words):
    rewrite(head_file, tensors, metadata)
    with pytest.raises(forerun.ModelError, match=words):
        forerun.load(tiny_folder, draft_head=head_file)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_head_that_was_cut_short_is_refused(tiny_folder, head_file, length):
    head_file.write_bytes(head_file.read_bytes()[:length])
    with pytest.raises(forerun.ModelError, match=head_file.name):
        forerun.load(tiny_folder, draft_head=head_file)


def test_a_head_fits_copies_of_its_model_but_no_other(tiny_folder, head_file, tmp_path):
    with forerun.load(shutil.copytree(tiny_folder, tmp_path / "copy"), draft_head=head_file) as m:
        assert m.info.draft_head == str(head_file)
    with pytest.raises(forerun.ModelError, match="another model"):
        forerun.load(save_model(tmp_path / "other", random_model(seed=1)), draft_head=head_file)
