"""Models that are loaded when asked for, and unloaded when idle or in the way."""

import contextlib
import dataclasses
import gc
import json
import random
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.command import assert_one_line_error, forerun_command
from support.engine import wait_until, watch_steps
from support.server import CHAT, COMPLETIONS, error_of, serve_command, serving_entries
from support.tiny import byte_tokenizer, random_model, save_model, user

import forerun
from forerun._api.card import model_card
from forerun._errors import OutOfMemory
from forerun._server import limits, residency
from forerun._server.catalogue import ModelEntry
from forerun._server.offering import public_names
from forerun._server.residency import Instance

ROOM_FOR_ONE, ROOM_FOR_TWO = 100 << 20, 170 << 20  # each tiny model counts as about 64 MiB
ASK = {"prompt": "Once", "seed": 1, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for number, name in enumerate("abc"):
        folder, weights = tmp_path_factory.mktemp("models") / name, random_model()
        folder.mkdir()
        byte_tokenizer(folder)
        torch.manual_seed(number)
        torch.nn.init.normal_(weights.lm_head.weight, std=0.3)
        made[name] = save_model(folder, weights)
    return made


@pytest.fixture(scope="module")
def alone(folders):
    """Each model by itself, as the oracle."""
    with contextlib.ExitStack() as stack:
        yield {k: stack.enter_context(forerun.load(f, threads=1)) for k, f in folders.items()}


@pytest.fixture
def start(folders):
    """Gives a function that starts a server. Its `before[name]` is called before each load."""

    def start(**limits):
        loads, before, models = [], {}, weakref.WeakSet()

        def entry(name):
            def load():
                before.get(name, lambda: None)()
                loads.append(name)
                models.add(model := forerun.load(folders[name], threads=1))
                return model

            source = str(folders[name])
            instance = Instance(name, load, lambda: model_card(source, {}))
            return ModelEntry(
                name=name, instance=instance, source=source, aliases={f"{name}1", "any"}
            )

        entries = list(map(entry, folders))
        site = stack.enter_context(serving_entries(entries, **limits))
        site.loads, site.before, site.models = loads, before, models
        site.instances = {entry.name: entry.instance for entry in entries}
        return site

    with contextlib.ExitStack() as stack:
        yield start


def ask(site, name, **fields):
    response = site.http.post(COMPLETIONS, json=ASK | {"model": name} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def expected(model):
    return model.generate(**ASK).text


def states(site):
    return {model["name"]: model["state"] for model in site.http.get("/status").json()["models"]}


def held(site, name):
    """Loads a model, and holds its passes until the event is set."""
    ask(site, name)
    go = threading.Event()
    return go, watch_steps(site.instances[name].model, lambda spans: go.wait(30))


def test_a_name_gets_its_model_which_is_loaded_only_then(start, alone, folders):
    site = start()
    cards = site.http.get("/v1/models").json()["data"]
    assert [(c["id"], c["status"]) for c in cards] == [(name, "unloaded") for name in "abc"]
    assert cards[0]["max_model_len"] == alone["a"].info.context and not site.loads
    texts = [expected(model) for model in alone.values()]
    assert len(set(texts)) == 3
    assert [ask(site, name) for name in (None, "B:latest", "c1", "", "b")] == [*texts, *texts[:2]]
    assert site.loads == ["a", "b", "c"]
    for name in ("d", str(folders["a"]), "HuggingFaceTB/SmolLM2-135M-Instruct"):
        error = error_of(site.http.post(COMPLETIONS, json=ASK | {"model": name}), 404)
        assert error["code"] == "model_not_found" and "'a', 'b', 'c'" in error["message"]
    assert "may mean" in error_of(site.http.get("/v1/models/any"), 400)["message"]


def test_the_least_recently_used_makes_room_and_is_freed(start):
    site = start(memory=ROOM_FOR_TWO)
    for name in "abac":
        ask(site, name)
    assert states(site) == {"a": "loaded", "c": "loaded"} and len(site.models) == 2


def test_an_idle_model_goes_but_never_in_the_middle_of_an_answer(start, alone):
    site = start(keep=600)
    go, steps = held(site, "a")
    site.service.residency.keep_seconds = site.instances["a"].keep_seconds = 0.01
    site.instances["a"].last_used += 600  # so that it lasts until the request is there
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, site, "a")
        wait_until(lambda: steps)
        ask(site, "b")
        wait_until(lambda: states(site) == {"a": "loaded"})
        go.set()
        assert running.result() == expected(alone["a"])
    wait_until(lambda: not states(site) and not site.models)


def test_a_busy_model_cannot_keep_another_out(start, alone):
    site = start(memory=ROOM_FOR_ONE)
    go, steps = held(site, "a")
    with ThreadPoolExecutor(3) as pool:
        answers = [pool.submit(ask, site, "a")]
        wait_until(lambda: steps)
        answers.append(pool.submit(ask, site, "b"))
        wait_until(lambda: site.instances["a"].leaving)
        answers.append(pool.submit(ask, site, "a"))
        wait_until(lambda: site.metric("forerun_waiting_answers") == 2)
        assert states(site) == {"a": "loaded", "b": "waiting"}
        go.set()
        assert [a.result() for a in answers] == [expected(alone[name]) for name in "aba"]
    assert site.loads == ["a", "b", "a"]


def test_nothing_is_unloaded_for_a_client_that_has_left(start):
    site = start(memory=ROOM_FOR_ONE)
    go, steps = held(site, "a")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(ask, site, "a")
        wait_until(lambda: steps)
        with site.send(COMPLETIONS, ASK | {"model": "b"}):
            wait_until(lambda: site.instances["a"].leaving)
        wait_until(lambda: not site.instances["a"].leaving)
        go.set()
        assert running.result() == ask(site, "a")
    assert site.loads == ["a"]


def test_a_stream_is_kept_alive_while_its_model_loads(start, monkeypatch):
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    site, go = start(), threading.Event()
    ask(site, "a")
    site.before["b"] = lambda: go.wait(30)
    body = {"model": "b", "messages": user("a" * 9000), "stream": True}
    with site.http.stream("POST", CHAT, json=body) as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == ": keep-alive"
        wait_until(lambda: states(site)["b"] == "loading")
        assert ask(site, "a")  # the others go on
        go.set()
        error = json.loads(list(lines)[-1].removeprefix("data: "))["error"]
    assert error["code"] == "context_length_exceeded"


def test_a_failed_load_costs_only_its_own_requests(start, folders):
    def fail():
        raise forerun.ModelError(f"{folders['b']} is damaged")

    site = start()
    site.before["b"] = fail
    error = error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "b"}), 503)
    assert error["message"] == "b cannot be loaded: b is damaged"
    assert ask(site, "a") and site.http.get("/health").status_code == 200
    site.before.clear()
    assert ask(site, "b")


