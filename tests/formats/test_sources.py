"""Revisions, short names, and the models that other programs have downloaded."""

import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, scan_cache_dir
from support.fake_hub import FakeHub
from support.gguf_files import write_gguf
from support.gguf_parts import split_gguf
from support.stores import blob, contents, manifest, pull, put
from support.tiny import byte_tokenizer, chain_model, random_model, save_model, user

import forerun
from forerun._api.card import model_card
from forerun._cli import main
from forerun._formats import ollama_store
from forerun._formats.local_models import full_source, local_models, short_names
from forerun._formats.source import locate_offline

OLD = "01d" + "1" * 37


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("OLLAMA_MODELS", "FORERUN_LMSTUDIO_MODELS", "LLAMA_CACHE"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user/.cache"))
    monkeypatch.setattr(ollama_store, "_SERVICE_STORE", tmp_path / "service")
    return tmp_path / "user"


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with FakeHub() as server:
        server.serve_this_process(monkeypatch, tmp_path)
        yield server
        server.shutdown()


@pytest.fixture
def store(home):
    return home / ".ollama/models"


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        code, (out, said) = main(list(map(str, arguments))), capsys.readouterr()
        assert code == status, said
        return said if status else out

    return run


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    """Two models, which differ in their context: 100 and 200."""
    folder, sizes = tmp_path_factory.mktemp("ggufs"), {"hidden_size": 96, "intermediate_size": 64}
    return [
        write_gguf(
            folder / f"{context}.gguf",
            random_model(context, vocab_size=260, max_position_embeddings=context, **sizes),
            byte_tokenizer(folder),
            "Q8_0",
        )
        for context in (100, 200)
    ]


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def context_of(source, **options):
    with forerun.load(source, **options) as model:
        return model.info.context


def sources():
    return [model.source for model in local_models()]


def listed(run):
    return {row["source"]: row for row in json.loads(run("list", "--json"))}


@pytest.fixture
def revised(hub, tiny_folder):
    """Its main branch has a context of 600, and its other revisions of 77."""
    files = hub.repositories["o/m"] = files_of(tiny_folder)
    config = json.loads(files["config.json"]) | {"max_position_embeddings": 77}
    for name in ("v1", "refs/pr/3"):
        hub.revisions["o/m", name] = OLD, files | {"config.json": json.dumps(config).encode()}


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", OLD, OLD[:8]])
def test_a_revision_is_fetched_once_and_never_stands_in_for_main(hub, revised, run, revision):
    source = f"o/m@{revision}"
    assert json.loads(run("info", source, "--json"))["context"] == 77
    assert context_of(source) == 77
    hub.requests.clear()
    assert context_of(source) == context_of("M") == context_of(f"m@{revision}") == 77
    assert Path(run("where", source).strip()).name == OLD
    assert (sources(), list(listed(run)), hub.requests) == ([source], [source], [])
    assert "not on this machine" in run("where", "o/m", status=1)
    assert context_of("o/m") == context_of("m") == 600
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_removing_a_revision_leaves_what_others_share(hub, revised, run, monkeypatch):
    assert (context_of("o/m@v1"), context_of("o/m")) == (77, 600)
    packed = run("where", "o/m", "--packed")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Path(run("download", "o/m@v1").strip()).name == OLD
    assert "not on this machine" in run("remove", "o/m@v2", "--yes", status=1)
    run("remove", "o/m@v1", "--yes")
    assert (list(listed(run)), run("where", "o/m", "--packed")) == (["o/m"], packed)
    assert context_of("o/m") == 600
    (repository,) = scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert (len(repository.revisions), list(repository.refs)) == (1, ["main"])
    assert "forerun download o/m@v1" in run("info", "o/m@v1", status=1)


def test_a_revision_that_does_not_exist_is_named(revised, run):
    assert "o/m has no branch, tag or commit v9" in run("download", "o/m@v9", status=1)
    assert "no file or folder" in run("download", "o/m@../../x", status=1)


def test_spellings_of_a_gguf_model_on_the_hub(hub, ggufs, run):
    one, two = (path.read_bytes() for path in ggufs)
    hub.repositories["o/M-GGUF"] = {"M-Q4_K_M.gguf": one, "M-Q8_0.gguf": two}
    hub.revisions["o/M-GGUF", "v1"] = OLD, {"M-Q4_K_M.gguf": two}
    assert context_of("hf.co/o/M-GGUF:Q4_K_M") == 100
    assert context_of("o/M-GGUF@v1:Q4_K_M") == context_of("hf.co/o/M-GGUF@v1") == 200
    hub.requests.clear()
    assert context_of("o/M-GGUF:q4_k_m@v1") == 200
    for name in ("huggingface.co/o/M-GGUF:Q4_K_M", "m-gguf", "m:q4_k_m", "M-Q4_K_M", "m"):
        assert locate_offline(name).read_bytes() == one
    assert not hub.requests
    run("download", "hf.co/o/M-GGUF:Q8_0")
    assert "o/M-GGUF:M-Q4_K_M.gguf, o/M-GGUF:M-Q8_0.gguf" in run("info", "m-gguf", status=1)
    run("remove", "m:Q8_0", "--yes")
    assert sources() == ["o/M-GGUF:M-Q4_K_M.gguf", "o/M-GGUF@v1:M-Q4_K_M.gguf"]


def test_a_short_name_never_downloads_what_a_branch_has_moved_on_to(hub, ggufs, run):
    one, two = (path.read_bytes() for path in ggufs)
    hub.repositories["o/m"] = {"m-Q4_0.gguf": one}
    run("download", "o/m:Q4_0")
    hub.commit, hub.repositories["o/m"] = OLD, {"m-Q4_0.gguf": two, "m-Q8_0.gguf": two}
    run("download", "o/m:Q8_0")
    hub.requests.clear()
    assert (sorted(map(context_of, sources())), context_of("m:q4_0")) == ([100, 200], 100)
    assert not hub.requests


def test_a_short_name_that_fits_two_downloads_removes_neither(hub, tiny_folder, ggufs, run):
    hub.repositories["o/m"] = files_of(tiny_folder)
    hub.repositories["x/m-GGUF"] = {"m-Q8_0.gguf": ggufs[0].read_bytes()}
    run("download", "x/m-GGUF")
    hub.allowance = 100
    run("download", "o/m", status=1)  # so a load would take m for the GGUF model
    assert "o/m, x/m-GGUF:m-Q8_0.gguf" in run("remove", "m", "--yes", status=1)
    run("remove", "m-gguf", "--yes")
    assert list(listed(run)) == ["o/m"]
    run("remove", "m", "--yes")
    assert not listed(run)


def test_the_question_names_the_pinned_revisions_that_go_too(revised, run, monkeypatch):
    run("download", "o/m")
    run("download", "o/m@v1")
    monkeypatch.setattr("sys.stdin", None)
    assert "Delete o/m, also at @v1," in run("remove", "m", status=2)


def test_download_fetches_all_that_a_preset_needs(hub, tiny_folder, run, tmp_path, monkeypatch):
    whole = files_of(tiny_folder)
    hub.repositories |= dict.fromkeys(["o/m", "o/draft", "o/words", "o/head"], whole)
    config = """[presets.p]
source = "o/m"
options = { draft_model = "o/draft", tokenizer = "o/words", draft_head = "o/head" }"""
    monkeypatch.setenv("FORERUN_CONFIG", str(put(tmp_path / "config.toml", config.encode())))
    assert run("download", "p") == run("where", "o/m")
    assert sources() == ["o/draft", "o/head", "o/m"]  # of o/words, only the tokenizer
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert run("generate", "Hi", "--raw", "-m", "p", "--draft-head=none", "--max-tokens=2")
    assert run("download", "p") == run("where", "o/m")


def test_short_names_in_options_and_their_errors(hub, tiny_folder, run, tmp_path, monkeypatch):
    hub.repositories["a/Tiny-Chat"] = hub.repositories["b/tiny-chat"] = files_of(tiny_folder)
    run("download", "a/Tiny-Chat")
    hub.requests.clear()
    with forerun.load("TINY-chat", tokenizer="tiny-chat", draft_model="tiny-chat") as model:
        assert model.generate("Hi", max_tokens=3, speculate="draft").text
    assert not hub.requests
    for command in ("info", "download", "where", "remove"):
        said = run(command, "tiny-chta", status=1)
        assert "did you mean a/Tiny-Chat?" in said
        assert "forerun list" in said
    run("download", "b/tiny-chat")
    with pytest.raises(forerun.ModelError, match=r"several models.* a/Tiny-Chat, b/tiny-chat"):
        forerun.load("tiny-chat")
    monkeypatch.chdir(tmp_path)
    save_model(tmp_path / "tiny-chat", random_model(max_position_embeddings=55))
    assert context_of("tiny-chat") == 55


def test_a_name_that_the_hub_has_under_no_owner_keeps_its_meaning(hub, ggufs, store, run):
    one, two = ({"m.gguf": path.read_bytes()} for path in ggufs)
    hub.repositories |= {"gpt2": one, "other": one, "x/gpt2": two, "x/other": two}
    assert context_of("other") == 100
    run("download", "x/gpt2")
    run("download", "x/other")
    pull(store, "gpt2/latest", model=ggufs[1])
    assert context_of("gpt2") == context_of("other") == 100


def test_ollamas_names(ggufs, store, hub, tmp_path, monkeypatch):
    pull(store, "llama3.2/3b", model=ggufs[0])
    assert context_of("llama3.2") == context_of("Llama3.2:3B") == 100
    with pytest.raises(forerun.ModelError, match=r"mean ollama:llama3.2:3b.*ollama pull llama3.2`"):
        forerun.load("ollama:llama3.2")
    pull(store, "llama3.2/1b", model=ggufs[1])
    with pytest.raises(forerun.ModelError, match=r"ollama:llama3.2:1b, ollama:llama3.2:3b"):
        forerun.load("llama3.2")
    pull(store, "llama3.2/latest", model=ggufs[1])
    pull(store, "registry.ollama.ai/me/tuned/latest", model=ggufs[1])
    pull(store, "localhost:5000/team/own/v2", model=ggufs[1])
    pull(tmp_path / "service", "hf.co/o/M-GGUF/Q4_K_M", model=ggufs[1])
    for name in [
        *("llama3.2", "ollama:llama3.2", "ollama:registry.ollama.ai/library/llama3.2:1b"),
        *("ollama:me/tuned", "tuned", "ollama:localhost:5000/team/own:v2", "own:v2"),
        *("ollama:hf.co/o/M-GGUF:Q4_K_M", "hf.co/o/m-gguf:q4_k_m", "m:q4_k_m"),
    ]:
        assert model_card(name, {}).context == 200, name
    assert not hub.requests
    pull(tmp_path / "moved", "only/latest", model=ggufs[0])
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "moved"))
    assert sources() == ["ollama:only:latest"]


