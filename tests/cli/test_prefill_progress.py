"""The bar for a long prompt. The model waits until the bar is seen, so nothing here is timed."""

import io
import sys
import threading

import pytest
from support.engine import loop_of
from support.scripted import scripted_model
from support.terminal import seen

from forerun import _progress
from forerun._cli import chat, generate, main

PROMPT = "7" * 150


class Screen(io.StringIO):
    """Standard error, on a terminal."""

    def __init__(self):
        super().__init__()
        self.moved = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "| 64 of " in text:
            self.moved.set()
        return super().write(text)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(*arguments, held):
        screen, model = Screen(), scripted_model(tmp_path, "Yes", prefill_chunk=64)
        backend = loop_of(model)._backend
        submit = backend.submit

        def submit_once_seen(spans):
            if held and spans[0].start == 64:
                screen.moved.wait(60)
            return submit(spans)

        backend.submit = submit_once_seen
        for command in (generate, chat):
            monkeypatch.setattr(command, "load_model", lambda _: model)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(PROMPT.encode())))
        monkeypatch.setattr(sys, "stderr", screen)
        capsys.readouterr()
        assert main(list(arguments)) == 0
        return capsys.readouterr().out, screen.getvalue()

    return run


@pytest.mark.parametrize(
    ("command", "answer"),
    [
        (["generate"], "Yes\n"),
        (["run", "m", "--num-samples=2"], "Yes\n\nYes\n"),
        (["chat"], "Yes\n"),
    ],
)
def test_it_shows_and_leaves_no_trace(run, monkeypatch, command, answer):
    monkeypatch.setattr(_progress, "_NOTICEABLE_SECONDS", 0.01)
    out, err = run(*command, "-q", "--progress", held=True)
    assert (out, seen(err)) == (answer, "")
    assert "Reading the prompt" in err and "| 64 of 169 tokens" in err


@pytest.mark.parametrize(
    ("flag", "seconds"), [("-q", 0), ("--no-progress", 0), ("--progress", 600)]
)
def test_it_stays_away_when_unwanted_or_the_wait_is_short(run, monkeypatch, flag, seconds):
    monkeypatch.setattr(_progress, "_NOTICEABLE_SECONDS", seconds)
    out, err = run("generate", flag, held=False)
    assert out == "Yes\n" and "Reading" not in err
