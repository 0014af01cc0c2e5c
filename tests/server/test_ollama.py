"""Ollama's two generating routes, through its official package and as other clients call them."""

import json
import threading

import ollama
import pytest
from support.engine import loop_of
from support.ollama_site import CHAT, GENERATE, client_of, error_of, lines_of
from support.scripted import HERMES, scripted_model
from support.server import CHAT as OPENAI_CHAT
from support.server import entry_of, serving, serving_entries
from support.tiny import byte_tokenizer, random_model, save_model, save_tokenizer, user

import forerun
from forerun._server import limits

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Ask", "parameters": CITY}}
    for name in ("weather", "time")
]
PIRATE = {"system": "Arr.", "defaults": {"max_tokens": 3, "reasoning_effort": "none"}}


def call(name, city):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """Its `answers` are given one after another, and its `prompts` are those that it has read."""
    answers, prompts = [], []

    def answer(prompt):
        prompts.append(prompt)
        return answers.pop(0) if answers else "Hello"

    with scripted_model(tmp_path_factory.mktemp("scripted"), answer, "hermes") as model:
        entries = [entry_of(model, "plain"), entry_of(model, "pirate", **PIRATE)]
        with serving_entries(entries) as site, client_of(site) as site.client:
            site.answers, site.prompts = answers, prompts
            yield site


@pytest.fixture
def site(scripted):
    scripted.answers.clear()
    return scripted


@pytest.fixture(scope="module")
def free(tmp_path_factory):
    """Random weights, with marks for a gap, and a template that shows the ids of calls."""
    folder = tmp_path_factory.mktemp("free")
    template = HERMES.replace("<tool_response>", "<tool_response>{{ m.tool_call_id }}")
    template = template.replace("\n</tool_call>{% endfor", "\n</tool_call>{{ c.id }}{% endfor")
    tokenizer = byte_tokenizer(folder)
    tokenizer.add_special_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    save_tokenizer(folder, tokenizer, eos_token="<|im_end|>", chat_template=template)
    save_model(folder, random_model(vocab_size=262, max_position_embeddings=2048))
    model = forerun.load(folder, threads=1)
    with model, serving(model) as site, client_of(site) as site.client:
        yield site


def post(site, path=CHAT, **body):
    given = {"messages": user("Hi")} if path == CHAT else {"prompt": "Hi"}
    return site.http.post(path, json=given | {"stream": False} | body)


def prompt_of(site, monkeypatch, path=CHAT, **body):
    backend, prompts = loop_of(site.model)._backend, []
    new_sampler = backend.new_sampler

    def watched(sampling, prompt):
        prompts.append(list(prompt))
        return new_sampler(sampling, prompt)

    with monkeypatch.context() as patch:
        patch.setattr(backend, "new_sampler", watched)
        response = post(site, path, max_tokens=1, **body)
    assert response.status_code == 200, response.text
    return site.model.tokenizer.decode(prompts[0])


def test_the_official_package_completes_a_streamed_tool_round_trip(site):
    calls = call("weather", "Oslo") + call("time", "Bodø")
    site.answers += [f"Let me see.{calls}", "Rain at noon."]
    chat = user("Weather and time?")
    parts = list(site.client.chat("plain", chat, tools=TOOLS, stream=True))
    made = [made for part in parts for made in part.message.tool_calls or []]
    assert [(m.function.name, m.function.arguments) for m in made] == [
        ("weather", {"city": "Oslo"}),
        ("time", {"city": "Bodø"}),
    ]
    text = "".join(part.message.content for part in parts)
    assert text == "Let me see."
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (parts[-1].done_reason, parts[-1].message.tool_calls) == ("stop", None)

    chat.append({"role": "assistant", "content": text, "tool_calls": made})
    chat.append({"role": "tool", "tool_name": "time", "content": "noon"})
    chat.append({"role": "tool", "tool_name": "weather", "content": "rain"})
    second = list(site.client.chat("plain", chat, tools=TOOLS, stream=True))
    assert "".join(part.message.content for part in second) == "Rain at noon."
    first_prompt, prompt = site.prompts[-2:]
    results = "".join(
        turn("user", f"<tool_response>\n{text}\n</tool_response>") for text in ("rain", "noon")
    )
    assert prompt == f"{first_prompt}{text}{calls}<|im_end|>\n{results}<|im_start|>assistant\n"

    site.openai.chat.completions.create(model="plain", messages=chat[:1], tools=TOOLS)
    assert site.prompts[-1] == first_prompt


