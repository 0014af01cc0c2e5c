"""Each form of a matrix, against the gguf library's dequantised weights."""

import functools

import gguf
import numpy as np
import pytest
import torch
from support.gguf_files import write_gguf
from support.gguf_parts import rewrite_gguf
from support.packed_kernels import held_bytes, kernels_like
from support.tensor_types import FORMATS, cases, dequantize, random_rows
from support.tiny import byte_tokenizer, random_model
from support.torch_devices import GPUS
from support.tuned_heads import network_of
from torch.profiler import profile

import forerun
from forerun._backends.torch import kernels, packed, weights
from forerun._backends.torch.codes import CODINGS, stored_codes
from forerun._backends.torch.forms import plan_weights
from forerun._backends.torch.weights import place_weights

CPU = torch.device("cpu")
KINDS = ["none", "cpu", "cuda-forms", "cuda-layout", "mps-layout"]
DOWN = "layers.0.down.weight"


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Gives a one-layer network with all matrices in one type, and its file's weights by name."""
    folder, sizes = tmp_path_factory.mktemp("typed"), {"vocab_size": 260, "num_hidden_layers": 1}

    @functools.cache
    def plain(width):
        model = random_model(
            hidden_size=256, num_attention_heads=4, intermediate_size=width, **sizes
        )
        return write_gguf(folder / f"{width}.gguf", model, byte_tokenizer(folder))

    @functools.cache
    def make(name, width=256):
        random, values = np.random.default_rng(1), {}

        def convert(tensor):
            if tensor.data.ndim == 1:
                return tensor.data, tensor.tensor_type
            rows = random_rows(name, tensor.data.shape, 0.1, random)
            values[tensor.name] = torch.tensor(dequantize(rows, name))
            return rows, gguf.GGMLQuantizationType[name]

        path = rewrite_gguf(plain(width), folder / f"{name}-{width}.gguf", convert)
        return network_of(path), values

    return make


def assert_near(got, expected, share):
    assert got.shape == expected.shape
    assert (got.cpu().float() - expected).norm() <= share * expected.norm()


def assert_acts_as(matrix, expected, share, place=CPU, experts=4):
    """With few and many rows, which take different ways."""
    random, (outputs, inputs) = torch.Generator().manual_seed(0), expected.shape

    def given(*sizes):
        x = torch.randn(*sizes, inputs, generator=random).to(matrix.dtype)
        return x.to(place), x.float()

    ids = torch.tensor([[outputs - 1, 0, 65], [3, 3, 130]])
    assert_near(matrix.rows(ids.to(place)), expected[ids], share)
    for sizes in (1, 1), (2, 3), (1, 257):
        x, exact = given(*sizes)
        assert_near(matrix.times(x), exact @ expected.T, share)
    if not experts:
        return
    each, chosen = expected.view(experts, -1, inputs), torch.tensor([2, 0, 2])
    x, exact = given(5)
    assert_near(matrix.expert(1, experts).times(x), exact @ each[1].T, share)
    assert_near(matrix.all_times(x, experts), exact @ each.mT, share)
    for rows in 1, 2, 257:
        x, exact = given(3, rows)
        copied = matrix.experts(chosen.to(place), experts)
        assert_near(copied.each_times(x), exact @ each[chosen].mT, share)


@pytest.mark.parametrize("name", cases(FORMATS))
def test_codes_and_scales_hold_every_type_without_loss(name):
    blocks = random_rows(name, (8, 512), 0.1, np.random.default_rng(0))
    blocks[0] = 0  # as the rows of unused tokens are
    values, coding = torch.tensor(dequantize(blocks, name)), CODINGS[name]
    codes, scales, zeros = stored_codes(blocks.tobytes(), name, values)
    levels = torch.tensor(coding.levels)[codes.long()].view(8, -1, coding.group)
    rebuilt = levels * scales[..., None] + zeros[..., None]
    torch.testing.assert_close(rebuilt.flatten(1), values, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "width"),
    [("Q4_0", 96), ("Q4_K", 256), ("Q5_0", 192), ("Q5_1", 96), ("Q6_K", 256), ("Q8_0", 96)],
)
def test_a_matrix_multiplies_and_looks_up_as_its_weights(quantised, monkeypatch, kind, name, width):
    """In small pieces. The widths take each number of CUDA's inner tiles."""
    monkeypatch.setattr(packed, "piece_weights", lambda place: 128 * width)
    monkeypatch.setattr(packed, "MOST_OUTPUTS", 192)
    monkeypatch.setattr(weights, "_PIECE_WEIGHTS", 100 * width)
    network, values = quantised(name, width)
    with kernels_like(kind):
        plan = plan_weights(network, "auto", CPU, torch.float32)
        held, rounded = (
            place_weights(plan, False),
            {w.name: f.rounded for w, f in plan.forms.items()},
        )
        assert plan.bytes == held_bytes(held)
        assert any("rounded again" in note for note in plan.notes) == any(rounded.values())
        assert not rounded[DOWN] or (kind != "none" and "Q4" not in name)
        for ours, theirs, experts in (
            (DOWN, "blk.0.ffn_down", 4),
            ("embedding.weight", "token_embd", 0),
        ):
            share = 0.012 if rounded[ours] else 1e-5
            assert_acts_as(held[ours], values[f"{theirs}.weight"], share, experts=experts)