@pytest.mark.parametrize(
    "cause",
    [
        "/home/me/my models/draft.gguf does not fit '~/.ollama/blobs/sha256-1' or owner/model",
        r"C:\Users\me\draft.gguf is damaged",
        r"cannot read \\nas\share\draft.gguf",
    ],
)
def test_no_folder_is_revealed_by_a_failed_load(start, caplog, cause):
    def fail():
        raise forerun.ModelError(cause)

    site = start()
    site.before["b"] = fail
    error = error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "b"}), 503)
    assert error["message"] == "b cannot be loaded: the server's log has the cause"
    assert cause in caplog.text


def test_a_panic_in_a_load_or_a_failure_to_close_stops_nothing_else(start, monkeypatch):
    def fail(kind):
        raise kind("it broke")

    site = start(memory=ROOM_FOR_ONE)
    site.http.timeout = 20
    site.before["b"] = lambda: fail(BaseException)  # as Rust's libraries raise
    error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "b"}), 503)
    ask(site, "a")
    monkeypatch.setattr(site.instances["a"].model, "close", lambda: fail(OSError))
    assert ask(site, "c")


def test_one_request_after_another_needs_one_load_even_with_no_keep_alive(start, monkeypatch):
    monkeypatch.setattr(residency, "_GRACE_SECONDS", 600)
    site = start(keep=0)
    assert ask(site, "a") == ask(site, "a") and site.loads == ["a"]
    monkeypatch.undo()
    ask(site, "a")
    wait_until(lambda: not states(site))


def test_a_shutdown_does_not_wait_for_a_load(start, monkeypatch):
    monkeypatch.setattr(limits, "SHUTDOWN_SECONDS", 0)
    site, go = start(), threading.Event()
    site.before["a"] = lambda: go.wait(30) and 1 / 0
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(site.http.post, "/tokenize", json={"prompt": "a"})
        wait_until(lambda: states(site))
        site.server.should_exit = True
        assert "shutting down" in error_of(waiting.result(), 503)["message"]
    site.thread.join(20)
    go.set()
    assert not site.thread.is_alive()


def test_a_refused_body_is_freed_without_the_collector(start):
    site = start()
    ask(site, "a")
    wrongs = [{"temprature": 1}, {"model": "absent"}, {"top_p": 7}]
    bodies = [json.dumps(ASK | wrong | {"user": "x" * 2**20}).encode() for wrong in wrongs]
    with contextlib.ExitStack() as stack:
        for begin, end in ((gc.disable, gc.enable), (tracemalloc.start, tracemalloc.stop)):
            begin()
            stack.callback(end)
        for body in bodies * 4:
            assert site.http.post(COMPLETIONS, content=body).status_code in (400, 404)
        assert tracemalloc.get_traced_memory()[0] < 3 * 2**20


