"""The cache of packed weights keeps to its budget, and packing keeps to little memory."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import forerun
from forerun._cli import main
from forerun._formats.handles import ModelFile
from forerun._formats.packed import PackedEntry, load_packed, packed_sources

MIB, DAY = 1 << 20, 24 * 3600


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("FORERUN_PACKED_BYTES", "3.5M")
    return tmp_path / "cache"


@pytest.fixture
def use(tmp_path, cache):
    def use(name, size=1, calibrated=False, meanwhile=lambda: None):
        """Loads a model of so many MiB, a day after all that was loaded before."""

        def produce():
            yield name.encode() * (size * MIB)
            meanwhile()

        pass_days(cache, 1)
        if not (source := tmp_path / name).exists():
            source.touch()
        entry = PackedEntry("recipe", size * MIB, produce, calibrated)
        (view,), notes = load_packed([ModelFile(source)], "q", [entry], progress=False)
        assert (view == name.encode() * (size * MIB), notes) == (True, [])
        return view

    return use


def pass_days(cache, days):
    for lock in cache.glob("*.lock"):
        os.utime(lock, (0, lock.stat().st_mtime - days * DAY))


def kept():
    return "".join(sorted(source.name for source in packed_sources().values()))


def test_the_least_recently_used_goes_first(use):
    for name in "abcad":
        use(name)
    assert kept() == "acd"
    use("e", 2)
    assert kept() == "de"


def test_room_is_made_before_the_file_is_written(use):
    use("a", 3)
    seen = []
    use("b", meanwhile=lambda: seen.append(kept()))
    assert seen == [""]


def test_a_calibrated_file_is_kept_a_month_longer(use, cache):
    use("a", calibrated=True)
    for name in "bcde":
        use(name)
    assert kept() == "ade"
    pass_days(cache, 30)
    for name in "def":
        use(name)
    assert kept() == "def"


def test_q4_outlasts_what_was_loaded_after_it(use, tiny_folder, cache):
    forerun.load(tiny_folder, quant="q4").close()
    for name in "abcd":
        use(name)
    assert (kept(), len(list(cache.glob("*-q4*.packed")))) == ("bcdmodel.safetensors", 1)


def test_what_calibration_packs_on_its_way_counts(use):
    use("a", 2, calibrated=True, meanwhile=lambda: use("b", 3))
    assert kept() == "a"


def test_a_model_larger_than_the_budget_is_cached_beside_it(use):
    use("a")
    use("b", 4)
    for name, size in ("a", 1), ("b", 4):
        use(name, size, meanwhile=pytest.fail)
    use("c", 5)
    assert kept() == "ac"
    use("d")
    assert kept() == "ad"
    for name in "ef":  # of those that were calibrated, one outlasts the next packing
        use(name, 4, calibrated=True)
    use("g")
    assert kept() == "adfg"


def test_a_mapped_file_stays_until_it_is_let_go(use):
    view = use("a", 2)
    use("b", 2)
    assert kept() == "ab"
    del view
    use("c", 2)
    assert kept() == "c"


def test_a_model_of_another_process_stays(use, tiny_folder, monkeypatch):
    script = (
        "import sys, forerun; model = forerun.load(sys.argv[1]); print(flush=True); input(); "
        "model.close(); print(flush=True); input()"
    )
    monkeypatch.setenv("FORERUN_PACKED_BYTES", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", script, tiny_folder], **pipes) as process:
        for name, expected in ("a", "amodel.safetensors"), ("b", "b"):
            process.stdout.readline()
            use(name)
            assert kept() == expected
            process.stdin.write(b"\n")


def test_only_the_remains_of_dead_builds_are_cleared_away(use, cache):
    cache.mkdir()
    (dead := cache / f"{'0' * 32}-q.partial").write_bytes(bytes(MIB))
    for name in "mine.partial", "mine.packed":
        (cache / name).write_bytes(bytes(4 * MIB))
    use("a", meanwhile=lambda: use("b"))
    assert (kept(), dead.exists(), len(list(cache.glob("mine.*")))) == ("ab", False, 2)


def test_a_full_disk_evicts_if_that_is_enough(use, cache, tmp_path, monkeypatch):
    def usage(_):
        return real._replace(free=7 * MIB // 2 - sum(f.stat().st_size for f in cache.iterdir()))

    real = shutil.disk_usage(tmp_path)
    monkeypatch.setenv("FORERUN_PACKED_BYTES", "1T")
    monkeypatch.setattr(shutil, "disk_usage", usage)
    for name in "abcd":
        use(name)
    assert kept() == "bcd"
    entry = PackedEntry("recipe", 4 * MIB, lambda: [bytes(4 * MIB)])
    (note,) = load_packed([ModelFile(tmp_path / "a")], "q", [entry], progress=False)[1]
    assert ("the disk is full" in note, kept()) == (True, "bcd")


def test_models_that_evict_each_other_stay_right(tiny_folder, tiny, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("FORERUN_PACKED_BYTES", "0")
    for source in [tiny_folder, shutil.copytree(tiny_folder, tmp_path / "copy")] * 2:
        with forerun.load(source, quant="none") as model:
            assert np.array_equal(model.logits([5, 6]), tiny.logits([5, 6]))
        assert source / "model.safetensors" in packed_sources().values()


def test_list_shows_the_budget(use, tmp_path, monkeypatch, capsys):
    def said(status=0):
        assert main(["list"]) == status
        return capsys.readouterr().err

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    use("a", 2)
    assert "take 2.0 MiB of a budget of 3.5 MiB" in said() and "Tuned" not in said()
    (work := Path(os.environ["FORERUN_CACHE"], "heads/a.work-1")).mkdir(parents=True)
    for path in work / "text", work.with_suffix(".safetensors"):
        path.write_bytes(bytes(1 << 19))
    assert f"take another 1.0 MiB, in {work.parent}" in said()
    monkeypatch.setenv("FORERUN_PACKED_BYTES", "plenty")
    assert "FORERUN_PACKED_BYTES is 'plenty'" in said(2)
    monkeypatch.delenv("FORERUN_PACKED_BYTES")
    real = shutil.disk_usage(tmp_path)
    for total, budget in (50 << 30, "5.0 GiB"), (1 << 40, "20.0 GiB"):
        monkeypatch.setattr(shutil, "disk_usage", lambda _, total=total: real._replace(total=total))
        assert f"a budget of {budget}" in said()


def test_packing_takes_memory_for_two_tensors(tmp_path):
    (source := tmp_path / "source").touch()
    size = 12 * MIB + 64
    entries = [PackedEntry(str(n), size, lambda n=n: [bytes([n]) * size]) for n in range(8)]
    tracemalloc.start()
    try:
        views, _ = load_packed([ModelFile(source)], "q", entries, progress=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3 * size
    assert [bytes(view) for view in views] == [bytes([n]) * size for n in range(8)]