def test_ollamas_later_layout_with_builds_and_parts(ggufs, store, tmp_path):
    pull(store, "m/latest", model=ggufs[0])
    parts = tuple(split_gguf(ggufs[1], tmp_path / "m.gguf", 8))
    builds = {
        "mlx": {"digest": "sha256:" + "0" * 64},
        "ggml": blob(store, manifest(store, model=ggufs[0])),
        "llamacpp": blob(store, manifest(store, model=parts)),
    }
    listing = {"manifests": [build | {"runner": runner} for runner, build in builds.items()]}
    link = store / "manifests-v2/ollama.com/library/m/latest"
    link.parent.mkdir(parents=True)
    link.symlink_to(store / "blobs" / blob(store, listing)["digest"].replace(":", "-"))
    assert sources() == ["ollama:m:latest"]
    with forerun.load("m") as model, forerun.load(ggufs[1]) as whole:
        assert (model.logits([5, 6]) == whole.logits([5, 6])).all()


def test_a_modelfile_is_applied_or_named(ggufs, store, run):
    params = {"temperature": 1.5, "repeat_penalty": 3, "num_predict": 9, "seed": 4, "top_k": 20}
    unused = {"num_ctx": 64, "mirostat": 2, "top_p": 7}
    pull(store, "plain/latest", model=ggufs[0], license="MIT")
    layers = {"system": "You are\nMario.\x1b[2J", "template": "{{ .Prompt }}", "messages": []}
    pull(store, "mario/latest", model=ggufs[0], params=params | unused, projector="x", **layers)
    settings = {"repetition_penalty": 3, "max_tokens": 9, "seed": 4, "top_k": 20}
    with forerun.load("mario") as mario, forerun.load("plain", tokenizer="ollama:mario") as plain:
        assert (
            mario.generate("Hi").tokens == plain.generate("Hi", temperature=1.5, **settings).tokens
        )
        assert mario.generate("Hi", temperature=0).text == (
            plain.generate("Hi", temperature=0, **settings).text
        )
        notes = mario.info.notes
        assert not plain.info.notes
        its, own = (
            [{"role": "system", "content": s}, *user("Hi")] for s in (layers["system"], "No")
        )
        assert mario.tokenizer.encode_chat(user("Hi")) == plain.tokenizer.encode_chat(its)
        assert mario.tokenizer.encode_chat(own) == plain.tokenizer.encode_chat(own)
    said = "\n".join(notes)
    for words in ("You are Mario.", "Go template", "num_ctx 64, mirostat 2, top_p 7", "pictures"):
        assert words in said
    assert ("messages" in said, "\x1b" in said, len(notes)) == (True, False, 5)
    assert json.loads(run("info", "mario", "--json"))["notes"] == notes