def test_a_whole_answer_equals_its_stream(site):
    site.answers += [f"<think>\nHm\n</think>\n\nSo.{call('time', 'Rome')}"] * 2
    body = {"tools": TOOLS, "options": {"seed": 5}, "logprobs": True}
    whole = post(site, **body).json()
    *lines, last = lines_of(site.http.post(CHAT, json=body | {"messages": user("Hi")}))
    (made,) = whole["message"]["tool_calls"]
    assert made["function"] == {"index": 0, "name": "time", "arguments": {"city": "Rome"}}
    assert whole["message"] == {
        "role": "assistant",
        "content": "So.",
        "thinking": "Hm",
        "tool_calls": [made],
    }
    for key in ("content", "thinking"):
        assert "".join(line["message"].get(key, "") for line in lines) == whole["message"][key]
    assert [c for line in lines for c in line["message"].get("tool_calls", [])] == [made]
    assert [entry for line in lines for entry in line.get("logprobs", [])] == whole["logprobs"]
    assert (last["eval_count"], last["seed"]) == (whole["eval_count"], 5)
    assert last["prompt_eval_cached_count"] == last["prompt_eval_count"] - 1


def test_counts_and_durations(site):
    site.answers.append("Hello")
    answer = post(site, model="plain:latest").json()
    assert (answer["model"], answer["done"], answer["done_reason"]) == ("plain", True, "stop")
    assert answer["prompt_eval_count"] == len("user\nHi\nassistant\n") + 3
    assert answer["eval_count"] == len("Hello") + 1
    for name, ours in (("total", "total"), ("prompt_eval", "prefill"), ("eval", "decode")):
        assert answer[f"{name}_duration"] == round(answer["timings"][f"{ours}_ms"] * 1e6)
    assert 0 < answer["load_duration"] < answer["total_duration"]
    short = site.client.generate("plain", "Hi", options={"num_predict": 1})
    assert (short.response, short.done_reason) == ("H", "length")
    assert short.eval_duration > 0


def test_half_a_call_is_text_and_never_run(site):
    site.answers.append(call("time", "Rome"))
    answer = site.client.chat("plain", user("Hi"), tools=TOOLS, options={"num_predict": 43})
    assert (answer.done_reason, answer.message.tool_calls) == ("length", None)
    assert answer.message.content == '{"name": "time", "arguments": {"city": "R'

    site.answers.append('<tool_call>\n{"name": "f", "arguments": {"n": 1e999}}\n</tool_call>')
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
    assert "1e999" in post(site, tools=[tool]).json()["message"]["content"]


@pytest.mark.parametrize(
    ("ids", "results", "expected"),
    [
        ((None, None), [{}, {}], [0, 1]),
        ((None, None), [{"tool_name": "time"}, {}], [1, 0]),
        (("", ""), [{"tool_call_id": "x"}, {"tool_call_id": "y"}], [0, 1]),
        (("a", "b"), [{"tool_name": "time"}, {"tool_name": "weather"}], [1, 0]),
        (("a", "b"), [{"tool_call_id": "b"}, {"tool_call_id": "a"}], [1, 0]),
    ],
)
def test_calls_and_results_get_matching_ids(free, monkeypatch, ids, results, expected):
    made = [
        {"id": id, "function": {"index": 0, "name": name, "arguments": {"city": "A"}}}
        for id, name in zip(ids, ("weather", "time"), strict=True)
    ]
    exchange = [{"role": "assistant", "tool_calls": made}]
    exchange += [{"role": "tool", "content": "r"} | result for result in results]
    prompt = prompt_of(free, monkeypatch, messages=user("Hi") + exchange)
    of_calls = [part.partition("<")[0] for part in prompt.split("</tool_call>")[1:]]
    of_results = [part.partition("\n")[0] for part in prompt.split("<tool_response>")[1:]]
    assert len({*of_calls} - {""}) == 2
    assert of_calls == list(ids) or not any(ids)
    assert of_results == [of_calls[at] for at in expected]
    assert prompt_of(free, monkeypatch, messages=user("Hi") + exchange * 2).startswith(prompt)


