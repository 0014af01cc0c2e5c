"""Where draft heads are found, and how they are fetched, listed and removed."""

import json

import pytest
from support.fake_hub import FakeHub
from support.gguf_files import write_gguf
from support.heads import save_with_assistant
from support.tiny import byte_tokenizer, random_model

import forerun
from forerun._cli import main
from forerun._formats.gguf_names import gguf_heads
from forerun._formats.head_files import heads_beside

MODEL, ASSISTANT = "acme/gemma-4-tiny-it", "acme/gemma-4-tiny-it-assistant"


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("published")
    save_with_assistant(root / "m", "gemma4-e2b")
    folders = {MODEL: root / "m", ASSISTANT: root / "m-assistant"}
    return {name: {f.name: f.read_bytes() for f in at.iterdir()} for name, at in folders.items()}


@pytest.fixture
def hub(tmp_path, monkeypatch, repositories):
    with FakeHub() as server:
        server.serve_this_process(monkeypatch, tmp_path)
        server.repositories |= repositories
        yield server
        server.shutdown()


@pytest.fixture
def output(capsys):
    def of(*arguments):
        capsys.readouterr()
        status, (out, said) = main(list(arguments)), capsys.readouterr()
        assert status == 0, said
        return out

    return of


def test_an_assistant_is_used_once_it_is_downloaded(hub, output, tmp_path):
    with forerun.load(MODEL) as model:
        assert model.info.draft_head is None
    path = output("download", ASSISTANT).strip()
    hub.requests.clear()
    foreseen = json.loads(output("info", MODEL, "--json"))
    with forerun.load(MODEL) as model:
        assert model.info.draft_head == foreseen["draft_head"] == path
        assert model.info.weight_bytes == foreseen["weight_bytes"]
    assert not hub.requests
    assert "a draft head, which its model uses" in output("list")
    assert len(list(tmp_path.glob("packed/*.packed"))) == 2
    output("remove", "--yes", MODEL)
    assert not list(tmp_path.glob("packed/*.packed"))


def test_a_named_head_is_checked_before_anything_is_downloaded(hub, output, tiny_folder):
    facts = json.loads(output("info", MODEL, "--draft-head", ASSISTANT, "--json"))
    weights = sum(len(files["model.safetensors"]) for files in hub.repositories.values())
    assert facts["draft_head"] == ASSISTANT and facts["disk"]["download_bytes"] > weights
    with pytest.raises(forerun.ModelError, match=f"^{ASSISTANT} is for a Gemma 4 model"):
        forerun.load(tiny_folder, draft_head=ASSISTANT)
    assert hub.weight_bytes == 0
    with forerun.load(MODEL, draft_head=ASSISTANT) as model:
        assert model.info.draft_head == ASSISTANT


def test_a_gguf_model_comes_and_goes_with_its_head(hub, output, tmp_path):
    model = random_model(hidden_size=96)
    data = write_gguf(tmp_path / "m.gguf", model, byte_tokenizer(tmp_path / "t")).read_bytes()
    heads = {"mtp-m.gguf": b"one", "MTP/mtp-m-F32.gguf": b"other"}
    hub.repositories["acme/m"] = {"m-F32.gguf": data, "m-F16.gguf": data + bytes(32), **heads}

    def listed():
        return [row["source"] for row in json.loads(output("list", "--json"))]

    output("download", "acme/m:F32")
    output("download", "acme/m:F16")
    assert listed() == ["acme/m:m-F16.gguf", "acme/m:m-F32.gguf", "acme/m:mtp-m.gguf"]
    output("remove", "--yes", "acme/m:F32")
    assert listed() == ["acme/m:m-F16.gguf", "acme/m:mtp-m.gguf"]
    output("remove", "--yes", "acme/m:F16")
    assert listed() == []

    hub.repositories["acme/heads"] = heads
    with pytest.raises(forerun.ModelError, match="has only draft heads; write acme/heads:FILE"):
        forerun.load(MODEL, draft_head="acme/heads")


def test_a_head_that_will_not_be_used_is_not_downloaded(hub, output, tmp_path):
    model = random_model(hidden_size=96)
    data = write_gguf(tmp_path / "m.gguf", model, byte_tokenizer(tmp_path / "t")).read_bytes()
    for name in "acme/m", "acme/draft":
        hub.repositories[name] = {"m.gguf": data + name.encode(), "mtp-m.gguf": b"head"}
    forerun.load("acme/m", draft_head="none", draft_model="acme/draft").close()
    assert not list(tmp_path.rglob("mtp-m.gguf"))
    output("download", "acme/m")
    assert len(list(tmp_path.rglob("mtp-m.gguf"))) == 1


def test_places_that_cannot_be_searched_have_no_head(hub, tmp_path, monkeypatch):
    """A name that is too long fails as a forbidden folder does, and does so for root too."""
    folder, closed = tmp_path / "m", tmp_path / ("x" * 300)
    folder.mkdir()
    for name, content in hub.repositories[MODEL].items():
        (folder / name).write_bytes(content)
    (tmp_path / "m-assistant").symlink_to(closed)
    monkeypatch.setenv("FORERUN_CACHE", str(closed))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(closed))
    with forerun.load(folder) as model:
        assert (model.info.draft_head, model.info.notes) == (None, [])

    (tmp_path / "other.gguf").symlink_to(closed)
    (tmp_path / "mtp-m.gguf").touch()
    assert heads_beside(tmp_path / "m.gguf") == [tmp_path / "mtp-m.gguf"]


@pytest.mark.parametrize(
    ("model", "head"),
    [
        ("g-12b-it-Q8_0.gguf", "mtp-g-12b-it-Q8_0.gguf"),
        ("g-12b-it-BF16.gguf", "mtp-g-12b-it-BF16.gguf"),
        ("g-12b-it-UD-Q4_K_XL.gguf", "mtp-g-12b-it-Q8_0.gguf"),
        ("Q8_0/g-31b-it-Q8_0-00001-of-00002.gguf", "mtp-g-31B-it.gguf"),
    ],
)
def test_the_head_with_the_most_similar_name_is_tried_first(tmp_path, model, head):
    names = ["MTP/mtp-g-31B-it-Q8_0.gguf", "mtp-g-31B-it.gguf", "mmproj-mtp-g.gguf", model]
    names += ["mtp-g-12b-it-BF16.gguf", "mtp-g-12b-it-Q8_0.gguf", "gemma-4-it-assistant.gguf"]
    assert gguf_heads(names, model)[0] == head
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = heads_beside(tmp_path / model)
    assert (found[0], found[-1], len(found)) == (tmp_path / head, tmp_path / names[-1], 5)
