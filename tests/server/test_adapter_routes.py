"""Adapters, and `forerun serve` with models of every kind."""

import json
import subprocess

import pytest
import torch
from support import ollama_site
from support.adapters import save_adapter
from support.command import FORERUN
from support.encoders import bert, cross_encoder
from support.engine import wait_until
from support.gguf_files import write_gguf
from support.server import CHAT, COMPLETIONS, error_of, serve_command
from support.stores import pull, put
from support.tiny import byte_tokenizer, edit_json, random_model, user
from support.vision import VISION_CASES, save_vision_model

import forerun

SETTINGS = {"seed": 1, "temperature": 1.0, "max_tokens": 16}


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_reference):
    folders = {name: tmp_path_factory.mktemp(name) for name in ("sql", "poems")}
    return {
        name: (folder, save_adapter(folder, tiny_reference, seed, std=0.3))
        for seed, (name, folder) in enumerate(folders.items())
    }


@pytest.fixture(scope="module")
def site(tiny_folder, adapters):
    flags = [word for name, (at, _) in adapters.items() for word in ("--lora", f"{name}={at}")]
    with serve_command(tiny_folder, "--quant", "none", *flags) as site:
        yield site


@pytest.fixture(scope="module")
def texts(tiny_folder, adapters):
    lora = {name: folder for name, (folder, _) in adapters.items()}
    with forerun.load(tiny_folder, quant="none", lora=lora, threads=1) as model:
        texts = {n: model.generate(user("a"), lora=n, **SETTINGS).text for n in (None, *lora)}
    assert len(set(texts.values())) == 3
    return texts


def answers(site, **fields):
    """Of every protocol."""

    def post(route, **body):
        return site.http.post(route, json=body | fields).json()

    chat, rest = {"messages": user("a"), **SETTINGS}, {"seed": 1, "temperature": 1.0}
    return {
        post(CHAT, **chat)["choices"][0]["message"]["content"],
        post("/v1/messages", **chat)["content"][0]["text"],
        post("/api/chat", **chat, stream=False)["message"]["content"],
        post("/api/generate", prompt="a", options=SETTINGS, stream=False)["response"],
        post("/v1/responses", input="a", max_output_tokens=16, **rest)["output"][0]["content"][0][
            "text"
        ],
    }


def test_an_adapter_is_chosen_by_a_field_a_models_name_or_its_id(site, texts):
    assert answers(site) == answers(site, lora=[]) == {texts[None]}
    assert answers(site, lora="sql") == answers(site, model="sql") == {texts["sql"]}
    listed = site.http.get("/lora-adapters").json()
    assert listed == [{"id": 0, "path": "sql", "scale": 0}, {"id": 1, "path": "poems", "scale": 0}]
    assert answers(site, lora=[listed[0], listed[1] | {"scale": 1}]) == {texts["poems"]}
    assert answers(site, model="sql", lora=listed) == {texts[None]}


def test_adapters_are_listed_and_share_their_model(site, tiny_folder):
    base = tiny_folder.name
    cards = site.http.get("/v1/models").json()["data"]
    assert [(c["id"], c["parent"]) for c in cards] == [(base, None), ("sql", base), ("poems", base)]
    assert ollama_site.client_of(site).show("sql").details.parent_model == base
    assert [model["name"] for model in site.http.get("/status").json()["models"]] == [base]


def test_an_echo_is_scored_with_the_adapter(site, adapters):
    ids = [5, 60, 70, 80]
    body = {"model": "poems", "prompt": ids, "echo": True, "logprobs": 0, "max_tokens": 0}
    ours = site.http.post(COMPLETIONS, json=body).json()["choices"][0]["logprobs"]["token_logprobs"]
    with torch.no_grad():
        rows = adapters["poems"][1](torch.tensor([ids])).logits[0].log_softmax(-1)
    assert ours[1:] == pytest.approx(rows[range(3), ids[1:]].tolist(), abs=0.02)


