"""Downloading, through the real client from a hub of our own."""

import functools
import json
from pathlib import Path

import pytest
from support.command import assert_one_line_error, forerun_command
from support.fake_hub import FakeHub
from support.gguf_files import write_gguf
from support.gguf_parts import split_gguf
from support.tiny import CHATML, byte_tokenizer, random_model, save_model


@pytest.fixture
def hub(tmp_path):
    with FakeHub() as server:
        server.run = functools.partial(run, server.environment(tmp_path))
        yield server
        server.shutdown()


def run(usual, *arguments, input=b"", **environment):
    return forerun_command(*arguments, input=input, environment=usual | environment)


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def generate(hub, source, *flags, **environment):
    flags = "--max-tokens=5", "--seed=1", "-q", *flags
    return hub.run("generate", "Hi", "-m", source, *flags, **environment)


def test_only_what_is_needed_is_fetched_and_only_once(hub, tmp_path):
    needed = files_of(save_model(tmp_path / "model", random_model(), max_shard_size="200KB"))
    del needed["generation_config.json"]
    needed["chat_template.jinja"] = CHATML.encode()
    needed["additional_chat_templates/tool_use.jinja"] = b"{{ tools }}"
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


@pytest.fixture
def gguf_path(tmp_path):
    model = random_model(hidden_size=96, intermediate_size=64, vocab_size=260)
    return write_gguf(tmp_path / "a.gguf", model, byte_tokenizer(tmp_path), "Q4_0")


def test_choosing_a_gguf_file(hub, gguf_path):
    data = gguf_path.read_bytes()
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


def test_a_downloaded_gguf_file_does_not_stand_in_for_safetensors(hub, tiny_folder, gguf_path):
    gguf = {"m-Q4_0.gguf": gguf_path.read_bytes()}
    hub.repositories |= {"owner/both": files_of(tiny_folder) | gguf, "owner/only": gguf}
    for name in hub.repositories:
        assert hub.run("download", f"{name}:Q4_0").returncode == 0
    assert generate(hub, "owner/both").returncode == 0
    assert "model.safetensors" in hub.downloaded()

    hub.requests.clear()
    assert (generate(hub, "owner/only").returncode, hub.requests) == (0, [])


def test_models_that_cannot_be_had(hub, tiny_folder):
    hub.repositories["owner/gated"] = files_of(tiny_folder)
    hub.repositories["owner/pickled"] = {"config.json": b"{}", "pytorch_model.bin": b"x"}
    hub.refusals["owner/gated"] = 401, {"X-Error-Code": "GatedRepo"}
    assert_one_line_error(generate(hub, "owner/absent"), 1, "owner/absent", "check the name")
    assert_one_line_error(generate(hub, "owner/gated"), 1, "gated", "hf auth login")
    assert_one_line_error(generate(hub, "owner/pickled"), 1, "no safetensors")
    offline = generate(hub, "owner/absent", HF_HUB_OFFLINE="1")
    assert_one_line_error(offline, 1, "not on this machine", "network")


def listed(hub):
    return {model.pop("source"): model for model in json.loads(hub.run("list", "--json").stdout)}


@pytest.mark.parametrize(
    "mishap",
    [
        None,
        *(
            pytest.param(m, marks=pytest.mark.slow)
            for m in ("ranges are ignored", "the part is spoilt")
        ),
    ],
)
def test_an_interrupted_download_carries_on(hub, tiny_folder, tmp_path, mishap):
    hub.repositories["owner/model"] = files = files_of(tiny_folder)
    weights, hub.allowance = files["model.safetensors"], 100_000
    assert_one_line_error(hub.run("download", "owner/model"), 1, "carries on")
    (partial,) = tmp_path.glob("hub/*/blobs/*.incomplete")
    assert partial.read_bytes() == weights[:100_000]

    hub.allowance, hub.weight_bytes, expected = None, 0, len(weights) - 100_000
    if mishap == "ranges are ignored":
        hub.honours_ranges, expected = False, len(weights)
    elif mishap == "the part is spoilt":
        partial.write_bytes(bytes(100_000))
        expected += len(weights)
    else:
        assert listed(hub)["owner/model"]["path"] is None
        assert_one_line_error(hub.run("where", "owner/model"), 1, "forerun download owner/model")
        hub.piece = 70_000  # and a line that keeps dropping only costs time
    done = hub.run("download", "owner/model")
    assert (done.returncode, done.stderr, hub.weight_bytes) == (0, "", expected)
    assert files_of(Path(done.stdout.strip())) == files
    assert not partial.exists()


