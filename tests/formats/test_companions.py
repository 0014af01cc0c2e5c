"""Downloading, listing and removing embedding models, picture encoders and adapters."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import save
from support.adapters import save_adapter
from support.fake_hub import FakeHub
from support.gguf_metadata import gguf_contents, write_values
from support.inner_encoders import write_mmproj
from support.oracle import assert_mostly_close, reference_logits
from support.stores import pull, put
from support.tiny import byte_tokenizer, edit_json, random_model, save_model, user
from support.trained_tokenizers import trained_bpe
from support.vision import save_vision_model

import forerun
from forerun._api.card import model_card
from forerun._cli import main

IDS = list(range(5, 25))
SENTENCE_FILES = {
    "modules.json": [
        {
            "idx": index,
            "name": str(index),
            "path": path,
            "type": f"sentence_transformers.models.{kind}",
        }
        for index, (path, kind) in enumerate(
            [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense")]
        )
    ],
    "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
    "2_Dense/config.json": {
        "in_features": 32,
        "out_features": 8,
        "bias": False,
        "activation_function": "torch.nn.modules.linear.Identity",
    },
    "sentence_bert_config.json": {"max_seq_length": 40},
    "config_sentence_transformers.json": {"prompts": {}},
}


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        server.serve_this_process(monkeypatch, tmp_path)
        yield server
        server.shutdown()


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        code, (out, said) = main(list(map(str, arguments))), capsys.readouterr()
        assert code == status, said
        return said if status else out

    return run


def files_of(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


def listed(run):
    return {row["source"]: row for row in json.loads(run("list", "--json"))}


def info_of(source, **options):
    with forerun.load(source, **options) as model:
        return model.info


def logits_of(source, **options):
    with forerun.load(source, quant="none", **options) as model:
        return model.logits(IDS)


def as_an_earlier_release_left_it(snapshot, names):
    for name in names:
        (snapshot / name).resolve().unlink()
        (snapshot / name).unlink()
    for marker in snapshot.parents[1].glob(".no_exist/*/*"):
        if marker.name != "generation_config.json":
            marker.unlink()


def sentence_files(dense):
    files = {name: json.dumps(value).encode() for name, value in SENTENCE_FILES.items()}
    return files | {"2_Dense/model.safetensors": save({"linear.weight": dense})}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its files, and its vector for "abc"."""
    folder, sizes = tmp_path_factory.mktemp("encoder"), {"hidden_size": 32, "intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=259, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    model, dense = transformers.BertModel(config).eval(), torch.randn(8, 32)
    ids = byte_tokenizer(folder).encode("abc").ids
    with torch.no_grad():
        vector = dense @ model(torch.tensor([ids])).last_hidden_state[0, 0]
    return files_of(save_model(folder, model)) | sentence_files(dense), vector.numpy()


def assert_embeds(source, vector):
    with forerun.load(source, quant="none") as model:
        np.testing.assert_allclose(model.embed(["abc"])[0], vector, atol=0.01)


def test_an_embedding_model_comes_with_its_modules_and_no_copies(hub, encoder, run):
    files, vector = encoder
    copies = ["onnx/model.onnx", "onnx/config.json", "openvino/openvino_model.bin"]
    copies += ["pytorch_model.bin", "2_Dense/pytorch_model.bin", "0_Transformer/model.safetensors"]
    hub.repositories["o/Finder"] = files | dict.fromkeys(copies, b"x")
    lines = run("info", "o/Finder")
    assert "8 dimensions" in lines
    assert "chat template" not in lines
    assert_embeds("o/Finder", vector)
    assert set(hub.downloaded()) == files.keys()

    hub.requests.clear()
    assert_embeds("finder", vector)
    (row,) = listed(run).values()
    assert (row["kind"], row["runs"], hub.requests) == ("embedding", True, [])
    assert row["downloaded_bytes"] == sum(map(len, files.values()))
    assert row["packed_bytes"]


def test_a_folder_with_a_dense_layer_owns_its_packed_weights(encoder, run, tmp_path):
    for name, data in encoder[0].items():
        put(tmp_path / "mine" / name, data)
    assert_embeds(tmp_path / "mine", encoder[1])
    assert list(listed(run)) == [str(tmp_path / "mine")]
    run("remove", tmp_path / "mine", "--yes")
    assert not list(tmp_path.glob("packed/*.packed"))


def test_an_encoder_without_its_pooling_is_completed_or_refused(hub, encoder, run, monkeypatch):
    hub.repositories["o/m"], vector = encoder
    snapshot = Path(run("download", "o/m").strip())
    as_an_earlier_release_left_it(snapshot, [*SENTENCE_FILES, "2_Dense/model.safetensors"])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(forerun.ModelError, match=r"without modules\.json.*download o/m"):
            forerun.load("o/m")
    assert_embeds("o/m", vector)


def test_an_earlier_download_of_a_language_model_that_embeds(hub, run, tmp_path, monkeypatch):
    files = files_of(
        save_model(tmp_path / "m", random_model(hidden_size=32, num_attention_heads=2))
    )
    more = sentence_files(torch.ones(8, 32))
    more["1_Pooling/config.json"] = (
        b'{"pooling_mode_lasttoken": true, "pooling_mode_mean_tokens": false}'
    )
    hub.repositories |= {"o/M-Embedding": files | more, "o/chat": files}
    for name in hub.repositories:
        snapshot = Path(run("download", name).strip())
        as_an_earlier_release_left_it(snapshot, hub.repositories[name].keys() - files.keys())
    hub.requests.clear()
    assert (info_of("o/chat").notes, hub.requests) == ([], [])
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        info = info_of("o/M-Embedding")
    assert "embedding" not in info.capabilities
    assert "forerun download o/M-Embedding" in info.notes[0]
    run("download", "o/M-Embedding")
    assert sorted(set(hub.downloaded())) == sorted(more)
    assert info_of("o/M-Embedding").embedding_size == 8


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    """A folder model, and the bytes of its GGUF file, of its mmproj and of another model's."""
    root = tmp_path_factory.mktemp("seeing")
    save_vision_model(folder := root / "model", "gemma3", trained_bpe)
    paths = (
        write_values(root / "m.gguf", *gguf_contents(folder)),
        write_mmproj(root / "own.gguf", folder),
        write_mmproj(root / "other.gguf", folder, projection_dim=128),
    )
    return folder, *(path.read_bytes() for path in paths)


def test_an_earlier_download_gets_its_picture_settings(hub, seeing, run):
    hub.repositories["o/m"] = files_of(seeing[0])
    snapshot = Path(run("download", "o/m").strip())
    as_an_earlier_release_left_it(snapshot, ["preprocessor_config.json"])
    hub.requests.clear()
    info = info_of("o/m")
    assert ("vision" in info.capabilities, hub.requests) == (False, [])
    assert "forerun download o/m" in info.notes[0]
    run("download", "o/m")
    assert set(hub.downloaded()) == {"preprocessor_config.json"}
    assert "vision" in info_of("o/m").capabilities


def test_one_fitting_mmproj_comes_and_goes_with_the_last_quant(hub, seeing, run, tmp_path):
    _, model, own, other = seeing
    files = {"four/m-Q4_0.gguf": model, "m-F32.gguf": model + bytes(32)}
    files |= {"mmproj-F16.gguf": other, "mmproj-BF16.gguf": own, "mmproj-F32.gguf": own + bytes(32)}
    hub.repositories["o/m"] = files
    facts = json.loads(run("info", "o/m:Q4_0", "--json"))
    assert "vision" in facts["capabilities"]
    assert facts["disk"]["download_bytes"] == len(model) + len(own)
    assert "vision" in info_of("o/m:Q4_0").capabilities
    run("download", "o/m:F32")
    assert hub.downloaded() == ["four/m-Q4_0.gguf", "m-F32.gguf", "mmproj-BF16.gguf"]

    rows = listed(run)
    assert [row["downloaded_bytes"] - len(model) - len(own) for row in rows.values()] == [0, 32]
    packed = list(tmp_path.glob("packed/*.packed"))
    assert len(packed) == 2
    assert rows["o/m:four/m-Q4_0.gguf"]["packed_bytes"] == sum(p.stat().st_size for p in packed)
    run("remove", "o/m:Q4_0", "--yes")
    assert not list(tmp_path.glob("packed/*.packed"))
    assert "vision" in info_of("o/m:F32").capabilities
    run("remove", "o/m:F32", "--yes")
    assert not list(tmp_path.glob("hub/models--*"))


def test_the_mmproj_option_decides_what_is_fetched(hub, seeing, run):
    _, model, own, other = seeing
    hub.repositories["o/m"] = {"m-Q4_0.gguf": model, "mmproj-F16.gguf": own}
    hub.repositories["o/eyes"] = {"mmproj-F16.gguf": other, "mmproj-F32.gguf": own}
    with pytest.raises(forerun.ModelError, match=r"^o/eyes/mmproj-F16\.gguf belongs to another"):
        forerun.load("o/m", mmproj="o/eyes")
    with pytest.raises(forerun.ModelError, match=r"one of mmproj-F16\.gguf, mmproj-F32"):
        forerun.load("o/m", mmproj="o/eyes:Q8_0")
    with pytest.raises(forerun.ModelError, match="is a picture encoder, not a model"):
        forerun.load("o/eyes:mmproj-F32.gguf")
    assert "vision" not in info_of("o/m", mmproj="none").capabilities
    assert hub.downloaded() == ["m-Q4_0.gguf"]

    assert "vision" in info_of("o/m", mmproj="o/eyes:mmproj-F32.gguf").capabilities
    assert hub.downloaded() == ["m-Q4_0.gguf", "mmproj-F32.gguf"]
    assert listed(run)["o/eyes:mmproj-F32.gguf"]["kind"] == "mmproj"
    hub.requests.clear()
    assert "vision" in info_of("o/m", mmproj="o/eyes:F32").capabilities
    assert ("vision" in info_of("o/m").capabilities, hub.requests) == (False, [])
    run("download", "o/m")
    assert hub.downloaded() == ["mmproj-F16.gguf"]
    assert "vision" in info_of("o/m").capabilities
    run("remove", "o/eyes:mmproj-F32.gguf", "--yes")
    assert list(listed(run)) == ["o/m:m-Q4_0.gguf"]


def test_other_programs_picture_encoders(seeing, run, tmp_path, monkeypatch):
    _, model, own, _ = seeing
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("FORERUN_LMSTUDIO_MODELS", str(tmp_path / "studio"))
    files = {"m-Q4_0.gguf": model, "mmproj-model-f16.gguf": own}
    paths = [put(tmp_path / "studio/o/m" / name, data) for name, data in files.items()]
    pull(tmp_path / "ollama", "eyes/latest", model=paths[0], projector=paths[1])
    rows = listed(run)
    assert [row["downloaded_bytes"] for row in rows.values()] == [len(model) + len(own)] * 2
    for source in rows:
        info = info_of(source)
        assert ("vision" in info.capabilities, info.notes) == (True, [])
    assert "vision" in info_of("ollama:eyes", mmproj="ollama:eyes").capabilities


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A folder with a base model and its adapter, and peft's logits."""
    root, base = tmp_path_factory.mktemp("tuned"), random_model()
    save_model(root / "base", base)
    expected = reference_logits(save_adapter(root / "adapter", base), IDS)
    (root / "adapter/README.md").unlink()
    return root, expected


@pytest.fixture
def adapter(tuned, hub, tmp_path):
    """Gives a copy of it with changes to its config. Its base is on the hub."""
    hub.repositories["o/base"] = files_of(tuned[0] / "base")

    def adapter(base="o/base", **changes):
        folder = shutil.copytree(tuned[0] / "adapter", tmp_path / "run/adapter", dirs_exist_ok=True)
        edit_json(folder / "adapter_config.json", base_model_name_or_path=base, **changes)
        return folder

    return adapter


def test_adapters_are_checked_before_the_base_is_downloaded(hub, adapter, tuned, run):
    hub.repositories["o/dora"] = files_of(adapter(use_dora=True))
    good = files_of(adapter())
    hub.repositories["o/pickled"] = {"adapter_config.json": b"{}", "adapter_model.bin": b"x"}
    hub.repositories["o/two"] = files_of(adapter(), "a/") | files_of(adapter(), "b/")
    causes = {"o/dora": "DoRA", "o/pickled": "pickled", "o/base": "no LoRA adapter"}
    for source, cause in (causes | {"o/two": "one of o/two:a, o/two:b"}).items():
        with pytest.raises(forerun.ModelError, match=cause):
            forerun.load("o/base", lora={"x": source})
    assert "DoRA" in run("download", "o/dora", status=1)
    assert hub.weight_bytes == 0

    hub.revisions["o/dora", "old"] = "01d" + "1" * 37, good
    assert_mostly_close(tuned[1], logits_of("o/base", lora="o/dora@old"))
    named = {"a": "o/two:a", "b": "o/two:b"}
    assert info_of("o/base", lora=named).lora == named
    hub.requests.clear()
    assert (info_of("o/base", lora=named).lora, hub.requests) == (named, [])
    run("remove", "o/two:a", "--yes")
    assert list(listed(run)) == ["o/base", "o/dora@old", "o/two:b"]


def test_an_adapter_on_the_hub_as_the_model(hub, adapter, tuned, run, tmp_path):
    hub.repositories["me/base"] = files_of(adapter()) | {"training_args.bin": b"x"}
    lines = run("info", "me/base").splitlines()
    assert {"base model     o/base", "adapter        me/base"} <= set(lines)
    run("download", "me/base", "--no-base")
    assert list(listed(run)) == ["me/base"]
    with pytest.raises(forerun.ModelError, match=r"needs its base model.*download o/base"):
        model_card("me/base", {})
    run("download", "me/base")

    hub.requests.clear()
    assert_mostly_close(tuned[1], logits_of("me/base"))
    assert model_card("me/base", {}).family == "llama"
    assert "a LoRA adapter for o/base" in run("list")
    assert (info_of("base").lora, hub.requests) == (None, [])  # the model keeps its short name
    assert len(list(tmp_path.glob("packed/*lora*.packed"))) == 1
    run("remove", "me/base", "--yes")
    assert (list(listed(run)), list(tmp_path.glob("packed/*lora*.packed"))) == (["o/base"], [])


def test_the_ways_in_which_an_adapter_names_its_base(hub, adapter, tuned, run, tmp_path):
    commit = "01d" + "1" * 37
    hub.revisions["o/moved", "v1"] = commit, hub.repositories["o/base"]
    hub.repositories["o/moved"] = {"README.md": b""}
    shutil.copytree(tuned[0] / "base", tmp_path / "run/models/base")
    for base, revision in [
        ("o/moved", "v1"),
        (f"/home/else/.cache/huggingface/hub/models--o--moved/snapshots/{commit}", None),
        (str(tuned[0] / "base"), None),
        ("./models/base", None),
    ]:
        weights = adapter(base, revision=revision) / "adapter_model.safetensors"
        assert_mostly_close(tuned[1], logits_of(weights))

    config = b'{"quantization_config": {"quant_method": "bitsandbytes"}}'
    hub.repositories["o/bnb"] = {"config.json": config, "model.safetensors": b"x"}
    for base, cause in [
        (None, "does not name its base"),
        ("/content/drive/llama", "/content/drive/llama as its base model, a path that this"),
        ("C:\\models\\llama", "a path that this machine lacks"),
        ("o/bnb", "for o/bnb, whose bitsandbytes weights cannot be read"),
        ("o/gone", "needs o/gone, which is no path here"),
        (str(shutil.copytree(adapter(), tmp_path / "first")), "names another adapter"),
    ]:
        with pytest.raises(forerun.ModelError, match=f"{cause}.*as the lora option"):
            forerun.load(adapter(base))
    hub.repositories["o/qlora"] = files_of(adapter("o/bnb"))
    run("download", "o/qlora")
    assert listed(run).keys() & {"o/qlora", "o/bnb"} == {"o/qlora"}
    with pytest.raises(forerun.SettingError, match="mapping with all the adapters"):
        forerun.load(adapter(), lora=adapter())
    with pytest.raises(forerun.ModelError, match="a whole model is needed"):
        forerun.load("o/base", draft_model=adapter())


def test_a_tokenizer_or_template_that_was_saved_with_an_adapter(adapter, tuned):
    def prompt(source, **options):
        with forerun.load(source, **options) as model:
            return model.tokenizer.decode(model.tokenizer.encode_chat(user("Hi")))

    folder, usual = adapter(), prompt("o/base")
    assert prompt(folder) == usual
    template = put(folder / "chat_template.jinja", b"Q: {{ messages[0].content }} A:")
    assert prompt(folder) == "Q: Hi A:"
    assert prompt(folder, tokenizer="o/base") == prompt("o/base", lora=folder) == usual
    template.unlink()
    byte_tokenizer(folder, template=None)
    assert prompt(folder) == usual
    byte_tokenizer(folder, template="[{{ messages[0].content }}]")
    assert prompt(folder) == "[Hi]"


def test_a_gguf_adapter_as_the_model_and_in_ollamas_store(hub, tuned, run, tmp_path, monkeypatch):
    base = random_model()
    expected = reference_logits(
        peft := save_adapter(tmp_path / "peft", base, target_modules=["down_proj"]), IDS
    )
    factors = {
        f"blk.{name.split('.')[4]}.ffn_down.weight.lora_{name.split('.')[7][-1].lower()}": values
        for name, values in peft.state_dict().items()
        if "lora_" in name
    }
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 7.0}
    keys["general.base_model.0.repo_url"] = "https://huggingface.co/o/base"
    path = write_values(tmp_path / "a.gguf", "llama", keys, factors)
    hub.repositories["o/base"] = files_of(tuned[0] / "base")
    hub.repositories["o/a"] = {"a-f16.gguf": path.read_bytes()}
    assert_mostly_close(expected, logits_of("o/a"))
    assert listed(run)["o/a:a-f16.gguf"]["kind"] == "adapter"

    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    model = write_values(tmp_path / "m.gguf", *gguf_contents(tuned[0] / "base"))
    pull(store, "tuned/latest", model=model, adapter=path)
    pull(store, "twice/latest", model=model, adapter=(path, path))
    assert_mostly_close(expected, logits_of("ollama:tuned"))
    assert_mostly_close(expected, logits_of(model, lora="ollama:tuned"))
    rows = listed(run)
    assert not [source for source in rows if "blobs" in source]  # its adapter's packed weights
    assert rows["ollama:tuned:latest"]["downloaded_bytes"] == sum(
        file.stat().st_size for file in (model, path)
    )
    assert "several LoRA adapters" in rows["ollama:twice:latest"]["problem"]
