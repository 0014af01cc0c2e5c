"""Finding a picture encoder, and what happens when it is missing, damaged or another model's."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support.fake_hub import FakeHub
from support.gguf_metadata import gguf_contents, write_values
from support.multimodal import MULTIMODAL, multimodal_model
from support.saved import edit_tensors, with_one_change
from support.tiny import edit_json, random_model, save_model
from support.torch_devices import load_torch
from support.trained_tokenizers import SIZE, trained_bpe
from support.vision import (
    as_published,
    encoded,
    expected_rows,
    mmproj_contents,
    picture,
    relative_error,
    save_vision_gguf,
    save_vision_model,
    user_with,
)

import forerun
from forerun._api.opening import equipped, open_model
from forerun._formats.handles import ModelFiles
from forerun._models.from_folder import open_folder
from forerun._models.to_gguf import gguf_metadata
from forerun._settings.options import resolve_options

IMAGE = picture(50, 20)
WRONG = [None, -1, 0, 1, 3, 1 << 24, 0.5, float("nan"), "x", True, [], [1, "x"], {}]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    reference = save_vision_gguf(folder)
    return folder, reference, expected_rows(reference, folder / "hf", "idefics3", IMAGE)


@pytest.fixture
def root(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def write_mmproj(path, reference, tensors=lambda tensors: tensors, **keys):
    architecture, metadata, own = mmproj_contents(reference)
    return write_values(path, architecture, metadata | keys, tensors(own))


def is_encoded_rightly(source, original, **options):
    return relative_error(original[2], encoded(source, IMAGE, quant="none", **options)) < 5e-4


def why_blind(source, **options):
    """The notes on pictures, of a model that still writes text."""
    with forerun.load(source, **options) as model:
        assert "vision" not in model.info.capabilities
        assert len(model.generate("a", max_tokens=2, ignore_eos=True).tokens) == 2
        with pytest.raises(forerun.ForerunError, match="picture"):
            model.generate(user_with(IMAGE))
        return " ".join(note for note in model.info.notes if "pictures" in note)


def test_the_mmproj_beside_a_model_or_the_one_that_is_named(root, original):
    model = root / "model.gguf"
    assert is_encoded_rightly(model, original)
    assert why_blind(model, mmproj=False) == why_blind(root / "hf", mmproj="none") == ""
    moved = (root / "mmproj.gguf").rename(root / "hf" / "eyes.gguf")
    assert why_blind(model) == ""
    assert "image_max_tokens has no effect" in why_blind(model, image_max_tokens=100)
    assert is_encoded_rightly(model, original, mmproj=moved)
    with pytest.raises(forerun.SettingError, match="mmproj is for GGUF models"):
        forerun.load(root / "hf", mmproj=moved)
    with pytest.raises(forerun.ModelError, match="holds no picture encoder"):
        forerun.load(model, mmproj=model)
    with pytest.raises(forerun.ModelError, match="is a picture encoder, not a model"):
        forerun.load(moved)


def test_another_models_mmproj_is_refused_if_named_and_else_passed_over(root, original):
    wide = {"clip.vision.projection_dim": 128}
    other = write_mmproj(root / "mmproj-model.gguf", original[1], **wide)
    with pytest.raises(forerun.ModelError, match=r"another model .* 128 numbers, not 96"):
        forerun.load(root / "model.gguf", mmproj=other)
    assert is_encoded_rightly(root / "model.gguf", original)
    (root / "mmproj.gguf").rename(root / "right.gguf")
    assert why_blind(root / "model.gguf") == ""

    # As SmolLM2 is to SmolVLM: of the same family and width, but made for text.
    trained_bpe(root / "text")
    save_model(root / "text", random_model(vocab_size=SIZE, hidden_size=96))
    plain = write_values(root / "plain.gguf", *gguf_contents(root / "text"))
    with pytest.raises(forerun.ModelError, match="the model has no token <image>"):
        forerun.load(plain, mmproj=root / "right.gguf")


def test_early_files_have_the_names_of_up_and_down_swapped(root, original):
    def swapped(tensors):
        names = (
            n.replace("_up", "!").replace("_down", "_up").replace("!", "_down") for n in tensors
        )
        return dict(zip(names, tensors.values(), strict=True))

    write_mmproj(root / "mmproj.gguf", original[1], swapped)
    assert is_encoded_rightly(root / "model.gguf", original)


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        (dict, {"clip.projector_type": "pixtral"}, "type 'pixtral', which is not supported"),
        (dict, {"clip.use_gelu": False}, "quick_gelu"),
        (lambda t: t | {"v.blk.1.ls1.weight": np.ones(64)}, {}, "the tensor v.blk.1.ls1.weight"),
        (lambda t: t | {"mm.model.fc.weight": np.full((96, 256), np.nan)}, {}, "holds NaN"),
        (dict, {}, "is truncated"),
    ],
)
def test_an_mmproj_of_no_use_costs_only_the_pictures(root, original, change, keys, cause):
    path = write_mmproj(root / "mmproj.gguf", original[1], change, **keys)
    if "truncated" in cause:
        path.write_bytes(path.read_bytes()[:-5000])
    assert cause in why_blind(root / "model.gguf")
    with pytest.raises(forerun.ModelError, match=cause):
        forerun.load(root / "model.gguf", mmproj=path)


def test_a_folder_whose_encoder_is_of_no_use_still_writes_text(root, tmp_path):
    folder = root / "hf"
    edit_tensors(folder, lambda tensors: {k: t for k, t in tensors.items() if "connector" not in k})
    assert "has no tensor connector.modality_projection" in why_blind(folder)
    edit_json(settings := folder / "preprocessor_config.json", image_std=[1, 0, 1])
    assert "image_std in" in why_blind(folder)
    settings.write_text("{")
    assert "is not valid JSON" in why_blind(folder)
    settings.unlink()
    assert "has no preprocessor_config.json" in why_blind(folder)
    other = save_model(tmp_path / "other", multimodal_model(*MULTIMODAL[0]))
    assert "of qwen2_5_vl is not supported" in why_blind(other)


def test_the_settings_within_processor_config(root, original):
    old = root / "hf" / "preprocessor_config.json"
    nested = {"image_processor": json.loads(old.read_text())}
    old.with_name("processor_config.json").write_text(json.dumps(nested))
    old.unlink()
    assert is_encoded_rightly(root / "hf", original)


def test_gemma3s_tensors_under_their_published_names(tmp_path):
    expected = expected_rows(save_vision_model(tmp_path, "gemma3"), tmp_path, "gemma3", IMAGE)
    as_published(tmp_path, "gemma3")
    assert relative_error(expected, encoded(tmp_path, IMAGE, quant="none")) < 5e-4


def test_the_sections_of_a_multimodal_rope(tmp_path):
    save_vision_model(tmp_path, "qwen3_vl")
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]

    def axes(**keys):
        rope = {"rope_parameters": None, "rope_scaling": {"rope_type": "default", **keys}}
        edit_json(tmp_path / "config.json", text_config=text | rope)
        return "".join(map(str, open_folder(tmp_path, None).network.config.rope.axes))

    assert axes(mrope_section=[3, 3, 2], mrope_interleaved=True) == "01201201"
    assert axes(mrope_section=[5, 1, 2]) == "01200200"
    assert axes(mrope_section=[3, 3, 2], mrope_interleaved=False) == "00011122"
    assert axes(mrope_section="all") == ""
    assert "multimodal rope without three sections" in why_blind(tmp_path)


@pytest.mark.parametrize(("name", "text", "vision"), MULTIMODAL[:2])
def test_an_export_has_the_models_own_sections(tmp_path, name, text, vision):
    rope = {"rope_parameters": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    save_model(tmp_path, multimodal_model(name, text | rope, vision))
    architecture, metadata = gguf_metadata(open_folder(tmp_path, None))
    assert metadata[f"{architecture}.rope.dimension_sections"] == [4, 2, 2, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["idefics3", "gemma3", "qwen3_vl", "gemma4-e2b", "gemma4-12b"])
def test_no_wrong_value_for_pictures_stops_a_model_from_opening(tmp_path, name):
    save_vision_model(tmp_path, name)
    options, notes = resolve_options({}), set()
    checkpoint, _ = open_model(tmp_path, options, ModelFiles())
    config, settings = tmp_path / "config.json", tmp_path / "preprocessor_config.json"
    for path, key in (config, "vision_config"), (settings, None):
        whole = json.loads(path.read_text())
        for changed in with_one_change(whole[key] if key else whole, WRONG):
            path.write_text(json.dumps(whole | {key: changed} if key else changed))
            with ModelFiles() as files:
                opened = equipped(checkpoint, None, options, files)
            notes.update(opened.notes)
            if vision := opened.network.vision:
                assert 0 < vision.layout(700, 3).text.count(vision.markers.row) <= 2048
            assert bool(vision) != bool(opened.notes)
        path.write_text(json.dumps(whole))
    assert len(notes) > 30


def test_the_torch_backend_says_how_to_get_pictures(original):
    with load_torch(original[0] / "hf") as model:
        assert "vision" not in model.info.capabilities
        assert any('backend="native"' in note for note in model.info.notes)


def test_a_load_imports_neither_numpy_nor_pillow(original):
    paths = original[0] / "hf", original[0] / "model.gguf"
    for path in paths:
        forerun.load(path).close()
    script = """
import sys, forerun
assert all("vision" in forerun.load(path).info.capabilities for path in sys.argv[1:])
print({"numpy", "PIL"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", script, *paths], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


@pytest.mark.parametrize("kind", ["safetensors", "gguf"])
def test_the_hubs_headers_are_enough_to_open_an_encoder(original, tmp_path, monkeypatch, kind):
    files = (original[0] / "hf").iterdir() if kind == "safetensors" else original[0].glob("*.gguf")
    with FakeHub() as hub:
        hub.repositories["owner/model"] = {file.name: file.read_bytes() for file in files}
        hub.serve_this_process(monkeypatch, tmp_path)
        with pytest.raises(forerun.SettingError, match="at least 4 tokens"):
            forerun.load("owner/model", image_max_tokens=3)
        assert hub.weight_bytes == 0
        with forerun.load("owner/model") as model:
            assert "vision" in model.info.capabilities
        hub.shutdown()
