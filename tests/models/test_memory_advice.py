"""Whatever a load advises when memory is short, following it gives a load that fits."""

import re
import shutil
import subprocess
import sys

import pytest
from support.exports import export
from support.gguf_files import write_gguf
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model

import forerun
from forerun._backends.native.calibration import Calibration
from forerun._backends.torch.device import Device
from forerun._cli import main

WORKING_BYTES = 128 << 20


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    model = random_model(hidden_size=96, intermediate_size=128, vocab_size=260)
    folder = save_model(root / "model", model)
    file = write_gguf(root / "m.gguf", model, byte_tokenizer(root), "Q4_0")
    return folder, file


@pytest.fixture
def leave(tmp_path, monkeypatch):
    """Leaves this many bytes for weights."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))

    def limit(room):
        for module in "loading", "preview":
            monkeypatch.setattr(
                f"forerun._api.{module}.usable_memory", lambda: WORKING_BYTES + room
            )

    return limit


def size(source, **options):
    with forerun.load(source, threads=1, **options) as model:
        return model.info.weight_bytes


def advice(source, **options):
    with pytest.raises(forerun.ModelError, match="memory") as refusal:
        forerun.load(source, **options)
    return str(refusal.value).partition("; ")[2]


def test_q4_is_advised_only_once_it_is_calibrated(sources, leave, monkeypatch, capsys):
    folder, file = sources
    q8 = size(folder)
    leave(q8 - 1)
    for quant in "auto", "none", "q4":
        assert "quant q4" not in (said := advice(folder, quant=quant))
        assert "4-bit GGUF file" in said
    assert main(["info", str(folder), "--quant=q4"]) == 0
    assert "to calibrate quant q4" in capsys.readouterr().out
    assert size(file) < q8

    leave(1 << 30)
    size(folder, quant="q4")
    leave(q8 - 1)
    monkeypatch.delattr(Calibration, "_calibrate")
    assert "use quant q4" in advice(folder)
    assert size(folder, quant="q4") < q8
    assert main(["remove", str(folder), "--yes"]) == 0
    assert "quant q4" not in advice(folder)


def test_all_advice_can_be_followed(sources, leave, monkeypatch):
    folder, file = sources
    sizes = {size(source, quant=q) for source in sources for q in ("auto", "q8", "none")}
    monkeypatch.delattr(Calibration, "_calibrate")  # none of these rooms is enough for it
    followed = set()
    for room in sorted({each + more for each in sizes for more in (-1, 0)}):
        leave(room)
        for source, draft in (folder, None), (file, None), (folder, folder), (file, file):
            options = {"quant": "none", "draft_model": draft}
            try:
                size(source, **options)
                continue
            except forerun.ModelError as error:
                remedies = str(error).partition("; ")[2].split(", or ")
            for remedy in remedies:
                quant = re.search(r"quant (auto|q8|q4)", remedy)
                changes = {"quant": quant[1]} if quant else {}
                changes |= {"draft_model": None} if "draft model" in remedy else {}
                if "smaller model" in remedy:
                    assert advice(source, quant="auto")
                    followed.add("smaller model")
                elif "GGUF" in remedy:
                    with_draft = {"draft_model": draft and file}
                    assert size(file, **options | with_draft | changes) <= room
                    followed.add("GGUF")
                else:
                    assert size(source, **options | changes) <= room
                    followed.add(tuple(changes.values()))
    assert followed >= {"smaller model", "GGUF", ("q8",), ("auto",), (None,), ("q8", None)}


def test_torch_offers_the_native_backend_only_where_it_fits(sources, leave, monkeypatch, capsys):
    folder, _ = sources
    q8 = size(folder)
    monkeypatch.setattr(Device, "free_memory", lambda self: 1000)
    leave(q8)
    assert '--backend native --quant q8 and without dtype="float16"' in advice(
        folder, dtype="float16"
    )
    assert size(folder, backend="native", quant="q8") == q8
    leave(q8 - 1)
    assert advice(folder, backend="torch") == "use a smaller model"
    assert main(["info", str(folder), "--backend=torch"]) == 0
    assert "native" not in capsys.readouterr().out


@pytest.mark.parametrize("options", [{}, {"context": 99}, {"cache_bytes": 4 << 30}], ids=str)
def test_the_context_is_not_blamed_for_a_cache_that_it_does_not_size(sources, monkeypatch, options):
    def refuse(*arguments):
        raise MemoryError

    monkeypatch.setattr("forerun._backends.native.backend.new_caches", refuse)
    with pytest.raises(forerun.SettingError, match=r"KV cache; lower cache_bytes$"):
        forerun.load(sources[0], **options)


@pytest.mark.slow
def test_a_programs_draft_model_is_not_offered_a_quant(sources, leave, tmp_path):
    folder = shutil.copytree(sources[0], tmp_path / "model")
    program = export(tmp_path / "a.onnx", folder)
    leave(size(folder))
    said = advice(program, quant="none", draft_model=folder)
    assert said == "leave it out, or choose a smaller one"
    assert size(program, quant="none")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_calibrating_takes_no_more_than_it_is_said_to(leave):
    leave(100 << 20)
    with pytest.raises(forerun.ModelError, match="to calibrate") as refusal:
        forerun.load(SMOLLM2, quant="q4")
    said = int(re.search(r"needs (\d+) MiB", str(refusal.value))[1])
    script = "import sys, forerun; forerun.load(sys.argv[1], quant='q4'); "
    script += "print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", script, SMOLLM2], text=True)
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) >> 10
    assert said / 2 < peak < said
