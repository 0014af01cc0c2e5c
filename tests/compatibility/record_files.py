"""Has the installed Forerun write the files that later versions must open, into a new folder:

PYTHONPATH=tests python -m compatibility.record_files FOLDER [chat] [page] [batch] [exports]
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from support.browser import chromium
from support.command import FORERUN, forerun_command
from support.server import serve_command
from support.tiny import random_model, save_model, user

import forerun
from compatibility.talker import write_talker

JOB_FLAGS = ["--quant", "none", "--system", "Sé breve.", "--max-tokens", 12, "--temperature", 1.1]
JOB_FLAGS += ["--stop", "END", "--stop", "##", "--logit-bias", '{"70": 2}', "--context", 128]
_REQUESTS = [
    {"id": "sky", "prompt": "Why is the sky blue?"},
    {"messages": user("Nommez un bateau, s’il vous plaît."), "top_k": 20, "logprobs": 1},
    {"prompt": "A misspelt key", "max_token": 3},
    {"id": {"row": [4]}, "prompt": [5, 6, 7], "seed": 99},
    {"id": "torn", "prompt": "世界"},
    {"prompt": "The same twice"},
    {"prompt": "The same twice"},
    {"prompt": "Too long. " * 20},
    {"id": 9.5, "prompt": "Its own seed", "seed": 0, "repetition_penalty": 1.3, "top_p": 0.9},
    {"prompt": "Digits", "regex": "[0-9]{4}"},
]
_EXPORTS = {
    "plain.onnx": [],
    "sampler.onnx": ["--include-sampler"],
    "plain.pte": [],
    "sampler.pte": ["--include-sampler"],
}
_GENERATIONS = [
    {"prompt": "Once upon a time", "temperature": 0, "repetition_penalty": 1.3},
    {"prompt": user("Grüße!"), "seed": 5, "temperature": 1.2, "top_k": 20, "top_p": 0.9},
]
_PAGE_SETTINGS = {"temperature": 0.3, "max_tokens": 20, "top_p": 0.9, "top_k": 30, "min_p": 0.01}
_PAGE_SETTINGS |= {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.4}
_PAGE_SETTINGS |= {"seed": 0, "speculate": "ngram"}


def _run(*arguments, **keywords):
    done = forerun_command(*arguments, **keywords)
    assert done.returncode == 0, done.stderr


def _write_json(path, value):
    path.write_bytes(f"{json.dumps(value, ensure_ascii=False, indent=1)}\n".encode())


def _model(folder):
    if not (folder / "model").exists():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        model = random_model(**sizes, tie_word_embeddings=True)
        save_model(folder / "model", model.to(torch.float16))
    return folder / "model"


def chat(folder, scratch):
    lines = [
        "¿Qué tal? 👋",
        '"""',
        "Two lines,",
        'one "quoted"',
        '"""',
        f"/save {folder}/chat.json",
    ]
    flags = "-m", write_talker(scratch), "--system", "Sé breve."
    _run("chat", *flags, input="\n".join(lines).encode())


def page(folder, scratch):
    with serve_command(write_talker(scratch), "--context", 128) as site, chromium() as browser:
        tab = browser.new_page()
        tab.goto(site.url)

        def configure(**settings):
            tab.click("#open-settings")
            tab.get_by_role("button", name="Clear all").click()
            for name, value in settings.items():
                field = tab.locator(f"[name={name}]")
                (field.select_option if name == "speculate" else field.fill)(str(value))
            tab.get_by_role("button", name="Done").click()

        def ask(text):
            answer = tab.locator(".answer").nth(tab.locator(".answer").count())
            tab.fill("#message", text)
            tab.click("#send")
            answer.locator(".foot").wait_for()

        configure(system="Sé breve.", **_PAGE_SETTINGS)
        ask("¿Qué tal? 👋")
        ask("Two\nlines")
        tab.click("#new-chat")
        configure(max_tokens=2)
        ask("Cut short")
        configure(speculate="draft")
        ask("This one fails")
        tab.click("#new-chat")
        configure()
        for number in range(4):
            ask(f"Fill the context, {number}")
        tab.select_option("#theme", "dark")
        tab.check("#tint")
        _write_json(folder / "page-store.json", tab.evaluate("({...localStorage})"))


def batch(folder, scratch):
    """A limit on the size of files stops the job in its fifth record, as a full disk would."""
    job, model = folder / "batch", _model(folder)
    job.mkdir()
    lines = [json.dumps(request, ensure_ascii=False) for request in _REQUESTS]
    (job / "in.jsonl").write_bytes("\n".join([*lines[:2], "", *lines[2:], "not JSON\n"]).encode())
    arguments = ["batch", "-m", model, *JOB_FLAGS, job / "in.jsonl"]
    _run(*arguments, scratch / "trial.jsonl")
    limit = len(b"".join((scratch / "trial.jsonl").read_bytes().splitlines(True)[:4])) + 150
    subprocess.run(
        [*FORERUN, *map(str, arguments), job / "out.jsonl"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
    )
    for name in ("out.jsonl", "out.jsonl.resume"):
        shutil.copy(job / name, scratch)
    _run(*arguments, scratch / "out.jsonl")
    shutil.copy(scratch / "out.jsonl", job / "finished.jsonl")


def exports(folder, scratch):
    (folder / "exports").mkdir()
    given = {}
    for name, flags in _EXPORTS.items():
        _run("export", folder / "exports" / name, "-m", _model(folder), "--context", 64, *flags)
        with forerun.load(folder / "exports" / name) as model:
            requests = [{**request, "max_tokens": 16} for request in _GENERATIONS]
            given[name] = [[request, model.generate(**request).tokens] for request in requests]
    (folder / "export-tokens.json").write_text(json.dumps(given) + "\n")


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    for write in (chat, page, batch, exports):
        if write.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as temporary:
                write(target, Path(temporary))
