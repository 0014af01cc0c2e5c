"""Exports as their own runtimes see them, for each shape of layer and each weight format."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.command import FORERUN, forerun_command
from support.exports import PENALTIES, export, export_llm
from support.families import family_model
from support.oracle import (
    distribution,
    greedy_loop,
    gumbel_noise,
    mean_kl,
    penalised,
    reference_logits,
)
from support.tiny import END_TURN, byte_tokenizer, chain_model, random_model, save_model

import forerun
from forerun._backends.sampling import noise_key

pytestmark = pytest.mark.slow
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

TEXT = np.random.default_rng(0).integers(3, 259, 160).tolist()


@pytest.mark.parametrize(
    ("family", "ending"),
    [(family, "onnx") for family in ("gemma2", "gpt2", "qwen3", "phi4-mini")]
    + [(family, "pte") for family in ("gemma2", "gpt2", "phi3")],
)
def test_other_shapes_of_layer(tmp_path, family, ending):
    reference = family_model(family, num_hidden_layers=2)
    source = save_model(tmp_path / "source", reference)
    with forerun.load(export(tmp_path / f"model.{ending}", source, "--context=200")) as model:
        np.testing.assert_allclose(model.logits(TEXT), reference_logits(reference, TEXT), atol=5e-3)
        speculate = "lookahead" if ending == "onnx" else "ngram"
        settings = {"temperature": 0, "ignore_eos": True, "speculate": speculate}
        tokens = model.generate(TEXT[::-1], max_tokens=20, **settings).tokens
    assert tokens == greedy_loop(reference, TEXT[::-1], 20)


@pytest.mark.parametrize("ending", ["onnx", "pte"])
@pytest.mark.parametrize(
    ("quant", "most_kl", "most_size"), [("q8", 0.01, 0.55), ("q4", 0.15, 0.45)]
)
def test_quantised_exports(tmp_path, ending, quant, most_kl, most_size):
    reference = family_model("llama", num_hidden_layers=1)
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.mul_(0.4 if parameter.dim() == 2 else 1)
        reference.model.layers[0].mlp.up_proj.weight[:3] = 0  # blocks with no scale
    source = save_model(tmp_path / "source", reference)
    file = export(tmp_path / f"model.{ending}", source, f"--quant={quant}")
    assert file.stat().st_size < most_size * (source / "model.safetensors").stat().st_size
    with forerun.load(file) as model:
        assert quant in model.info.weight_formats
        assert 1e-6 < mean_kl(reference_logits(reference, TEXT), model.logits(TEXT)) < most_kl


def test_the_graph_driven_as_the_docs_say_with_plain_onnx_runtime(
    tmp_path, tiny_folder, tiny_reference
):
    import onnx
    import onnxruntime

    file = tmp_path / "model.onnx"
    done = forerun_command("export", file, "-m", tiny_folder, "--context=40", "--include-sampler")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert [line[:3] for line in done.stderr.splitlines()] == ["1/3", "2/3", "3/3", "Wro", "Its"]
    names = {"model.onnx", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert {path.name for path in tmp_path.iterdir()} == names
    onnx.checker.check_model(file, full_check=True)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    assert sys.prefix.encode() not in file.read_bytes()

    session = onnxruntime.InferenceSession(file)
    outputs = [output.name for output in session.get_outputs()]
    state = {
        f"{kind}.{i}": np.zeros((2, 40, 12), np.float32)
        for kind in ("keys", "values")
        for i in (0, 1)
    }
    state |= {name: np.zeros(259, np.float32) for name in ("counts", "prompted")}
    filters = {"temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
    for stream, prompt in enumerate([TEXT[:12], TEXT[20:25]]):
        output = []
        for step in range(15):
            tokens, end = output[-1:] or prompt, len(prompt) + step
            positions = np.arange(end - len(tokens), end)
            inputs = {
                "tokens": np.array(tokens),
                "positions": positions,
                "cells": positions,
                "attention_mask": np.arange(40) <= positions[:, None],  # at its full, fixed width
                "outputs": np.array([len(tokens) - 1]),
                "settings": np.array([*filters.values(), *PENALTIES.values()], np.float32),
                "logit_bias": np.zeros(259, np.float32),
                "noise_keys": np.array([noise_key(stream, step)]),
                "token_mask": np.full((1, 9), 0x55555555, np.int32),  # even tokens only
                "reset": np.array([step == 0]),
                "history": np.array(tokens),
                "is_prompt": np.full(len(tokens), step == 0),
            }
            results = dict(zip(outputs, session.run(None, inputs | state), strict=True))
            state = {name: results[f"next_{name}"] for name in state}

            logits = reference_logits(tiny_reference, prompt + output)[-1]
            logits[1::2] = -np.inf
            logits = penalised(logits, prompt, output, **PENALTIES)
            scores = logits / filters["temperature"] + gumbel_noise(stream, step, 259)
            output.append(int(np.where(distribution(logits, **filters), scores, -np.inf).argmax()))
            assert results["sampled"].tolist() == output[-1:]


def test_large_weights_go_in_a_second_file(tmp_path, tiny_folder, tiny_reference, monkeypatch):
    monkeypatch.setattr("forerun._export.onnx._MOST_INSIDE", 1000)
    file = export(tmp_path / "model.onnx", tiny_folder)
    data = tmp_path / "model.onnx.data"
    assert data.stat().st_size > 4 * tiny_reference.num_parameters() * 0.95 > file.stat().st_size
    with forerun.load(file) as model:
        np.testing.assert_allclose(
            model.logits(TEXT), reference_logits(tiny_reference, TEXT), atol=2e-3
        )
    data.write_bytes(b"cut short")
    with pytest.raises(forerun.ModelError, match="data file"):
        forerun.load(file)
    monkeypatch.undo()
    export(file, tiny_folder, "--context=8")
    assert not data.exists()
    with forerun.load(file) as model:
        tokens = model.generate([5], temperature=0, ignore_eos=True).tokens
    assert tokens == greedy_loop(tiny_reference, [5], 7)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_export_that_is_stopped_leaves_the_old_file(tmp_path, tiny_folder, number):
    (file := tmp_path / "model.onnx").write_bytes(b"old")
    command = [*FORERUN, "export", file, "-m", tiny_folder]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.stderr.read(3) == b"1/3"
        process.send_signal(number)
        assert b"Traceback" not in process.stderr.read()
    assert process.returncode == (130 if number == signal.SIGINT else -number)
    assert (list(tmp_path.iterdir()), file.read_bytes()) == ([file], b"old")


def test_another_onnx_graph_is_refused(tmp_path):
    import onnx

    text = '<ir_version: 8, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "other.onnx")
    with pytest.raises(forerun.ModelError, match="not written by `forerun export`"):
        forerun.load(tmp_path / "other.onnx")


_TEXT_RUNNER = """
import sys
from executorch.extension.llm.custom_ops import custom_ops
from executorch.kernels import quantized
from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
pieces = []
config = GenerationConfig(echo=False, max_new_tokens=50, temperature=0.0)
TextLLMRunner(*sys.argv[1:3]).generate("." * 150 + "a", config, pieces.append)
open(sys.argv[3], "w").write("".join(pieces))
"""


def test_executorchs_own_runner(tmp_path):
    ids = byte_tokenizer(source := tmp_path / "source").encode("abcdefgh").ids
    chain_model(source, ids)
    file = export(tmp_path / "model.pte", source, "--quant=q4", "--include-sampler")
    arguments = file, tmp_path / "tokenizer.json", tmp_path / "said"
    done = subprocess.run([sys.executable, "-c", _TEXT_RUNNER, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "said").read_text().removesuffix("<|im_end|>") == "bcdefgh"


@pytest.mark.parametrize(
    "overrides",
    [
        "model.use_sdpa_with_kv_cache=True export.max_seq_length=32 export.max_context_length=128",
        "model.enable_dynamic_shape=False",
    ],
)
def test_a_program_from_export_llm(tmp_path, overrides):
    reference = random_model(num_hidden_layers=1)
    source = save_model(tmp_path / "source", reference)
    # Its own end ids are Llama's, such as this one, which is a letter here.
    metadata = f"""base.metadata='{{"get_eos_ids": [70, {END_TURN}]}}'"""
    file = export_llm(
        tmp_path / "theirs.pte", reference, "model.use_kv_cache=True", metadata, *overrides.split()
    )
    with pytest.raises(forerun.ModelError, match="--tokenizer"):
        forerun.load(file)
    with pytest.raises(forerun.SettingError, match="prefix_cache"):
        forerun.load(file, tokenizer=source, prefix_cache=True)
    with forerun.load(file, tokenizer=source / "tokenizer.json") as model:
        for prompt in TEXT[:70], TEXT[:50]:
            result = model.generate(
                prompt, temperature=0, max_tokens=20, ignore_eos=True, **PENALTIES
            )
            assert result.tokens == greedy_loop(reference, prompt, 20, **PENALTIES)
            assert (result.stats.drafted_tokens, result.stats.cached_tokens) == (0, 0)
        assert model.generate("a", max_tokens=3, logit_bias={70: 100}).tokens == [70] * 3
        with pytest.raises(forerun.SettingError, match='speculate="ngram"'):
            model.generate("a", speculate="ngram")
