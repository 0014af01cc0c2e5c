"""Ollama's routes about models: none of them loads one, downloads one or shows a path."""

import re
import shutil
from datetime import UTC, datetime, timedelta

import ollama
import pytest
from support.engine import wait_until
from support.gguf_files import write_gguf
from support.ollama_site import CHAT, GENERATE, client_of, error_of
from support.server import serving_entries
from support.stores import pull
from support.tiny import CHATML, byte_tokenizer, edit_json, user

import forerun
from forerun._server.offering import ModelSpec, Offering

NAMES = ["tiny:latest", "pirate:latest", "small:1b", "absent/model:latest"]


@pytest.fixture
def site(tmp_path, monkeypatch, tiny_folder, tiny_reference):
    folder = shutil.copytree(tiny_folder, tmp_path / "secret/tiny")
    edit_json(folder / "generation_config.json", temperature=0.25, top_k=7, do_sample=True)
    gguf = write_gguf(tmp_path / "m.gguf", tiny_reference, byte_tokenizer(tmp_path / "bytes"))
    pull(tmp_path / "secret/store", "small/1b", model=gguf)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "secret/store"))
    options, loads = {"threads": 1, "context": 128}, []
    settings = {"temperature": 1.5, "stop": ("a\n", "b"), "max_tokens": 4}
    offers = [
        ModelSpec(source=str(folder), options=options, settings={}),
        ModelSpec(
            source=str(folder), options=options, settings=settings, name="pirate", system="Arr."
        ),
        ModelSpec(source="ollama:small:1b", options=options, settings={}),
        ModelSpec(source="absent/model", options=options, settings={}),
    ]
    entries = Offering(offers, lambda name, model: loads.append(name)).named
    with serving_entries(entries) as site, client_of(site) as site.client:
        site.loads, site.folder = loads, folder
        yield site
    site.service.residency.close()


def test_tags_and_show_load_nothing(site, tiny_reference):
    models = site.client.list().models
    assert [model.model for model in models] == NAMES
    assert len({model.digest for model in models}) == len(NAMES)
    assert all(re.fullmatch("[0-9a-f]{64}", model.digest) for model in models)
    tiny, _, small, absent = models
    weights = (site.folder / "model.safetensors").stat()
    assert (tiny.size, absent.size) == (weights.st_size, 0)
    assert tiny.modified_at.timestamp() == pytest.approx(weights.st_mtime, abs=1e-3)
    assert (tiny.details.format, small.details.format) == ("safetensors", "gguf")
    assert tiny.details.parameter_size == f"{tiny_reference.num_parameters() / 1000:.1f}K"
    assert (small.details.family, small.details.quantization_level) == ("llama", "F32")

    for name in NAMES[:3]:
        shown = site.client.show(name)
        info = shown.modelinfo
        assert info[info["general.architecture"] + ".context_length"] == 128
        assert info["general.parameter_count"] == tiny_reference.num_parameters()
        assert (shown.template, shown.capabilities) == (CHATML, ["completion", "tools"])
    answers = [site.http.post("/api/show", json={"name": name}) for name in NAMES]
    assert "cannot be read" in error_of(answers[-1], 503)
    assert not any("secret" in r.text for r in [*answers, site.http.get("/api/tags")])
    assert (site.loads, site.client.ps().models) == ([], [])


def test_show_has_a_presets_text_and_settings_whether_loaded_or_not(site):
    def shown(name):
        return site.http.post("/api/show", json={"model": name, "verbose": True}).json()

    before = shown("pirate")
    assert before["system"] == "Arr."
    expected = ["num_ctx 128", "temperature 1.5", "top_k 7", r'stop "a\n"', 'stop "b"']
    assert before["parameters"].split("\n") == [*expected, "num_predict 4"]
    assert before["modelfile"].startswith('FROM pirate\nSYSTEM """Arr."""\nPARAMETER num_ctx 128\n')
    assert "temperature 0.25" in shown("tiny")["parameters"]
    site.client.generate("pirate")
    assert shown("pirate") == before


