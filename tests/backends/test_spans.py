"""What a span can ask of the native and torch backends, against transformers."""

import random

import numpy as np
import pytest
import torch
from support.engine import loop_of
from support.families import family_model
from support.tiny import save_model
from support.torch_devices import GPUS, load_torch

import forerun
from forerun._backends.protocol import Draft, HiddenStates, Logits, Sample, Span
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings

IDS = random.Random(0).choices(range(3, 259), k=50)
TOLERANCE = 0.06  # on values of up to 10: the native backend rounds keys and values to 16 bits


@pytest.fixture(scope="module", params=["native", "cpu", *GPUS])
def load(request):
    if request.param == "native":
        return lambda folder: forerun.load(folder, quant="none")
    return lambda folder: load_torch(folder, request.param)


def run(model, *spans):
    backend = loop_of(model)._backend
    return backend.read([backend.submit(list(spans))])[0]


@torch.no_grad()
def transformers_run(reference, ids, **inputs):
    inputs = {name: torch.tensor(value)[None] for name, value in inputs.items()}
    result = reference(torch.tensor([ids]), output_hidden_states=True, use_cache=True, **inputs)
    return result.logits[0].numpy(), result.hidden_states[-1][0].numpy()


def test_spans_of_one_step_each_get_what_they_want(load, tiny_folder, tiny_reference):
    logits, states = transformers_run(tiny_reference, IDS)
    with load(tiny_folder) as model:
        greedy = sampling_for(GenerationSettings(temperature=0), 0, 0, 259)
        sampler = loop_of(model)._backend.new_sampler(greedy, IDS)
        wants = HiddenStates(3), Logits(2), None, HiddenStates(50, pooled=True), Sample(sampler)
        spans = [Span([[2 * i, 2 * i + 1]], 0, IDS, want) for i, want in enumerate(wants)]
        last, rows, nothing, pooled, sampled = run(model, *spans)
    np.testing.assert_allclose(last.hidden_states, states[-3:], atol=TOLERANCE)
    np.testing.assert_allclose(rows.logits, logits[-2:], atol=TOLERANCE)
    np.testing.assert_allclose(pooled.hidden_states, [states.mean(0)], atol=TOLERANCE)
    assert sampled.tokens == [logits[-1].argmax()]
    assert (nothing.tokens, nothing.logits, nothing.hidden_states) == ([], None, None)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_rows_position_and_bound_are_apart_from_its_slot(load, tmp_path, family):
    """As for a picture: rows 20 to 39 share few positions, and all see each other."""
    positions = [*range(20), *(20 + i // 5 for i in range(20)), *range(24, 34)]
    bounds = [40 if 20 <= slot < 40 else slot + 1 for slot in range(50)]
    mask = np.where(np.arange(50) < np.array(bounds)[:, None], 0, -np.inf).astype(np.float32)
    reference = family_model(family)
    expected, _ = transformers_run(
        reference, IDS, position_ids=positions, attention_mask=mask[None]
    )
    with load(save_model(tmp_path, reference)) as model:
        run(model, Span([[0, 1]], 0, IDS[:10]))
        span = Span([[0, 1]], 10, IDS[10:], Logits(40), positions[10:], bounds[10:])
        np.testing.assert_allclose(run(model, span)[0].logits, expected[10:], atol=TOLERANCE)


def test_guesses_follow_the_position_of_the_chain(load, tiny_folder, tiny_reference):
    ids, positions = IDS[:5], [0, 7, 8, 90, 91]
    for _ in range(6):
        logits, _ = transformers_run(tiny_reference, ids, position_ids=positions)
        ids, positions = [*ids, int(logits[-1].argmax())], [*positions, positions[-1] + 1]
    with load(tiny_folder) as model:
        greedy = sampling_for(GenerationSettings(temperature=0), 0, 0, 259)
        sampler = loop_of(model)._backend.new_sampler(greedy, ids[:5])
        want = Sample(sampler, Draft(ids[5:10], [-1, 0, 1, 2, 3]))
        assert run(model, Span([[0]], 0, ids[:5], want, positions[:5]))[0].tokens == ids[5:]
