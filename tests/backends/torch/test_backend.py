"""The torch backend through the API, against transformers and the native backend."""

import random
import re

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from scipy.special import log_softmax
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks, loop_of
from support.gguf_files import write_gguf
from support.oracle import PROSE, greedy_loop, gumbel_noise, mean_kl, reference_logits
from support.scenarios import SCENARIOS, run_scenario
from support.tiny import SMOLLM2, byte_tokenizer, chain_model, random_model, save_model, user
from support.torch_devices import DEVICES, GPUS, load_torch, torch_options, watch_reads

import forerun
from forerun._backends.protocol import Draft, Logits, Sample, Span
from forerun._backends.torch import device as devices
from forerun._engine.jobs import sampling_for
from forerun._settings.generation import GenerationSettings

TEXT = random.Random(0).choices(range(3, 259), k=90)
TOLERANCE = 2e-3  # on float32 logits; the tiny models' reach about 10
NEAR_TIE = 0.05  # the native backend rounds its keys and values to 16 bits

_WINDOW = {"sliding_window": 9}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": _WINDOW,
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma2": {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    | _WINDOW,
    "gemma3_text": {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
    | _WINDOW,
    "phi3": {
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 150,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1.0, 1.5, 2.0],
            "long_factor": [2.0, 3.0, 4.0],
        },
    },
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
    "gpt2": {},
}


@pytest.fixture(scope="module")
def windowed_folder(tmp_path_factory):
    reference = random_model(model_type="gemma3_text", **FAMILIES["gemma3_text"])
    return save_model(tmp_path_factory.mktemp("windowed"), reference)


@pytest.fixture(scope="module", params=DEVICES)
def model(request, tiny_folder):
    with load_torch(tiny_folder, request.param) as model:
        yield model


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_agrees_with_transformers(tmp_path, family, device):
    reference = random_model(model_type=family, **FAMILIES[family])
    with load_torch(save_model(tmp_path, reference), device, prefill_chunk=37) as model:
        expected = reference_logits(reference, TEXT)
        np.testing.assert_allclose(model.logits(TEXT), expected, atol=TOLERANCE)
        greedy = greedy_loop(reference, TEXT[:28], 12)
        use_drafter(model, lambda *_: ScriptedDrafter(TEXT[:28] + greedy, 0.7, 11, tree=True))
        result = model.generate(TEXT[:28], temperature=0, max_tokens=12, ignore_eos=True)
        assert result.tokens == greedy


def test_scores_and_logprobs_are_the_raw_models(model, tiny_reference):
    result = model.generate(TEXT[:9], seed=3, max_tokens=70, ignore_eos=True, logprobs=3, top_k=9)
    expected = log_softmax(reference_logits(tiny_reference, TEXT[:9] + result.tokens), -1)[8:-1]
    for entries in result.logprobs, model.score(TEXT[:9], result.tokens, logprobs=3):
        for entry, row in zip(entries, expected, strict=True):
            assert entry.logprob == pytest.approx(row[entry.token], abs=TOLERANCE)
            assert [token for token, _ in entry.top] == np.argsort(-row)[:3].tolist()


@pytest.mark.parametrize("prompt", [[70], TEXT[:40]], ids=["one token", "longer"])
def test_greedy_requests_get_penalties(model, tiny_reference, prompt):
    penalties = {"repetition_penalty": 0.7, "frequency_penalty": 0.8, "presence_penalty": -0.5}
    expected = greedy_loop(tiny_reference, prompt, 20, logit_bias={70: 4}, **penalties)
    for _ in range(2):  # the second has the slot that the first left
        result = model.generate(
            prompt, temperature=0, max_tokens=20, ignore_eos=True, logit_bias={70: 4}, **penalties
        )
        assert result.tokens == expected


def test_seeded_tokens_are_the_native_backends_except_at_near_ties(model, tiny, tiny_reference):
    same = 0
    for seed in range(12):
        chosen = {"seed": seed, "temperature": 1.0, "max_tokens": 30, "ignore_eos": True}
        ours, native = (m.generate(TEXT[:5], **chosen).tokens for m in (model, tiny))
        same += ours == native
        if ours != native:
            at = next(i for i in range(30) if ours[i] != native[i])
            stream = sampling_for(GenerationSettings(), seed, 0, 259).noise_seed
            scores = reference_logits(tiny_reference, TEXT[:5] + ours[:at])[-1]
            scores += gumbel_noise(stream, at, 259)
            assert abs(scores[ours[at]] - scores[native[at]]) < NEAR_TIE
    assert same >= 9


