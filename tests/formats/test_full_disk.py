"""Every writer says that the disk is full, and leaves what was there as it was."""

import errno
import hashlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
from support.command import assert_one_line_error, forerun_command
from support.exports import export
from support.fake_hub import FakeHub
from support.tiny import byte_tokenizer, random_model, save_model, spaced_tokenizer

import forerun
from forerun._cli import main
from forerun._formats.atomic import changing
from forerun._text.beside import write_beside
from forerun._text.from_folder import vocabulary_from_folder

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill_up(patch, owner, name, nth=1):
    """The nth call fails for lack of space."""
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*arguments, **keywords):
        if next(calls) == nth:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return original(*arguments, **keywords)

    patch.setattr(owner, name, failing)


def failed_export(capsys, target, source):
    capsys.readouterr()
    assert main(["export", str(target), "-m", str(source), "--no-progress"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the disk is full" in line
    return line


@needs_full_device
@pytest.mark.parametrize("step", ["write_kv_data_to_file", "write_tensor_data"])
def test_a_gguf_export(tiny_folder, tmp_path, monkeypatch, capsys, step):
    original, writers = getattr(gguf.GGUFWriter, step), []

    def on_a_full_disk(writer, *arguments):
        writers.append(writer.fout[0])
        writer.fout[0].flush()
        with Path("/dev/full").open("wb") as full:
            os.dup2(full.fileno(), writer.fout[0].fileno())
        original(writer, *arguments)

    (target := tmp_path / "a.gguf").write_bytes(b"older")
    monkeypatch.setattr(gguf.GGUFWriter, step, on_a_full_disk)
    assert str(target) in failed_export(capsys, target, tiny_folder)
    assert contents(tmp_path) == {target: b"older"}
    assert writers[0].closed


@pytest.mark.parametrize(
    ("owner", "name", "nth"),
    [(os, "fsync", n) for n in (1, 2, 3)] + [(Path, "replace", n) for n in range(1, 7)],
)
def test_files_that_belong_together(tmp_path, monkeypatch, owner, name, nth):
    def change():
        with changing() as changes:
            changes.make_folder(tmp_path / "folder")
            for file in "graph", "data", "folder/new":
                changes.stand_in(tmp_path / file).write_bytes(b"new")
            changes.delete(tmp_path / "data")
            changes.delete(tmp_path / "stale")

    for file in "graph", "data", "stale":
        (tmp_path / file).write_bytes(b"old")
    before = contents(tmp_path)
    fill_up(monkeypatch, owner, name, nth)
    with pytest.raises(OSError, match="No space"):
        change()
    assert contents(tmp_path) == before
    change()
    written = {tmp_path / file: b"new" for file in ("graph", "data", "folder/new")}
    assert contents(tmp_path) == written | {tmp_path / "folder": False}


def test_a_tokenizer_is_written_whole_or_not_at_all(tmp_path, monkeypatch):
    byte_tokenizer(out := tmp_path / "out")
    spaced_tokenizer(tmp_path / "other")
    before = contents(out)
    fill_up(monkeypatch, Path, "write_text", 2)
    with pytest.raises(OSError, match="No space"):
        write_beside(out / "a.onnx", vocabulary_from_folder(tmp_path / "other"))
    assert contents(out) == before


@pytest.mark.slow
@pytest.mark.parametrize(("name", "files"), [("a.onnx", 5), ("a.pte", 4)])
def test_a_program_whose_last_file_does_not_fit(
    tiny_folder, tmp_path, monkeypatch, capsys, name, files
):
    monkeypatch.setattr("forerun._export.onnx._MOST_INSIDE", 1000)
    (out := tmp_path / "out").mkdir()
    export(out / name, tiny_folder)
    spaced_tokenizer(other := tmp_path / "other")
    save_model(other, random_model(1, vocab_size=268))
    before = contents(out)
    fill_up(monkeypatch, os, "fsync", files)
    assert name in failed_export(capsys, out / name, other)
    assert contents(out) == before


@pytest.mark.slow
def test_a_full_folder_for_temporary_files_is_named(tiny_folder, tmp_path, monkeypatch, capsys):
    from forerun._export.programs import _import_writer

    fill_up(monkeypatch, _import_writer(".pte"), "to_edge_transform_and_lower")
    line = failed_export(capsys, tmp_path / "a.pte", tiny_folder)
    assert f"in {tempfile.gettempdir()}:" in line
    assert "TMPDIR" in line
    assert not contents(tmp_path)


@pytest.mark.parametrize("known_beforehand", [True, False])
def test_the_packed_cache(tiny_folder, tiny, tmp_path, monkeypatch, known_beforehand):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path))
    with monkeypatch.context() as patch:
        if known_beforehand:
            usage = shutil.disk_usage(tmp_path)._replace(free=20_000)
            patch.setattr(shutil, "disk_usage", lambda folder: usage)
        else:
            fill_up(patch, os, "fsync")
        with forerun.load(tiny_folder, quant="none") as model:
            assert np.array_equal(model.logits([5]), tiny.logits([5]))
            (note,) = model.info.notes
    assert f"the disk is full at {tmp_path}" in note
    assert [path.suffix for path in tmp_path.iterdir()] == [".lock"]
    with forerun.load(tiny_folder, quant="none") as model:
        assert not model.info.notes


@pytest.mark.slow
@needs_full_device
def test_a_download(tiny_folder, tmp_path):
    with FakeHub() as hub:
        hub.repositories["a/b"] = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
        environment = hub.environment(tmp_path)
        digest = hashlib.sha256(hub.repositories["a/b"]["model.safetensors"]).hexdigest()
        partial = tmp_path / f"hub/models--a--b/blobs/{digest}.incomplete"
        partial.parent.mkdir(parents=True)
        partial.symlink_to("/dev/full")
        done = forerun_command("download", "a/b", environment=environment)
        assert_one_line_error(done, 1, f"the disk is full at {tmp_path / 'hub'}", "HF_HUB_CACHE")
        assert "network" not in done.stderr
        assert not list(tmp_path.glob("hub/*/snapshots/*/model.safetensors"))
        partial.unlink()
        assert forerun_command("download", "a/b", environment=environment).returncode == 0
        hub.shutdown()


def test_a_partial_file_is_removed_where_files_have_no_modes(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "chmod", refuse)
    fill_up(monkeypatch, os, "fsync")
    with pytest.raises(OSError, match="space"), changing() as changes:
        changes.stand_in(tmp_path / "model.gguf").write_bytes(b"half")
    assert not contents(tmp_path)
