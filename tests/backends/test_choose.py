"""Which backend the options lead to, and what is said when they lead nowhere."""

import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from support.command import assert_one_line_error, forerun_command
from support.engine import assert_idle_without_leaks, loop_of
from support.tiny import random_model, save_model
from support.torch_devices import load_torch

import forerun
from forerun._backends import choose
from forerun._backends.torch.device import Device
from forerun._settings.options import resolve_options


@pytest.fixture
def machine(monkeypatch):
    """Pretends that an accelerator shows, and that PyTorch is absent, blind to it or able."""

    def pretend(accelerator, pytorch):
        monkeypatch.setattr(choose, "visible_accelerator", lambda: accelerator)
        for name, module in ("cuda", torch.cuda), ("mps", torch.backends.mps):
            able = pytorch == "able" and name == accelerator
            monkeypatch.setattr(module, "is_available", lambda able=able: able)
        if pytorch == "absent":
            monkeypatch.setitem(sys.modules, "torch", None)

    return pretend


@pytest.mark.parametrize(
    ("accelerator", "pytorch", "options", "device", "note"),
    [
        (None, "able", {}, None, None),
        (None, "able", {"compile": False, "dtype": "auto"}, None, None),
        (None, "able", {"dtype": torch.bfloat16}, "cpu", None),
        (None, "able", {"compile": True}, "cpu", None),
        ("cuda", "able", {}, "cuda", None),
        ("cuda", "able", {"backend": "native"}, None, None),
        ("cuda", "able", {"device": "cpu"}, None, None),
        ("cuda", "able", {"device": "cpu", "backend": "torch"}, "cpu", None),
        ("cuda", "able", {"quant": "q4"}, None, 'quant="q4"'),
        ("cuda", "able", {"quant": "q4", "device": "cuda"}, "cuda", None),
        ("cuda", "able", {"kv_cache": "q8"}, None, 'kv_cache="q8"; leave kv_cache out'),
        ("cuda", "absent", {}, None, "forerun[torch]"),
        ("cuda", "blind", {}, None, "CUDA"),
        ("mps", "able", {}, "mps", None),
        ("mps", "absent", {}, None, None),
        ("mps", "able", {"quant": "q4"}, None, "the Apple GPU is not used"),
        ("cuda", "blind", {"compile": True}, "cpu", "NVIDIA GPU is not used"),
    ],
)
def test_the_choice(machine, accelerator, pytorch, options, device, note):
    machine(accelerator, pytorch)
    chosen, notes = choose.choose_device(resolve_options(options))
    assert chosen == device
    assert [note in text for text in notes] == ([True] if note else [])


def test_an_unused_gpu_shows_in_info(machine, tiny_folder):
    machine("cuda", "absent")
    with forerun.load(tiny_folder) as model:
        assert model.info.backend == "native"
        assert any("NVIDIA GPU is not used" in note for note in model.info.notes)


@pytest.mark.parametrize("built", [False, True])
def test_the_note_tells_a_build_without_cuda_from_an_old_driver(machine, monkeypatch, built):
    def look():
        old = "The NVIDIA driver on your system is too old (found version 11040)."
        warnings.warn(f"{old} (Triggered internally at CUDAFunctions.cpp:119.)", stacklevel=1)
        return False

    machine("cuda", "blind")
    monkeypatch.setattr(torch.cuda, "is_available", look)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    (note,) = choose.choose_device(resolve_options({}))[1]
    assert ("too old (found version 11040));" in note, "Windows" in note) == (built, not built)


@pytest.mark.parametrize("error", ["OSError('libcudnn.so.9')", "AttributeError('libcudnn.so.9')"])
def test_a_pytorch_that_cannot_be_imported(machine, monkeypatch, tmp_path, tiny_folder, error):
    machine("cuda", "able")
    (tmp_path / "torch.py").write_text(f"raise {error}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch")
    with forerun.load(tiny_folder) as model:
        assert model.info.backend == "native"
        assert "PyTorch cannot be imported (libcudnn.so.9)" in model.info.notes[-1]