@pytest.mark.parametrize("device", ["cpu", pytest.param("replayed", marks=pytest.mark.slow), *GPUS])
@settings(max_examples=10)
@given(scenario=SCENARIOS)
def test_tokens_are_those_of_plain_decoding(tiny_folder, device, scenario):
    with torch_options(device) as options:
        for got, expected in run_scenario(
            scenario, tiny_folder, tiny_folder, options, {"threads": 1}
        ):
            assert (got.tokens, got.text) == (expected.tokens, expected.text)
            assert got.finish_reason == expected.finish_reason


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@settings(max_examples=6)
@given(scenario=SCENARIOS)
def test_the_same_holds_with_sliding_windows(windowed_folder, device, scenario):
    with torch_options(device) as options:
        for got, expected in run_scenario(
            scenario, windowed_folder, windowed_folder, options, {"threads": 1}
        ):
            assert got.tokens == expected.tokens


@pytest.mark.parametrize("device", DEVICES[1:])
def test_paused_sequences_may_outnumber_the_slots(tiny_folder, tiny_reference, device):
    """Three samplers take turns, with room for only two."""
    chosen = GenerationSettings(temperature=0, frequency_penalty=-1.0, logit_bias={9: 3.0})
    with load_torch(tiny_folder, device, max_batch=2) as model:
        backend, sampling = loop_of(model)._backend, sampling_for(chosen, 0, 0, 259)
        texts = [[10], [11], [12]]
        samplers = [backend.new_sampler(sampling, text) for text in texts]
        for position in range(12):
            for page, (text, sampler) in enumerate(zip(texts, samplers, strict=True)):
                ticket = backend.submit([Span([[page]], position, text[-1:], Sample(sampler))])
                text += backend.read([ticket])[0][0].tokens
    for first, *output in texts:
        penalties = {"frequency_penalty": -1.0, "logit_bias": {9: 3.0}}
        assert output == greedy_loop(tiny_reference, [first], 12, **penalties)


def test_masks_twins_and_probes_in_one_draft(model, tiny_reference):
    def only(token):
        return (1 << token).to_bytes(36, "little")

    backend, prompt = loop_of(model)._backend, [5, 6]
    sampler = backend.new_sampler(sampling_for(GenerationSettings(), 0, 0, 259), prompt)
    draft = Draft([40, 31, 31, 63, 63, 77], [-1, -1, -1, 2, 1, 0], lookahead_rows=1)
    masks = b"".join(map(only, [31, 1, 63, 63, 1, 258]))
    page = [[backend.capabilities.cache.groups[0].pages - 1]]
    ((outcome,),) = backend.read(
        [backend.submit([Span(page, 0, prompt, Sample(sampler, draft, masks))])]
    )
    assert outcome.tokens == [31, 63, 258]
    assert outcome.lookahead_tokens == [
        reference_logits(tiny_reference, [5, 6, 40, 77])[-1].argmax()
    ]
    ((after,),) = backend.read([backend.submit([Span(page, 4, [258], Logits(1))])])
    expected = reference_logits(tiny_reference, [5, 6, 31, 63, 258])[-1:]
    np.testing.assert_allclose(after.logits, expected, atol=TOLERANCE)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("ending", ["end of text", "stop", "max_tokens"])
def test_an_end_at_every_place_in_a_group(tmp_path, ending, device):
    """The model spells out the letters, from wherever it is started, and then ends."""
    letters = "abcdefghijkl"
    ids = byte_tokenizer(tmp_path).encode(letters).ids
    with load_torch(chain_model(tmp_path, ids), device) as model:
        for length in range(1, 11):
            first, chosen, tokens = 0, {}, ids[1 : 1 + length]
            text = letters[1 : 1 + length]
            if ending == "end of text":
                first = len(ids) - length
                tokens, text = [*ids[first + 1 :], 2], letters[first + 1 :]
            elif ending == "stop":
                chosen, text = {"stop": letters[length]}, text[:-1]
            else:
                chosen = {"max_tokens": length}
            chosen |= {"temperature": 0, "speculate": "off"}
            for group in 1, 3, 8, 64:
                prompt = [100 + group, 200 + length, ids[first]]
                result = model.generate(prompt, accumulate_tokens=group, **chosen)
                assert (result.text, result.tokens) == (text, tokens)
                assert result.stats.generated_tokens == length
                # Were the surplus kept, a text that goes on as the model did would find it.
                following = model.generate([*prompt, *tokens, *ids[1 + length :], 9], max_tokens=1)
                assert following.stats.cached_tokens <= len(prompt) + length
        assert_idle_without_leaks(model)


@pytest.mark.parametrize("device", DEVICES[1:])
def test_the_following_chat_turn_is_the_same_for_any_group(tiny_folder, device):
    def conversation(group):
        chosen = {"accumulate_tokens": group, "presence_penalty": 0.5, "logit_bias": {2: 5}}
        texts = []
        with load_torch(tiny_folder, device) as model:
            for seed in range(3):
                chat = user("Hello")
                for _ in range(2):
                    result = model.generate(chat, seed=seed, max_tokens=20, **chosen)
                    chat += [result.message, *user("Go on")]
                    texts.append((result.tokens, result.finish_reason))
        return texts

    expected = conversation(1)
    assert len({len(tokens) for tokens, reason in expected if reason == "stop"}) > 1
    assert [conversation(group) for group in (3, 8, 64)] == [expected] * 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("group", "expected"), [(1, 65), (8, 9)])
