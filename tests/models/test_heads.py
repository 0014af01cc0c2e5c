"""The draft heads that models ship: what they guess, and that they never change a text."""

import functools
import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.converter import convert_all
from support.engine import loop_of
from support.families import FULL
from support.heads import assert_guesses_as, head_answers, save_with_assistant, save_with_mtp
from support.oracle import gumbel_noise, penalised
from support.peer_heads import PeerHead
from support.saved import edit_tensors, with_one_change
from support.scenarios import INTERRUPTED_SCENARIOS, run_scenario
from support.stores import pull
from support.tiny import edit_json, spaced_tokenizer
from support.torch_devices import DEVICES, GPUS, load_torch
from support.trained_tokenizers import SIZE, trained_bpe
from support.tuned_heads import network_of, noisy_tensors

import forerun
from forerun._api.heads import Heads
from forerun._api.opening import open_model
from forerun._formats.handles import ModelFiles
from forerun._models.heads import short_list
from forerun._settings.options import LoadOptions
from forerun._tune.head_file import Head, head_bytes

CASES = {
    "qwen3_5": save_with_mtp,
    "qwen3_5_moe": save_with_mtp,
    "gemma4-e2b": functools.partial(save_with_assistant, clusters=(37, 12)),
    "gemma4-12b": save_with_assistant,
}
IDS = list(range(5, 90))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a case's folder, and its head in transformers."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("headed") / name
        return folder, CASES[name](folder, name)

    return save


def copied(folder, tmp_path):
    return shutil.copytree(folder.parent, tmp_path / "copy") / folder.name


def assert_mostly_best(reference, model):
    gaps = []
    for text, path, guesses in head_answers(model, [IDS[:9]], 8)[:10]:
        logits = reference.logits(text, path)
        gaps.append(logits.max() - logits[guesses[0][0]])
    assert np.median(gaps) < 0.1


