"""The routes, through the official client. The Python API and transformers are the oracles."""

import json
import re
import shutil
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextParams
from support.engine import assert_idle_without_leaks, wait_until, watch_steps
from support.server import CHAT, COMPLETIONS, OLD_ROUTE_IS_FINE, error_of, events_of, serving
from support.tiny import chain_model, random_model, save_model, spaced_tokenizer, user

import forerun
from forerun._settings.generation import Speculate

pytestmark = OLD_ROUTE_IS_FINE

HELLO = user("Hello")


@pytest.fixture(scope="module")
def model(tiny_folder):
    with forerun.load(tiny_folder, quant="none", threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def site(model):
    with serving(model) as site:
        yield site


def test_a_chat_answer_is_the_python_apis(site, model):
    expected = model.generate(HELLO, seed=3, max_tokens=20)
    body = site.http.post(CHAT, json={"messages": HELLO, "seed": 3, "max_tokens": 20}).json()
    answer = ChatCompletion.model_validate(body, strict=True)
    (choice,) = answer.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, choice.logprobs) == (expected.finish_reason, None)
    prompt, usage = len(model.tokenizer.encode_chat(HELLO)), answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, len(expected.tokens))
    assert usage.total_tokens == prompt + len(expected.tokens)
    assert usage.prompt_tokens_details.cached_tokens == prompt - 1
    assert body["seed"] == 3
    assert body["timings"].keys() == expected.stats.to_dict().keys()


