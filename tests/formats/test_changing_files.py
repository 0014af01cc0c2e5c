"""A model that is changed while it is read gives one of its two versions, or an error."""

import gc
import os
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from support.exports import export
from support.gguf_files import write_gguf
from support.gguf_parts import split_gguf
from support.oracle import reference_logits
from support.tiny import byte_tokenizer, edit_json, random_model, save_model

import forerun
from forerun._api import opening
from forerun._backends.native import weights
from forerun._cli import main
from forerun._formats import gguf
from forerun._formats.tensors import StoredTensor
from forerun._models import from_folder

TOKENS = [5, 6, 7, 258]
CHANGED = "changed while it was being read"
LAYOUTS = {"single": "", "shards": "", "gguf": "m.gguf", "parts": "m-00001-of-00003.gguf"}
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Two models of one shape, as `old/LAYOUT` and `new/LAYOUT`, and transformers' logits."""
    root, expected = tmp_path_factory.mktemp("versions"), {}
    for seed, version in enumerate(["old", "new"]):
        model = random_model(seed, hidden_size=96, intermediate_size=64, vocab_size=260)
        here, expected[version] = root / version, reference_logits(model, TOKENS)
        save_model(here / "single", model)
        save_model(here / "shards", model, max_shard_size="200KB")
        for layout in "gguf", "parts":
            (here / layout).mkdir()
        whole = write_gguf(here / "gguf/m.gguf", model, byte_tokenizer(here))
        split_gguf(whole, here / "parts/m.gguf", 8)
    return root, expected


class Versions:
    """The old model is at `source`, and each change puts the new one there."""

    def __init__(self, originals, root, layout):
        self.originals, self.expected = originals
        self.old, self.new = (
            shutil.copytree(self.originals / name / layout, root / name) for name in ("old", "new")
        )
        self.link = root / "link"
        self.link.symlink_to(self.old)
        self.source, self.layout = self.link / LAYOUTS[layout], layout
        self.weights = sorted(
            file.name for file in self.new.iterdir() if file.suffix in (".safetensors", ".gguf")
        )

    def rename(self):
        for name in self.weights:
            (self.new / name).replace(self.old / name)

    def move_aside(self):
        for name in self.weights:
            (self.old / name).rename(self.old / f"{name}.bak")
        self.rename()

    def swap_folder(self):
        self.old.rename(self.old.with_name("aside"))
        self.new.rename(self.old)

    def swap_link(self):
        self.link.unlink()
        self.link.symlink_to(self.new)

    def overwrite(self):
        for name in self.weights:
            with (self.old / name).open("r+b") as file:
                file.write((self.new / name).read_bytes())

    def overwrite_with_old_dates(self):
        dates = [(self.old / name).stat() for name in self.weights]
        self.overwrite()
        for name, date in zip(self.weights, dates, strict=True):
            os.utime(self.old / name, ns=(date.st_atime_ns, date.st_mtime_ns))

    def truncate(self):
        for name in self.weights:
            os.truncate(self.old / name, 100)

    def pristine(self, version):
        return self.originals / version / self.layout / LAYOUTS[self.layout]

    def assert_is(self, version, got):
        np.testing.assert_allclose(got, self.expected[version], atol=0.1)


@pytest.fixture
def versions(originals, tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return lambda layout="single": Versions(originals, tmp_path, layout)


@pytest.fixture
def during(monkeypatch):
    """Makes a change just before a function's nth call, and requires that this call came."""
    waiting = []

    def arrange(change, owner=StoredTensor, name="read", nth=9):
        original, calls = getattr(owner, name), []

        def interrupted(*arguments, **keywords):
            calls.append(None)
            if len(calls) == nth:
                waiting.remove(change)
                change()
            return original(*arguments, **keywords)

        waiting.append(change)
        monkeypatch.setattr(owner, name, interrupted)

    yield arrange
    assert not waiting


def logits(source, quant="none", **options):
    with forerun.load(source, quant=quant, threads=1, **options) as model:
        return model.logits(TOKENS)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", ["rename", "move_aside", "swap_folder", "swap_link"])
def test_replaced_while_packing(versions, during, layout, change):
    model = versions(layout)
    during(getattr(model, change))
    model.assert_is("old", logits(model.source))
    model.assert_is("new", logits(model.source))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_written_to_while_packing(versions, during, tmp_path, layout, change):
    model = versions(layout)
    during(getattr(model, change))
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.source)
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".lock"]
    model.overwrite()
    model.assert_is("new", logits(model.source))


@pytest.mark.parametrize("change", ["rename", "swap_folder", "swap_link"])
def test_replaced_between_opening_and_packing(versions, during, change):
    model = versions()
    during(getattr(model, change), weights, "load_packed", 1)
    model.assert_is("old", logits(model.source))
    model.assert_is("new", logits(model.source))


@pytest.mark.parametrize("change", ["swap_folder", "swap_link"])
@pytest.mark.parametrize(
    ("layout", "moment"),
    [
        ("single", (from_folder, "read_folder", 1)),
        ("single", (opening, "vocabulary_from_folder", 1)),
        ("shards", (forerun._formats.safetensors, "read_header", 2)),
        ("parts", (gguf, "_read_part", 2)),
    ],
    ids=["after the config", "before the tokenizer", "between shards", "between parts"],
)
def test_replaced_while_opening(versions, during, change, layout, moment):
    model = versions(layout)
    during(getattr(model, change), *moment)
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.source)
    model.assert_is("new", logits(model.source))


