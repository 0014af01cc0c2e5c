"""`device="auto"` beside a GPU that is too small or faulty. A CPU plays the GPU."""

import asyncio
import re

import numpy as np
import pytest
import torch
from support.adapters import save_adapter
from support.encoders import bert
from support.families import BLOCK_CASES
from support.gguf_files import write_gguf
from support.heads import save_with_mtp
from support.oracle import mean_kl, reference_logits
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model
from support.torch_devices import GPUS, FakeCard
from support.vision import picture, save_vision_model, user_with

import forerun
from forerun._api.card import model_card
from forerun._api.preview import preview
from forerun._backends.torch import device as devices
from forerun._server.residency import Instance, Residency

TEXT = list(range(40, 70))
SEEDED = {"seed": 1, "max_tokens": 6, "ignore_eos": True}


@pytest.fixture
def card(monkeypatch):
    return FakeCard(monkeypatch)


def why_not(info):
    assert (info.backend, info.device) == ("native", "cpu")
    (note,) = (note for note in info.notes if note.startswith("the NVIDIA GPU is not used: "))
    return note


def falls_back(source, card, **options):
    """Returns the note, having checked that the answer is the CPU's and the card is empty."""
    with forerun.load(source, **options) as model:
        assert card.held == 0
        with forerun.load(source, device="cpu", **options) as native:
            assert model.generate(TEXT, **SEEDED).tokens == native.generate(TEXT, **SEEDED).tokens
        return why_not(model.info)


def raising(name, error):
    def fault(operation, arguments, result):
        if name in operation:
            raise error()

    return fault


def spoiling(name, change, when=lambda result: True):
    def fault(operation, arguments, result):
        if operation.startswith(name) and when(result):
            change(result)

    return fault


def negated(result):
    result.neg_()


def with_large_values(folder, scale):
    """Its last layer, which no excerpt has, adds far more than usual to the residual stream."""
    reference = random_model(num_hidden_layers=3)
    reference.model.layers[-1].mlp.down_proj.weight.data *= scale
    return save_model(folder, reference), reference


def test_a_sound_card_is_taken_and_left_empty(card, tiny_folder, tiny_reference):
    foreseen = preview(str(tiny_folder), {}).info
    with forerun.load(tiny_folder) as model:
        assert (model.info.backend, model.info.device) == ("torch", "cuda")
        assert model.info == foreseen
        assert mean_kl(reference_logits(tiny_reference, TEXT), model.logits(TEXT)) < 0.05
        assert card.held > model.info.cache_bytes
    assert card.held == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe", "gemma4-e2b", "qwen4_exp"])
def test_every_kind_of_block_passes_on_a_sound_card(monkeypatch, block_folders, name):
    FakeCard(monkeypatch)
    with forerun.load(block_folders(name)) as model:
        assert model.info.device == "cuda", model.info.notes


_NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging"
FAULTS = {
    "no kernels": (raising("", lambda: RuntimeError(_NO_KERNEL)), "no kernels for this card"),
    "a lost driver": (
        raising("", lambda: RuntimeError("CUDA error: unknown error")),
        r"failed there \(CUDA error: unknown error\)",
    ),
    "a missing operation": (
        raising("silu", lambda: NotImplementedError("The operator 'aten::silu' is missing")),
        "lacks an operation .*aten::silu",
    ),
    "a missing operation of the sampler": (
        raising("cumsum", lambda: NotImplementedError("cumsum")),
        "lacks an operation",
    ),
    "a wrong kernel": (spoiling("silu", negated), "in reading a prompt, its logits differ"),
    "a kernel that is wrong for one row": (
        spoiling("silu", negated, lambda result: result.shape[1] == 1),
        "in decoding, its logits differ",
    ),
    "a kernel that is wrong for many rows": (
        spoiling("silu", negated, lambda result: result.shape[1] > 256),
        "in reading a long prompt, its logits differ",
    ),
    "no attention for a later chunk": (
        raising("tril", lambda: RuntimeError("No available kernel")),
        "No available kernel",
    ),
    "a wrong draw": (spoiling("argmax", torch.Tensor.zero_), "drew a token"),
    "NaN": (spoiling("silu", lambda result: result.fill_(torch.nan)), "not finite"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_card_is_left_or_else_named(card, tiny_folder, name):
    card.fault, cause = FAULTS[name]
    assert re.search(cause, falls_back(tiny_folder, card))
    with pytest.raises(forerun.ForerunError, match=f'^device="cuda" cannot .*{cause}.*"cpu"$'):
        forerun.load(tiny_folder, device="cuda")
    assert card.held == 0


@pytest.mark.slow
def test_an_operation_that_only_this_models_blocks_need(card, tiny_folder, block_folders):
    card.fault = raising("triangular", lambda: NotImplementedError("no triangular solve"))
    assert "no triangular solve" in falls_back(block_folders("qwen3_5"), card)
    with forerun.load(tiny_folder) as model:
        assert model.info.device == "cuda"


def test_a_torch_option_falls_back_to_torch_on_the_cpu(card, tiny_folder):
    card.fault = FAULTS["a wrong kernel"][0]
    with forerun.load(tiny_folder, dtype="float32") as model:
        assert (model.info.backend, model.info.device) == ("torch", "cpu")
        assert "GPU is not used: a trial pass went wrong" in model.info.notes[-1]


def test_a_quantised_file_needs_kernels_on_the_card(monkeypatch, tmp_path):
    reference = random_model(vocab_size=260, hidden_size=96, intermediate_size=64)
    path = write_gguf(tmp_path / "m.gguf", reference, byte_tokenizer(tmp_path), "Q4_0")
    FakeCard(monkeypatch)
    with forerun.load(path) as model:
        assert model.info.device == "cuda" and model.info.weight_bytes < 1.4 * path.stat().st_size
    FakeCard(monkeypatch, dtype="float16")
    assert 'quant="none"' in why_not(preview(str(path), {}).info)
    assert preview(str(path), {"quant": "none"}).info.device == "cuda"
    assert preview(str(path), {"dtype": "float16"}).info.device == "cuda"


def test_weights_that_do_not_fit(card, tiny_folder):
    card.memory = 100_000
    note = falls_back(tiny_folder, card)
    assert "needs" in note and card.peak == 0
    facts = preview(str(tiny_folder), {})
    assert facts.fits and why_not(facts.info) == note
    assert model_card(str(tiny_folder), {}).weight_bytes == facts.info.weight_bytes
    with pytest.raises(forerun.ModelError, match=r"free cuda memory is .*--backend native"):
        forerun.load(tiny_folder, device="cuda")


def test_memory_that_another_program_takes_during_the_load(card, tiny_folder):
    card.memory, card.claimed = 50 << 20, 4 << 30
    assert "out of cuda memory while reserving" in falls_back(tiny_folder, card)
    assert card.peak > 0


@pytest.fixture(scope="module")
def roomy_folder(tmp_path_factory):
    """A token takes 4 KiB of the cache, and the context 256 MiB."""
    sizes = {"head_dim": 256, "num_attention_heads": 2, "max_position_embeddings": 65536}
    return save_model(tmp_path_factory.mktemp("roomy"), random_model(**sizes))


def test_the_cache_grows_to_hold_the_cpus_context(card, roomy_folder):
    card.memory = 700 << 20  # of which a quarter is too little
    with forerun.load(roomy_folder) as model:
        assert model.info.device == "cuda" and model.info.cache_bytes >= 256 << 20
        assert not any("holds only" in note for note in model.info.notes)


def test_a_card_with_room_for_less_context_offers_that(card, roomy_folder):
    card.memory = 240 << 20
    context = int(re.search(r"give context=(\d+) or less", falls_back(roomy_folder, card))[1])
    with forerun.load(roomy_folder, context=context) as model:
        assert model.info.device == "cuda"
    with forerun.load(roomy_folder, context=context + 32) as model:
        assert model.info.device == "cpu"
    with forerun.load(roomy_folder, device="cuda") as model:
        assert f"cache_bytes holds only {context} tokens of the context" in model.info.notes


def test_less_context_is_enough_if_the_cpu_has_no_room_at_all(card, roomy_folder, monkeypatch):
    card.memory = 240 << 20
    monkeypatch.setattr("forerun._backends.choose.WORKING_BYTES", 1 << 50)
    assert preview(str(roomy_folder), {}).info.device == "cuda"


def test_other_models_and_a_draft_model_count(card, roomy_folder):
    card.memory = 700 << 20
    assert "with its draft model needs" in falls_back(roomy_folder, card, draft_model=roomy_folder)
    with forerun.load(roomy_folder), forerun.load(roomy_folder) as second:
        assert "is free" in why_not(second.info)


def test_the_server_unloads_an_idle_model_to_make_room_on_the_card(card, roomy_folder):
    card.memory = 700 << 20

    async def devices_of_two():
        residency, source, places = Residency(1 << 40, 1000), str(roomy_folder), []
        residency.start()
        for name in "ab":
            instance = Instance(name, lambda: forerun.load(source), lambda: model_card(source, {}))
            with residency.lease(instance) as lease:
                places.append((await lease.model).info.device)
        loaded = [instance.name for instance in residency.loaded]
        residency.close()
        return places, loaded

    assert asyncio.run(devices_of_two()) == (["cuda", "cuda"], ["b"])


@pytest.mark.slow
def test_a_draft_head_is_tried_too(card, tmp_path):
    save_with_mtp(tmp_path, "qwen3_5")
    with forerun.load(tmp_path) as model:
        assert (model.info.device, model.info.draft_head) == ("cuda", "built in")


def test_what_only_the_native_backend_has_is_kept(card, tmp_path, tiny_folder, tiny_reference):
    (seeing := tmp_path / "seeing").mkdir()
    save_vision_model(seeing)
    with forerun.load(seeing) as model:
        assert 'mmproj="none"' in why_not(model.info)
        assert model.generate(user_with(picture(40, 40)), max_tokens=1).tokens
    assert preview(str(seeing), {"mmproj": "none"}).info.device == "cuda"

    save_adapter(adapter := tmp_path / "adapter", tiny_reference)
    for options in {"lora": adapter}, {"kv_cache": "q8"}, {"disk_cache_bytes": 1 << 20}:
        assert next(iter(options)) in why_not(preview(str(tiny_folder), options).info)
    (encoder := tmp_path / "encoder").mkdir()
    bert(encoder)
    with forerun.load(encoder) as model:
        assert "encoder" in why_not(model.info)


@pytest.mark.parametrize(("scale", "format"), [(1, "f16"), (3e4, "f32"), (1e6, "f32")])
def test_a_card_without_bfloat16_gets_a_type_that_works(monkeypatch, tmp_path, scale, format):
    FakeCard(monkeypatch, dtype="float16")
    folder, reference = with_large_values(tmp_path, scale)
    with forerun.load(folder) as model:
        assert (model.info.device, *model.info.weight_formats) == ("cuda", format)
        assert any("no bfloat16" in note for note in model.info.notes) == (format == "f32")
        assert mean_kl(reference_logits(reference, TEXT), model.logits(TEXT)) < 0.002


@pytest.mark.slow
def test_float16_is_left_if_it_only_just_holds_the_trial(monkeypatch, tmp_path):
    FakeCard(monkeypatch, dtype="float16")
    reference = random_model()
    reference.model.embed_tokens.weight.data[:, 0] = 40_000
    with forerun.load(save_model(tmp_path, reference)) as model:
        assert list(model.info.weight_formats) == ["f32"]


def test_an_overflow_is_blamed_on_the_dtype_that_was_asked_for(card, tmp_path):
    folder, _ = with_large_values(tmp_path, 3e4)
    with pytest.raises(forerun.SettingError, match="too large for float16"):
        forerun.load(folder, device="cuda", dtype="float16")
    with forerun.load(folder, device="cpu", dtype="float16") as model:
        for ask in model.generate, model.logits, lambda text: model.score(text, text):
            with pytest.raises(forerun.ModelError, match="too large for float16"):
                ask(TEXT)


@pytest.mark.parametrize("fault", ["record", "out of order", -3.0, float("nan")])
def test_timing_never_fails_a_request(monkeypatch, tiny_folder, fault):
    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            if fault == "record":
                raise RuntimeError("Failed to create a shared event")

        def elapsed_time(self, end):
            if fault == "out of order":
                raise RuntimeError("End event 2 was not recorded after start event 1")
            return fault

    monkeypatch.setattr(torch.cpu, "Event", Event)
    monkeypatch.setattr(
        devices, "open_device", lambda *_: devices._Accelerator(torch.device("cpu"), 1)
    )
    with forerun.load(tiny_folder, backend="torch", device="cpu") as model:
        result = model.generate(TEXT, **SEEDED)
    assert (len(result.tokens), result.stats.sample_ms) == (6, 0)


@pytest.mark.parametrize(
    ("recommended", "left_by_others", "free"), [(11, 15, 9), (11, 4, 5), (40, 40, 15.875)]
)
def test_a_mac_shares_its_memory(monkeypatch, recommended, left_by_others, free):
    """In GiB, on a Mac of 16 whose tensors take 2, with 1 more in PyTorch's pool."""
    sizes = {"recommended_max": recommended, "current_allocated": 2, "driver_allocated": 3}
    for name, size in sizes.items():
        monkeypatch.setattr(torch.mps, f"{name}_memory", lambda size=size: size << 30)
    monkeypatch.setattr(devices, "usable_memory", lambda: 16 << 30)
    monkeypatch.setattr(devices, "available_memory", lambda: left_by_others << 30)
    monkeypatch.setattr(devices, "LEDGER", type(devices.LEDGER)())
    assert devices.open_device("mps", 1).free_memory() == free * 2**30


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("name", BLOCK_CASES)
def test_a_real_gpu_passes_the_trial_for_every_block(block_folders, name, device):
    with forerun.load(block_folders(name)) as model:
        assert model.info.device == device, model.info.notes


@pytest.mark.parametrize("device", GPUS)
def test_a_real_gpu_is_chosen_and_gives_its_memory_back(smollm2_reference, device):
    with forerun.load(SMOLLM2) as model:
        assert model.info.device == device, model.info.notes
        logits, size = model.logits(TEXT), model.info.weight_bytes
        held = devices.open_device(device, 1).held_memory()
    assert np.isfinite(logits).all()
    assert mean_kl(reference_logits(smollm2_reference, TEXT), logits) < 0.02
    assert devices.open_device(device, 1).held_memory() <= held - size
