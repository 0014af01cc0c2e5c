"""Runs each example as a user would, on a real model."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.tiny import SMOLLM2

import forerun

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
DOCUMENTS = {
    "office.txt": "The office opens at 8 in the morning.\n\nThe guest wifi password is tulip42.\n",
    "staff/pets.md": "# Pets\r\n\r\nOur office cat is called Biscuit. She sleeps on the printer.",
    "staff/travel.md": "Book trains at least a week ahead. " * 200,
    "empty.txt": "",
}
QUESTIONS = ["What is the office cat called?", "What is the guest wifi password?"]
OUTPUTS = {  # a pattern for all that each prints
    "ask_documents": (
        r"(?s:.*Biscuit.*)\nSources: staff/pets\.md.*\n(?s:.*tulip42.*)\nSources: office\.txt.*\n"
    ),
    "async_streams": r".*France\? .*Paris.*\n.*Italy\? .*Rome.*\nThe story was cancelled\.\n",
    "batch": (
        r"France: Paris\nJapan: Tokyo\nCounting: 5, 6, 7, 8,\n"
        r"Too long: failed, .*context is 256.*\n"
    ),
    "openai_client": r".*Paris.*\n",
    "streaming": (
        r"(?s:.*blue.*)\n\n\d+ tokens read, \d+ written\n"
        r"first after \d+ ms, [\d.]+ a second in all\n\d+ of \d+ guesses kept\n"
    ),
    "structured_output": r"name: Maria\nage: 34\npet: cat\n",
    "tool_calls": r"get_weather\('Paris'\) -> sunny, 23 C\n(?s:.*sunny.*)\n",
}
each_example = pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)


@each_example
def test_output(example, tmp_path):
    arguments = [SMOLLM2]
    if example.stem == "ask_documents":
        (tmp_path / "staff").mkdir()
        for name, text in DOCUMENTS.items():
            (tmp_path / name).write_text(text)
        arguments = [".", *QUESTIONS, "--model", SMOLLM2]
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", example, *arguments],
        cwd=tmp_path,
        env=os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert re.fullmatch(OUTPUTS[example.stem], done.stdout), done.stdout
    assert not re.search("Traceback|Warning", done.stderr), done.stderr


@each_example
def test_only_public_names_are_used(example):
    source = example.read_text()
    assert set(re.findall(r"\bforerun\.(\w+)", source)) <= set(forerun.__all__)
    attributes = [n.attr for n in ast.walk(ast.parse(source)) if isinstance(n, ast.Attribute)]
    assert not [name for name in attributes if name.startswith("_")]
