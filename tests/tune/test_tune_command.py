"""`forerun tune`. In this process it is seeded and its clock counts work, so every run is alike."""

import errno
import itertools
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support.command import assert_one_line_error, forerun_command
from support.heads import save_with_mtp
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model, user
from support.tuned_heads import network_of

import forerun
from forerun._cli import main
from forerun._engine.engine import Engine
from forerun._speculate.costs import PassCosts
from forerun._tune import countdown, fitting, tuner, workspace, writing
from forerun._tune.corpus import record_type

TOKENS_A_SECOND, EXAMPLES_A_SECOND = 50, 1500
OFTEN_SAVING = """
import sys, forerun._cli, forerun._tune.tuner
forerun._tune.tuner._SAVE_SECONDS = 0.2
sys.exit(forerun._cli.main(sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def heads(tmp_path, monkeypatch):
    """The folder of the heads."""
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/heads"


class Clock:
    def __init__(self):
        self.left = 0.0
        self.alarm = None  # a phase and a time left, at which Ctrl-C is pressed

    def spend(self, phase, seconds):
        self.left -= seconds
        if self.alarm and self.alarm[0] == phase and self.left < self.alarm[1]:
            self.alarm = None
            raise KeyboardInterrupt


@pytest.fixture
def clock(monkeypatch):
    clock, collect, step = Clock(), writing.Writer.collect, fitting.Fitter.step

    def counted_collect(writer, patience):
        """The engine runs here. On its own thread, it would get further on a faster machine."""
        engine, before = writer._runtime.engine, writer.tokens
        collect(writer, 0)
        if writer._inbox.empty():
            engine._take_mail(engine._loop)
            engine._loop.step(engine._announce)
        clock.spend("writing", (writer.tokens - before) / TOKENS_A_SECOND)

    def counted_step(fitter, pace):
        clock.spend("fitting", (count := step(fitter, pace)) / EXAMPLES_A_SECOND)
        return count

    monkeypatch.setattr(tuner, "fresh_seed", itertools.count().__next__)
    monkeypatch.setattr(PassCosts, "record", lambda *_: None)  # or timings would size the drafts
    monkeypatch.setattr(writing.Writer, "collect", counted_collect)
    monkeypatch.setattr(fitting.Fitter, "step", counted_step)
    monkeypatch.setattr(tuner, "examples_a_second", lambda *_: EXAMPLES_A_SECOND)
    monkeypatch.setattr(countdown.Countdown, "left", property(lambda _: clock.left))
    monkeypatch.setattr(os, "environ", os.environ.copy())  # the command sets some
    return clock


@pytest.fixture
def tune(clock, capsys, monkeypatch):
    def run(model, minutes, *flags, status=0):
        clock.left = 60 * minutes
        capsys.readouterr()
        command = "tune", "-m", model, f"--minutes={minutes}", "--threads=1", *flags
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "_serve", lambda *_: None)
            assert main(list(map(str, command))) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def simple(tmp_path_factory):
    """A model whose next token follows mostly from its last, and which seldom ends."""
    model = random_model(hidden_size=96, num_hidden_layers=1)
    model.model.embed_tokens.weight.data *= 100
    return save_model(tmp_path_factory.mktemp("simple"), model)


def accuracy(output):
    return float(re.match(r"The first guess is right for ([\d.]+)%", output.out)[1]) / 100


def text_in(heads):
    paths = sorted(heads.glob("*/text-*.npy"), key=lambda path: int(path.stem[5:]))
    return np.concatenate([np.load(path) for path in paths])


def head_in(heads):
    (path,) = heads.glob("*.safetensors")
    return path


def assert_guesses_help(folder, least, prompt="Hello there"):
    with forerun.load(folder) as model:
        assert model.info.draft_head
        for temperature in (0, 0.7):
            settings = {"max_tokens": 60, "seed": 3, "ignore_eos": True, "temperature": temperature}
            plain = model.generate(prompt, speculate="off", **settings)
            guessed = model.generate(prompt, speculate="head", **settings)
            assert guessed.tokens == plain.tokens
            assert guessed.stats.accepted_tokens >= least


def test_a_tune_makes_a_head_that_loads_find(simple, tune, clock, heads, tmp_path):
    output = tune(simple, 2, "--out", tmp_path / "shared.safetensors")
    assert -1 < clock.left < 15
    assert re.search(r"writing: [\d,]+ tokens, 0[12]:\d\d left", output.err)
    assert re.search(r"fitting: .*, 00:\d\d left", output.err)
    text = text_in(heads)
    commonest = np.bincount(text["top"][:, 0]).max() / len(text)
    assert accuracy(output) > commonest + 0.3
    assert (tmp_path / "shared.safetensors").read_bytes() == head_in(heads).read_bytes()
    assert_guesses_help(simple, 15)

    tune(simple, 0, "--out", tmp_path / "again.safetensors")
    assert (tmp_path / "again.safetensors").read_bytes() == head_in(heads).read_bytes()


@pytest.mark.slow
def test_these_tunes_can_be_repeated(simple, tune, heads, monkeypatch):
    made = []
    for _ in range(2):
        monkeypatch.setattr(tuner, "fresh_seed", itertools.count().__next__)
        tune(simple, 0.5)
        made.append(head_in(heads).read_bytes())
        shutil.rmtree(heads)
    assert made[0] == made[1]


def test_more_minutes_improve_a_head_and_a_worse_one_is_dropped(simple, tune, heads, monkeypatch):
    tune(simple, 0.3)
    first, text = head_in(heads).read_bytes(), text_in(heads)
    output = tune(simple, 2)
    assert f"Going on from {len(text):,} tokens" in output.err and "% before" in output.out
    assert (text_in(heads)[: len(text)] == text).all()
    assert (second := head_in(heads).read_bytes()) != first

    def useless(fitter):
        return {name: np.zeros_like(tensor) for name, tensor in fitter._tensors.items()}

    monkeypatch.setattr(fitting.Fitter, "tensors", property(useless))
    assert "The earlier head stays" in tune(simple, 0.2).out
    assert head_in(heads).read_bytes() == second


def test_a_few_lucky_guesses_replace_no_head(simple, tune, heads, monkeypatch):
    tune(simple, 0.3)
    first, judge, misses = head_in(heads).read_bytes(), tuner.judge, [2, 4]  # new, earlier

    def lucky(*arguments):
        verdict = judge(*arguments)
        return verdict._replace(right=np.arange(len(verdict.right)) >= misses.pop(0))

    monkeypatch.setattr(tuner, "judge", lucky)
    assert "is not clearly better" in tune(simple, 0.1).out
    assert head_in(heads).read_bytes() == first


@pytest.mark.parametrize("phase", ["writing", "fitting"])
def test_it_goes_on_after_ctrl_c(simple, tune, clock, heads, phase):
    clock.alarm = phase, 25 if phase == "writing" else 4
    assert "goes on from here" in tune(simple, 1, status=130).err
    assert not list(heads.glob("*.safetensors"))
    assert len(list(heads.glob("*/fit-*"))) == (phase == "fitting")
    assert (count := len(text_in(heads))) > 30 * TOKENS_A_SECOND
    assert f"Going on from {count:,} tokens" in tune(simple, 0.2).err
    assert head_in(heads)


@pytest.mark.slow
def test_damaged_files_of_an_earlier_tune_are_dropped(simple, tune, heads):
    tune(simple, 0.5)
    for path in heads.rglob("*.*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-9])
    output = tune(simple, 0.5)
    assert "will be replaced" in output.err and "Going on" not in output.err
    assert_guesses_help(simple, 1)


@pytest.mark.parametrize("field", ["state", "logprobs"])
def test_text_that_is_not_a_number_is_dropped(simple, field):
    """Or it would spoil every later fit."""
    records, network = np.zeros(3, record_type(96)), network_of(simple)
    with workspace.open_workspace(network) as first:
        first.add_text(records)
        records[field][1, 5] = np.nan
        first.add_text(records)
    with workspace.open_workspace(network) as second:
        assert second.kept == 3


def test_a_later_release_keeps_its_head(simple, tune, heads):
    tune(simple, 0.3)
    newer = head_in(heads).read_bytes().replace(b'"version": "1"', b'"version": "2"')
    head_in(heads).write_bytes(newer)
    assert "upgrade Forerun" in tune(simple, 0.3, status=1).err
    assert head_in(heads).read_bytes() == newer


@pytest.mark.slow
def test_a_long_tune_keeps_only_its_latest_text(simple, tune, heads, clock, monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_TEXT_BYTES", 1_000_000)
    tune(simple, 3)
    assert clock.left < 20
    assert 500_000 < text_in(heads).nbytes <= 1_000_000
    assert not list(heads.glob("*/text-0.npy"))


def test_a_full_disk_leaves_the_head(simple, tune, heads, monkeypatch):
    tune(simple, 0.3)
    before = {path: path.read_bytes() for path in heads.rglob("*") if path.is_file()}

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert "the disk is full" in tune(simple, 0.5, status=1).err.splitlines()[-1]
    assert {path: path.read_bytes() for path in heads.rglob("*") if path.is_file()} == before


def test_refusals(simple, tune, tmp_path):
    weights = Path(shutil.copy(simple / "model.safetensors", tmp_path))
    for minutes, flags, status, words in [
        (-1, [], 2, "--minutes must be"),
        (0, [], 2, "nothing to do"),
        (0, ["--out", tmp_path / "a.safetensors"], 1, "no tuned head yet"),
        (1, ["--out", tmp_path / "a.gguf"], 2, "ends in .safetensors"),
        (1, ["--out", tmp_path / "absent/a.safetensors"], 1, "cannot write"),
        (1, ["--out", weights], 2, "is not a tuned head"),
        (1, ["--context=8"], 2, "raise context"),
        (1e-9, [], 1, "more --minutes"),
    ]:
        assert words in tune(simple, minutes, *flags, status=status).err.splitlines()[-1]
    assert weights.read_bytes() == (simple / "model.safetensors").read_bytes()
    with workspace.open_workspace(network_of(simple)):
        assert "another `forerun tune`" in tune(simple, 1, status=1).err
    program = Path(__file__).parents[1] / "compatibility/data/exports/plain.onnx"
    assert "exported program" in tune(program, 1, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, "{{ raise_exception('no') }}"])
def test_a_model_without_a_working_template(simple, tune, tmp_path, template):
    folder = shutil.copytree(simple, tmp_path / "base")
    byte_tokenizer(folder, template)
    tune(folder, 0.7, "--context=64")
    assert_guesses_help(folder, 3)


def test_it_says_if_the_model_ships_a_head(tune, tmp_path):
    save_with_mtp(tmp_path / "model", "qwen3_5")
    said = tune(tmp_path / "model", 0.3).err
    assert "ships a draft head" in said and "name it with --draft-head" in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["gpt2", "granite", "gemma3", "gemma4-e2b", "gpt_oss", "lfm2", "qwen3_5_moe"]
)
def test_other_families(block_folders, tune, family):
    tune(block_folders(family), 1)
    assert_guesses_help(block_folders(family), 0)


@pytest.mark.slow
def test_a_real_model(tune):
    tune(SMOLLM2, 0.7, "--threads=2")
    assert_guesses_help(SMOLLM2, 1, user("Why is the sky blue?"))


@pytest.mark.slow
def test_it_goes_on_after_a_kill(simple, heads):
    """By the real clock: one run has no end in sight, and the others have no time at all."""

    def has_enough_text():
        held_out = text_in(heads)["held_out"] if any(heads.glob("*/text-*.npy")) else []
        return 300 < sum(held_out) < len(held_out) - 1000

    command = "tune", "-m", simple, "--threads=1"
    first = [sys.executable, "-c", OFTEN_SAVING, *command, "--minutes=1000"]
    with subprocess.Popen(first) as process:
        try:
            while process.poll() is None and not has_enough_text():
                time.sleep(0.1)
            second = forerun_command(*command, "--minutes=1e-9")
        finally:
            process.kill()
    assert_one_line_error(second, 1, "another `forerun tune`")
    done = forerun_command(*command, "--minutes=1e-9")
    assert done.returncode == 0, done.stderr
    assert f"Going on from {len(text_in(heads)):,} tokens" in done.stderr
    assert head_in(heads)
