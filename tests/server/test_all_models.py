"""`serve --all`, the hub, and a port that is open before its model is there."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from support.command import FORERUN
from support.engine import wait_until
from support.fake_hub import FakeHub
from support.gguf_files import write_gguf
from support.server import COMPLETIONS, error_of, serve_command
from support.stores import contents, pull
from support.tiny import byte_tokenizer, random_model

ASK = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("gguf"), {"hidden_size": 96, "intermediate_size": 64}
    weights = random_model(vocab_size=260, **sizes)
    return write_gguf(folder / "m-Q8_0.gguf", weights, byte_tokenizer(folder), "Q8_0")


@pytest.fixture
def hub(gguf):
    with FakeHub() as server:
        server.repositories = {name: {gguf.name: gguf.read_bytes()} for name in ("o/m", "o/other")}
        yield server
        server.shutdown()


def test_all_offers_what_can_run_and_a_request_never_asks_the_hub(hub, gguf, tmp_path):
    store, config = tmp_path / "ollama", tmp_path / "config.toml"
    pull(store, "tiny/latest", model=gguf)
    pull(store, "tiny/1b", model=gguf)
    pull(store, "broken/latest", model="not a model")
    config.write_text('[presets.absent]\nsource = "o/other"\n')
    environment = hub.environment(tmp_path)
    environment |= {"OLLAMA_MODELS": str(store), "FORERUN_CONFIG": str(config)}
    with serve_command("o/m", "--all", environment=environment) as site:

        def answering(name):
            return site.http.post(COMPLETIONS, json=ASK | {"model": name}).json()["model"]

        assert "ollama:broken:latest is not offered" in site.said
        hub.requests.clear()
        names = [model.id for model in site.openai.models.list()]
        assert names == ["o/m", "absent", "ollama:tiny:1b", "ollama:tiny:latest"]
        assert [answering(name) for name in (None, "M", "tiny", "tiny:1b")] == [
            *("o/m", "o/m", "ollama:tiny:latest", "ollama:tiny:1b")
        ]
        pull(store, "later/latest", model=gguf)
        before = contents(store)
        polled = site.http.get("/v1/models", headers={"Referer": site.url}).json()["data"]
        assert [model["id"] for model in polled] == names  # the page's polls read no store
        assert answering("later") == "ollama:later:latest"
        error = error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "absent"}), 503)
        assert "forerun download o/other" in error["message"]
        error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "o/other"}), 404)
        assert not hub.requests and contents(store) == before


@pytest.mark.parametrize("stopped", [False, True])
def test_the_port_is_open_while_the_model_is_on_its_way(hub, tmp_path, stopped):
    hub.shutdown()  # its connections now wait
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [*FORERUN, "serve", "-m", "o/m", "--port", str(port), "--threads", "1"]
    environment = os.environ | hub.environment(tmp_path)
    with (
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http,
        ThreadPoolExecutor(2) as pool,
    ):
        try:
            assert process.stderr.readline() == f"Port {port} is open; loading o/m\n"
            health = http.get("/health")
            assert (health.status_code, health.json()["status"]) == (503, "loading")
            assert http.get("/").status_code == 200
            waiting = pool.submit(http.post, COMPLETIONS, json=ASK)
            wait_until(lambda: http.get("/status").json()["models"][0]["waiting"] == 2)
            assert http.get("/v1/models").json()["data"][0]["status"] == "loading"
            if stopped:
                process.send_signal(signal.SIGINT)
                assert (waiting.result().status_code, process.wait(60)) == (503, 130)
                assert "Traceback" not in process.stderr.read()
            else:
                pool.submit(hub.serve_forever, 0.01)
                assert waiting.result().status_code == http.get("/health").status_code == 200
        finally:
            process.kill()
            hub.shutdown()
