"""Constraints, tools and reasoning on the command line."""

import json

import pytest
from support.command import assert_one_line_error, forerun_command
from support.scripted import scripted_model

from forerun._cli import generate, main

SCHEMA = {"enum": [{"café": 1}]}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("now", "where")]


@pytest.fixture
def run(tiny_folder, capsys):
    def run(*flags):
        status = main(["generate", "Hi", "-m", str(tiny_folder), "--threads=1", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("encoding", [None, "utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("flag", "value", "answer"),
    [
        ("--json-schema", json.dumps(SCHEMA, indent=1, ensure_ascii=False), '{"café": 1}\n'),
        ("--grammar", '# One word\nroot ::= "café"\n', "café\n"),
    ],
)
def test_a_value_or_a_file(run, tmp_path, flag, value, answer, encoding):
    if encoding:
        (path := tmp_path / "a file").write_text(value, encoding=encoding, newline="\r\n")
    assert run("-q", "--temperature=0", flag, path if encoding else value) == (0, answer, "")


def test_a_named_tool(run):
    flags = ["-q", "--tools", json.dumps(TOOLS), "--tool-choice", "where"]
    assert run(*flags) == (0, '{"name": "where", "arguments": {}}\n', "")
    assert json.loads(run(*flags, "--json")[1])["finish_reason"] == "tool_calls"


def test_a_call_takes_one_line(run, tmp_path, monkeypatch):
    script = '<tool_call>{"name": "f", "arguments": {\n  "a": "x\\n  y"\n}}</tool_call>'
    monkeypatch.setattr(
        generate, "load_model", lambda _: scripted_model(tmp_path, script, "hermes")
    )
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    (line,) = run("-q", "--tools", json.dumps([tool]))[1].splitlines()
    assert json.loads(line) == {"name": "f", "arguments": {"a": "x\n  y"}}


@pytest.mark.parametrize("samples", [1, 2])
def test_reasoning_stays_out_of_standard_output(run, tmp_path, monkeypatch, samples):
    calls = [f'{{"name": "{name}", "arguments": {{}}}}' for name in ("now", "where")]
    script = "<think>Hm\x1b[2J</think>Sure." + "".join(f"<tool_call>{c}</tool_call>" for c in calls)
    monkeypatch.setattr(
        generate, "load_model", lambda _: scripted_model(tmp_path, script, "hermes")
    )
    flags = ["--tools", json.dumps(TOOLS), "--num-samples", samples]
    status, out, err = run(*flags)
    assert (status, out) == (0, "\n".join([f"Sure.\n{calls[0]}\n{calls[1]}\n"] * samples))
    assert err.count("thinking: Hm\ufffd[2J\n") == err.count("finish: tool_calls") == samples
    assert run(*flags, "-q") == (0, out, "")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--json-schema", "absent.json"], ["--json-schema", "cannot read absent.json"]),
        (["--json-schema", '{"type": }'], ["--json-schema", "line 1 column 10"]),
        (["--json-schema", '{"type": "text"}'], ["does not compile", "text"]),
        (["--tools", __file__], ["--tools", "what is in", "line 1"]),
        (["--tools", json.dumps(TOOLS), "--raw"], ["--raw"]),
    ],
)
def test_mistakes_take_one_line(tiny_folder, flags, words):
    assert_one_line_error(forerun_command("generate", "Hi", "-m", tiny_folder, *flags), 2, *words)


@pytest.fixture
def prompts(tmp_path, monkeypatch):
    """What a scripted model was asked. It thinks if the template has opened a thought."""
    asked = []

    def answer(prompt):
        asked.append(prompt)
        return "Let me see.</think>\n\nYes" if prompt.endswith("<think>\n") else "Yes"

    monkeypatch.setattr(
        generate, "load_model", lambda _: scripted_model(tmp_path, answer, "hermes")
    )
    return asked


def test_effort_and_its_limit(run, prompts):
    assert run("-q", "--reasoning-effort=none") == (0, "Yes\n", "")
    assert prompts[-1].endswith("<think>\n\n</think>\n\n")
    _, _, err = run("--reasoning-effort=low", "--max-reasoning-tokens=3", "--max-tokens=9")
    assert "thinking: Let\n" in err and "(3 of reasoning)" in err


def test_going_on_with_an_answer(run, prompts):
    assert run("-q", "--assistant", "Well: ") == (0, "Yes\n", "")
    assert prompts[-1].endswith("Hi<|im_end|>\n<|im_start|>assistant\nWell: ")
    status, _, err = run("--continue-final-message")
    assert status == 2 and "add --assistant" in err


def test_a_variable_that_the_template_never_reads_is_noted(run, prompts):
    note = "note: in chat_template_kwargs, the chat template never reads 'thinking'\n"
    assert run("-q", "--chat-template-kwargs", '{"thinking": false}') == (0, "Yes\n", note)