def test_one_seed_gives_the_text_of_openais_route(free):
    function = {"name": "time", "arguments": {"city": "A"}}
    ours = [
        {"role": "SYSTEM", "content": "Be brief", "images": []},
        {"role": "user", "content": "Half \ud83d", "images": None},
        {"role": "assistant", "thinking": "Hm", "tool_calls": [{"id": "a", "function": function}]},
        {"role": "tool", "tool_name": "time", "content": "noon"},
    ]
    made = {"id": "a", "type": "function", "function": function | {"arguments": '{"city": "A"}'}}
    theirs = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "Half \ufffd"},
        {"role": "assistant", "reasoning_content": "Hm", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]
    shared = {"seed": 7, "temperature": 1.2, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.5}
    options = shared | {"num_predict": 30.0, "top_k": 40.0, "repeat_penalty": 1.3}
    body = {"messages": ours, "tools": TOOLS, "options": options, "stream": False}
    answer = free.http.post(CHAT, content=json.dumps(body)).json()
    body = shared | {"max_tokens": 30, "top_k": 40, "repetition_penalty": 1.3}
    expected = free.http.post(OPENAI_CHAT, json=body | {"messages": theirs, "tools": TOOLS}).json()
    assert answer["message"]["content"] == expected["choices"][0]["message"]["content"]
    assert answer["prompt_eval_count"] == expected["usage"]["prompt_tokens"]


def test_logprobs_are_the_models(free, monkeypatch):
    options = {"seed": 1, "num_predict": 6}
    answer = post(free, GENERATE, raw=True, options=options, logprobs=True, top_logprobs=2).json()
    expected = free.model.generate("Hi", seed=1, max_tokens=6, logprobs=2)
    entries = answer["logprobs"]
    assert [e["logprob"] for e in entries] == [e.logprob for e in expected.logprobs]
    tops = [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]
    assert tops == [[value for _, value in entry.top] for entry in expected.logprobs]
    spelled = bytes(byte for entry in entries for byte in entry["bytes"])
    assert spelled.decode(errors="replace") == answer["response"] == expected.text

    monkeypatch.setattr(limits, "LOGPROBS", 9)
    capped = post(free, GENERATE, raw=True, options=options, logprobs=True, top_logprobs=2)
    assert capped.json()["eval_count"] == 3
    assert "ends by 3 tokens" in capped.headers["forerun-note"]


def test_the_values_that_mean_off(site):
    off = {"seed": -1, "top_k": 0, "mirostat": 0, "mirostat_tau": 5, "tfs_z": 1, "typical_p": 1.0}
    off |= {"repeat_penalty": 1, "repeat_last_n": 64, "num_keep": 4, "stop": [], "num_gpu": None}
    empty = {"format": "", "system": "", "template": "", "suffix": "", "keep_alive": None}
    seeds = set()
    for most in (-1, -2):
        options = off | {"num_predict": most, "num_ctx": 8192.0}
        response = post(site, GENERATE, model="pirate", options=options, **empty)
        assert response.json()["response"] == "Hello"
        assert "forerun-note" not in response.headers
        seeds.add(response.json()["seed"])
    assert len(seeds) == 2
    assert post(site, options={"repeat_penalty": 1.1, "repeat_last_n": 8192}).status_code == 200


