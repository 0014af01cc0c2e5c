"""Other servers' spellings, typos, and fields that nobody here knows."""

import logging

import pytest
from support.server import CHAT, COMPLETIONS, error_of, serving
from support.tiny import user

import forerun
from forerun._server.openai.generation import settings_of
from forerun._server.openai.schemas import ChatRequest

HELLO = {"messages": user("Hello"), "max_tokens": 12, "seed": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def site(tiny_folder):
    with forerun.load(tiny_folder, threads=1) as model, serving(model) as site:
        yield site


def answer(site, **fields):
    response = site.http.post(CHAT, json=HELLO | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"], response.headers.get("forerun-note")


def test_the_defaults_of_llama_cpp_and_vllm_change_nothing_and_need_no_note(site):
    llama_cpp = {
        "cache_prompt": True,
        "id_slot": -1,
        "n_keep": 0,
        "n_probs": 0,
        "min_keep": 0,
        "typical_p": 1.0,
        "mirostat": 0,
        "mirostat_tau": 5.0,
        "mirostat_eta": 0.1,
        "dry_multiplier": 0.0,
        "dry_base": 1.75,
        "dry_sequence_breakers": ["\n"],
        "xtc_probability": 0.0,
        "xtc_threshold": 0.1,
        "top_n_sigma": -1,
        "dynatemp_range": 0,
        "repeat_penalty": 1.0,
        "repeat_last_n": 64,
        "logit_bias": [],
        "n_predict": -1,
    }
    vllm = {"top_k": -1, "min_tokens": 0, "stop_token_ids": [], "use_beam_search": False}
    vllm |= {"length_penalty": 1.0, "skip_special_tokens": True, "guided_json": None}
    assert answer(site, **llama_cpp) == answer(site, **vllm) == (answer(site)[0], None)


def test_what_sillytavern_and_opencode_send_is_taken(site):
    tavern = {"max_new_tokens": 12, "num_predict": 12, "adaptive_target": -0.01, "grammar": ""}
    assert answer(site, **tavern) == answer(site, promptCacheKey="session") == answer(site)


def test_llama_cpps_budgets_bound_the_thought():
    def budget(**fields):
        return settings_of(ChatRequest(**HELLO, **fields)).get("max_reasoning_tokens")

    assert budget(thinking_budget_tokens=0) == 0 and budget(reasoning_budget_tokens=-1) is None
    assert budget(reasoning_budget_tokens=5, max_reasoning_tokens=9) == 5


def test_other_spellings_are_honoured(site, tiny):
    settings = {"max_tokens": 12, "seed": 3, "ignore_eos": True}
    penalised = tiny.generate(user("Hello"), repetition_penalty=9.0, **settings).text
    assert answer(site, repeat_penalty=9.0, repeat_last_n=-1)[0] == penalised != answer(site)[0]
    assert answer(site, repeat_penalty=9.0, repeat_last_n=0) == answer(site)
    for name in ("n_predict", "num_predict", "max_new_tokens"):
        assert answer(site, **{name: 5}) == answer(site, max_tokens=5) != answer(site)


def test_llama_cpps_place_for_a_schema_is_honoured(site):
    format = {"type": "json_object", "schema": {"const": "yes"}}
    assert answer(site, response_format=format, ignore_eos=False) == ('"yes"', None)
    regex = HELLO | {"response_format": {"type": "text", "regex": "a"}}
    assert error_of(site.http.post(CHAT, json=regex), 400)["param"] == "response_format.regex"


def test_minus_one_lifts_every_default_bound(tiny):
    prompt = [5] * (tiny.info.context - 40)
    body = {"prompt": prompt, "max_tokens": -1, "ignore_eos": True}
    with serving(tiny, max_tokens=3) as site:
        assert site.http.post(COMPLETIONS, json=body).json()["usage"]["completion_tokens"] == 40


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"typical_p": 0.9}, "typical_p"),
        ({"mirostat": 2}, "mirostat"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"stop_sequences": ["a"]}, "stop_sequences"),
        ({"max_output_tokens": 5}, "max_output_tokens"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
        ({"top_k": -2}, "top_k"),
        ({"max_tokens": -2}, "max_tokens"),
    ],
)
def test_what_would_change_the_answer_is_refused(site, fields, param):
    assert error_of(site.http.post(CHAT, json=HELLO | fields), 400)["param"] == param


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("temprature", "temperature"),
        ("tempreature", "temperature"),
        ("maxTokens", "max_tokens"),
        ("max_token", "max_tokens"),
        ("top-p", "top_p"),
        ("Stream", "stream"),
        ("tool", "tools"),
        ("sed", "seed"),
        ("frequence_penalti", "frequency_penalty"),
    ],
)
def test_a_near_miss_is_a_typo(site, typed, meant):
    error = error_of(site.http.post(CHAT, json=HELLO | {typed: 1}), 400)
    assert (error["param"], error["code"]) == (typed, "unknown_parameter")
    assert f"did you mean {meant!r}" in error["message"]


def test_a_typo_is_found_in_a_required_field_and_in_an_inner_object(site):
    assert "'messages'" in error_of(site.http.post(CHAT, json={"mesages": []}), 400)["message"]
    body = HELLO | {"stream": True, "stream_options": {"include_usgae": True}}
    assert error_of(site.http.post(CHAT, json=body), 400)["param"] == "stream_options.include_usgae"


def test_any_other_field_is_named_in_a_header_and_once_in_the_log(site, caplog):
    fields = {"client_metadata": {}, "prompt_cache_ttl": 1, "x": 1, "new\r\nSet-Cookie: é": 1}
    with caplog.at_level(logging.WARNING):
        answers = [answer(site, **fields) for _ in range(2)]
    assert answers[0] == answers[1] and answers[0][0] == answer(site)[0]
    for name in ("'client_metadata'", "'prompt_cache_ttl'", "'x'", r"'new\r\nSet-Cookie: "):
        assert name in answers[0][1] and caplog.text.count(name) == 1
    inner = HELLO | {"stream": True, "stream_options": {"heartbeat": 1}}
    assert "'stream_options.heartbeat'" in site.http.post(CHAT, json=inner).headers["forerun-note"]
    counted = site.http.post("/tokenize", json={"prompt": "a", "trace": 1})
    assert "'trace'" in counted.headers["forerun-note"]


def test_unknown_fields_are_limited(site):
    def keys(count):
        return {f"k{number:099}": 1 for number in range(count)}

    assert len(answer(site, **keys(64))[1]) <= 2000
    many = keys(20_000)
    for fields in (keys(65), many, {"response_format": many | {"type": "text"}}):
        error = error_of(site.http.post(CHAT, json=HELLO | fields), 400)
        assert "over 64 unknown fields" in error["message"]
