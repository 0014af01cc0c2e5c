import json
import os
import pty
import signal
import subprocess

import pytest
from support.command import FORERUN, assert_one_line_error, forerun_command
from support.tiny import SMOLLM2, byte_tokenizer, chain_model, user

SEEDED = "--seed=3", "--max-tokens=12", "--quant=none"


@pytest.fixture
def generate(tiny_folder):
    return lambda *arguments, **more: forerun_command(
        "generate", "-m", tiny_folder, *arguments, **more
    )


def test_an_answer_and_where_the_time_went(smollm2):
    question = "What is the capital of France?"
    done = forerun_command("generate", question, "-m", SMOLLM2, "--temperature", 0)
    assert done.stdout == smollm2.generate(user(question), temperature=0).text + "\n"
    for word in (
        "load",
        "first token",
        "queue",
        "tokenize",
        "prefill",
        "decode",
        "sampling",
        "total",
    ):
        assert word in done.stderr


def test_flags_mean_what_the_settings_mean(generate, tiny):
    flags = ["--frequency-penalty", "-0.5", "--logit-bias", '{"9": 3}', "--lookahead", "2,3,2"]
    flags += ["--stop", "zz", "--stop", "yy", "--logprobs=2", "--ignore-eos", "--no-prefix-cache"]
    done = generate(
        "Hi", "--system", "Be odd", "--json", "--num-samples=2", "--cache-bytes=1M", *SEEDED, *flags
    )
    chat = [{"role": "system", "content": "Be odd"}, *user("Hi")]
    settings = {"frequency_penalty": -0.5, "logit_bias": {9: 3}, "logprobs": 2, "ignore_eos": True}
    expected = tiny.generate_batch([chat], n=2, seed=3, max_tokens=12, **settings)
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line | {"stats": 0} for line in lines] == [r.to_dict() | {"stats": 0} for r in expected]
    assert (list(lines[0]["stats"]), done.stderr) == (list(expected[0].stats.to_dict()), "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_from_a_file_or_a_pipe(generate, tiny, tmp_path, encoding):
    expected = tiny.generate("né\nx", seed=3, max_tokens=12).text + "\n"
    data = "né\r\nx\r\n".encode(encoding)
    (tmp_path / "prompt").write_bytes(data)
    assert generate("--raw", "-q", "--prompt-file", tmp_path / "prompt", *SEEDED).stdout == expected
    piped = generate("--raw", "-q", *SEEDED, input=data)
    assert (piped.stdout, piped.stderr) == (expected, "")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["Hi", "--temperature", "nan"], 2, ["temperature", "nan"]),
        (["Hi", "--top-k", "many"], 2, ["--top-k", "whole number"]),
        (["Hi", "--temp", "1"], 2, ["--temp", "--help"]),
        (["Hi", "--lookahead", "4,1,4"], 2, ["lookahead"]),
        (["Hi", "--raw", "--system", "x"], 2, ["--system"]),
        (["Hi", "--prompt-file", "x"], 2, ["not both"]),
        (["Hi", "--logprobs", "1"], 2, ["--json"]),
        (["Hi", "--num-samples", "0"], 2, ["--num-samples"]),
        ([" "], 2, ["empty"]),
        ([], 2, ["empty"]),
        (["--prompt-file", "absent.txt"], 1, ["absent.txt", "No such file"]),
        (["Hi", "-m", "absent.gguf"], 1, ["absent.gguf"]),
        (["x" * 700, "--raw"], 1, ["700", "600"]),
    ],
)
def test_bad_input_gets_one_line(generate, arguments, status, words):
    assert_one_line_error(generate(*arguments), status, *words)


def test_usage():
    assert_one_line_error(forerun_command("generat"), 2, "generate")
    assert forerun_command().returncode == 2
    assert "--frequency-penalty" in forerun_command("generate", "--help").stdout


def endless(*flags):
    command = [*FORERUN, "generate", "Hi", "-m", SMOLLM2, "--ignore-eos", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


@pytest.mark.usefixtures("smollm2")
def test_ctrl_c():
    with endless() as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[1].strip(), process.returncode) == (b"", 130)


@pytest.mark.usefixtures("smollm2")
def test_a_closed_pipe_ends_quietly():
    with endless() as process:
        process.stdout.read(1)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_escape_sequences_reach_a_pipe_but_not_a_terminal(tmp_path):
    chain_model(tmp_path, byte_tokenizer(tmp_path).encode(">\x1b[2J").ids)
    arguments = ["generate", ">", "-m", str(tmp_path), "--raw", "-q", "--temperature=0"]
    assert forerun_command(*arguments).stdout == "\x1b[2J\n"
    screen, terminal = pty.openpty()
    subprocess.run([*FORERUN, *arguments], stdout=terminal, check=True)
    assert os.read(screen, 100).decode() == "\ufffd[2J\r\n"


def test_bench(tiny_folder):
    arguments = "bench", "-m", tiny_folder, "--prompt-tokens=20", "--max-tokens=8", "--repeats=1"
    figures = json.loads(forerun_command(*arguments, "--json").stdout)
    assert min(figures[key] for key in ("prefill_tps", "decode_tps", "memory_gb_per_second")) > 0
    assert "GB/s" in forerun_command(*arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "hint"),
    [
        (["genrate"], 2, "did you mean generate?"),
        (["generate", "Why", "is", "it"], 2, "put the prompt in quotes"),
        (["generate", "a", "--temp", "1"], 2, "did you mean --temperature?"),
        (["generate", "a", "--max_tokens=1"], 2, "did you mean --max-tokens?"),
        (["chat", "owner/model"], 2, "name a model with -m"),
        (["info", "https://huggingface.co/some/model/tree/main"], 1, "such as some/model"),
    ],
)
def test_a_newcomers_mistake_gets_its_remedy(arguments, status, hint):
    assert_one_line_error(forerun_command(*arguments), status, hint)


def test_help_is_a_command_too():
    assert (
        forerun_command("help", "serve").stdout == forerun_command("serve", "--help").stdout != ""
    )