@pytest.mark.parametrize(
    ("lora", "words"),
    [
        ("sequel", "'sql', 'poems'"),
        ([{"id": 0, "scale": 0.5}], "mixed or scaled"),
        ([{"id": 0, "scale": 1}, {"id": 1, "scale": 1}], "mixed or scaled"),
        ([{"id": 2, "scale": 1}], "/lora-adapters"),
    ],
)
def test_what_cannot_be_chosen_is_refused(site, lora, words):
    error = error_of(site.http.post(CHAT, json={"messages": user("a"), "lora": lora}), 400)
    assert error["param"] == "lora" and words in error["message"]


def test_the_flag_suits_only_one_model(tiny_folder):
    command = [*FORERUN, "serve", "-m", tiny_folder, "--all", "--lora", "a=b", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and "--lora suits only one model" in done.stderr


def test_a_flags_constraint_replaces_a_presets_and_all_that_is_left_out_is_named(
    tiny_folder, tmp_path
):
    source = f"source = {json.dumps(str(tiny_folder))}"
    own = 'settings = {json_schema = {const = 7}, logprobs = 1, suffix = "a"}'
    (config := tmp_path / "c.toml").write_text(
        f"[presets.a]\n{source}\n{own}\n[presets.b]\n{source}\n{own}"
    )
    with serve_command("a", "--regex", "yes", environment={"FORERUN_CONFIG": str(config)}) as site:
        assert "without logprobs, suffix" in site.said
        for name, text in (("a", "yes"), ("b", "7")):
            answer = site.openai.chat.completions.create(model=name, messages=user("a"))
            assert answer.choices[0].message.content == text


def test_all_serves_encoders_adapters_and_vision_models(tiny_folder, adapters, texts, tmp_path):
    def snapshot(name):
        repository = tmp_path / "hub" / f"models--o--{name}"
        put(repository / "refs" / "main", b"a" * 40)
        (folder := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
        return folder

    def copied(source, name):
        folder = snapshot(name)
        for file in source.iterdir():
            put(folder / file.name, file.read_bytes())
        return folder

    cross_encoder(snapshot("ranks"), "bert")
    copied(tiny_folder, "base")
    tuned = copied(adapters["sql"][0], "tuned")
    edit_json(tuned / "adapter_config.json", base_model_name_or_path="o/base")
    save_vision_model(snapshot("sees"), next(iter(VISION_CASES)))
    (tmp_path / "g").mkdir()
    weights = random_model(vocab_size=260, hidden_size=96, intermediate_size=64)
    gguf = write_gguf(tmp_path / "g" / "m.gguf", weights, byte_tokenizer(tmp_path / "g"), "Q8_0")
    pull(tmp_path / "ollama", "pirate/latest", model=gguf, system="Talk like a pirate.")
    (first := tmp_path / "vectors").mkdir()
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    environment["OLLAMA_MODELS"] = str(tmp_path / "ollama")
    flags = "--all", "--quant", "none", "--context", 300
    with serve_command(bert(first), *flags, environment=environment) as site:
        client = ollama_site.client_of(site)

        def loaded():
            return [model["name"] for model in site.http.get("/status").json()["models"]]

        assert "vectors is an encoder, and goes without --context" in site.said
        assert "Serving o/base by default" in site.said and "not offered" not in site.said
        cards = {c["id"]: c["capabilities"] for c in site.http.get("/v1/models").json()["data"]}
        assert cards["o/sees"] == ["completion", "vision"] and cards["o/tuned"] == ["completion"]
        assert "vision" in client.show("o/sees").capabilities
        assert client.show("o/ranks").capabilities == ["rerank"]
        assert "completion" in client.show("o/tuned").capabilities
        assert 'SYSTEM """Talk like a pirate."""' in client.show("pirate").modelfile
        error_of(site.http.post(CHAT, json={"model": "ranks", "messages": user("a")}), 400)
        assert loaded() == []

        assert client.embed("vectors", []).embeddings == [] and loaded() == ["vectors"]
        assert client.ps().models[0].size > 0
        client.embed("vectors", [], keep_alive=0)
        wait_until(lambda: not loaded())
        ranked = site.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]})
        assert ranked.json()["model"] == "o/ranks"
        assert answers(site, model="tuned") == {texts["sql"]}
        assert site.http.get("/lora-adapters?model=tuned").json()[0]["path"] == "o/tuned"
