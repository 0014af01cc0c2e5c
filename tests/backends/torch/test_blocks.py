"""Experts, recurrences, borrowed keys and tables on the torch backend, against transformers."""

import functools
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import Phase, given, settings
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks, loop_of
from support.families import BLOCK_CASES, family_model
from support.oracle import greedy_loop, mean_kl, reference_logits
from support.scenarios import INTERRUPTED_SCENARIOS, run_scenario
from support.tiny import END_TURN, edit_json, save_model
from support.torch_devices import DEVICES, GPUS, load_torch, torch_options, watch_reads

from forerun._backends.protocol import LAST_SAMPLE, Draft, Logits, Sample, Span
from forerun._backends.torch import device as devices
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings

TEXT = random.Random(0).choices(range(3, 259), k=170)
TEXT[50] = TEXT[100] = TEXT[101] = END_TURN  # n-grams start again after it
FAMILIES = [*BLOCK_CASES, "granite4", "ministral3"]
KINDS = ["gpt_oss", "lfm2", "qwen3_5", "gemma4-e2b", "qwen4_exp"]
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder and its reference."""

    @functools.cache
    def save(name):
        reference = family_model(name)
        return save_model(tmp_path_factory.mktemp(name), reference), reference

    return save


def assert_greedy(reference, prompt, tokens):
    logits = reference_logits(reference, prompt + tokens)
    assert tokens == logits[len(prompt) - 1 : -1].argmax(-1).tolist()


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_agrees_with_transformers(saved, name, device):
    """The first chunk is scanned in pieces, and the second is short enough to be taken at once."""
    folder, reference = saved(name)
    with load_torch(folder, device, prefill_chunk=133, prefix_cache=False) as model:
        assert mean_kl(reference_logits(reference, TEXT), model.logits(TEXT)) < 1e-6
        plain = model.generate(TEXT, max_tokens=10, speculate="off", **GREEDY).tokens
        assert_greedy(reference, TEXT, plain)
        use_drafter(model, lambda *_: ScriptedDrafter(TEXT + plain, 0.7, 4, tree=True))
        assert model.generate(TEXT, max_tokens=10, **GREEDY).tokens == plain


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("name", [*KINDS, "gemma4-a4b", "lfm2_moe"])
def test_bfloat16_stays_close(saved, name, device):
    folder, reference = saved(name)
    expected = reference_logits(reference, TEXT[:70])
    with load_torch(folder, device, dtype="bfloat16") as model:
        assert mean_kl(expected, model.logits(TEXT[:70])) < mean_kl(expected, expected[::-1]) / 10
        assert len(model.generate(TEXT[:9], max_tokens=4, **GREEDY).tokens) == 4
        assert next(iter(model.info.weight_formats)) == "bf16"


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_router_keeps_digits_that_the_dtype_lacks(tmp_path, device):
    """Its rows are all the same in bfloat16, which would send every token to the first experts."""
    reference = family_model("qwen3_moe", num_hidden_layers=1)
    router = reference.model.layers[0].mlp.gate.weight.detach()
    router.copy_(1 + 0.001 * router)
    assert (router.bfloat16() == 1).all()
    with load_torch(save_model(tmp_path, reference), device, dtype="bfloat16") as model:
        assert mean_kl(reference_logits(reference, TEXT), model.logits(TEXT)) < 0.1


@pytest.mark.parametrize("device", DEVICES[1:])
def test_tied_experts_are_chosen_from_the_first(tmp_path, device):
    """So a model with 40 alike in the router is one that has only the first two."""
    many = family_model("qwen3_moe", num_hidden_layers=1, num_experts=40)
    many.model.layers[0].mlp.gate.weight.detach().zero_()
    two = family_model("qwen3_moe", num_hidden_layers=1, num_experts=2)
    tensors = many.state_dict()
    two.load_state_dict({key: tensors[key][: len(own)] for key, own in two.state_dict().items()})
    with load_torch(save_model(tmp_path, many), device) as model:
        assert mean_kl(reference_logits(two, TEXT), model.logits(TEXT)) < 1e-6
        assert_greedy(two, TEXT, model.generate(TEXT, max_tokens=4, **GREEDY).tokens)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["lfm2", "qwen4_exp"])
def test_states_stand_after_the_accepted_guesses(saved, name, device):
    """Lines of four lengths, with trees, in slots that other texts have used."""
    folder, reference = saved(name)
    prompts = [TEXT[:90], TEXT[20:87], TEXT[40:103], TEXT[5:6]]
    with load_torch(folder, device) as model:
        backend = loop_of(model)._backend
        groups = len(backend.capabilities.cache.groups)
        sampling = sampling_for(GenerationSettings(temperature=0), 0, 0, 259)

        def span(line, start, tokens, want=None):
            pages = [list(range(4 * line, 4 * line + 4))] * groups
            return Span(pages, start, tokens, want, state=line)

        def run(*steps):
            return backend.read([backend.submit(spans) for spans in steps])[-1]

        run([span(line, 0, TEXT[-9:]) for line in range(4)])
        answers = [greedy_loop(reference, prompt, 5) for prompt in prompts]
        samplers, spans = [backend.new_sampler(sampling, prompt) for prompt in prompts], []
        for line, (prompt, (a, b, *_)) in enumerate(zip(prompts, answers, strict=True)):
            draft = Draft([a ^ 1, a, b, b ^ 1, b, 77], [-1, -1, 0, 1, 1, 3], lookahead_rows=1)
            spans.append(span(line, 0, prompt, Sample(samplers[line], draft)))
        for prompt, answer, outcome in zip(prompts, answers, run(spans), strict=True):
            assert outcome.tokens == answer[:3]
            probed = [*prompt, answer[0], answer[1] ^ 1, 77]
            assert outcome.lookahead_tokens == greedy_loop(reference, probed, 1)

        def accumulated(ahead):
            lines = enumerate(zip(prompts, samplers, strict=True))
            return [span(n, len(p) + ahead, [LAST_SAMPLE], Sample(s)) for n, (p, s) in lines]

        outcomes = run(accumulated(2), accumulated(3))
        assert [outcome.tokens for outcome in outcomes] == [answer[4:] for answer in answers]
        backend.copy_state(0, 3)
        (after,) = run([Span(spans[0].tables, 94, [9], Logits(1), state=3)])
        expected = reference_logits(reference, [*prompts[0], *answers[0][:4], 9])[-1:]
        assert mean_kl(expected, after.logits) < 1e-6


def request(drafter, shared, own, accumulate_tokens=1, **sampling):
    return {
        "shared": shared,
        "own": own,
        "sampling": {"temperature": 0.6, "max_tokens": 12} | sampling,
        "drafter": drafter,
        "lookahead": (2, 3, 2),
        "accumulate_tokens": accumulate_tokens,
    }


def assert_plain_decoding(scenario, folder, draft_folder, device):
    with torch_options(device) as options:
        for got, expected in run_scenario(scenario, folder, draft_folder, options, {"threads": 1}):
            assert (got.tokens, got.text) == (expected.tokens, expected.text)
            assert got.finish_reason == expected.finish_reason


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("name", KINDS)
def test_a_crowd_gets_the_tokens_of_plain_decoding(saved, name, device):
    waves = [
        [
            request("draft", 0, 9),
            request("lookahead", 32, 3),
            request("partly right", 5, 20),
            request("off", 64, 12, accumulate_tokens=8),
        ],
        [request("always right", 75, 2), request("off", 240, 1, accumulate_tokens=3)],
    ]
    scenario = {"prefill_chunk": 512, "prefix_cache": True, "pages": None, "context": 300}
    assert_plain_decoding(scenario | {"waves": waves}, saved(name)[0], saved("qwen3_5")[0], device)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("name", KINDS)
@settings(max_examples=3, phases=[Phase.generate])  # shrinking would take minutes
@given(scenario=INTERRUPTED_SCENARIOS)
def test_so_does_any_scenario(saved, name, device, scenario):
    assert_plain_decoding(scenario, saved(name)[0], saved(name)[0], device)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("ahead", ["draft", "accumulation"])
@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_a_state_that_ran_past_a_stop_is_not_used_again(saved, name, ahead, device):
    folder, reference = saved(name)
    prompt = TEXT[:40]
    chosen = GREEDY | {"logit_bias": dict.fromkeys(range(67, 93), 100), "max_tokens": 12}
    with load_torch(folder, device) as model:
        whole = model.generate(prompt, speculate="off", **chosen)
        chosen |= {"speculate": "off", "accumulate_tokens": 64}
        if ahead == "draft":
            use_drafter(model, lambda *_: ScriptedDrafter(prompt + whole.tokens, 1.0, 11, False))
            chosen["speculate"] = "auto"
        stopped = model.generate(prompt, stop=whole.text[2:5], **chosen)
        assert stopped.finish_reason == "stop"
        assert stopped.tokens == whole.tokens[: len(stopped.tokens)] != whole.tokens
        following = prompt + stopped.tokens + TEXT[60:63]
        result = model.generate(following, max_tokens=5, **GREEDY)
        assert_greedy(reference, following, result.tokens)
        assert_idle_without_leaks(model)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_decoding_with_experts_and_states_reads_once_a_group(saved, device):
    """A prompt of one token is a pass of fixed shape too."""
    with load_torch(saved("qwen3_5_moe")[0], device) as model:
        reads = watch_reads(model)
        result = model.generate([9], max_tokens=17, speculate="off", **GREEDY)
    assert len(reads) == result.stats.device_syncs == 3


def test_nothing_is_left_on_the_host(saved, monkeypatch):
    """The meta device has no values, and refuses to mix with CPU tensors."""

    class Valueless(devices.Device):
        asynchronous = True

        def download(self, tensor):
            assert tensor.is_meta
            return np.ones(tensor.shape, np.int32)

    monkeypatch.setattr(devices, "open_device", lambda *_: Valueless(torch.device("meta"), 1))
    with load_torch(saved("qwen4_exp")[0]) as model:
        assert model.generate(TEXT[:70], max_tokens=2, speculate="off").tokens == [1, 1]


TABLES = [("gemma4-e2b", "embed_tokens_per_layer"), ("qwen4_exp", "ngram_embedding")]


@pytest.mark.parametrize(("name", "table"), TABLES)
def test_a_table_stays_on_disk(saved, name, table):
    folder, reference = saved(name)
    size = sum(tensor.numel() for key, tensor in reference.named_parameters() if table in key)
    with load_torch(folder, "replayed") as model:
        assert model.info.weight_bytes == 4 * (model.info.parameters - size)
        assert any("looked up on the host" in note for note in model.info.notes)


@pytest.mark.parametrize(("name", "table"), TABLES)
def test_a_table_in_fp8_is_loaded(tmp_path, name, table):
    reference = family_model(name)
    for key, tensor in reference.state_dict().items():
        if table in key:
            tensor.copy_(tensor.to(torch.float8_e4m3fn).float() / 2)
    path = save_model(tmp_path, reference) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}
    for key in [key for key in tensors if table in key]:
        tensors[key] = (2 * tensors[key]).to(torch.float8_e4m3fn)
        tensors[f"{key}_scale_inv"] = torch.tensor(0.5)
    safetensors.torch.save_file(tensors, path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    with load_torch(tmp_path, "replayed") as model:
        assert model.info.weight_bytes == 4 * model.info.parameters
        assert_greedy(reference, TEXT, model.generate(TEXT, max_tokens=5, **GREEDY).tokens)
