"""What is known of a model on the hub before its weights are fetched, and why it cannot be had."""

import functools
import json
import os
import shutil
import socket
import tempfile

import gguf
import numpy as np
import pytest
import safetensors.numpy
from support.command import assert_one_line_error, forerun_command
from support.fake_hub import FakeHub, SocksProxy
from support.gguf_files import write_gguf
from support.gguf_metadata import write_values
from support.gguf_parts import rewrite_gguf, split_gguf
from support.tiny import byte_tokenizer, edit_json, random_model, save_model, spaced_tokenizer

import forerun
from forerun._cli import main
from forerun._formats.gguf_names import distinct_models
from forerun._formats.hub import Offer

WEIGHTS = (".safetensors", ".gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with FakeHub() as server:
        server.serve_this_process(monkeypatch, tmp_path)
        yield server
        server.shutdown()
    assert not any((tmp_path / "temporary").iterdir())


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        """Its output, or its error."""
        capsys.readouterr()
        got, (out, said) = main(list(map(str, arguments))), capsys.readouterr()
        assert got == status, said
        return said if status else out

    return run


def files_of(*paths):
    files = [file for path in paths for file in (path.iterdir() if path.is_dir() else [path])]
    return {file.name: file.read_bytes() for file in files}


def weight_bytes(files):
    return sum(len(data) for name, data in files.items() if name.endswith(WEIGHTS))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """One model of 11 MB, as shards, as a GGUF file and as its parts."""
    root = tmp_path_factory.mktemp("models")
    model = random_model(hidden_size=96, intermediate_size=4608, vocab_size=260)
    whole = write_gguf(root / "m-F32.gguf", model, byte_tokenizer(root))
    return {
        "shards": [save_model(root / "shards", model, max_shard_size="4MB")],
        "whole": [whole],
        "parts": split_gguf(whole, whole, 8),
    }


def unsupported(kind, models, folder):
    """A repository's files, and the name by which it has to be refused."""
    (whole,), (shards,) = models["whole"], models["shards"]
    shutil.copytree(shards, folder)
    if kind in ("family", "switch"):
        edit = {"model_type": "t5"} if kind == "family" else {"hidden_act": "quintic"}
        edit_json(folder / "config.json", **edit)
        return files_of(folder), *edit.values()
    if kind == "no tokenizer":
        (folder / "tokenizer.json").unlink()
        return files_of(folder), "tokenizer.json"
    if kind == "type in the last shard":
        last = max(folder.glob("*.safetensors"))
        tensors = safetensors.numpy.load_file(last)
        safetensors.numpy.save_file({k: v.astype(np.int32) for k, v in tensors.items()}, last)
        return files_of(folder), "I32"
    if kind == "architecture":
        path = write_values(folder / "m.gguf", "t5", {}, {"x": np.zeros((2048, 1024))})
        return files_of(path), "'t5'"
    if kind == "split rule":
        return {"m.gguf": whole.read_bytes().replace(b"gpt-2", b"other")}, "other"

    def convert(tensor):
        if tensor.name != "output.weight":
            return tensor.data, tensor.tensor_type
        return tensor.data.astype(np.int32), gguf.GGMLQuantizationType.I32

    rewrite_gguf(whole, folder / "m.gguf", convert, split_max_tensors=8)
    return files_of(*folder.glob("m-*.gguf")), "I32"


@pytest.mark.parametrize(
    "kind",
    [
        *("family", "switch", "no tokenizer", "type in the last shard"),
        *("architecture", "split rule", "type in the last part"),
    ],
)
def test_an_unsupported_model_is_refused_unfetched(hub, models, command, tmp_path, kind):
    hub.repositories["o/m"], name = unsupported(kind, models, tmp_path / "model")
    size = weight_bytes(hub.repositories["o/m"])
    with pytest.raises(forerun.ModelError, match=name) as raised:
        forerun.load("o/m")
    assert "o/m" in str(raised.value)
    assert str(tmp_path) not in str(raised.value)
    assert hub.peeked_bytes <= (0 if kind in ("family", "switch") else size // 10)
    assert command("info", "o/m", status=1) == f"forerun: {raised.value}\n"
    assert command("download", "o/m", status=1).endswith(
        f"{raised.value}. To download it anyway, add --force\n"
    )
    assert (hub.weight_bytes, (tmp_path / "hub").exists()) == (0, False)

    path = command("download", "o/m", "--force")
    assert (hub.weight_bytes, command("download", "o/m")) == (size, path)
    (listed,) = json.loads(command("list", "--json"))
    assert (listed["runs"], name in listed["problem"]) == (False, True)
    assert name in command("list").partition("cannot run: ")[2]


def test_every_command_that_fetches_checks_first(hub, models, command, tmp_path):
    hub.repositories["o/m"], name = unsupported("family", models, tmp_path / "model")
    (requests := tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n')
    for arguments in [
        ("export", tmp_path / "a.gguf"),
        ("export", tmp_path / "a.onnx"),
        ("batch", requests, tmp_path / "out.jsonl"),
    ]:
        assert name in command(*arguments, "-m", "o/m", status=1)
    assert hub.weight_bytes == 0


def test_options_are_checked_with_the_model(hub, models, tiny_folder, tmp_path, monkeypatch):
    hub.repositories["o/m"] = files_of(*models["shards"])
    hub.repositories["o/t5"] = unsupported("family", models, tmp_path / "t5")[0]
    spaced_tokenizer(other := tmp_path / "other")
    hub.repositories["o/other"] = files_of(save_model(other, random_model(vocab_size=268)))
    for source, options, cause in [
        ("o/m", {"draft_model": "o/t5"}, "o/t5/config.json"),
        (tiny_folder, {"draft_model": "o/t5"}, "'t5'"),
        ("o/m", {"draft_model": "o/other"}, "o/other has another vocabulary"),
        ("o/m", {"context": 601}, "made for 600"),
    ]:
        with pytest.raises(forerun.ForerunError, match=cause):
            forerun.load(source, **options)
    with monkeypatch.context() as patch:
        patch.setattr("forerun._api.loading.usable_memory", lambda: (128 + 5) << 20)
        with pytest.raises(forerun.ModelError, match=r"needs .* of memory.*use quant q8"):
            forerun.load("o/m", quant="none")
    assert hub.weight_bytes == 0

    hub.repositories["o/words"] = files_of(*tiny_folder.glob("tokenizer*"))
    del hub.repositories["o/m"]["tokenizer.json"]
    forerun.load("o/m", tokenizer="o/words", draft_model=tiny_folder).close()


@pytest.mark.parametrize("form", ["shards", "whole", "parts"])
def test_info_foretells_the_load_of_a_model_on_the_hub(hub, models, command, tmp_path, form):
    hub.repositories["o/m"] = files = files_of(*models[form])
    facts = json.loads(command("info", "o/m", "--json"))
    assert (hub.weight_bytes, hub.peeked_bytes < weight_bytes(files) // 10) == (0, True)
    assert [path.name for path in tmp_path.iterdir()] == ["temporary"]
    assert "not downloaded" in command("info", "o/m")

    with forerun.load("o/m") as model:
        assert facts.items() >= model.info.to_dict().items()
    (packed,), disk = tmp_path.glob("packed/*.packed"), facts["disk"]
    assert disk["download_bytes"] == sum(map(len, files.values()))
    assert disk["packed_bytes"] == pytest.approx(packed.stat().st_size, rel=0.01)
    assert (facts["path"], facts["fits"], disk["fits"]) == (None, True, True)
    hub.requests.clear()
    path = command("where", "o/m").strip()
    assert json.loads(command("info", "o/m", "--json")) == facts | {"path": path, "disk": None}
    assert (json.loads(command("list", "--json"))[0]["runs"], hub.requests) == (True, [])


def test_too_little_disk_or_memory(hub, models, command, tmp_path, monkeypatch, capsys):
    hub.repositories["o/m"] = files = files_of(*models["shards"])
    size, usage = sum(map(len, files.values())), shutil.disk_usage(tmp_path)
    for free, variable in [(size + 1000, "FORERUN_CACHE"), (size // 2, "HF_HUB_CACHE")]:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: usage._replace(free=free))
        facts = json.loads(command("info", "o/m", "--json"))
        assert (facts["fits"], facts["disk"]["fits"]) == (True, False)
        assert variable in facts["notes"][0]
    assert "the disk is full" in command("download", "o/m", status=1)
    assert hub.weight_bytes == 0  # though the first shard would fit

    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    for module in "_api.preview", "_cli.manage.listing":
        monkeypatch.setattr(f"forerun.{module}.usable_memory", lambda: 129 << 20)
    assert not json.loads(command("info", "o/m", "--json"))["fits"]
    assert main(["download", "o/m"]) == 0
    assert "too large" in capsys.readouterr().err
    assert "cannot run: it needs" in command("list")


@pytest.mark.parametrize("mishap", [None, "connections drop", "ranges are ignored"])
def test_a_long_header_and_values_among_the_weights(hub, command, tmp_path, mishap):
    def edit(factor, writer):
        writer.add_array("general.tags", [f"{number:040}" for number in range(40_000)])
        writer.add_tensor("rope_freqs.weight", np.full(8, factor, np.float32))

    model = random_model(hidden_size=96, intermediate_size=2048, vocab_size=260)
    hub.piece = 300_000 if mishap == "connections drop" else None
    hub.honours_ranges = mishap != "ranges are ignored"
    for factor, status in [(2.0, 0), (1e-20, 1)]:
        scaled = functools.partial(edit, factor)
        path = write_gguf(tmp_path / "m.gguf", model, byte_tokenizer(tmp_path), edit=scaled)
        hub.repositories["o/m"] = files_of(path)
        said = command("info", "o/m", status=status)
        assert (f"{model.num_parameters():,}", "nearly zero")[status] in said
    assert hub.weight_bytes == 0


def test_a_head_is_compared_with_the_embedding_on_the_hub(hub, command, tmp_path, monkeypatch):
    model = random_model(tie_word_embeddings=False)
    edit_json(save_model(tmp_path / "m", model) / "config.json", tie_word_embeddings=True)
    hub.repositories["o/m"] = files_of(tmp_path / "m")
    assert json.loads(command("info", "o/m", "--json"))["parameters"] == model.num_parameters()

    hub.honours_ranges = False  # so those rows are out of reach, as they would be in a real file
    monkeypatch.setattr("forerun._formats.remote._MOST_SKIPPED", 10_000)
    assert "only whole files" in command("info", "o/m", status=1)
    assert forerun.load("o/m").info.parameters == model.num_parameters()


FINE_GRAINED = "Please enable access to public gated repositories in your fine-grained token"


@pytest.mark.parametrize(
    ("status", "headers", "remedy"),
    [
        (403, {"X-Error-Message": FINE_GRAINED}, "token needs the permission"),
        (403, {"X-Error-Code": "GatedRepo"}, "accept its terms"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "log in again"),
        (403, {}, "check the name"),
    ],
)
def test_a_refusal_is_not_blamed_on_the_network(hub, models, command, status, headers, remedy):
    hub.repositories = {"o/m": files_of(*models["shards"]), "o/g": files_of(*models["whole"])}
    hub.refusals = dict.fromkeys(hub.repositories, (status, headers))
    for name in hub.repositories:
        for arguments in ("download", "--force"), ("info",), ("generate", "Hi"):
            said = command(*arguments, "-m", name, status=1)
            assert (remedy in said, "network" in said) == (True, False), said


def test_a_refusal_that_the_client_reports_as_a_missing_file(hub, tiny_folder):
    hub.repositories["o/m"] = files_of(tiny_folder)
    offer = Offer("o/m", None)
    hub.refusals["o/m"] = 403, {"X-Error-Message": FINE_GRAINED}
    with pytest.raises(forerun.ModelError, match="token needs the permission"):
        offer.download(progress=False)


def test_proxies(hub, tiny_folder, monkeypatch):
    def download(**variables):
        return forerun_command("download", "o/m", environment=variables)

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    hub.repositories["o/m"] = files_of(tiny_folder)
    with SocksProxy(hub) as proxy, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        done = download(ALL_PROXY=f"socks://me:secret@{proxy.address}")
        assert_one_line_error(done, 1, "ALL_PROXY", "socks://", "socks5://")
        assert "secret" not in done.stderr
        assert_one_line_error(download(ALL_PROXY=f"socks5://{closed}"), 1, "proxy in ALL_PROXY")
        done = download(ALL_PROXY=f"socks5://{proxy.address}", HTTPS_PROXY=f"http://{closed}")
        assert (done.returncode, proxy.connections) == (0, len(hub.requests)), done.stderr
        proxy.shutdown()
    assert hub.weight_bytes == (tiny_folder / "model.safetensors").stat().st_size


def parts(stem, count):
    return [f"{stem}-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]


@pytest.mark.parametrize(
    ("names", "chosen"),
    [
        (["m-Q4_K_M.gguf", *parts("m-Q4_K_M", 2)], [0]),
        (["m-Q4_K_M.gguf", *parts("Q4_K_M/m-q4_k_m", 2)], [0]),
        ([*parts("m-Q4_K_M", 2), *parts("m-Q4_K_M", 3)], [0]),
        ([*parts("m-Q4_K_M", 3), parts("m-Q4_K_M", 2)[0]], [0]),
        (["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"], [0]),
        (["m-UD-Q4_K_M.gguf", "m-Q8_0.gguf"], [0]),
        (["a-Q4_K_M.gguf", *parts("b-Q4_K_M", 2)], [0, 1]),
        (["v1/m-Q4_K_M.gguf", *parts("v2/m-Q4_K_M", 2)], [0, 1]),
    ],
)
def test_which_files_are_one_model(names, chosen):
    assert distinct_models(names, "Q4_K_M") == [names[index] for index in chosen]


@pytest.mark.parametrize("form", ["whole", "parts"])
def test_a_model_that_is_there_whole_and_split(hub, models, command, form):
    hub.repositories["o/m"] = files_of(*models["whole"], *models["parts"])
    first = models[form][0]
    if form == "parts":  # once they are here, they are the ones that are meant
        command("download", f"o/m:{first.name}")
    for source in "o/m:f32", "o/m":
        assert command("download", source) == command("where", source)
        assert command("where", source).endswith(f"{first.name}\n")
    assert hub.downloaded() == [path.name for path in models[form]]
    assert command("where", first.parent) == f"{models['whole'][0]}\n"


def test_where_and_info_mean_what_load_means(hub, models, command, monkeypatch):
    hub.repositories["o/m"] = files_of(*models["shards"], *models["whole"])
    file = command("download", "o/m:F32")
    assert "o/m:m-F32.gguf" in command("where", "o/m", status=1)
    assert json.loads(command("info", "o/m", "--json"))["path"] is None
    with monkeypatch.context() as patch:  # with no hub to ask, all take what is there
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        assert command("where", "o/m") == file
        assert forerun.load("o/m").info.vocabulary == 260
        assert json.loads(command("info", "o/m", "--json"))["path"] == file.strip()
    forerun.load("o/m").close()
    assert command("where", "o/m") == file.replace("/m-F32.gguf", "")