def test_ollamas_stops_end_an_answer(store, tmp_path, run):
    tokenizer = byte_tokenizer(tmp_path / "chain")
    ids = [*tokenizer.encode("\nabcd").ids, 1, *tokenizer.encode("ef").ids]
    run("export", "-m", chain_model(tmp_path / "chain", ids), "--quant=none", tmp_path / "c.gguf")
    mark = "<|im_start|>"
    for stops, text in ([], f"abcd{mark}ef"), ([mark], "abcd"), ([mark, "bc"], "a"):
        pull(store, "c/latest", model=tmp_path / "c.gguf", params={"stop": stops})
        with forerun.load("c") as model:
            assert model.generate(user("Hi"), temperature=0).text == text
    with forerun.load("c") as model:
        assert model.generate(user("Hi"), temperature=0, stop="f").text == "abcd"
    assert 'stop ["bc"]' in run("info", "c")


def test_what_cannot_run_is_refused_and_breaks_nothing_else(ggufs, store, home, run):
    pull(store, "good/latest", model=ggufs[0])
    pull(store, "lora/latest", model=ggufs[0], adapter="x")
    pull(store, "mlx/latest", tensor="x")
    pull(store, "cloud/latest", params={})
    pull(store, "params/latest", model=ggufs[0], params="{")
    pull(store, "gone/latest", model="y")
    (store / "blobs" / blob(store, "y")["digest"].replace(":", "-")).unlink()
    outside = {"mediaType": "application/vnd.ollama.image.model", "digest": str(ggufs[0])}
    broken = {"cut": "{", "odd": '{"layers": [1]}', "outside": json.dumps({"layers": [outside]})}
    for name, text in broken.items():
        put(store / f"manifests/registry.ollama.ai/library/{name}/latest", text.encode())
    put(home / ".lmstudio/settings.json", b"\xff[")
    put(home / ".lmstudio-home-pointer", b"a\0b")
    put(home / ".cache/llama.cpp", b"a file")
    causes = {"lora": "LoRA adapter", "mlx": "MLX", "cloud": "cloud", "gone": "ollama pull gone"}
    causes |= {"cut": "not valid JSON", "params": "not valid JSON"}
    causes |= {"odd": "damaged", "outside": "damaged"}
    rows = listed(run)
    for name, cause in causes.items():
        with pytest.raises(forerun.ModelError, match=cause):
            forerun.load(name)
        assert cause in rows[f"ollama:{name}:latest"]["problem"]
    assert sources() == ["ollama:good:latest", "ollama:lora:latest", "ollama:params:latest"]
    assert context_of("good") == 100
    assert run("list").count("from ollama; cannot run") == len(causes)