@pytest.mark.parametrize(
    "setting",
    [
        {"seed": 0},
        {"temperature": 3},
        {"top_p": 0.2},
        {"top_k": 2},
        {"min_p": 0.6},
        {"repetition_penalty": 5},
        {"frequency_penalty": -2},
        {"presence_penalty": -2},
        {"logit_bias": {"70": 100}},
        {"stop": list("abcdefghijklmnopqrstuvwxyz")},
        {"regex": "[a-f]{9}"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_each_setting_is_honoured_on_both_routes(site, model, setting):
    base = {"seed": 5, "max_tokens": 40}
    fields = {"extra_body": base | setting}
    for prompt, text in [
        (HELLO, site.chat(HELLO, **fields).choices[0].message.content),
        ("Hello", site.complete("Hello", **fields).choices[0].text),
    ]:
        assert text == model.generate(prompt, **base | setting).text
        assert text != model.generate(prompt, **base).text


def test_every_field_of_the_client_and_every_setting_is_described(site):
    schemas = site.http.get("/openapi.json").json()["components"]["schemas"]
    chat, text = (
        schemas[name]["properties"].keys() for name in ("ChatRequest", "CompletionRequest")
    )
    assert not (ChatParams.__annotations__ | forerun.Settings.__annotations__).keys() - chat
    assert not TextParams.__annotations__.keys() - text


def test_a_fresh_seed_is_reported_and_gives_the_answer_again(site):
    first = site.chat(HELLO, max_tokens=20)
    again = site.chat(HELLO, max_completion_tokens=20, seed=first.seed)
    assert again.choices == first.choices


def test_n_samples_are_generate_batchs_streamed_or_not(site, model):
    fields = {"seed": 1, "n": 3, "max_tokens": 25, "ignore_eos": True}
    expected = [result.text for result in model.generate_batch([HELLO], **fields)]
    assert len(set(expected)) == 3
    answer = site.chat(HELLO, extra_body=fields)
    assert [(c.index, c.message.content) for c in answer.choices] == list(enumerate(expected))
    assert [choice.timings["generated_tokens"] for choice in answer.choices] == [25] * 3

    stream = {"stream": True, "stream_options": {"include_usage": True}}
    response = site.http.post(CHAT, json={"messages": HELLO, **fields, **stream})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, last = events_of(response.text)
    chunks = [ChatCompletionChunk.model_validate(event, strict=True) for event in events]
    assert len({chunk.id for chunk in chunks}) == 1
    assert all(event["usage"] is None for event in events)
    for index, text in enumerate(expected):
        own = [chunk for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(chunk.choices[0].delta.content or "" for chunk in own) == text
        assert [chunk.choices[0].delta.role for chunk in own] == ["assistant"] + [None] * 24
        assert [chunk.choices[0].finish_reason for chunk in own] == [None] * 24 + ["length"]
        guessed = [flag for chunk in own for flag in chunk.guessed]
        assert (len(guessed), sum(guessed)) == (25, own[-1].timings["accepted_tokens"])
    assert last["choices"] == []
    assert last["usage"] == answer.usage.to_dict()
    assert last["usage"]["completion_tokens"] == 75
    assert last["usage"]["prompt_tokens"] == len(model.tokenizer.encode_chat(HELLO))


def test_a_token_is_sent_without_waiting_for_the_next(tiny):
    permits = threading.Semaphore(1)
    watch_steps(tiny, lambda spans: permits.acquire(timeout=20))
    fields = {"max_tokens": 4, "ignore_eos": True, "speculate": "off"}
    with serving(tiny) as site:
        for number, _ in enumerate(site.chat(HELLO, stream=True, extra_body=fields, timeout=10)):
            assert tiny._runtime.engine.load()[0] == 1 or number == 3
            permits.release()
    assert number == 3


def test_text_parts_and_the_developer_role(site, model):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    given = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    meant = [{"role": "system", "content": "Be brief"}, *HELLO]
    expected = model.generate(meant, seed=1, max_tokens=20).text
    assert site.chat(given, seed=1, max_tokens=20).choices[0].message.content == expected
    tokens = site.http.post("/tokenize", json={"messages": given}).json()["tokens"]
    assert tokens == model.tokenizer.encode_chat(meant)


def test_an_answer_can_be_sent_back_as_the_client_dumps_it(site, model):
    message = site.chat(HELLO, seed=2, max_tokens=9).choices[0].message
    meant = [*HELLO, {"role": "assistant", "content": message.content}, *HELLO]
    answer = site.chat([*HELLO, message.model_dump(), *HELLO], seed=2, max_tokens=9)
    assert answer.choices[0].message.content == model.generate(meant, seed=2, max_tokens=9).text


def test_chat_logprobs_carry_the_bytes_of_split_characters(tmp_path, model):
    ids = model.tokenizer.encode("\né€!")
    with forerun.load(chain_model(tmp_path, ids), threads=1) as chain, serving(chain) as site:
        fields = {"temperature": 0, "logprobs": True, "top_logprobs": 3}
        choice = site.chat(HELLO, **fields).choices[0]
        streamed = [c.choices[0].logprobs.content for c in site.chat(HELLO, stream=True, **fields)]
        text = site.complete("\n", temperature=0, logprobs=0, echo=True).choices[0]
        expected = chain.generate(HELLO, temperature=0, logprobs=3).logprobs
    entries = choice.logprobs.content
    assert [entry for chunk in streamed for entry in chunk] == entries
    assert bytes(b for e in entries for b in e.bytes).decode() == choice.message.content == "é€!"
    assert [entries[0].token, entries[-2].token] == ["bytes:\\xc3", "!"]
    assert [entry.logprob for entry in entries] == [entry.logprob for entry in expected]
    for entry, wanted in zip(entries, expected, strict=True):
        assert [top.logprob for top in entry.top_logprobs] == [value for _, value in wanted.top]
    assert (text.text, text.logprobs.text_offset) == ("\né€!", [0, 1, 1, 2, 2, 2, 3, 4])


def test_completions_take_every_form_of_prompt(site, model):
    texts = ["one", "two"]
    ids = [model.tokenizer.encode(text) for text in texts]
    results = model.generate_batch(texts, n=2, seed=4, max_tokens=16)  # OpenAI's default length
    expected = [result.text for result in results]
    for prompt in (texts, ids):
        answer = site.complete(prompt, n=2, seed=4)
        assert [(c.index, c.text) for c in answer.choices] == list(enumerate(expected))
        assert answer.usage.prompt_tokens == 6
    body = site.http.post(COMPLETIONS, json={"prompt": ids[1], "seed": 4, "logprobs": 2}).json()
    assert Completion.model_validate(body, strict=True).choices[0].text == expected[2]


def test_echo_scores_a_prompt_as_transformers_does(site, model, tiny_reference):
    prompt = "The quick brown fox jumps over the lazy dog. " * 3  # several steps of rows
    ids = model.tokenizer.encode(prompt)
    with torch.no_grad():
        reference = tiny_reference(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    answer = site.complete([prompt, "x"], echo=True, logprobs=2, max_tokens=0)
    choice, short = answer.choices
    scores = choice.logprobs
    assert (choice.text, choice.finish_reason) == (prompt, "length")
    assert (scores.tokens, scores.text_offset) == (list(prompt), list(range(len(prompt))))
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    expected = reference[range(len(ids) - 1), ids[1:]].tolist()
    assert scores.token_logprobs[1:] == pytest.approx(expected, abs=0.1)
    best = [max(top.values()) for top in scores.top_logprobs[1:]]
    assert best == pytest.approx(reference.max(-1).values.tolist(), abs=0.1)
    assert short.logprobs.token_logprobs == [None]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids) + 1, 0)


@pytest.mark.parametrize("max_tokens", [0, 6])
def test_a_streamed_echo_adds_up_to_the_whole(site, max_tokens):
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "seed": 1, "n": 2}
    chunks = [c.choices[0] for c in site.complete(["ab", "cde"], stream=True, **fields)]
    choices = site.complete(["ab", "cde"], **fields).choices
    for choice, prompt in zip(choices, ["ab", "ab", "cde", "cde"], strict=True):
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert choice.text.startswith(prompt)
        assert "".join(chunk.text for chunk in own) == choice.text
        assert own[-1].finish_reason == choice.finish_reason
        for name, column in choice.logprobs.to_dict().items():
            assert [x for chunk in own for x in getattr(chunk.logprobs, name)] == column


def test_echo_offsets_skip_a_start_token_that_the_text_lacks(tmp_path):
    size = spaced_tokenizer(tmp_path).get_vocab_size()
    save_model(tmp_path, random_model(vocab_size=size))
    with forerun.load(tmp_path, threads=1) as model, serving(model) as site:
        scores = site.complete("ab c", echo=True, logprobs=0, max_tokens=0).choices[0].logprobs
    assert (scores.tokens, scores.text_offset) == (["<s>", " ab", " c"], [0, 0, 2])


def test_tokenize_and_detokenize(site, model):
    ids = model.tokenizer.encode("héllo")
    counted = site.http.post("/tokenize", json={"prompt": "héllo"}).json()
    assert counted == {"tokens": ids, "count": 6, "max_model_len": 600}
    for name in ("content", "text"):
        assert site.http.post("/tokenize", json={name: "héllo"}).json() == counted
    assert site.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "héllo"}
    assert "999" in error_of(site.http.post("/detokenize", json={"tokens": [999]}), 400)["message"]
    error_of(site.http.post("/tokenize", json={"prompt": "a", "messages": HELLO}), 400)
    assert site.http.get("/tokenizer_info").json()["eos_token"] == "<|im_end|>"


def test_the_model_is_listed_without_its_path(site, tiny_folder):
    (listed,) = site.openai.models.list()
    assert listed.id == tiny_folder.name == site.chat(HELLO, max_tokens=1).model
    assert site.openai.models.retrieve(listed.id) == listed
    with pytest.raises(openai.NotFoundError):
        site.openai.models.retrieve("another")


@pytest.mark.parametrize("source", ["~draft", "~draft/inner/.."])
def test_a_folder_is_listed_by_its_own_name(tiny_folder, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (shutil.copytree(tiny_folder, tmp_path / "~draft") / "inner").mkdir()
    with forerun.load(source) as model, serving(model) as site:
        assert [listed.id for listed in site.openai.models.list()] == ["~draft"]


def test_the_pages_controls_keep_within_the_settings(site):
    """A browser cannot read the declarations, so the page repeats some names and limits."""
    form = site.http.get("/").text.partition('id="settings-form"')[2].partition("</form>")[0]
    inputs = [dict(re.findall(r'(\w+)="(.*?)"', tag)) for tag in re.findall("<input.*?>", form)]
    assert len(inputs) > 8
    for field in inputs:
        for limit in (field.get("min", "1"), field.get("max", "1")):
            body = {"messages": HELLO, "max_tokens": 1, field["name"]: json.loads(limit)}
            assert site.http.post(CHAT, json=body).status_code == 200, field
    assert re.findall(r'<option value="(\w+)"', form) == list(typing.get_args(Speculate))


def test_metrics_add_up_the_answers(tiny):
    with serving(tiny) as site:
        fields = {"ignore_eos": True, "speculate": "ngram", "logit_bias": {"70": 100}}
        answers = [site.chat(HELLO, max_tokens=30, extra_body=fields) for _ in range(2)]
        site.http.post(CHAT, json={})
        for name in ("prompt", "cached", "generated", "drafted", "accepted"):
            total = sum(answer.timings[f"{name}_tokens"] for answer in answers)
            assert site.metric(f"forerun_{name}_tokens_total") == total > 0
        seconds = sum(answer.timings["ttft_ms"] for answer in answers) / 1000
        assert site.metric("forerun_time_to_first_token_seconds_sum") == pytest.approx(seconds)
        assert site.metric("forerun_time_per_output_token_seconds_count") == 2
        assert site.metric("forerun_queue_seconds_count") == 2
        assert site.metric("forerun_answers_total", finish_reason="length") == 2
        assert site.metric("forerun_errors_total", status="400") == 1
        assert site.metric("forerun_abandoned_requests_total") == 0


def test_a_request_overrides_the_servers_defaults(model):
    defaults = {"seed": 7, "max_tokens": 5, "regex": "x+y{9}", "chat_template_kwargs": {"a": 1}}
    with serving(model, **defaults) as site:
        with pytest.warns(UserWarning, match="never reads 'a'") as notes:
            expected = model.generate(HELLO, **defaults).text
        assert notes[0].filename == __file__
        assert site.chat(HELLO).choices[0].message.content == expected
        assert site.complete("a").usage.completion_tokens == 5
        free = site.chat(HELLO, max_tokens=9, response_format={"type": "text"})
        assert free.choices[0].message.content == model.generate(HELLO, seed=7, max_tokens=9).text
        other = site.complete("a", extra_body={"json_schema": {"const": 12}})
        assert other.choices[0].text == "12"


def test_sixteen_seeded_clients_get_the_answers_that_they_get_alone(smollm2):
    def ask(number):
        messages = user(f"Name {number + 2} things that are blue. " + "Be quick. " * (number % 3))
        mode = ("auto", "off", "ngram")[number % 3]
        fields = {"seed": number, "max_tokens": 12, "temperature": 1, "logprobs": True}
        fields |= {"extra_body": {"speculate": mode}}
        if number % 2:
            choices = [chunk.choices[0] for chunk in site.chat(messages, stream=True, **fields)]
        else:
            choices = site.chat(messages, **fields).choices
        return [(e.token, e.logprob) for choice in choices for e in choice.logprobs.content]

    with serving(smollm2) as site, ThreadPoolExecutor(16) as pool:
        together = pool.map(ask, range(16))
        wait_until(lambda: site.metric("forerun_running_answers") > 1)
        assert list(together) == [ask(number) for number in range(16)]
    assert_idle_without_leaks(smollm2)