@pytest.mark.parametrize("name", CASES)
def test_a_head_is_found_and_guesses_as_in_transformers(saved, name):
    folder, reference = saved(name)
    with forerun.load(folder, quant="none", prefill_chunk=24) as model:
        assert model.info.draft_head == ("built in" if "qwen" in name else f"{folder}-assistant")
        assert_guesses_as(reference, model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-e2b"])
def test_the_same_on_the_torch_backend(saved, name, device):
    folder, reference = saved(name)
    with load_torch(folder, device, prefill_chunk=24) as model:
        assert_guesses_as(reference, model, samples=8)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-e2b"])
def test_a_head_leaves_the_logits_alone_and_is_counted_in_memory(saved, name):
    folder, _ = saved(name)
    with forerun.load(folder) as model, forerun.load(folder, draft_head="none") as bare:
        assert (model.logits(IDS) == bare.logits(IDS)).all()
        assert bare.info.draft_head is None
        assert model.info.weight_bytes > bare.info.weight_bytes
        assert model.info.parameters == bare.info.parameters


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-e2b"])
def test_with_8_bit_weights_and_cache_a_head_guesses_nearly_the_same(saved, name):
    folder, reference = saved(name)
    with forerun.load(folder, quant="q8", kv_cache="q8") as model:
        assert_mostly_best(reference, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4-e2b"])
@settings(max_examples=25)
@given(scenario=INTERRUPTED_SCENARIOS, threads=st.integers(1, 3), kv=st.sampled_from(["f16", "q8"]))
def test_one_seed_one_text(saved, name, scenario, threads, kv):
    instead = dict.fromkeys(("lookahead", "draft", "ngram"), "head")
    waves = [
        [asked | {"drafter": instead.get(asked["drafter"], asked["drafter"])} for asked in wave]
        for wave in scenario["waves"]
    ]
    folders = [saved(name)[0]] * 2
    options = {"kv_cache": kv}, {"threads": threads}
    for got, plain in run_scenario(scenario | {"waves": waves}, *folders, *options):
        assert (got.tokens, got.logprobs, got.text) == (plain.tokens, plain.logprobs, plain.text)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-12b"])
@pytest.mark.parametrize("more", [{"stop": ["k", "q"]}, {"regex": "[a-f]{9}-[0-9]{20}"}], ids=str)
def test_stops_and_constraints_inside_a_heads_draft(saved, name, more):
    asked = {"seed": 3, "max_tokens": 150, "temperature": 3.0, "logprobs": 1, **more}
    with forerun.load(saved(name)[0]) as model:
        plain = model.generate(IDS, speculate="off", **asked)
        backend, text, places = loop_of(model)._backend, IDS + plain.tokens + [7] * 30, []
        guess = backend.guess

        def always_right(rows, count):
            guess(rows, count)
            (row,) = rows
            places[:] = [*places, places[row.parent] + 1] if row.parent >= 0 else [row.slot + 1]
            return [[(text[places[-1]], 0.99)]]

        backend.guess = always_right
        for _ in range(2):  # the second goes on from the prefix cache
            got = model.generate(IDS, speculate="head", **asked)
            assert (got.text, got.logprobs) == (plain.text, plain.logprobs)
            assert got.finish_reason == "stop" and got.stats.accepted_tokens > 3


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4-12b"])
def test_a_short_list_has_the_low_ids_single_characters_and_markers(tmp_path, monkeypatch, name):
    monkeypatch.setattr(short_list, "_LEAST", 2)
    monkeypatch.setattr(short_list, "_SHARE", 10**6)
    tokenizer = spaced_tokenizer(folder := tmp_path / "model")
    reference = CASES[name](folder, name, vocab_size=(size := tokenizer.get_vocab_size()))
    with forerun.load(folder, quant="none") as model:
        listed = loop_of(model)._backend.capabilities.short_list
        assert listed == {0, 1, *map(tokenizer.token_to_id, ("</s>", "▁", "a", "b", "c"))}

        extra = [token for token in range(size) if token not in listed][::2]
        answers = head_answers(model, [IDS[:9]], 8, extra)[:8]
    for text, path, guesses in answers:
        logits = reference.logits(text, path)
        best = sorted([*listed, *extra], key=lambda token: -logits[token])[: len(guesses)]
        assert [token for token, _ in guesses] == best
    assert {token for *_, guesses in answers for token, _ in guesses} & {*extra}


def test_a_head_draws_with_the_noise_and_penalties_of_its_position(saved):
    (folder, reference), prompt = saved("qwen3_5")[:2], IDS[:5]
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    key = hashlib.blake2b((5).to_bytes(8, "little") + bytes(8), digest_size=8).digest()
    with forerun.load(folder, quant="none") as model:
        answers = head_answers(model, [prompt], 9, temperature=0.9, seed=5, top_k=30, **penalties)
    for text, path, guesses in answers[:12]:
        output = (text + path)[len(prompt) :]
        logits = penalised(reference.logits(text, path), prompt, output, **penalties)
        noisy = logits + 0.9 * gumbel_noise(int.from_bytes(key, "little"), len(output), 259)
        surely_kept = logits >= np.sort(logits)[-30] + 0.03
        assert noisy[guesses[0][0]] >= noisy[surely_kept].max() - 0.03
    assert len(answers) >= 12


@pytest.mark.parametrize("name", ["qwen3_5", "tuned"])
def test_both_backends_rank_with_the_requests_penalties_and_noise(
    saved, tiny_folder, tmp_path, name
):
    if name == "tuned":
        folder, head = tiny_folder, tmp_path / "head.safetensors"
        tuned = Head(noisy_tensors(72), np.arange(0, 259, 2))
        head.write_bytes(head_bytes(tuned, network_of(folder)))
    else:
        folder, head = saved(name)[0], None
    sampling = {"temperature": 0.9, "seed": 5, "top_k": 30, "logit_bias": {50: 2}}
    sampling |= {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "presence_penalty": 0.3}
    firsts = []
    for load in functools.partial(forerun.load, quant="none"), load_torch:
        with load(folder, draft_head=head) as model:
            listed = loop_of(model)._backend.capabilities.short_list
            extra = [token for token in range(259) if token not in listed]
            answers = head_answers(model, [IDS[:5], IDS], 9, extra, **sampling)
        firsts.append([guesses[0][0] for *_, guesses in answers])
    assert np.mean(np.equal(*firsts)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_compiled_model_fills_its_heads_cache(tmp_path, monkeypatch, device):
    if device == "cpu":
        eager = functools.partial(torch.compile, backend="eager")
        monkeypatch.setattr(torch, "compile", lambda f, **how: eager(f, **how | {"mode": None}))
    reference = save_with_mtp(tmp_path, "qwen3_5", num_hidden_layers=1, layer_types=[FULL])
    with load_torch(tmp_path, device, compile=True) as model:
        assert_guesses_as(reference, model, samples=6)


def without(part):
    return lambda tensors: {name: t for name, t in tensors.items() if part not in name}


def with_an_embedding(tensors):
    return tensors | {"mtp.embed_tokens.weight": tensors["model.embed_tokens.weight"].clone()}


def with_nan(tensors):
    return tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"] * float("nan")}


def with_wild_ordering(tensors):
    tensors["masked_embedding.token_ordering"][5] = 259
    return tensors


@pytest.mark.parametrize(
    ("name", "change", "problem"),
    [
        ("qwen3_5", without("mtp.norm"), "has no tensor mtp.norm.weight"),
        ("qwen3_5", with_an_embedding, "mtp.embed_tokens.weight, which is not supported"),
        ("qwen3_5", with_nan, "mtp.fc.weight .* holds NaN"),
        ("gemma4-e2b", without("post_projection"), "has no tensor post_projection"),
        ("gemma4-e2b", with_wild_ordering, "token_ordering is not a list of tokens"),
    ],
)
def test_a_bad_head_is_a_note_if_found_and_an_error_if_named(
    saved, tmp_path, name, change, problem
):
    folder = copied(saved(name)[0], tmp_path)
    edit_tensors(
        head := folder if "qwen" in name else folder.with_name(f"{name}-assistant"), change
    )
    with pytest.raises(forerun.ModelError, match=problem) as refusal:
        forerun.load(folder, draft_head=head)
    with forerun.load(folder) as model:
        assert model.info.draft_head is None
        assert model.info.notes == [f"a draft head is left unused: {refusal.value}"]
        assert len(model.generate(IDS, max_tokens=3, ignore_eos=True).tokens) == 3


def test_no_value_in_an_assistants_config_gives_more_than_a_model_error(saved, tmp_path):
    folder = copied(saved("gemma4-e2b")[0], tmp_path)
    path, refused = folder.with_name("gemma4-e2b-assistant") / "config.json", 0
    options = LoadOptions(draft_head=str(path.parent))
    heads = Heads(*open_model(folder, options, files := ModelFiles()), options, files)
    for config in with_one_change(json.loads(path.read_text()), [None, 1, ["x"]]):
        path.write_text(json.dumps(config))
        try:
            heads.attempt(lambda network: None)
        except forerun.ModelError:
            refused += 1
    assert refused > 30


def test_a_fine_tune_without_the_layer_may_borrow_its_base_models(saved, tmp_path):
    base, reference = saved("qwen3_5")
    edit_tensors(folder := copied(base, tmp_path), without("mtp."))
    with forerun.load(folder) as model:
        assert (model.info.draft_head, model.info.notes) == (None, [])
    with forerun.load(folder, draft_head=base, quant="none") as model:
        assert_guesses_as(reference, model, samples=3)


def test_heads_that_are_not_this_models(saved, tiny_folder, tmp_path):
    small, large = saved("gemma4-e2b")[0], saved("gemma4-12b")[0]
    for model, head, problem in [
        (tiny_folder, f"{small}-assistant", "is for a Gemma 4 model of width 96"),
        (small, saved("qwen3_5")[0], r"is for a Qwen3\.5 model"),
        (small, f"{large}-assistant", "other attention heads"),
        (small, tiny_folder, "holds no draft head"),
        (small, tiny_folder / "tokenizer.json", "holds no draft head"),
        (small, tmp_path / "absent.gguf", "there is no file or folder"),
        (f"{small}-assistant", None, "is a draft head, not a model"),
    ]:
        with pytest.raises(forerun.ModelError, match=problem):
            forerun.load(model, draft_head=head)
    shutil.copytree(small, tmp_path / "model")
    shutil.copytree(f"{large}-assistant", tmp_path / "model-assistant")
    with forerun.load(tmp_path / "model") as model:
        assert (model.info.draft_head, model.info.notes) == (None, [])


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, heads = tmp_path_factory.mktemp("converted"), {}
    for name in "qwen3_5", "qwen3_5_moe":
        trained_bpe(root / name)
        heads[name] = save_with_mtp(root / name, name, vocab_size=SIZE)
    for name in "gemma4-e2b", "gemma4-12b":
        for folder in name, f"{name}-assistant":
            size = spaced_tokenizer(root / folder).get_vocab_size()
        heads[name] = save_with_assistant(root / name, name, vocab_size=size)
    path = root / "gemma4-12b/config.json"
    edit_json(path, architectures=["Gemma4UnifiedForConditionalGeneration"])
    apart = [f"{root / 'qwen3_5_moe'}::{flag}" for flag in ("--mtp", "--no-mtp")]
    rounded = [f"{root / name}::--outtype=q8_0" for name in ("qwen3_5", "gemma4-12b-assistant")]
    convert_all([*sorted(root.iterdir()), *apart, *rounded])
    return root, heads


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model_file", "head_file"),
    [
        ("qwen3_5", "qwen3_5", None),
        ("qwen3_5_moe", "qwen3_5_moe", None),
        ("qwen3_5_moe", "qwen3_5_moe--no-mtp", "qwen3_5_moe--mtp"),
        ("gemma4-e2b", "gemma4-e2b", "gemma4-e2b-assistant"),
        ("gemma4-12b", "gemma4-12b", "gemma4-12b-assistant"),
    ],
)
def test_heads_from_llama_cpps_converter_beside_llama_cpp(
    converted, tmp_path, name, model_file, head_file
):
    root, heads = converted
    path, head = shutil.copy(root / f"{model_file}.gguf", tmp_path), "built in"
    if head_file:
        head = str(shutil.copy(root / f"{head_file}.gguf", tmp_path / "mtp-model.gguf"))
        with pytest.raises(forerun.ModelError, match="is a draft head, not a model"):
            forerun.load(head)
    with forerun.load(tmp_path, quant="none") as model:
        assert model.info.draft_head == head
        assert_guesses_as(heads[name], model)
    peer = PeerHead(path, head if head_file else path, has_cache="qwen" in name)
    with forerun.load(path, quant="none") as model:
        assert_guesses_as(peer, model, samples=6, tolerance=0.1)
    if head_file:  # and a head of one format serves a model of the other
        for one, other in (root / name, head), (path, root / head_file.removesuffix("--mtp")):
            with forerun.load(one, draft_head=other, quant="none") as model:
                assert_guesses_as(heads[name], model, samples=3)


@pytest.mark.slow
def test_a_head_in_ollamas_store(converted, tmp_path, monkeypatch):
    root, heads = converted
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pull(tmp_path, "helper/latest", model=root / "gemma4-e2b-assistant.gguf")
    with forerun.load(root / "gemma4-e2b.gguf", draft_head="helper", quant="none") as model:
        assert_guesses_as(heads["gemma4-e2b"], model, samples=3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head"), [("qwen3_5", "qwen3_5"), ("gemma4-12b", "gemma4-12b-assistant")]
)
def test_heads_from_quantised_files(converted, name, head):
    root, heads = converted
    path = root / f"{head}--outtype=q8_0.gguf"
    with forerun.load(path if name == head else root / name, draft_head=path) as model:
        assert_mostly_best(heads[name], model)
