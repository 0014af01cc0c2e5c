"""`forerun serve` as a process, and other people's programs against it."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support.command import assert_one_line_error, forerun_command
from support.encoders import bert, cross_encoder
from support.engine import wait_until
from support.infill import infill_folder
from support.server import CHAT, COMPLETIONS, error_of, serve_command
from support.tiny import SMOLLM2, byte_tokenizer, random_model, save_model, user

from forerun import ForerunError
from forerun._cli import main, serving
from forerun._server.listening import Address

GENERATING = [
    *(CHAT, COMPLETIONS, "/v1/responses", "/v1/messages", "/api/chat", "/api/generate", "/infill"),
    *("/v1/messages/count_tokens", "/api/show", "/tokenize"),
]
EXAMPLE = Path(__file__).parents[2] / "examples/lm-eval"
DIRECT = {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}


def test_flags_the_key_and_sigterm(tiny_folder, tmp_path):
    opened, browser = tmp_path / "opened", tmp_path / "browser"
    browser.write_text(f'#!/bin/sh\necho "$1" > "{opened}"\n')
    browser.chmod(0o700)
    flags = "--max-tokens", 7, "--ignore-eos", "--context", 500, "--open"
    environment = {"BROWSER": str(browser)}
    with serve_command(tiny_folder, *flags, key="test-key", environment=environment) as site:
        assert "warning" not in site.said and "test-key" not in site.said
        wait_until(lambda: opened.exists() and opened.read_text() == site.url + "\n")
        error_of(site.http.get("/v1/models", headers={"Authorization": ""}), 401)
        assert site.chat(user("a")).usage.completion_tokens == 7

        stream = site.chat(user("a"), stream=True, n=8, max_tokens=1000)
        site.process.send_signal(signal.SIGTERM)
        endings = [chunk.timings for chunk in stream if chunk.choices[0].finish_reason]
        assert [t["prompt_tokens"] + t["generated_tokens"] for t in endings] == [500] * 8
        assert site.process.wait(60) == 0
        assert "Traceback" not in site.process.stderr.read()


def test_ctrl_c_ends_it_quietly(tiny_folder):
    with serve_command(tiny_folder) as site:
        assert site.http.get("/health").json() == {"status": "ok"}
        site.process.send_signal(signal.SIGINT)
        assert (site.process.wait(60), site.process.stderr.read()) == (130, "")


def test_it_says_at_the_start_that_a_model_cannot_chat(tmp_path):
    byte_tokenizer(tmp_path, None)
    with serve_command(save_model(tmp_path, random_model())) as site:
        assert "no usable chat template; use /v1/completions" in site.said
        assert site.http.post(COMPLETIONS, json={"prompt": "a"}).status_code == 200


def test_a_port_in_use_is_found_before_the_model_is_loaded(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = forerun_command("serve", "-m", tmp_path, "--port", taken.getsockname()[1])
    assert_one_line_error(done, 1, "cannot listen", "--port")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--port", "65536"], "--port"),
        (["--api-key", ""], "API key"),
        (["--keep-alive", "soon"], "such as 90s"),
        (["--max-memory", "0"], "such as 12G"),
        (["--allow-origin", "localhost:3000"], "a scheme and a host"),
        (["--allow-host", "http://desk/"], "must be a name"),
        (["--all", "--draft-model", "other"], "put it in a preset"),
        (["--logit-bias", '{"9999": 1}'], "9999"),
        (["--regex", "("], "regex"),
        (["--chat-template-kwargs", '{"tools": []}'], "cannot set 'tools'"),
    ],
)
def test_wrong_flags_stop_it_at_the_start(tiny_folder, capsys, monkeypatch, flags, words):
    monkeypatch.setattr(serving, "_PATIENCE_SECONDS", 600)
    assert main(["serve", "-m", str(tiny_folder), "--port", "0", *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize(
    ("flags", "place", "warns"),
    [
        ([], "127.0.0.1", False),
        (["--host", "0.0.0.0"], "0.0.0.0", True),
        (["--host", "0.0.0.0", "--api-key", "test-key"], "0.0.0.0", False),
    ],
)
def test_leaving_loopback_without_a_key_warns(monkeypatch, capsys, flags, place, warns):
    def stop_before_binding(address):
        raise ForerunError(f"would bind {address.place[0]}")

    monkeypatch.setattr(Address, "bind", stop_before_binding)
    monkeypatch.delenv("FORERUN_API_KEY", raising=False)
    assert main(["serve", *flags]) == 1
    said = capsys.readouterr().err
    assert f"would bind {place}" in said
    assert ("no API key" in said) == warns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "routes"),
    [
        (infill_folder, GENERATING),
        (bert, ["/v1/embeddings", "/embedding", "/api/embed", "/api/embeddings"]),
        (lambda folder: cross_encoder(folder, "bert"), ["/v1/rerank"]),
    ],
    ids=["completion", "embedding", "rerank"],
)
def test_schemathesis_finds_no_server_error(tmp_path, make, routes):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance"
    (tmp_path / "model").mkdir()
    folder = make(tmp_path / "model")
    with ThreadPoolExecutor(1) as pool, serve_command(folder, "--context", 128) as site:
        log = pool.submit(site.process.stderr.read)
        description = site.http.get("/openapi.json").json()
        # It may be left out after an earlier response, and then most cases would lack it.
        description["components"]["schemas"]["ResponsesRequest"]["required"] = ["input"]
        # Any value for it is refused here, and the other routes have the same field.
        del description["components"]["schemas"]["ResponsesRequest"]["properties"]["lora"]
        description["components"]["schemas"]["RerankRequest"]["required"] += ["documents"]
        (tmp_path / "openapi.json").write_text(json.dumps(description))
        command = [Path(sys.executable).with_name("schemathesis"), "run", "openapi.json"]
        command += ["--url", site.url, "--checks", f"{checks},response_schema_conformance"]
        command += ["--max-examples", "30", "--seed", "1", "--phases", "examples,coverage,fuzzing"]
        if routes is GENERATING:
            command += ["--exclude-path-regex", "embed|rerank"]
        else:
            command += ["--include-path-regex", f"^({'|'.join(routes)})$"]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | DIRECT, capture_output=True, timeout=400
        )
        assert done.returncode == 0, done.stdout.decode()
        assert site.metric("forerun_errors_total", status="500") == 0
        site.process.terminate()
        said = log.result()
    assert "Traceback" not in said
    for route in routes:
        counts = [said.count(f"POST {route} {status}") for status in (200, 400)]
        assert min(counts) >= 10, (route, counts)


@pytest.mark.slow
def test_lm_eval_scores_as_transformers_does(tmp_path, smollm2_reference):
    with serve_command(SMOLLM2, "--quant", "none") as site:
        command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--model_args"]
        command += [f"base_url={site.url}/v1/completions,model=any,tokenizer_backend=remote"]
        command += ["--include_path", ".", "--tasks", "everyday_choice,everyday_answer"]
        command += ["--batch_size", "8", "--log_samples", "--output_path", tmp_path]
        offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "datasets")}
        done = subprocess.run(
            command,
            cwd=EXAMPLE,
            env=os.environ | DIRECT | offline,
            capture_output=True,
            timeout=400,
        )
    assert done.returncode == 0, done.stderr.decode()

    def samples(task):
        (path,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    choices, answers = samples("everyday_choice"), samples("everyday_answer")
    assert len(choices) == len(answers) == 12
    for sample in choices[:4]:
        for given, (logprob, _) in zip(
            sample["arguments"].values(), sample["filtered_resps"], strict=True
        ):
            start = len(tokenizer.encode(given["arg_0"]))
            ids = tokenizer.encode(given["arg_0"] + given["arg_1"])
            with torch.no_grad():
                rows = smollm2_reference(torch.tensor([ids])).logits[0].log_softmax(-1)
            expected = sum(rows[at - 1, ids[at]].item() for at in range(start, len(ids)))
            assert float(logprob) == pytest.approx(expected, abs=0.05)
    assert sum(sample["acc"] for sample in choices) >= 9  # chance would give 4
    assert sum(sample["exact_match"] for sample in answers) >= 4