def test_a_store_that_may_not_be_read_is_named(store, run, monkeypatch):
    def refusing(real):
        def call(path="."):
            if str(store) in str(path):
                raise PermissionError(13, "Permission denied")
            return real(path)

        return call

    pull(store, "m/latest", model="x")
    for name in ("listdir", "scandir"):  # root may read anything
        monkeypatch.setattr(os, name, refusing(getattr(os, name)))
    assert listed(run) == {}
    assert all("may not read" in run("info", name, status=1) for name in ("m", "ollama:m"))


def test_lm_studios_folders(ggufs, home, tmp_path, monkeypatch):
    one, two = (path.read_bytes() for path in ggufs)
    put(home / ".lmstudio/models/p/New-GGUF/New-Q4_K_M.gguf", one)
    put(home / ".lmstudio/models/p/New-GGUF/New-Q8_0.gguf", two)
    put(home / ".lmstudio/models/p/New-GGUF/mmproj-New-F16.gguf", one)
    put(home / ".lmstudio/models/p/New-GGUF/downloading_New-F16.gguf.part", one)
    put(home / ".lmstudio/models/p/New-MLX-4bit/model.safetensors", b"")
    put(home / ".lmstudio/models/p/Half-GGUF/Half-00001-of-00002.gguf", one)
    put(home / ".cache/lm-studio/models/p/Old-GGUF/old.Q4_0.gguf", one)
    put(home / ".lmstudio-home-pointer", f"{tmp_path / 'pointed'}\n".encode())
    settings = json.dumps({"downloadsFolder": str(tmp_path / "big disk")})
    put(tmp_path / "pointed/settings.json", settings.encode())
    (folder := tmp_path / "big disk/q/Big-GGUF").mkdir(parents=True)
    split_gguf(ggufs[1], folder / "Big-Q8_0.gguf", 8)
    assert sorted(sources()) == [
        "lmstudio:p/New-GGUF:New-Q4_K_M.gguf",
        "lmstudio:p/New-GGUF:New-Q8_0.gguf",
        "lmstudio:p/Old-GGUF:old.Q4_0.gguf",
        "lmstudio:q/Big-GGUF:Big-Q8_0.gguf",
    ]
    assert all(locate_offline(model.source) == model.path for model in local_models())
    for name in ("new:q8_0", "New-Q8_0", "lmstudio:p/new-gguf:Q8_0", "big"):
        assert context_of(name) == 200
    with pytest.raises(forerun.ModelError, match="several models"):
        forerun.load("new")
    monkeypatch.setenv("FORERUN_LMSTUDIO_MODELS", str(tmp_path / "big disk"))
    assert sources() == ["lmstudio:q/Big-GGUF:Big-Q8_0.gguf"]