def test_nothing_is_unloaded_for_a_model_that_can_never_fit(start):
    def refuse():
        raise forerun.ModelError("it needs more memory")

    site = start(memory=ROOM_FOR_TWO)
    ask(site, "a")
    instance, site.before["b"] = site.instances["b"], refuse
    instance.card = dataclasses.replace(instance.read_card(), weight_bytes=2**50)
    error_of(site.http.post(COMPLETIONS, json=ASK | {"model": "b"}), 503)
    assert states(site) == {"a": "loaded"}


def test_a_load_that_runs_out_of_memory_is_tried_again_with_fewer_models(start):
    def need_it_all():
        if site.models:
            raise OutOfMemory("the device is full")

    site = start()
    site.before["c"] = need_it_all
    for name in "abc":
        ask(site, name)
    assert states(site) == {"c": "loaded"}


def test_a_model_whose_engine_has_stopped_is_loaded_again(start):
    site = start()
    text = ask(site, "a")
    site.instances["a"].model.close()
    assert site.http.get("/health").status_code == 503
    assert ask(site, "a") == text and site.http.get("/health").status_code == 200


def test_folders_of_one_name_are_told_apart(tmp_path):
    paths = [tmp_path / name for name in ("x/model", "y/model", "y/other")]
    for path in paths:
        path.mkdir(parents=True)
    assert public_names([*map(str, paths), "gpt2"]) == ["x/model", "y/model", "other", "gpt2"]


def test_presets_are_models_and_ps_shows_what_is_loaded(folders, alone, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        f'[presets.poet]\nsource = "{folders["a"]}"\nsystem = "Rhyme."\n'
        "[presets.poet.settings]\nmax_tokens = 5\n"
    )
    flags = "-m", folders["b"], "--max-tokens", 9, "--seed", 1, "--ignore-eos"
    environment = {"FORERUN_CONFIG": str(config)}
    with serve_command(folders["a"], *flags, key="k", environment=environment) as site:
        port = site.url.rpartition(":")[2]

        def ps(*flags):
            return forerun_command("ps", "--port", port, *flags)

        def says(name, messages):
            answer = site.openai.chat.completions.create(model=name, messages=messages)
            assert answer.model == name
            return answer.choices[0].message.content

        def oracle(messages, most):
            return alone["a"].generate(messages, max_tokens=most, seed=1, ignore_eos=True).text

        assert [model.id for model in site.openai.models.list()] == ["a", "b", "poet"]
        own = [{"role": "system", "content": "Be brief."}, *user("Hi")]
        assert says("poet", user("Hi")) == oracle([own[0] | {"content": "Rhyme."}, own[1]], 5)
        assert (says("poet", own), says("a", own)) == (oracle(own, 5), oracle(own, 9))
        heading, row = ps("--api-key", "k").stdout.splitlines()  # one load serves both names
        assert heading.startswith("MODEL") and row.startswith("a ") and "idle" in row
        assert row.endswith("in 5 min")
        assert_one_line_error(ps(), 1, "needs its key")
    assert_one_line_error(ps(), 1, "no server answers", "forerun serve")


def test_a_wrong_model_among_several_stops_it_at_the_start(folders, tmp_path):
    done = forerun_command("serve", "--port", 0, "-m", folders["a"], "-m", tmp_path / "absent")
    assert done.returncode == 1 and "there is no file or folder" in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_500_mixed_requests_to_three_models_where_two_fit(start, alone):
    site, draw = start(memory=ROOM_FOR_TWO), random.Random(1)
    site.before |= {name: lambda: most.append(len(site.service.residency.loaded)) for name in "abc"}
    most = []

    def one(case):
        name, number = case
        messages, settings = user(f"Question {number % 40}"), {"seed": number, "max_tokens": 12}
        settings |= {"temperature": 1.0}
        if number % 10 == 0:  # a client that leaves
            site.send(CHAT, {"model": name, "messages": messages, "stream": True}).close()
        create = site.openai.chat.completions.create
        answer = create(model=name, messages=messages, stream=number % 2 == 0, **settings)
        if number % 2:
            text = answer.choices[0].message.content
        else:
            text = "".join(chunk.choices[0].delta.content or "" for chunk in answer)
        assert text == alone[name].generate(messages, **settings).text

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(one, [(draw.choice("abc"), number) for number in range(500)]))
    assert max(most) == 1 and len(site.loads) > 10 and len(site.models) == 2
    assert "forerun_errors_total{" not in site.http.get("/metrics").text