def test_a_cache_without_links_holds_a_resumed_download_once(hub, tiny_folder, tmp_path):
    """As most users of Windows have it."""
    run = functools.partial(hub.run, HF_HUB_DISABLE_SYMLINKS="1")
    hub.repositories["owner/model"] = files = files_of(tiny_folder)
    weights, hub.allowance = files["model.safetensors"], 100_000
    assert_one_line_error(run("download", "owner/model"), 1, "carries on")
    hub.allowance = None
    done = run("download", "owner/model")
    assert (done.stderr, hub.weight_bytes) == ("", len(weights))
    assert files_of(Path(done.stdout.strip())) == files
    stored = [path for path in tmp_path.glob("hub/*/**/*") if path.is_file()]
    assert not any(path.is_symlink() for path in stored)
    assert [path.read_bytes() for path in stored].count(weights) == 1
    assert listed(hub)["owner/model"]["downloaded_bytes"] == sum(map(len, files.values()))


def test_a_file_that_arrives_damaged_is_not_kept(hub, tiny_folder, tmp_path):
    hub.repositories["owner/model"], hub.garbles = files_of(tiny_folder), True
    assert_one_line_error(hub.run("download", "owner/model"), 1, "model.safetensors", "SHA-256")
    assert all(blob.stat().st_size < 50_000 for blob in tmp_path.glob("hub/*/blobs/*"))


def test_only_download_looks_for_a_later_revision(hub, tiny_folder, tmp_path):
    hub.repositories["owner/model"] = files_of(tiny_folder)
    old = hub.run("download", "owner/model").stdout
    hub.repositories["owner/model"] = files_of(save_model(tmp_path / "new", random_model(1)))
    hub.commit, hub.allowance = "1" * 40, 1000
    stalled = hub.run("download", "owner/model")
    assert (stalled.stdout, "may not be the newest" in stalled.stderr) == (old, True)
    assert generate(hub, "owner/model", HF_HUB_OFFLINE="1").returncode == 0
    hub.allowance = None
    assert hub.run("download", "-m", "owner/model").stdout == hub.run("where", "owner/model").stdout
    assert hub.commit in listed(hub)["owner/model"]["path"]


def test_a_split_model_is_fetched_listed_and_removed_as_one(hub, gguf_path, tmp_path):
    parts = split_gguf(gguf_path, tmp_path / "m-Q4_0.gguf", 8)
    files = {f"Q4_0/{part.name}": part.read_bytes() for part in parts}
    hub.repositories["o/m"] = files | {"m-Q8_0.gguf": b"other", "mmproj-Q4_0.gguf": b"x"}
    expected = generate(hub, gguf_path).stdout
    assert generate(hub, "o/m:q4_0").stdout == expected
    assert hub.downloaded() == sorted(files)
    assert generate(hub, f"o/m:Q4_0/{parts[1].name}", HF_HUB_OFFLINE="1").stdout == expected

    other = Path(hub.run("download", "o/m:Q8_0", "--force").stdout.strip())
    models = listed(hub)
    assert list(models) == ["o/m:Q4_0/m-Q4_0.gguf", "o/m:m-Q8_0.gguf", str(gguf_path)]
    assert models["o/m:Q4_0/m-Q4_0.gguf"]["downloaded_bytes"] == sum(map(len, files.values()))
    assert hub.run("remove", "o/m:Q4_0/m-Q4_0.gguf", "--yes").returncode == 0
    assert [blob.read_bytes() for blob in tmp_path.glob("hub/*/blobs/*")] == [b"other"]
    assert (other.read_bytes(), len(list(tmp_path.glob("packed/*.packed")))) == (b"other", 1)


def test_remove_asks_first_and_takes_only_that_model(hub, tiny_folder, tmp_path):
    files = files_of(tiny_folder)
    for name in ("owner/model", "owner/twin"):  # at the same commit, as a duplicate is
        hub.repositories[name] = files
        assert generate(hub, name).returncode == 0
    before = listed(hub)
    assert before["owner/model"]["downloaded_bytes"] == sum(map(len, files.values()))
    for answer, status in [(b"", 2), (b"\n", 1), (b"yesterday\n", 1)]:
        done = hub.run("remove", "owner/model", input=answer)
        assert (done.returncode, "[y/N]" in done.stderr) == (status, True)
    assert listed(hub) == before

    assert hub.run("remove", "owner/model", input=b"Y\r\n").returncode == 0
    assert [path.name for path in tmp_path.glob("hub/models--*")] == ["models--owner--twin"]
    packed = hub.run("where", "owner/twin", "--packed").stdout.split()
    assert packed == [str(path) for path in tmp_path.glob("packed/*.packed")]
    assert Path(packed[0]).stat().st_size == before["owner/twin"]["packed_bytes"]
    assert_one_line_error(hub.run("remove", "owner/model", "-y"), 1, "not on this machine")