@pytest.mark.parametrize("moved", [False, True])
def test_llama_cpps_folder(ggufs, home, tmp_path, monkeypatch, moved):
    folder, (one, two) = home / ".cache/llama.cpp", (path.read_bytes() for path in ggufs)
    if moved:
        monkeypatch.setenv("LLAMA_CACHE", str(folder := tmp_path / "elsewhere"))
    put(folder / "my_org_A_B_a-Q4_K_M.gguf", one)
    put(folder / "my_org_A_B_a-Q4_K_M.gguf.etag", b"x")
    put(folder / "my_org_A_B_mmproj-f16.gguf", one)
    put(folder / "manifest=my_org=A_B=latest.json", b"{}")
    put(folder / "o_Older-GGUF_older-q8_0.gguf", one)
    put(folder / "from-url.gguf", one)
    put(folder / "partial.gguf.downloadInProgress", one)
    put(folder / "models--o--Now-GGUF/refs/main", OLD.encode())
    put(folder / f"models--o--Now-GGUF/snapshots/{OLD}/Now-Q8_0.gguf", two)
    assert sorted(sources()) == [
        "llama.cpp:from-url.gguf",
        "llama.cpp:my_org/A_B:a-Q4_K_M.gguf",
        "llama.cpp:o/Now-GGUF:Now-Q8_0.gguf",
        "llama.cpp:o/Older-GGUF:older-q8_0.gguf",
    ]
    names = *sources(), "from-url", "a_b:Q4_K_M", "older", "now-gguf"
    assert [model_card(name, {}).context for name in names].count(200) == 2


