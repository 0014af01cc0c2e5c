"""Which mmproj file goes with which model, by the names that publishers use."""

import pytest
from support.stores import put

from forerun import ModelError
from forerun._formats.adapter_files import locate_adapter
from forerun._formats.handles import ModelFiles
from forerun._formats.mmproj_files import locate_mmproj, mmprojs_beside

SNAPSHOT = "models--o--m/snapshots/c0ffee/"
CACHED = "ggml-org_gemma-3-4b-it-GGUF_"
# The model, the files that are offered for it in their order, and the others that lie there.
CASES = {
    "ggml-org": (
        "SmolVLM-256M-Instruct-Q8_0",
        ["mmproj-SmolVLM-256M-Instruct-Q8_0", "mmproj-SmolVLM-256M-Instruct-f16"],
        ["SmolVLM-256M-Instruct-f16", "._mmproj-SmolVLM-256M-Instruct-f16"],
    ),
    "unsloth": ("Qwen3.5-4B-UD-Q4_K_XL", ["mmproj-F16", "mmproj-BF16", "mmproj-F32"], []),
    "bartowski": ("google_gemma-3-4b-it-IQ4_XS", ["mmproj-google_gemma-3-4b-it-f16"], []),
    "lmstudio": ("gemma-3-4b-it-Q4_K_M", ["mmproj-model-f16"], ["gemma-3-4b-it-Q8_0"]),
    "google": (
        "gemma-3-4b-it-q4_0",
        ["mmproj-model-f16-4B"],
        ["mmproj-model-f16-12B", "gemma-3-12b-it-q4_0"],
    ),
    "type inside": ("gemma-4-E2B_q4_0-it", ["gemma-4-E2B-it-mmproj"], ["gemma-4-E4B-it-mmproj"]),
    "dots": ("Qwen3.5-0.8B.i1-Q4_K_M", ["Qwen3.5-0.8B.mmproj-f16"], ["Qwen3.5-8B.mmproj-f16"]),
    "named before bare": ("a-2B-Q4_0", ["mmproj-a-2B-f32", "mmproj-F16"], ["b-2B-Q4_0"]),
    "a sibling's": (
        "Qwen3-VL-4B-Thinking-Q4_K_M",
        [],
        ["Qwen3-VL-4B-Instruct-Q4_K_M", "mmproj-Qwen3-VL-4B-Instruct-F16"],
    ),
    "a stranger's": ("medgemma-4b-it-Q4_0", [], ["gemma-3-4b-it-Q4_0", "mmproj-gemma-3-4b-it-f16"]),
    "renamed": ("mine", ["mmproj-gemma-3-4b-it-f16"], []),
    "llama.cpp's cache": (
        f"{CACHED}gemma-3-4b-it-Q4_K_M",
        [f"{CACHED}mmproj-model-f16"],
        ["unsloth_gemma-3-4b-it-GGUF_mmproj-F16", "ggml-org_gemma-3-GGUF_mmproj-model-f16"],
    ),
    "a snapshot's folder": (
        f"{SNAPSHOT}quants/four/m-Q4_0",
        [f"{SNAPSHOT}quants/mmproj-F32", f"{SNAPSHOT}mmproj-F16"],
        [f"{SNAPSHOT}other/mmproj-F16", f"{SNAPSHOT}../mmproj-F16"],
    ),
    "parts": ("Q4_K_M/m-Q4_K_M-00001-of-00002", ["mmproj-F16"], []),
    "no parent's": ("folder/m-Q4_0", [], ["mmproj-F16"]),
}


@pytest.mark.parametrize(("model", "offered", "others"), CASES.values(), ids=CASES)
def test_mmprojs_beside_a_model(tmp_path, model, offered, others):
    model, *paths = (put(tmp_path / f"{name}.gguf", b"") for name in (model, *offered, *others))
    assert mmprojs_beside(model, ModelFiles()) == paths[: len(offered)]


def test_a_folder_as_the_mmproj(tmp_path):
    with pytest.raises(ModelError, match="holds no mmproj file"):
        locate_mmproj(str(tmp_path), progress=False)
    first, _ = (put(tmp_path / f"mmproj-a-{type}.gguf", b"") for type in ("f16", "f32"))
    assert locate_mmproj(str(tmp_path), progress=False) == first
    put(tmp_path / "mmproj-b-f16.gguf", b"")
    with pytest.raises(ModelError, match=r"several mmproj files.*a-f16\.gguf, mmproj-b"):
        locate_mmproj(str(tmp_path), progress=False)


def test_paths_that_mean_an_adapter(tmp_path):
    def located(path):
        return locate_adapter(str(path), progress=False)

    with pytest.raises(ModelError, match="holds no LoRA adapter"):
        located(tmp_path)
    folder = tmp_path / "checkpoint-10"
    weights = put(folder / "adapter_model.safetensors", b"")
    with pytest.raises(ModelError, match=r"no adapter_config\.json beside it"):
        located(weights)
    config, gguf = put(folder / "adapter_config.json", b"{}"), put(folder / "a.gguf", b"")
    assert {located(path) for path in (tmp_path, folder, config, weights)} == {folder}
    assert located(gguf) == gguf
    put(tmp_path / "checkpoint-20/adapter_config.json", b"{}")
    with pytest.raises(ModelError, match="name one of checkpoint-10, checkpoint-20"):
        located(tmp_path)