def test_the_host_reads_once_a_group(tiny_folder, device, group, expected):
    chosen = {"top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2, "speculate": "off"}
    with load_torch(tiny_folder, device, prefill_chunk=32) as model:
        reads = watch_reads(model)
        chunks = list(
            model.stream(TEXT, max_tokens=65, ignore_eos=True, accumulate_tokens=group, **chosen)
        )
    stats = chunks[-1].stats
    assert len(reads) == stats.device_syncs == expected
    assert [len(chunk.tokens) for chunk in chunks] == [1] + [group] * (64 // group)
    assert 0 < stats.sample_ms < stats.total_ms


def test_nothing_is_left_on_the_host_or_depends_on_a_value(tiny_folder, monkeypatch):
    """The meta device has no values, and refuses to mix with CPU tensors."""

    class Valueless(devices.Device):
        asynchronous = True

        def download(self, tensor):
            assert tensor.is_meta
            return np.ones(tensor.shape, np.int32)

    monkeypatch.setattr(devices, "open_device", lambda *_: Valueless(torch.device("meta"), 1))
    chosen = {"top_p": 0.5, "repetition_penalty": 2, "logit_bias": {3: 1}, "logprobs": 1}
    with load_torch(tiny_folder) as model:
        assert model.generate(TEXT, max_tokens=4, speculate="off", **chosen).tokens == [1] * 4
        assert model.generate(TEXT, max_tokens=3, speculate="lookahead").tokens == [1] * 3
        assert len(model.score(TEXT, [5, 6])) == 2


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_constraint_holds_beside_a_request_that_accumulates(tiny_folder, device):
    constrained = forerun.Request("a", regex="(ab|cd){6}", speculate="ngram", seed=1)
    free = forerun.Request("b", max_tokens=20, accumulate_tokens=8, seed=2)
    with load_torch(tiny_folder, device) as model:
        together = model.generate_batch([constrained, free])
        assert re.fullmatch("(ab|cd){6}", together[0].text)
        assert together[1].tokens == model.generate_batch([free])[0].tokens


def test_steps_are_replayed_from_a_few_shapes_as_requests_come_and_go(tiny_folder):
    requests = [forerun.Request(TEXT[i:40], max_tokens=5 + 2 * i) for i in range(12)]
    with load_torch(tiny_folder, "replayed") as model:
        model.generate_batch(requests, ignore_eos=True, speculate="off")
        device = loop_of(model)._backend._device
    assert len(device.tapes) <= 2 * 5  # the model and the sampler, for 1, 2, 4, 8 and 16 lines
    assert device.replays > 30


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize(
    ("dtype", "format", "most"), [("bfloat16", "bf16", 0.05), ("float16", "f16", 0.002)]
)
def test_16_bit_weights(tiny_folder, tiny_reference, device, dtype, format, most):
    with load_torch(tiny_folder, device, dtype=dtype) as model:
        info = model.info
        assert (info.weight_formats, info.reproducible) == ({format: info.parameters}, False)
        assert any(f"rounded to {format}" in note for note in info.notes)
        assert mean_kl(reference_logits(tiny_reference, TEXT), model.logits(TEXT)) < most
        assert len(model.generate(TEXT, max_tokens=9, ignore_eos=True, top_k=5).tokens) == 9


def test_quant_none_widens_a_quantised_file_and_says_so(tmp_path):
    reference = random_model(vocab_size=260, hidden_size=96, intermediate_size=64)
    path = write_gguf(tmp_path / "model.gguf", reference, byte_tokenizer(tmp_path), "Q8_0")
    kind = gguf.GGMLQuantizationType.Q8_0
    for matrix in (p.detach().numpy() for p in reference.parameters() if p.dim() == 2):
        matrix[:] = gguf.dequantize(gguf.quantize(matrix, kind), kind)
    with load_torch(path, quant="none") as model:
        expected = reference_logits(reference, TEXT)
        np.testing.assert_allclose(model.logits(TEXT), expected, atol=TOLERANCE)
        assert "Q8_0 tensors are widened to f32" in model.info.notes[0]


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_real_model(smollm2_reference, device):
    with load_torch(SMOLLM2, device, threads=None) as model:
        ids = model.tokenizer.encode(PROSE)[:40]
        result = model.generate(ids, temperature=0, max_tokens=8, accumulate_tokens=8)
        expected = reference_logits(smollm2_reference, ids + result.tokens)
        np.testing.assert_allclose(model.logits(ids + result.tokens), expected, atol=TOLERANCE)
    assert result.tokens == expected[39:-1].argmax(-1).tolist()