def test_the_commands_never_alter_another_programs_files(ggufs, store, home, run):
    pull(store, "a/latest", model=ggufs[0])
    put(home / ".lmstudio/models/p/b/b.gguf", ggufs[0].read_bytes())
    put(home / ".cache/llama.cpp/c.gguf", ggufs[0].read_bytes())
    before = contents(home)
    for name, owner in {"a": "ollama", "b": "LM Studio", "c": "llama.cpp"}.items():
        assert f"belongs to {owner}" in run("remove", name, "--yes", status=1)
        place = run("where", name).strip()
        assert Path(place).read_bytes() == ggufs[0].read_bytes()
        assert run("download", name).strip() == json.loads(run("info", name, "--json"))["path"]
        assert context_of(name) == 100
        rows, packed = listed(run), Path(run("where", name, "--packed").strip())
        row, size = rows[full_source(name)], ggufs[0].stat().st_size
        assert (row["path"], row["downloaded_bytes"], row["runs"]) == (place, size, True)
        assert (len(rows), row["packed_bytes"]) == (3, packed.stat().st_size)
        assert f"from {owner}\n" in run("list")
        run("remove", name, "--yes")
        assert not packed.exists()
    assert [row["origin"] for row in listed(run).values()] == ["ollama", "lmstudio", "llama.cpp"]
    assert contents(home) == before


def test_a_path_is_called_only_by_its_last_part(ggufs, tmp_path):
    path = shutil.copy(ggufs[0], tmp_path / "My-Model.Q8_0.gguf")
    expected = {"my-model.q8_0.gguf", "my-model.q8_0", "my-model", "my-model:q8_0"}
    assert short_names(str(path)) == expected


@pytest.mark.parametrize("options", [{}, {"quant": "none", "context": 50}, {"backend": "torch"}])
def test_a_card_foretells_a_load(ggufs, options):
    card = model_card(str(ggufs[0]), options)
    with forerun.load(ggufs[0], **options) as model:
        for name in ("family", "parameters", "context", "weight_bytes"):
            assert getattr(card, name) == getattr(model.info, name)
    status = ggufs[0].stat()
    assert (card.stored_format, card.file_bytes, card.is_gguf) == ("Q8_0", status.st_size, True)
    assert card.modified == pytest.approx(status.st_mtime, abs=1e-3)
    drafted = model_card(str(ggufs[0]), options | {"draft_model": ggufs[1]})
    assert drafted.weight_bytes == 2 * card.weight_bytes


def test_a_card_is_offline(hub, tiny_folder):
    hub.repositories["o/m"] = files_of(tiny_folder)
    with pytest.raises(forerun.ModelError, match="forerun download o/m"):
        model_card("o/m", {})
    assert not hub.requests