def test_options_count_beside_options_too(site):
    assert post(site, num_predict=2).json()["message"]["content"] == "He"
    assert post(site, max_tokens=2, options={"num_predict": 4}).json()["eval_count"] == 4
    assert post(site, stop=["e"], options={"stop": ["o"]}).json()["message"]["content"] == "Hell"


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"options": {"num_ctx": 2048}}, "num_ctx has no effect: the context is 8192"),
        (CHAT, {"options": {"num_gpu": 0, "use_mmap": True}}, "num_gpu, use_mmap"),
        (CHAT, {"options": {"colour": 1}}, "options.colour"),
        (CHAT, {"truncate": True}, "truncate"),
        (CHAT, {"shift": True}, "shift"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"system": "A", "messages": [{"role": "system", "content": "B"}]}, "system"),
        (GENERATE, {"raw": True, "think": True}, "think"),
    ],
)
def test_what_has_no_effect_is_named(site, path, body, named):
    response = post(site, path, **body)
    assert response.json()["done_reason"] == "stop"
    assert named in response.headers["forerun-note"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        (CHAT, {"options": {"mirostat": 2}}, "options.mirostat is not supported"),
        (CHAT, {"options": {"temprature": 1}}, "did you mean 'temperature'"),
        (CHAT, {"options": {"temperature": -1}}, "temperature"),
        (CHAT, {"options": {"temperature": 1e308}}, "temperature"),
        (CHAT, {"options": {"top_k": 1.5}}, "options.top_k"),
        (CHAT, {"options": {"repeat_penalty": 1.1, "repeat_last_n": 64}}, "repeat_last_n"),
        (CHAT, {"format": "xml"}, "format"),
        (CHAT, {"format": "json", "options": {"json_schema": {}}}, "not both"),
        (CHAT, {"keep_alive": "soon"}, "such as 90s"),
        (CHAT, {"think": "hard"}, "think"),
        (CHAT, {"messages": [{"role": "usr", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "images": ["aGk="]}]}, "pictures"),
        (CHAT, {"messages": user("a" * 9000), "truncate": True}, "the context is 8192"),
        (CHAT, {"messages": [{"role": "tool"}] * 16385}, "more than 16384 messages"),
        (GENERATE, {"images": ["aGk="]}, "pictures"),
        (GENERATE, {"template": "{{ .Prompt }}"}, "cannot supply a template"),
        (GENERATE, {"raw": True, "system": "a"}, "raw cannot"),
        (GENERATE, {"context": [5, 6]}, "context is not one"),
        (GENERATE, {"context": [2_000_000_001, 10**30]}, "context is not one"),
        (GENERATE, {"suffix": "a"}, "filling in the middle"),
    ],
)
def test_what_cannot_be_honoured_is_refused(site, path, body, cause):
    assert cause in error_of(post(site, path, stream=True, **body))


def test_misspelt_content_and_arguments_are_named(site):
    calls = [{"type": "function", "function": {"index": 0, "name": "f", "args": {"a": 1}}}]
    chat = [{"role": "assistant", "tool_calls": calls}, {"role": "user", "text": "Hello"}]
    assert post(site, messages=chat).headers["forerun-note"] == (
        "the field 'args' of a call's function is ignored; "
        "the field 'text' of a message counts only if the template reads it"
    )


def test_formats_constrain_the_answer(free, site):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    answer = free.client.chat("any", user("Hi"), format=schema, think=False, options={"seed": 1})
    assert json.loads(answer.message.content) in ({"ok": True}, {"ok": False})
    site.answers.append('{"a": 1} and more')
    assert site.client.generate("plain", "Hi", format="json").response == '{"a": 1}'


@pytest.mark.parametrize(
    ("model", "think", "ending"),
    [
        ("plain", None, "assistant\n"),
        ("plain", True, "<think>\n"),
        ("plain", "max", "<think>\n"),
        ("plain", False, "</think>\n\n"),
        ("pirate", None, "</think>\n\n"),
        ("pirate", True, "<think>\n"),
    ],
)
def test_think_reaches_the_template(site, model, think, ending):
    site.client.chat(model, user("Hi"), think=think)
    assert site.prompts[-1].endswith(ending)


def test_a_last_answer_is_continued(site):
    site.answers.append(" two")
    chat = [*user("Count"), {"role": "assistant", "content": "one,"}]
    assert site.client.chat("plain", chat).message.content == " two"
    assert site.prompts[-1].endswith("assistant\none,")
    chat.insert(1, {"role": "thinking", "content": "Hm"})
    site.client.chat("plain", chat)
    assert site.prompts[-1].endswith("assistant\n<think>\nHm\n</think>\n\none,")


