"""`forerun run`, attached files, and piped input."""

import gzip
import os
import re
import sys

import pytest
from support.scripted import scripted_model

from forerun._cli import chat, generate, main


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the status, the turns that a scripted model was sent, and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b""):
        prompts = []

        def load(_):
            return scripted_model(tmp_path / "model", lambda text: prompts.append(text) or "Yes")

        for command in (generate, chat):
            monkeypatch.setattr(command, "load_model", load)
        if isinstance(stdin, bytes):
            reader, writer = os.pipe()
            os.write(writer, stdin)
            os.close(writer)
            stdin = reader
        with os.fdopen(stdin) as file:
            monkeypatch.setattr(sys, "stdin", file)
            capsys.readouterr()
            status = main([arguments[0], "-q", *arguments[1:]])
            run.unread = b"" if run.stays_open else file.buffer.read()
        turns = [
            turn for p in prompts for turn in re.findall(r"(?s)>\w+\n(.*?)<\|im_end", p) or [p]
        ]
        return status, turns, capsys.readouterr().err

    run.stays_open = False
    return run


@pytest.mark.parametrize(
    ("arguments", "stdin", "turns"),
    [
        (["m", "Why", "--seed=1", "is", "it", "-5"], b"", ["Why is it -5"]),
        (["m", "--", "explain", "ls", "-q", "--all"], b"", ["explain ls -q --all"]),
        (["m", "--seed", "1", "--", "-l", "means"], b"", ["-l means"]),
        (["m"], b"One\r\ntwo\r\n", ["One\ntwo"]),
        (["-m", "m", "--system=Be odd"], b"Text", ["Be odd", "Text"]),
        (["m", "Sum up"], b"Text\n", ["Text\n\nSum up"]),
        (["m", "-"], b"Text\n", ["Text"]),
        (["m", "Sum up", "--file", "-"], b"Text\n", ["standard input:\n```\nText\n```\n\nSum up"]),
    ],
)
def test_the_prompt_is_joined_with_the_pipe(run, arguments, stdin, turns):
    assert run("run", *arguments, stdin=stdin) == (0, turns, "")


def test_with_neither_it_is_a_chat(run):
    status, turns, err = run("run", "m")
    assert (status, turns) == (0, []) and "the chat ends at once" in err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "name a model"),
        (["run", "a", "-m", "b"], "needs no -m"),
        (["run", "m", "--json"], "--json is not for a chat"),
        (["run", "m", "--logprobs=0"], "--logprobs is not for a chat"),
        (["run", "m", "Hi", "--load=chat.json"], "--load is for a chat"),
        (["generate", "-", "--file=-"], "only once"),
        (["generate", "--file=-"], "the prompt is empty"),
        (["chat", "--file=-"], "give --file a file"),
    ],
)
def test_wrong_usage(run, arguments, words):
    status, turns, err = run(*arguments)
    assert (status, turns) == (2, []) and words in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_are_framed(run, tmp_path, encoding):
    (tmp_path / "a.md").write_text("Café\n```\nx\n```\n", encoding=encoding, newline="\r\n")
    (tmp_path / "b c").write_text("  two")
    framed = "a.md:\n````\nCafé\n```\nx\n```\n````\n\nb c:\n```\n  two\n```\n\nWell?"
    assert run("generate", "Well?", "--file=a.md", "--file", "b c") == (0, [framed], "")


def test_files_with_other_prompts(run, tmp_path):
    (tmp_path / "a").write_text("Text\n")
    (tmp_path / "empty").touch()
    assert run("generate", "--file=a")[1] == ["a:\n```\nText\n```"]
    assert run("generate", "--file=a", stdin=b"Well?") == (0, ["a:\n```\nText\n```\n\nWell?"], "")
    assert run("generate", "So", "--file=a", "--raw")[1] == ["Text\n\nSo"]
    assert run("generate", "So", "--file=empty")[2] == "note: empty is empty\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (gzip.compress(b"Text", mtime=0), "is binary data"),
        (b"SQLite format 3\0\x10\0\x01\x01", "is binary data"),
        ("Café noir".encode("cp1252"), "save it as UTF-8"),
    ],
)
def test_what_is_not_text_is_refused(run, tmp_path, data, words):
    (tmp_path / "a").write_bytes(data)
    for done in (run("generate", "Hi", "--file=a"), run("run", "m", "Hi", stdin=data)):
        assert done[:2] == (1, []) and words in done[2]


@pytest.mark.parametrize("is_file", [False, True])
def test_unread_input_is_noted_and_left(run, tmp_path, is_file):
    (tmp_path / "lines").write_bytes(b"next\n")
    stdin = os.open("lines", os.O_RDONLY) if is_file else b"next\n"
    status, turns, err = run("generate", "Hi", stdin=stdin)
    assert (status, turns, run.unread) == (0, ["Hi"], b"next\n")
    assert err.count("left unread") == 1 and "--file -" in err


def test_no_input_gets_no_note_and_no_wait(run):
    reader, writer = os.pipe()
    run.stays_open = True
    for stdin in (b"", os.open(os.devnull, os.O_RDONLY), reader):
        assert run("generate", "Hi", stdin=stdin) == (0, ["Hi"], "")
    os.close(writer)


def test_input_that_comes_late_is_noted(run, monkeypatch):
    reader, writer = os.pipe()
    run.stays_open = True
    monkeypatch.setattr(generate, "write_text", lambda _: os.write(writer, b"late"))
    assert run("generate", "Hi", stdin=reader)[2].count("left unread") == 1
    os.close(writer)


def test_nohup_leaves_nothing_to_read(tiny_folder, monkeypatch):
    with os.fdopen(os.open(os.devnull, os.O_WRONLY)) as unreadable:
        monkeypatch.setattr(sys, "stdin", unreadable)
        assert main(["run", str(tiny_folder), "Hi", "--max-tokens=1"]) == 0