@pytest.mark.parametrize("kind", ["none", "cuda-forms"])
@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ2_XXS", "IQ4_XS", "TQ1_0", "MXFP4"])
def test_narrow_types_in_bfloat16(quantised, kind, name):
    network, values = quantised(name)
    with kernels_like(kind):
        plan = plan_weights(network, "auto", CPU, torch.bfloat16)
    held = place_weights(plan, False)
    assert plan.bytes == held_bytes(held)
    assert_acts_as(held[DOWN], values["blk.0.ffn_down.weight"], 0.012, experts=0)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("name", "width"), [("Q4_0", 96), ("Q4_K", 256), ("Q8_0", 192)])
def test_a_devices_own_kernels(quantised, device, dtype, name, width):
    (network, values), place = quantised(name, width), torch.device(device)
    held = place_weights(plan_weights(network, "auto", place, dtype), False)
    assert_acts_as(held[DOWN], values["blk.0.ffn_down.weight"], 0.015, place)


@pytest.mark.parametrize(
    ("name", "operation"),
    [("Q4_0", "_weight_int4pack_mm_for_cpu"), ("Q8_0", "_weight_int8pack_mm")],
)
def test_few_rows_use_the_kernel_and_many_are_widened(quantised, name, operation):
    held = place_weights(plan_weights(quantised(name)[0], "auto", CPU, torch.bfloat16), False)
    for rows, expected in (1, operation), (100, "linear"):
        with profile() as calls:
            held[DOWN].times(torch.ones(rows, 256, dtype=torch.bfloat16))
        names = {call.name.removeprefix("aten::") for call in calls.events()}
        assert names & {operation, "linear"} == {expected}


@pytest.mark.parametrize(
    ("capability", "hip", "dtype", "has_them"),
    [
        ((8, 0), None, torch.bfloat16, True),
        ((7, 5), None, torch.bfloat16, False),
        ((9, 0), None, torch.float16, False),
        ((11, 0), "7.0", torch.bfloat16, False),
    ],
)
def test_which_cards_have_kernels(monkeypatch, capability, hip, dtype, has_them):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda place: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert bool(kernels.kernels_for(torch.device("cuda"), dtype)) == has_them


@pytest.mark.parametrize(("name", "format"), [("IQ4_XS", "iq4_xs"), ("Q5_K", "q5_k")])
def test_a_type_grows_for_a_kernel_only_if_there_is_room(quantised, name, format):
    network, _ = quantised(name)
    roomy = plan_weights(network, "auto", CPU, torch.bfloat16)
    tight = plan_weights(network, "auto", CPU, torch.bfloat16, roomy.bytes)
    assert (next(iter(roomy.formats)), next(iter(tight.formats))) == ("int8", format)
    assert (roomy.mostly_widened, tight.mostly_widened) == (False, True)
    assert tight.bytes < 0.75 * roomy.bytes
    assert any("rounded again" in note and "times their size" in note for note in roomy.notes)
    assert "widened in every pass" in tight.notes[-1]


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    model = random_model(vocab_size=260, hidden_size=96, intermediate_size=64)
    path = write_gguf(tmp_path / "m.gguf", model, byte_tokenizer(tmp_path), "Q4_0")
    tensor = next(t for t in gguf.GGUFReader(path, "r+").tensors if "ffn_down" in t.name)
    tensor.data[5, :2] = 255
    tensor.data.flush()
    with pytest.raises(forerun.ModelError, match=f"{tensor.name} .* NaN"):
        place_weights(plan_weights(network_of(path), "auto", CPU, torch.bfloat16), False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["none", "cpu", "cuda-forms"])
def test_a_graph_each_serves_one_row_a_few_and_many(quantised, kind):
    """Also past the counts at which an uncompiled pass changes its way."""
    (network, _), graphs = quantised("Q8_0", 96), []
    with kernels_like(kind):
        matrix = place_weights(plan_weights(network, "auto", CPU, torch.float32), False)[DOWN]

    def work(x, chosen):
        plain = matrix.times(x), matrix.rows(chosen)
        if x.shape[0] > 4:  # as a pass chooses its experts' way
            return *plain, matrix.all_times(x, 4), matrix.each_times(x.expand(4, -1, -1))
        pairs = x[:, None].expand(-1, 2, -1).flatten(0, 1)[:, None]
        return *plain, matrix.experts(chosen.flatten(), 4).each_times(pairs)

    options = {"fullgraph": True, "dynamic": False, "isolate_recompiles": True}
    compiled = torch.compile(work, backend=lambda g, _: graphs.append(g) or g.forward, **options)
    for rows in 1, 2, 4, 8, 64:
        inputs = torch.randn(rows, 96), torch.randint(4, (rows, 2))
        for each in inputs:
            torch._dynamo.maybe_mark_dynamic(each, 0)
        torch.testing.assert_close(compiled(*inputs), work(*inputs), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 3
