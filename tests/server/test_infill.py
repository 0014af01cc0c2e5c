"""/infill, and `suffix` on /v1/completions."""

import functools
import json

import pytest
from support.families import family_model
from support.infill import infill_folder, infill_model
from support.server import COMPLETIONS, entry_of, error_of, serving, serving_entries

import forerun
from forerun._cache.recurrence import SLACK

GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}
EXTRA = [{"text": "x = 1\n" * 20, "time": [1, 2], "filename": "a.py"}, {"text": "y = 2\n"}]
TIMINGS = [
    f"timings/{kind}_{name}"
    for kind in ("prompt", "predicted")
    for name in ("n", "ms", "per_token_ms", "per_second")
]
# The two requests of llama.vim. Those of llama.vscode have fewer fields.
WARMING = {
    "id_slot": 0,
    "input_prefix": "",
    "input_suffix": "",
    "input_extra": EXTRA,
    "prompt": "",
    "n_predict": 0,
    "temperature": 0.0,
    "samplers": [],
    "stream": False,
    "cache_prompt": True,
    "t_max_prompt_ms": 1,
    "t_max_predict_ms": 1,
    "response_fields": [""],
}
TYPING = {
    "id_slot": 0,
    "input_extra": EXTRA,
    "prompt": "  ret",
    "n_predict": 128,
    "stop": [],
    "n_cmpl": 1,
    "n_indent": 2,
    "top_k": 40,
    "top_p": 0.9,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 600_000,
    "response_fields": ["content", *TIMINGS, "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def site(tmp_path_factory, tiny_folder):
    with (
        infill_model(tmp_path_factory.mktemp("infill")) as model,
        forerun.load(infill_folder(tmp_path_factory.mktemp("free")), threads=1) as free,
        forerun.load(tiny_folder, threads=1) as plain,
    ):
        entries = [entry_of(model, "scripted"), entry_of(free, "free"), entry_of(plain, "plain")]
        with serving_entries(entries) as site:
            yield site


def infill(site, script="", **fields):
    site.model.script = script
    return site.http.post("/infill", json=GAP | fields)


def frames_of(response):
    return [json.loads(frame.removeprefix("data: ")) for frame in response.text.split("\n\n")[:-1]]


def test_an_editor_warms_the_cache_and_then_types(site):
    warmed = infill(site, "unseen", **WARMING)
    assert warmed.json() == {} and "forerun-note" not in warmed.headers
    typed = infill(site, "urn 1\n  pass\nprint()", **TYPING)
    others = (
        f"<|repo_name|>myproject\n<|file_sep|>a.py\n{EXTRA[0]['text']}<|file_sep|>tmp\ny = 2\n"
        "<|file_sep|>filename\n<|fim_prefix|>"
    )
    assert site.model.prompts[-1] == others + "def f():\n  ret<|fim_suffix|>\nf()\n<|fim_middle|>"
    answer = typed.json()
    assert list(answer) == TYPING["response_fields"]
    assert (answer["content"], answer["truncated"]) == ("urn 1\n  pass\n", False)
    assert answer["timings/prompt_n"] == len("def f():\n  ret\nf()\n") + 2
    assert answer["timings/predicted_n"] == len("urn 1\n  pass\np")
    assert typed.headers["forerun-note"] == "the sampler 'infill' is approximated by min_p 0.5"


def test_a_recurrent_model_goes_on_from_the_warmed_chunks(tmp_path):
    weights = functools.partial(family_model, "qwen3_5")
    with forerun.load(infill_folder(tmp_path, weights), threads=1) as model, serving(model) as site:
        infill(site, **WARMING)
        timings = infill(site, input_extra=EXTRA, n_predict=1).json()["timings"]
    assert timings["prompt_n"] == len("".join(GAP.values())) + 3 + SLACK


@pytest.mark.parametrize(
    ("fields", "content", "stop_type", "word"),
    [
        ({}, "é\nb\nc", "eos", ""),
        ({"n_predict": -1, "seed": -1, "grammar": "", "n_probs": 0}, "é\nb\nc", "eos", ""),
        ({"n_predict": 2}, "é", "limit", ""),
        ({"n_predict": 0}, "", "limit", ""),
        ({"stop": ["\nc"]}, "é\nb", "word", "\nc"),
        ({"t_max_predict_ms": 1e-9}, "é\n", "limit", ""),
    ],
)
def test_how_an_answer_ends_streamed_and_not(site, fields, content, stop_type, word):
    script = "é\nb\nc<|fim_pad|>d"
    whole = infill(site, script, return_tokens=True, **fields).json()
    *pieces, last = frames_of(infill(site, script, stream=True, **fields))
    assert whole["content"] == "".join(piece["content"] for piece in pieces) == content
    assert whole["tokens"] == [token for piece in pieces for token in piece["tokens"]]
    assert not any(piece["stop"] for piece in pieces) and last["content"] == ""
    for end in (whole, last):
        assert (end["stop"], end["stop_type"], end["stopping_word"]) == (True, stop_type, word)
        assert end["tokens_predicted"] == len(whole["tokens"])
        assert end["has_new_line"] == ("\n" in content)
        assert end["prompt"] == site.model.prompts[-1]


def test_a_chunks_unknown_field_is_named(site):
    response = infill(site, input_extra=[{"text": "a", "file_name": "b", "time": 1}])
    note = "the field 'file_name' of a chunk of input_extra is ignored"
    assert response.headers["forerun-note"] == note


def test_progress_and_several_completions(site):
    first, *_ = frames_of(infill(site, "a", stream=True, return_progress=True))
    assert first["prompt_progress"]["total"] == first["tokens_evaluated"]
    answers = infill(site, "a", n_cmpl=2, response_fields=["index", "content/a"]).json()
    assert answers == [{"index": 0}, {"index": 1}]


def test_one_seed_gives_one_text(site):
    settings = {"seed": 5, "temperature": 1.0, "max_tokens": 20}
    body = {"model": "free", "prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"]}
    text = site.http.post(COMPLETIONS, json=body | settings).json()["choices"][0]["text"]
    assert infill(site, model="free", **settings).json()["content"] == text
    # Samplers that are not listed are off.
    narrow = settings | {"top_k": 1, "temperature": 0.1}
    unsampled = infill(site, model="free", samplers=[], **narrow)
    assert unsampled.json()["content"] == text
    assert "top_k has no effect" in unsampled.headers["forerun-note"]
    assert infill(site, model="free", samplers=["top-k"], **narrow).json()["content"] != text


def test_the_first_chunks_give_way_when_the_context_is_short(site):
    chunks = [{"text": letter * 150} for letter in "ABCD"] + [{"text": "\ud83d"}]
    site.model.script = "a"
    body = json.dumps(GAP | {"input_extra": [{"text": "Z" * 2**20}, *chunks], "n_predict": 100})
    response = site.http.post("/infill", content=body)
    assert response.json()["truncated"] and "left out" in response.headers["forerun-note"]
    assert {*site.model.prompts[-1]} & {*"ZABCD\ufffd"} == {*"CD\ufffd"}


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "plain"}, "not_supported_error", "no tokens for filling"),
        ({"model": "absent"}, "not_found_error", "absent"),
        ({"input_suffix": None}, "invalid_request_error", "input_suffix"),
        ({"input_extra": [{"filename": "a"}]}, "invalid_request_error", "input_extra[0].text"),
        ({"n_indnt": 2}, "invalid_request_error", "did you mean 'n_indent'"),
        ({"mirostat": 2}, "invalid_request_error", "mirostat"),
        ({"input_prefix": "a" * 700, "stream": True}, "exceed_context_size_error", "708 tokens"),
    ],
)
def test_errors(site, fields, kind, words):
    response = infill(site, **fields)
    error = response.json()["error"]
    assert error["code"] == response.status_code == (404 if "found" in kind else 400)
    assert error["type"] == kind and words in error["message"]
    if "context" in kind:
        assert (error["n_prompt_tokens"], error["n_ctx"]) == (708, 600)


def test_a_suffix_on_openais_route(site):
    def complete(**fields):
        return site.http.post(COMPLETIONS, json={"prompt": "a", "seed": 1} | fields)

    site.model.script = "x<|fim_pad|>y"
    for suffix in ("b", ""):
        assert complete(suffix=suffix, logprobs=0).json()["choices"][0]["text"] == "x"
        assert site.model.prompts[-1] == f"<|fim_prefix|>a<|fim_suffix|>{suffix}<|fim_middle|>"
    assert complete(suffix="b", max_tokens=0).json()["usage"]["prompt_tokens"] == 5
    for fields in ({"model": "plain"}, {"prompt": [5]}, {"echo": True}):
        # Where no suffix can be used, an empty one means none.
        assert (
            complete(suffix="", **fields).json()["choices"] == complete(**fields).json()["choices"]
        )
        assert "suffix" in error_of(complete(suffix="b", **fields), 400)["message"]
