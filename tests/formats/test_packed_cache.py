"""Whatever state the cache of packed weights is in, the model is right."""

import errno
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.tiny import random_model, save_model

import forerun


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def logits(source):
    with forerun.load(source) as model:
        return model.logits([5, 6, 7, 258])


def test_a_second_load_packs_nothing(cache, tiny_folder, monkeypatch):
    first = logits(tiny_folder)
    monkeypatch.delattr("forerun._native.pack")
    assert np.array_equal(logits(tiny_folder), first)


def test_a_second_load_does_not_import_the_locks(cache, tiny_folder):
    logits(tiny_folder)
    script = "import sys, forerun; forerun.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, tiny_folder], text=True)
    assert not {"filelock", "asyncio"} & set(modules.split())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data + b"more",
        lambda data: b"\xff" * 100 + data[100:],
        lambda data: data[:30_000] + bytes(len(data) - 30_000),
        lambda data: data.replace(b'"version": ', b'"version":-', 1),
    ],
)
def test_a_spoilt_file_is_rebuilt(cache, tiny_folder, spoil):
    expected = logits(tiny_folder)
    (path,) = cache.glob("*.packed")
    whole = path.read_bytes()
    path.write_bytes(spoil(whole))
    assert np.array_equal(logits(tiny_folder), expected)
    assert path.read_bytes()[16384:] == whole[16384:]


def test_new_weights_under_the_old_name_size_and_date(cache, tmp_path):
    folder = save_model(tmp_path / "model", random_model(1))
    other = save_model(tmp_path / "other", random_model(2))
    old, status = logits(folder), (folder / "model.safetensors").stat()
    shutil.copyfile(other / "model.safetensors", folder / "model.safetensors")
    os.utime(folder / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert np.array_equal(logits(folder), logits(other))
    assert not np.array_equal(logits(folder), old)


def test_a_folder_that_cannot_be_written(tiny_folder, tiny, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", "/dev/null/cache")  # which stops even root
    assert np.array_equal(forerun.load(tiny_folder, quant="none").logits([5]), tiny.logits([5]))


def test_a_full_disk_leaves_nothing_behind(cache, tiny_folder, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        got = logits(tiny_folder)
    assert [path.suffix for path in cache.iterdir()] == [".lock"]
    assert np.array_equal(got, logits(tiny_folder))


def test_processes_that_start_together(cache, tiny_folder):
    command = [sys.executable, "-m", "forerun", "generate", "Hi", "-m", tiny_folder, "-q"]
    command += ["--seed=1", "--max-tokens=20"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 4
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".packed"]


def test_the_files_of_deleted_models_are_cleared_away(cache, tiny_folder, tmp_path):
    logits(shutil.copytree(tiny_folder, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    logits(tiny_folder)
    assert len(list(cache.glob("*.packed"))) == 1
