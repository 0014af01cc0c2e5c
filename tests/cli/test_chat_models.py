"""/model and /file."""

import json
import re
import sys
from types import SimpleNamespace

import pytest
from support.command import FORERUN
from support.scripted import scripted_model
from support.terminal import Terminal
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model

import forerun
from forerun._cli import chat as command
from forerun._cli import main

CONFIG = """
[presets.poet]
source = '{0}'
system = "Rhyme."
settings = {{ temperature = 1.5, top_k = 7 }}
[presets.clerk]
source = '{0}'
system = "File."
settings = {{ temperature = 0, logprobs = 1 }}
"""


@pytest.fixture
def config(tmp_path, monkeypatch, tiny_folder):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "config.toml").write_text(CONFIG.format(tiny_folder))
    monkeypatch.setenv("FORERUN_CONFIG", str(tmp_path / "config.toml"))


@pytest.fixture
def chat(config, tmp_path, monkeypatch, capsys):
    """The nth model to be loaded always says Mn. `log` has each load and each close."""

    def run(lines, *flags, failing=None):
        log, prompts, loaded = [], [], []
        close = forerun.Model.close

        def load(arguments):
            log.append("load")
            if log.count("load") == failing:
                raise forerun.ModelError("it does not fit")
            loaded.append(arguments)
            name = f"M{len(loaded)}"
            return scripted_model(tmp_path / name, lambda text: prompts.append(text) or name)

        (tmp_path / "lines").write_text("\n".join(lines))
        with monkeypatch.context() as patch, (tmp_path / "lines").open() as stdin:
            patch.setattr(command, "load_model", load)
            patch.setattr(forerun.Model, "close", lambda self: log.append("close") or close(self))
            patch.setattr(sys, "stdin", stdin)
            status = main(["chat", *map(str, flags)])
        turns = [re.findall(r"(?s)>\w+\n(.*?)<\|im_end", prompt) for prompt in prompts]
        err = capsys.readouterr().err
        return SimpleNamespace(status=status, err=err, turns=turns, log=log, loaded=loaded)

    return run


def test_a_switch_keeps_the_conversation_and_holds_one_model(chat, long_folder):
    done = chat(["One", f"/model {long_folder}", "Two"], "--threads=1", "--draft-model=small")
    assert (done.status, done.turns[1]) == (0, ["One", "M1", "Two"])
    assert done.log == ["load", "close", "load", "close"]
    second = done.loaded[1]
    assert (second.model, second.threads, second.draft_model) == (str(long_folder), 1, None)
    assert "--draft-model stays with" in done.err


def test_a_fault_in_the_headers_leaves_the_model_loaded(chat, tmp_path):
    byte_tokenizer(tmp_path / "base", None)
    save_model(tmp_path / "base", random_model())
    done = chat(["One", "/model ./absent.gguf", "/model ./base", "Two"])
    assert (done.status, done.turns[1], done.log) == (1, ["One", "M1", "Two"], ["load", "close"])
    assert "absent.gguf" in done.err and "no usable chat template" in done.err


def test_after_a_failed_load_the_old_model_comes_back(chat, long_folder):
    done = chat(["One", f"/model {long_folder}", "Two", "/set top_k"], "-m", "poet", failing=2)
    assert done.turns[1] == ["Rhyme.", "One", "M1", "Two"]
    assert done.loaded[1].model == done.loaded[0].model
    assert "does not fit" in done.err and "top_k = 7" in done.err


def test_presets_bring_and_take_their_own(chat, tiny_folder):
    lines = ["One", "/set min_p 0.1", "/model clerk", "/set", "Two", f"/model {tiny_folder}", "3"]
    done = chat(lines, "-m", "poet", "--seed=4")
    assert [turns[0] for turns in done.turns] == ["Rhyme.", "File.", "One"]
    for line in ("temperature = 0.0", "top_k = (default)", "min_p = 0.1", "seed = 4"):
        assert f"\n{line}\n" in done.err
    assert "the preset clerk: logprobs" in done.err
    assert done.log == ["load", "close"]  # they share their model


def test_the_users_system_message_beats_a_presets(chat, tmp_path):
    done = chat(["/system Mine.", "/model clerk", "One", "/save chat.json"], "-m", "poet")
    assert done.turns == [["Mine.", "One"]] and "in place of the preset's" in done.err
    done = chat(["Two"], "-m", "poet", "--load=chat.json")
    assert done.turns[0][0] == "Mine." and "in place of the preset's" in done.err


@pytest.mark.usefixtures("smollm2")
def test_the_choices_are_listed(chat, tiny_folder):
    err = chat(["/model"], "-m", "poet").err
    assert f"The model is poet ({tiny_folder})" in err
    assert "\n  clerk (" in err and f"\n  {SMOLLM2}\n" in err


def test_a_file_goes_with_the_next_message_only(chat, tmp_path):
    (tmp_path / "a b").write_text("Café\n", encoding="utf-16")
    (tmp_path / "c").write_text("See")
    done = chat(["/file a\\ b", "One", "Two", "/file 'a b'"], "--file=c")
    first = "c:\n```\nSee\n```\n\na b:\n```\nCafé\n```\n\nOne"
    assert done.turns == [[first], [first, "M1", "Two"]]
    assert "Never sent, for lack of a message: a b" in done.err


def test_files_that_cannot_be_sent(chat, tmp_path):
    (tmp_path / "long").write_text("7" * 9000)
    (tmp_path / "binary").write_bytes(b"\x7fELF\2\1\1\0\0\0")
    done = chat(
        ["/file absent", "/file -", "/file binary", "/file long", "One", "/unset file", "/retry"]
    )
    assert (done.status, done.turns) == (1, [["One"]])
    assert done.err.count("No such file") == 2 and "is binary data" in done.err
    assert "Still attached: long" in done.err


def test_run_on_a_terminal_is_a_chat(config, tmp_path):
    (tmp_path / "notes.txt").write_text("Text")
    arguments = [*FORERUN, "run", "clerk", "--max-tokens=2", "--threads=1", "--no-history"]
    screen = Terminal(arguments, {})
    try:
        screen.wait_for_prompt(after="the preset clerk: logprobs")
        for keys, shown in (
            ("/model po\t", "/model poet"),
            ("\r/file not\t", "now the preset's.*/file notes.txt"),
            ("\rHi\r", "2 tokens"),
            ("/save chat.json\r", "Saved 3 messages"),
        ):
            screen.press(keys)
            screen.wait_for(shown)
    finally:
        screen.close()
    said = [message["content"] for message in json.loads((tmp_path / "chat.json").read_text())]
    assert said[:2] == ["Rhyme.", "notes.txt:\n```\nText\n```\n\nHi"]