@pytest.mark.parametrize(
    ("pytorch", "options", "message"),
    [
        ("able", {"backend": "native", "dtype": "float16"}, 'dtype="float16" needs the torch'),
        ("able", {"backend": "native", "compile": True}, "compile needs the torch"),
        ("able", {"backend": "native", "device": "cuda"}, 'device="cuda" needs the torch'),
        ("able", {"backend": "torch", "kv_cache": "q8"}, 'kv_cache="q8" runs only on the native'),
        ("able", {"compile": False, "max_autotune": True}, "max_autotune needs compile"),
        ("able", {"dtype": "int8"}, "dtype must be one of"),
        ("blind", {"device": "cuda"}, 'CUDA.*device="cpu"'),
        ("blind", {"device": "mps"}, 'Apple GPU.*device="cpu"'),
        ("absent", {"backend": "torch"}, r'pip install "forerun\[torch\]"'),
    ],
)
def test_what_cannot_be_honoured_is_refused(machine, tiny_folder, pytorch, options, message):
    machine(None, pytorch)
    with pytest.raises(forerun.SettingError, match=message):
        forerun.load(tiny_folder, **options)


def test_without_an_accelerator_torch_is_not_imported(tiny_folder):
    script = (
        "import os, sys, platform, forerun; os.environ['CUDA_VISIBLE_DEVICES'] = ''; "
        "platform.machine = lambda: 'x86_64'; "
        "forerun.load(sys.argv[1]).generate('a', max_tokens=2); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, tiny_folder]).returncode == 0


def test_a_refusal_on_the_command_line(tiny_folder):
    done = forerun_command("generate", "a", "-m", tiny_folder, "--compile", "--kv-cache=q8")
    assert_one_line_error(done, 2, "compile", "kv_cache")


def test_weights_or_a_cache_too_large_for_the_device(tiny_folder, monkeypatch):
    def refuse(size, *more, empty=torch.empty, **keywords):
        if isinstance(size, tuple) and len(size) == 5:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 80.00 GiB")
        return empty(size, *more, **keywords)

    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(forerun.ModelError, match=r"KV cache; lower cache_bytes"):
        load_torch(tiny_folder)
    monkeypatch.setattr(Device, "free_memory", lambda self: 1000)
    with pytest.raises(forerun.ModelError, match=r"free cpu memory is .* smaller model"):
        load_torch(tiny_folder)


def test_running_out_of_memory_fails_only_that_request(tiny_folder, monkeypatch):
    def refuse(*arguments, **keywords):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 18.00 GB)")

    with load_torch(tiny_folder) as model:
        expected = model.generate("abc", seed=1, max_tokens=9).tokens
        with monkeypatch.context() as patch:
            patch.setattr(torch.nn.functional, "silu", refuse)
            with pytest.raises(forerun.ModelError, match=r"out of cpu memory.*prefill_chunk"):
                model.generate("abcdef")
        assert model.generate("abc", seed=1, max_tokens=9).tokens == expected
        assert_idle_without_leaks(model)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(float("nan"), "float32", "NaN or infinite"), (1e6, "float16", "too much for f16")],
)
def test_weights_that_do_not_fit_their_type(tmp_path, value, dtype, message):
    reference = random_model()
    reference.model.norm.weight.data[3] = value
    with pytest.raises(forerun.ForerunError, match=message):
        load_torch(save_model(tmp_path, reference), dtype=dtype)


def test_what_earlier_requests_left_in_the_cache_is_never_read(tiny_folder):
    with load_torch(tiny_folder) as clean, load_torch(tiny_folder, cache_bytes=2**20) as dirty:
        with torch.inference_mode():
            cache = loop_of(dirty)._backend._caches[0]
            cache.keys[:, 1:] = cache.values[:, 1:] = torch.nan
        prompts, chosen = ["a", "b" * 50], {"seed": 1, "max_tokens": 9, "speculate": "lookahead"}
        a, b = ([r.tokens for r in m.generate_batch(prompts, **chosen)] for m in (clean, dirty))
    assert a == b


def test_closing_frees_the_cache(tiny_folder):
    model = load_torch(tiny_folder)
    model.generate("abc", max_tokens=3)
    cache = weakref.ref(loop_of(model)._backend._caches[0].keys)
    model.close()
    gc.collect()
    assert cache() is None


def test_a_step_given_up_between_layers_changes_nothing(tiny_folder, monkeypatch):
    chosen = {"seed": 1, "max_tokens": 9, "frequency_penalty": -2, "speculate": "off"}
    with load_torch(tiny_folder) as model:
        expected, calls, silu = model.generate("abc", **chosen), [], torch.nn.functional.silu

        def interrupt_once(x):
            calls.append(x)
            if len(calls) == 5:  # the first layer of the third step
                loop_of(model)._backend.set_interrupted(True)
            return silu(x)

        monkeypatch.setattr(torch.nn.functional, "silu", interrupt_once)
        assert model.generate("abc", **chosen).tokens == expected.tokens
    assert len(calls) == 2 * len(expected.tokens) + 1
