"""Whole models whose weights stay quantised on the torch backend."""

import functools
import random

import gguf
import numpy as np
import pytest
import torch
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import loop_of
from support.families import family_model
from support.gguf_files import write_gguf
from support.gguf_parts import rewrite_gguf
from support.heads import head_answers, save_with_assistant, save_with_mtp
from support.oracle import PROSE, mean_kl, reference_logits, row_kls
from support.packed_kernels import held_bytes, kernels_like
from support.tiny import byte_tokenizer, random_model, save_model
from support.torch_devices import GPUS, load_torch

import forerun

TEXT = random.Random(0).choices(range(3, 259), k=40)
GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A file whose stacks mix types and do not fill whole panels, and its model in transformers."""
    folder = tmp_path_factory.mktemp("mixed")
    sizes = {"vocab_size": 260, "hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 1}
    reference, kinds = random_model(**sizes), gguf.GGMLQuantizationType
    types = {"attn_k": kinds.F16, "attn_v": kinds.Q4_1, "attn_output": kinds.Q5_0}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 1)

    def convert(tensor):
        kind = types.get(tensor.name.split(".")[-2], kinds.Q4_0)
        if tensor.data.ndim == 1:
            return tensor.data, tensor.tensor_type
        return gguf.quantize(tensor.data, kind), kind

    plain = write_gguf(folder / "plain.gguf", reference, byte_tokenizer(folder))
    for name, parameter in reference.named_parameters():
        if (values := parameter.detach().numpy()).ndim == 2:
            kind = types.get(names.get_name(name[: -len(".weight")]).split(".")[-1], kinds.Q4_0)
            values[:] = gguf.dequantize(gguf.quantize(values, kind), kind)
    return rewrite_gguf(plain, folder / "mixed.gguf", convert), reference


def weights_of(model):
    return loop_of(model)._backend._runner._model.weights


@pytest.mark.parametrize("kind", ["none", "cuda-layout"])
def test_a_file_of_mixed_types_is_exact_in_a_replayed_pass(mixed, kind):
    path, reference = mixed
    with kernels_like(kind), load_torch(path, "replayed") as model:
        tokens = model.generate(TEXT, speculate="off", **GREEDY).tokens
        expected = reference_logits(reference, TEXT + tokens)
        assert tokens == expected[len(TEXT) - 1 : -1].argmax(-1).tolist()
        assert mean_kl(expected, model.logits(TEXT + tokens)) < 1e-7
        assert model.info.weight_bytes == held_bytes(weights_of(model))
        packed = {"q4_0", "q4_1", "q5_0"} if kind == "none" else {"int4", "int8"}
        assert set(model.info.weight_formats) - {"q4_0"} == packed - {"q4_0"} | {"f32"}
        assert any("in every pass" in note for note in model.info.notes) == (kind == "none")


@pytest.mark.parametrize(("device", "quant"), [("replayed", "none"), ("cpu", "auto")])
def test_quant_none_widens_once_and_so_does_a_cpu_without_kernels(mixed, device, quant):
    with load_torch(mixed[0], device, quant=quant) as model:
        assert model.info.weight_bytes == 4 * model.info.parameters
        assert "1 Q5_0 tensors are widened to f32" in model.info.notes


def test_a_cpu_without_room_for_that_keeps_the_codes(mixed, monkeypatch):
    size = 4 * sum(each.numel() for each in mixed[1].parameters())
    monkeypatch.setattr("forerun._backends.torch.device.usable_memory", lambda: size)
    with load_torch(mixed[0], cache_bytes=1 << 16) as model:
        assert next(iter(model.info.weight_formats)) == "q4_0"
        assert any("in every pass" in note for note in model.info.notes)


@pytest.mark.parametrize("kind", ["cuda-forms", "cpu"])
def test_a_q4_k_m_file_with_no_row_a_multiple_of_256_stays_small(tmp_path, kind):
    """Such a file is nearly all Q5_0, which alone would grow by half."""
    reference = random_model(vocab_size=260, hidden_size=192, intermediate_size=320)
    path = write_gguf(tmp_path / "m.gguf", reference, byte_tokenizer(tmp_path), "Q5_0")
    with kernels_like(kind), load_torch(path, dtype="bfloat16") as model:
        assert held_bytes(weights_of(model)) <= 1.4 * path.stat().st_size
        assert list(model.info.weight_formats)[:2] == ["int8", "q5_0"]
        logits = model.logits(TEXT)
    with forerun.load(path, backend="native") as native:
        expected = native.logits(TEXT)
    assert mean_kl(expected, logits) < 0.02 * mean_kl(expected, expected[::-1])


@pytest.mark.parametrize("kind", ["none", "cpu"])
def test_q4_rounds_floats_and_says_how(tmp_path, kind):
    folder = save_model(tmp_path, reference := random_model(hidden_size=96, intermediate_size=64))
    with torch.no_grad():
        for name, parameter in reference.named_parameters():
            if "proj" in name:
                groups = parameter.view(-1, 32)
                least, most = groups.aminmax(dim=1, keepdim=True)
                step = (most - least) / 15
                groups.copy_(((groups - least) / step).round() * step + least)
            elif parameter.dim() == 2:
                by_row = kind == "cpu" and parameter is reference.lm_head.weight
                groups = parameter if by_row else parameter.view(-1, 32)
                step = groups.abs().amax(1, keepdim=True) / 127
                groups.copy_((groups / step).round() * step)
    with kernels_like(kind), load_torch(folder, quant="q4") as model:
        assert list(model.info.weight_formats) == ["int4", "int8", "f32"]
        assert any("int4" in note and "no calibration" in note for note in model.info.notes)
        assert mean_kl(reference_logits(reference, TEXT), model.logits(TEXT)) < 1e-5


@pytest.mark.parametrize(
    ("name", "kind", "device"),
    [
        ("gpt_oss", "cpu", "replayed"),
        ("qwen3_5_moe", "cuda-forms", "replayed"),
        ("gemma4-a4b", "none", "replayed"),
        *(pytest.param("qwen3_moe", None, *gpu.values, marks=gpu.marks) for gpu in GPUS),
    ],
)
def test_experts_agree_in_their_three_ways(tmp_path, name, kind, device):
    """A prompt runs the chosen experts, one row copies them out, and a draft runs them all."""
    sizes = {"hidden_size": 192, "intermediate_size": 64}
    folder = save_model(tmp_path, reference := family_model(name, **sizes))
    dtype, share = ("float32", 0.02) if kind else ("bfloat16", 0.1)
    with kernels_like(kind), load_torch(folder, device, quant="q8", dtype=dtype) as model:
        assert next(iter(model.info.weight_formats)) == "int8"
        assert model.info.weight_bytes == held_bytes(weights_of(model))
        plain = model.generate(TEXT, speculate="off", logprobs=0, **GREEDY)
        logits, expected = (
            model.logits(ids := TEXT + plain.tokens),
            reference_logits(reference, ids),
        )
        assert np.median(row_kls(expected, logits)) < share * mean_kl(expected, expected[::-1])
        use_drafter(model, lambda *_: ScriptedDrafter(ids, 0.7, 4, tree=True))
        for result in plain, model.generate(TEXT, **GREEDY):
            rows = model.logits(TEXT + result.tokens)[len(TEXT) - 1 : -1]
            gaps = rows.max(-1) - rows[np.arange(len(rows)), result.tokens]
            assert gaps.max() < 1e-3 if kind else np.median(gaps) < 0.2


@pytest.mark.parametrize(
    ("name", "save"), [("qwen3_5", save_with_mtp), ("gemma4-e2b", save_with_assistant)]
)
def test_a_draft_head_beside_quantised_weights(tmp_path, name, save):
    reference = save(tmp_path / name, name)
    with kernels_like("cuda-forms"), load_torch(tmp_path / name, quant="q8") as model:
        assert model.info.weight_bytes == held_bytes(weights_of(model))
        answers = head_answers(model, [TEXT[:9]], 8, extra=[7, 200])[:10]
    rows = [(reference.logits(text, path), guesses[0][0]) for text, path, guesses in answers]
    assert np.median([logits.max() - logits[best] for logits, best in rows]) < 0.1


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("device", GPUS)
def test_compiled_kernels_for_packed_weights(mixed, device):
    with load_torch(mixed[0], device, dtype="bfloat16", compile=True) as model:
        tokens = model.generate(TEXT, **GREEDY).tokens
    rows = reference_logits(mixed[1], TEXT + tokens)[len(TEXT) - 1 : -1]
    assert (rows.max(-1) - rows[np.arange(len(rows)), tokens]).max() < 0.3


@functools.cache
def native_answer(type):
    from benchmarks.ggufs import gguf_file

    with forerun.load(path := gguf_file("135M", type), backend="native", threads=1) as model:
        return path, (ids := model.tokenizer.encode(PROSE)[:64]), model.logits(ids)


@pytest.mark.slow
@pytest.mark.parametrize("type", ["Q4_0", "Q4_K_M"])
@pytest.mark.parametrize(
    ("device", "dtype", "kind"),
    [
        ("replayed", "float32", None),
        ("cpu", "bfloat16", None),
        ("cpu", "bfloat16", "cuda-forms"),
        *(pytest.param(*gpu.values, "auto", None, marks=gpu.marks) for gpu in GPUS),
    ],
)
def test_a_real_file_stays_small_and_close_to_the_native_backend(type, device, dtype, kind):
    path, ids, expected = native_answer(type)
    options = {"dtype": dtype, "prefill_chunk": 64 if dtype == "float32" else 32, "context": 256}
    with kernels_like(kind), load_torch(path, device, cache_bytes=1 << 24, **options) as model:
        assert model.info.weight_bytes == held_bytes(weights_of(model)) <= 1.4 * path.stat().st_size
        assert mean_kl(expected, model.logits(ids)) <= 0.02
