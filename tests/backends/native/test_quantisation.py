"""Calibrated 4-bit weights, `forerun eval` and `forerun export`."""

import json

import gguf
import numpy as np
import pytest
import torch
from scipy.special import log_softmax
from support.command import assert_one_line_error, forerun_command
from support.oracle import PROSE, mean_kl, reference_logits
from support.tiny import SMOLLM2, edit_json, random_model, save_model, user

import forerun

IDS = list(range(3, 203))
BLOCKY = {"hidden_size": 96, "intermediate_size": 160}


@pytest.fixture(scope="module")
def blocky(tmp_path_factory):
    """A model whose rows are whole blocks, with a tokenizer that has a merge, as GGUF needs."""
    model = random_model(**BLOCKY, vocab_size=260, attention_bias=True)
    folder = save_model(tmp_path_factory.mktemp("blocky"), model)
    description = json.loads((folder / "tokenizer.json").read_text())["model"]
    description |= {"vocab": description["vocab"] | {"ab": 259}, "merges": [["a", "b"]]}
    edit_json(folder / "tokenizer.json", model=description)
    return folder, model


def test_q4_beats_rounding_to_nearest(blocky):
    folder, reference = blocky
    nearest, q4_0 = (
        random_model(**BLOCKY, vocab_size=260, attention_bias=True),
        gguf.GGMLQuantizationType.Q4_0,
    )
    for weight in nearest.model.layers.parameters():
        if weight.dim() == 2:
            weight.data = torch.tensor(
                gguf.dequantize(gguf.quantize(weight.data.numpy(), q4_0), q4_0)
            )
    expected = reference_logits(reference, IDS)
    with forerun.load(folder, quant="q4") as model:
        assert list(model.info.weight_formats) == ["q4", "q8", "f32"]
        assert mean_kl(expected, model.logits(IDS)) < 0.9 * mean_kl(
            expected, reference_logits(nearest, IDS)
        )


def test_q4_is_reproducible_and_made_once(tiny_folder, tmp_path, monkeypatch):
    def logits(cache, **options):
        monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / cache))
        return forerun.load(tiny_folder, quant="q4", **options).logits(IDS[:50]).tobytes()

    first = logits("one", threads=1)
    assert logits("two", threads=3, context=64, prefill_chunk=5) == first
    monkeypatch.delattr("forerun._native.GptqQuantizer")
    assert logits("one", threads=2, context=99) == first


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi3"])
def test_q4_for_other_shapes_of_layer(tmp_path, family):
    reference = random_model(model_type=family, **({"head_dim": 12} if family == "gemma2" else {}))
    expected = reference_logits(reference, IDS)
    with forerun.load(save_model(tmp_path, reference), quant="q4") as model:
        assert np.corrcoef(expected.ravel(), model.logits(IDS).ravel())[0, 1] > 0.8


@pytest.mark.parametrize(("quant", "type"), [("q4", "Q4_0"), ("auto", "Q8_0"), ("none", "F32")])
def test_an_export_holds_the_weights_that_ran(blocky, tmp_path, quant, type):
    folder, target = blocky[0], tmp_path / "out.gguf"
    done = forerun_command("export", target, "-m", folder, "--quant", quant)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(target).tensors}
    assert (types["blk.1.attn_k.weight"], types["output_norm.weight"]) == (type, "F32")
    source = forerun.load(folder, quant=quant)
    exported = forerun.load(target, quant="none" if quant == "none" else "auto")
    assert np.array_equal(exported.logits(IDS), source.logits(IDS))
    assert exported.tokenizer.encode_chat(user("ab é")) == source.tokenizer.encode_chat(
        user("ab é")
    )
    assert list(tmp_path.iterdir()) == [target]


def test_exports_that_are_refused(blocky, tmp_path):
    def export(target, source=blocky[0]):
        return forerun_command("export", tmp_path / target, "-m", source)

    assert_one_line_error(export("out.bin"), 2, ".gguf")
    assert_one_line_error(export("absent/out.gguf"), 1, "cannot write", "No such file")
    assert export("out.gguf").returncode == 0
    assert_one_line_error(export("out.gguf", tmp_path / "out.gguf"), 2, "the model itself")
    assert [path.name for path in tmp_path.iterdir()] == ["out.gguf"]


def evaluate(*arguments, text=PROSE):
    return forerun_command("eval", "--text", "-", *arguments, input=text.encode())


def test_eval_against_transformers(tiny_folder, tiny_reference, tiny, tmp_path):
    other = random_model(seed=1)
    ids = tiny.tokenizer.encode(PROSE)
    windows = [ids[start : start + 100] for start in range(0, len(ids) - 1, 99)]
    ours, theirs = (
        log_softmax(np.concatenate([reference_logits(model, w[:-1]) for w in windows]), axis=-1)
        for model in (tiny_reference, other)
    )
    targets = np.arange(len(ids) - 1), ids[1:]
    flags = "-m", tiny_folder, "--quant=none", "--window=100"
    assert json.loads(
        evaluate(*flags, "--json", "--reference", save_model(tmp_path, other)).stdout
    ) == pytest.approx(
        {
            "tokens": len(ids) - 1,
            "window": 100,
            "perplexity": np.exp(-ours[targets].mean()),
            "reference_perplexity": np.exp(-theirs[targets].mean()),
            "kl_divergence": mean_kl(theirs, ours),
            "top_token_agreement": (ours.argmax(-1) == theirs.argmax(-1)).mean(),
        },
        rel=2e-3,
    )
    lines = [line.split() for line in evaluate(*flags, "--max-tokens=150").stdout.splitlines()]
    assert lines[0][1] == "150,"
    assert float(lines[1][1]) == pytest.approx(np.exp(-ours[targets][:150].mean()), rel=2e-3)


def test_evals_that_are_refused(tiny_folder, blocky):
    assert_one_line_error(evaluate("-m", tiny_folder, text="a"), 2, "too short")
    assert_one_line_error(evaluate("-m", tiny_folder, "--window=601"), 2, "601", "600")
    mismatch = evaluate("-m", tiny_folder, "--reference", blocky[0], text="a crab")
    assert_one_line_error(mismatch, 1, "share a tokenizer")


@pytest.mark.slow
def test_a_real_q4_export_in_llama_cpp(tmp_path, smollm2, smollm2_reference):
    import llama_cpp

    from benchmarks.ggufs import gguf_file

    def peer(path):
        threads = {"n_threads": 2, "n_threads_batch": 2}
        return llama_cpp.Llama(str(path), logits_all=True, verbose=False, **threads)

    def divergence(llama):
        llama.eval(ids)
        return mean_kl(expected, np.array(llama.scores[: len(ids)]))

    ids = smollm2.tokenizer.encode(PROSE)
    expected = reference_logits(smollm2_reference, ids)
    assert (
        forerun_command("export", tmp_path / "q4.gguf", "-m", SMOLLM2, "--quant=q4").returncode == 0
    )
    exported = peer(tmp_path / "q4.gguf")
    assert exported.tokenize(PROSE.encode(), add_bos=False) == ids
    assert divergence(exported) < 0.6 * divergence(peer(gguf_file("135M", "Q4_0")))
    answer = exported.create_chat_completion(user("What is the capital of France?"), temperature=0)
    assert "Paris" in answer["choices"][0]["message"]["content"]