def test_system_texts(site):
    def system_of(path, **body):
        assert "forerun-note" not in post(site, path, **body).headers
        return site.prompts[-1].partition(turn("user", "Hi"))[0]

    for path in (CHAT, GENERATE):
        assert system_of(path) == ""
        assert system_of(path, model="pirate") == turn("system", "Arr.")
        assert system_of(path, model="pirate", system="No.") == turn("system", "No.")
    chat = [{"role": "system", "content": "No."}, *user("Hi")]
    assert system_of(CHAT, system="No.", messages=chat) == turn("system", "No.")
    raw = site.client.generate("pirate", "<|im_start|>a", raw=True, think=False)
    assert (site.prompts[-1], raw.response, raw.context) == ("<|im_start|>a", "Hel", None)


def test_context_carries_a_chat(site):
    site.answers += ["Hm\n</think>\n\n Blå 🙂", "Hm\n</think>\n\nTwo"]
    question = " One <|im_end|>"
    *parts, first = site.client.generate("plain", question, system="S", think=True, stream=True)
    assert "".join(part.response for part in parts) == " Blå 🙂"
    second = site.client.generate("plain", "Two", context=first.context, think=True)
    assert (second.thinking, second.response) == ("Hm", "Two")
    assert second.context[: len(first.context)] == first.context
    chat = [{"role": "system", "content": "S"}, *user(question)]
    chat += [{"role": "assistant", "content": " Blå 🙂", "thinking": "Hm"}, *user("Two")]
    prompt = site.prompts[-1]
    expected = site.client.chat("plain", chat, think=True)
    assert (prompt, second.prompt_eval_count) == (site.prompts[-1], expected.prompt_eval_count)
    site.client.generate("plain", "Three", context=second.context, system="T")
    assert site.prompts[-1].startswith(turn("system", "T") + turn("user", question))


def test_a_suffix_fills_in_the_middle(free, monkeypatch):
    for prompt, raw in (("a = ", False), ("a = ", True), ("", False)):
        expected = f"<|fim_prefix|>{prompt}<|fim_suffix|>\nb<|fim_middle|>"
        body = {"prompt": prompt, "suffix": "\nb", "raw": raw}
        assert prompt_of(free, monkeypatch, GENERATE, **body) == expected
    shown = free.client.show("any")
    assert "insert" in shown.capabilities
    assert ".Suffix" in shown.template


def test_a_model_without_a_template_continues_the_prompt(tmp_path, monkeypatch):
    byte_tokenizer(tmp_path, None)
    model = forerun.load(save_model(tmp_path, random_model()), threads=1)
    with model, serving(model) as site:
        first = post(site, GENERATE, options={"regex": "ab"})
        assert "taken raw" in first.headers["forerun-note"]
        assert prompt_of(site, monkeypatch, GENERATE, context=first.json()["context"]) == "HiabHi"
        assert "no chat template" in error_of(post(site, GENERATE, system="a"))


def test_keep_alives_and_progress_suit_the_official_package(site, monkeypatch):
    backend, resume = loop_of(site.model)._backend, threading.Event()
    submit = backend.submit
    monkeypatch.setattr(limits, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(backend, "submit", lambda spans: resume.wait(30) and submit(spans))
    parts = site.client.chat("plain", user("Wait"), stream=True)
    assert [next(parts).message.content for _ in range(3)] == [""] * 3
    resume.set()
    assert "".join(part.message.content for part in parts) == "Hello"

    lines = lines_of(post(site, GENERATE, prompt="New", stream=True, return_progress=True))
    report = next(line for line in lines if "prompt_progress" in line)
    assert report["prompt_progress"]["total"] == lines[-1]["prompt_eval_count"]
    assert ollama.GenerateResponse(**report).response == ""


def test_errors_reach_the_official_package(site, tmp_path, monkeypatch):
    with pytest.raises(ollama.ResponseError, match="no model 'other'") as caught:
        list(site.client.chat("other", user("Hi"), stream=True))
    assert caught.value.status_code == 404

    def fail(spans):
        raise RuntimeError("device lost")

    with scripted_model(tmp_path, "Hi") as model, serving(model, "key") as own:
        monkeypatch.setattr(loop_of(model)._backend, "submit", fail)
        assert "API key" in error_of(own.http.get("/api/tags", headers={"Authorization": ""}), 401)
        client = ollama.Client(own.url, headers={"Authorization": "Bearer key"}, trust_env=False)
        with client, pytest.raises(ollama.ResponseError, match="device lost"):
            list(client.generate("any", "Hi", stream=True))