def test_a_config_that_changes_or_appears_while_opening(versions, during):
    model = versions()
    (model.old / "generation_config.json").unlink()
    for change in (
        lambda: edit_json(model.old / "config.json", rms_norm_eps=0.5),
        lambda: (model.old / "generation_config.json").write_text("{}"),
    ):
        during(change, opening, "vocabulary_from_folder", 1)
        with pytest.raises(forerun.ModelError, match=f"config.json {CHANGED}"):
            logits(model.source)


@pytest.mark.parametrize("layout", ["shards", "parts"])
def test_a_load_that_starts_halfway_through_an_update(versions, during, layout):
    model = versions(layout)
    first = model.weights.pop(0)
    (model.new / first).replace(model.old / first)
    during(model.rename)
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.source)
    model.assert_is("new", logits(model.source))


def test_a_gguf_header_that_is_cut_short_as_it_is_read(versions, during, monkeypatch):
    model = versions("gguf")
    monkeypatch.setattr(gguf, "_FIRST_READ", 64)
    model.assert_is("old", logits(model.source))
    during(model.truncate, gguf._Cursor, "strings", 1)
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.source)


def test_a_backup_by_hard_link_does_not_disturb_a_load(versions, during):
    model = versions()
    during(lambda: os.link(model.old / "model.safetensors", model.old / "backup"))
    model.assert_is("old", logits(model.source))


@pytest.mark.parametrize("when", [(), (opening, "open_vocabulary", 1)], ids=["packing", "opening"])
def test_a_load_starts_again_if_only_the_change_time_moved(versions, during, when):
    model = versions()
    during(lambda: (model.old / "model.safetensors").chmod(0o600), *when)
    model.assert_is("old", logits(model.source))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_overwritten_with_the_old_dates_while_packing(versions, during, layout):
    model = versions(layout)
    during(model.overwrite_with_old_dates)
    model.assert_is("new", logits(model.source))


def test_the_torch_backend(versions, during):
    model = versions()
    during(model.rename)
    model.assert_is("old", logits(model.source, backend="torch"))
    during(model.truncate)
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.source, backend="torch")


def test_a_draft_model(versions, during):
    model = versions()
    logits(model.pristine("old"))  # from now on, only the draft model's weights are read
    during(model.rename)
    options = {"quant": "none", "threads": 1, "draft_model": model.source}
    with forerun.load(model.pristine("old"), **options) as loaded:
        result = loaded.generate("ab", temperature=0, max_tokens=12, speculate="draft")
    assert result.stats.accepted_tokens == result.stats.drafted_tokens > 0  # as only a twin has
    model.assert_is("new", logits(model.source))


@pytest.mark.parametrize("moment", [9, pytest.param(30, marks=slow)], ids=["at q8", "at q4"])
def test_calibration(versions, during, moment):
    model = versions()
    expected = logits(model.pristine("old"), "q4")
    during(model.rename, nth=moment)
    assert np.array_equal(logits(model.source, "q4"), expected)
    assert np.array_equal(logits(model.source, "q8"), logits(model.pristine("new"), "q8"))


@pytest.mark.parametrize(
    "name", ["a.gguf", pytest.param("a.onnx", marks=slow), pytest.param("a.pte", marks=slow)]
)
def test_exports(versions, during, tmp_path, capsys, name):
    model = versions()
    (out := tmp_path / "out").mkdir()
    during(model.rename)
    model.assert_is("old", logits(export(out / name, model.source, "--quant=none")))
    before = {file: file.read_bytes() for file in out.iterdir()}
    during(model.truncate)
    assert main(["export", str(out / name), "-m", str(model.source), "--quant=none"]) == 1
    assert CHANGED in capsys.readouterr().err
    assert {file: file.read_bytes() for file in out.iterdir()} == before


@slow
@pytest.mark.parametrize(("name", "mapped"), [("a.onnx", "a.onnx.data"), ("a.pte", "a.pte")])
def test_exported_programs(versions, during, tmp_path, monkeypatch, name, mapped):
    monkeypatch.setattr("forerun._export.onnx._MOST_INSIDE", 1000)
    model = versions()
    for version, folder in ("old", model.old), ("new", model.new):
        export(folder / name, model.pristine(version))
    during(model.swap_link, opening, "read_beside", 1)
    with pytest.raises(forerun.ModelError, match=CHANGED):
        logits(model.link / name)

    with forerun.load(model.old / name, threads=1) as loaded:
        shutil.copy(model.new / mapped, tmp_path / "copy").replace(model.old / mapped)
        model.assert_is("old", loaded.logits(TOKENS))
    with forerun.load(model.new / name, threads=1) as loaded:
        os.truncate(model.new / mapped, 100)
        with pytest.raises(forerun.ModelError, match="overwritten while in use"):
            loaded.logits(TOKENS)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="it lists open files from /proc")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_handle_outlives_a_load_or_an_export(versions, tmp_path, layout):
    def held():
        targets = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        return [target for target in targets if target.startswith(str(model.old.resolve()))]

    model = versions(layout)
    with warnings.catch_warnings(record=True, action="always", category=ResourceWarning) as seen:
        with forerun.load(model.source, draft_model=model.source, tokenizer=model.source):
            assert not held()
        export(tmp_path / "a.gguf", model.source)
        assert main(["info", str(model.source)]) == 0
        os.truncate(model.old / model.weights[-1], 5000)
        with pytest.raises(forerun.ModelError) as kept:  # its traceback refers to the handles
            forerun.load(model.source)
        assert "truncated" in str(kept.value)
        assert not held()
        gc.collect(1)
    assert not [warning for warning in seen if str(tmp_path) in str(warning.message)]
