"""Downloading, through the real client from a hub of our own."""

import pytest
from support.command import assert_one_line_error, forerun_command
from support.fake_hub import FakeHub
from support.gguf_files import write_gguf
from support.tiny import byte_tokenizer, random_model, save_model


@pytest.fixture
def hub(tmp_path):
    with FakeHub() as server:
        server.environment = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": str(tmp_path / "hub")}
        server.environment |= {
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        yield server
        server.shutdown()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def generate(hub, source, *flags, **environment):
    flags = "--max-tokens=5", "--seed=1", "-q", *flags
    return forerun_command(
        "generate", "Hi", "-m", source, *flags, environment=hub.environment | environment
    )


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path):
    needed = files_of(save_model(tmp_path / "model", random_model(), max_shard_size="200KB"))
    del needed["generation_config.json"]
    extras = dict.fromkeys(
        ["pytorch_model.bin", "onnx/model.onnx", "a.gguf", "x.safetensors"], b"x"
    )
    hub.repositories["owner/model"] = needed | extras
    first = generate(hub, "owner/model", "--progress")
    assert first.returncode == 0, first.stderr
    assert hub.downloaded() == sorted(needed)
    assert "%|" in first.stderr
    assert "Packing weights" in first.stderr

    hub.requests.clear()
    again = generate(hub, "owner/model")
    assert (again.stdout, again.stderr, hub.requests) == (first.stdout, "", [])


def test_a_download_that_was_cut_short_is_completed(hub, tiny_folder, tmp_path):
    hub.repositories["owner/model"] = files_of(tiny_folder)
    expected = generate(hub, "owner/model").stdout
    for name in ("model.safetensors", "generation_config.json"):
        (link,) = tmp_path.glob(f"hub/*/snapshots/*/{name}")
        link.resolve().unlink()
        link.unlink()
        hub.requests.clear()
        assert generate(hub, "owner/model").stdout == expected
        assert hub.downloaded() == [name]


def test_choosing_a_gguf_file(hub, tmp_path):
    model = random_model(hidden_size=96, intermediate_size=64, vocab_size=260)
    data = write_gguf(tmp_path / "a.gguf", model, byte_tokenizer(tmp_path), "Q4_0").read_bytes()
    hub.repositories["owner/files"] = {
        "m-q4_0.gguf": data,
        "m-Q8_0.gguf": b"x",
        "m-IQ4_0.gguf": b"x",
    }
    assert_one_line_error(generate(hub, "owner/files"), 1, "several", "m-Q8_0.gguf")
    assert_one_line_error(generate(hub, "owner/files:Q2_K"), 1, "'Q2_K'", "m-Q8_0.gguf")
    assert generate(hub, "owner/files:Q4_0").returncode == 0
    assert generate(hub, "owner/files:m-q4_0.gguf", HF_HUB_OFFLINE="1").returncode == 0
    assert hub.downloaded() == ["m-q4_0.gguf"]


def test_models_that_cannot_be_had(hub, tiny_folder):
    hub.repositories["owner/gated"] = files_of(tiny_folder)
    hub.repositories["owner/pickled"] = {"config.json": b"{}", "pytorch_model.bin": b"x"}
    hub.gated.add("owner/gated")
    assert_one_line_error(generate(hub, "owner/absent"), 1, "owner/absent", "check the name")
    assert_one_line_error(generate(hub, "owner/gated"), 1, "gated", "hf auth login")
    assert_one_line_error(generate(hub, "owner/pickled"), 1, "no safetensors")
    offline = generate(hub, "owner/absent", HF_HUB_OFFLINE="1")
    assert_one_line_error(offline, 1, "not on this machine", "network")