def test_a_model_whose_files_have_gone_names_no_path(site):
    site.client.list()
    shutil.rmtree(site.folder)
    assert "secret" not in error_of(site.http.post("/api/show", json={"model": "tiny"}), 503)


def test_an_empty_request_loads_or_unloads(site):
    client = site.client
    assert client.generate("tiny", keep_alive=0).done_reason == "unload"
    assert site.loads == []
    # Scripts read these as one JSON object, without turning streaming off.
    loaded = site.http.post(GENERATE, json={"model": "tiny", "keep_alive": "10m"}).json()
    assert (loaded["response"], loaded["done"], loaded["done_reason"]) == ("", True, "load")
    assert [part.done_reason for part in client.chat("small:1b", stream=True)] == ["load"]
    tiny, small = client.ps().models
    assert (tiny.name, small.name) == ("tiny:latest", "small:1b")
    assert (tiny.context_length, tiny.size_vram) == (128, 0)
    assert tiny.size > 0
    assert tiny.digest == client.list().models[0].digest
    now = datetime.now(UTC)
    assert timedelta(minutes=8) < tiny.expires_at - now <= timedelta(minutes=10)
    assert small.expires_at.year > now.year + 20  # which Ollama's client shows as "Forever"

    unloaded = site.http.post(CHAT, json={"model": "tiny", "messages": [], "keep_alive": "0s"})
    assert unloaded.json()["done_reason"] == "unload"
    answer = client.chat("small:1b", user("Hi"), options={"num_predict": 2}, keep_alive=0)
    assert answer.eval_count > 0
    wait_until(lambda: not client.ps().models)
    assert site.loads == ["tiny", "ollama:small:1b"]


def test_a_name_in_ollamas_store_keeps_its_prefix_if_another_model_has_it(site):
    offers = [ModelSpec(source="ollama:small:1b", options={}, settings={})]
    offers.append(ModelSpec(source=str(site.folder), options={}, settings={}, name="small:1b"))
    with serving_entries(Offering(offers, print).named) as own, client_of(own) as client:
        names = [model.model for model in client.list().models]
        assert names == ["ollama:small:1b", "small:1b"]
        assert [client.show(name).details.format for name in names] == ["gguf", "safetensors"]


def test_the_version_passes_the_checks_of_editors(site):
    answer = site.http.get("/api/version").json()
    assert tuple(map(int, answer["version"].split("."))) >= (0, 13, 4)
    assert answer["forerun"] == forerun.__version__
    assert {site.http.head(path).status_code for path in ("/", "/api/tags")} == {200}


def test_other_routes_say_what_to_do_instead(site):
    client = site.client
    attempts = [
        (lambda: client.pull("hf.co/a/b:Q4_0"), "`forerun download hf.co/a/b:Q4_0`"),
        (lambda: list(client.pull("llama3", stream=True)), "`forerun download OWNER/MODEL`"),
        (lambda: client.delete("tiny:latest"), "`forerun remove tiny`"),
        (lambda: client.delete("a; b"), "`forerun remove NAME`"),
        (lambda: client.create("new", from_="tiny"), "[presets.NAME]"),
        (lambda: client.copy("tiny", "new"), "[presets.NAME]"),
        (lambda: client.push("tiny"), "`hf upload"),
        (lambda: client.create_blob(site.folder / "config.json"), "`forerun serve -m PATH`"),
        (lambda: client.embed("tiny", "a"), "an embedding model"),
        (lambda: client.embeddings("tiny", "a"), "an embedding model"),
    ]
    for attempt, remedy in attempts:
        with pytest.raises(ollama.ResponseError, match=re.escape(remedy)) as caught:
            attempt()
        assert caught.value.status_code == 400
    assert "/openapi.json" in error_of(site.http.post("/api/signout"), 404)
    assert site.loads == []
    assert (site.folder / "model.safetensors").exists()
