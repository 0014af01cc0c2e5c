"""Schemas, patterns and grammars, against jsonschema, re and plain decoding."""

import itertools
import json
import re
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
from support.drafters import ScriptedDrafter, use_drafter
from support.engine import assert_idle_without_leaks, watch_steps
from support.scripted import scripted_model
from support.tiny import END_TURN, random_model, save_model, spaced_tokenizer, user

import forerun
from forerun._backends.protocol import Draft
from forerun._text.grammar_matcher import GrammarCompiler, GrammarSource
from forerun._text.schemas import PARSER_LIMITS


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


WORD = {"type": "string", "maxLength": 6}
COUNT = {"type": "integer", "minimum": -20, "maximum": 2000}
NESTED = record(
    owner=record(name=WORD, address=record(zip={"type": "string", "pattern": "^[0-9]{5}$"})),
    kind={"enum": ["cat", "café", None, 3]},
    born={"type": "string", "format": "date"},
)
ARRAYS = {
    "type": "array",
    "items": {"type": "array", "items": {"anyOf": [COUNT, WORD]}, "minItems": 1, "maxItems": 3},
    "minItems": 2,
    "maxItems": 3,
}
REFERENCES = {
    "$ref": "#/$defs/node",
    "$defs": {
        "count": COUNT,
        "node": record(
            value={"$ref": "#/$defs/count"},
            next={"type": "array", "items": {"$ref": "#/$defs/node"}, "maxItems": 1},
        ),
    },
}
SUMS = 'start: sum "="\nsum: term | sum "+" term\nterm: /[0-9]/ | "[" /[a-c]{1,3}/ "]"'
CONSTRAINTS = [
    {"json_schema": NESTED},
    {"json_schema": REFERENCES},
    {"regex": r"(ab|abc|é){5,20} and then some [a-f]{3,9}"},
    {"grammar": SUMS},
]


@pytest.fixture(scope="module")
def model(tiny_folder):
    with forerun.load(tiny_folder, quant="none", draft_model=tiny_folder, threads=1) as model:
        yield model


@pytest.mark.parametrize("schema", [NESTED, ARRAYS, REFERENCES], ids=["nested", "arrays", "$ref"])
def test_fifty_seeds_all_validate(model, schema):
    requests = [forerun.Request("JSON:", seed=seed) for seed in range(50)]
    results = model.generate_batch(requests, json_schema=schema, temperature=3)
    for result in results:
        jsonschema.validate(json.loads(result.text), schema)
        assert result.finish_reason == "stop"
        assert result.text[0] + result.text[-1] in ("{}", "[]")
        assert END_TURN not in result.tokens
    assert len({result.text for result in results}) > 25


def test_a_real_model_validates_and_forced_tokens_save_passes(smollm2):
    schema = record(full_name={"type": "string", "maxLength": 30}, year_of_birth=COUNT)
    chat, settings = user("Who wrote Emma? Answer in JSON."), {"json_schema": schema, "seed": 1}
    plain = smollm2.generate(chat, speculate="off", **settings)
    guessed = smollm2.generate(chat, **settings)
    jsonschema.validate(json.loads(plain.text), schema)
    assert guessed.tokens == plain.tokens
    assert plain.stats.drafted_tokens == 0
    keys = len(smollm2.tokenizer.encode("full_name")) + len(smollm2.tokenizer.encode("year_of"))
    assert guessed.stats.decode_passes <= plain.stats.decode_passes - keys


def test_json_mode_lets_a_model_indent(tmp_path):
    answer = '{\n  "name": {\n    "a": [1, 2]\n  }\n}'
    model = scripted_model(tmp_path, answer)
    assert model.generate(user("Hi"), json_schema={"type": "object"}).text == answer


@pytest.mark.parametrize("closing", [100, 50])
def test_json_mode_cannot_run_on_in_white_space(model, closing):
    bias = {model.tokenizer.encode(c)[0]: 100 for c in " \n\t\r"}
    bias |= {model.tokenizer.encode(c)[0]: closing for c in '"}'}
    for seed in range(10):
        result = model.generate(
            "x",
            json_schema={"type": "object"},
            logit_bias=bias,
            temperature=closing - 49,
            seed=seed,
        )
        outside_strings = re.sub(r'"(\\.|[^"\\])*("|\\?$)', '""', result.text)
        assert max(map(len, re.findall(r"\s*", outside_strings))) <= 17  # a new line and its indent
        assert result.finish_reason == "length" or isinstance(json.loads(result.text), dict)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}/[a-c]+\n(é|你好)"}, r"[0-9]{3}/[a-c]+\n(é|你好)"),
        ({"regex": r"<\|im_end\|>!"}, r"<\|im_end\|>!"),
        ({"grammar": SUMS}, r"(\d|\[[a-c]{1,3}\])(\+(\d|\[[a-c]{1,3}\]))*="),
        ({"grammar": 'root ::= ("yes" | "no") ", " [A-Z]{2}'}, "(yes|no), [A-Z]{2}"),
    ],
)
def test_patterns_and_grammars(model, constraint, pattern):
    for result in model.generate_batch(["x"], n=12, seed=0, temperature=5, **constraint):
        assert re.fullmatch(pattern, result.text)
        assert result.finish_reason == "stop"
        assert END_TURN not in result.tokens


def test_greedy_takes_the_likeliest_allowed_token(model):
    allowed = model.tokenizer.encode("abcdefgh")
    result = model.generate([5, 6], regex="[a-h]{12}", temperature=0)
    logits = model.logits([5, 6, *result.tokens])[1:-1]
    assert result.tokens == [allowed[i] for i in np.argmax(logits[:, allowed], axis=1)]


def test_a_text_that_could_go_on_is_ended_by_the_model(model):
    result = model.generate("x", regex="[0-9]{3,}", logit_bias={END_TURN: 100})
    assert (len(result.text), result.tokens[-1], result.finish_reason) == (3, END_TURN, "stop")


def test_limits_still_hold(model):
    reasons = [model.generate("x", regex="abcdef", max_tokens=n).finish_reason for n in (5, 6)]
    assert reasons == ["length", "stop"]
    assert model.generate("x", regex="abcdef", stop="de").text == "abc"


def test_a_tokenizer_that_puts_a_space_first(tmp_path):
    spaced_tokenizer(tmp_path)
    with forerun.load(save_model(tmp_path, random_model(vocab_size=300)), threads=1) as spaced:
        for result in spaced.generate_batch(["a"], n=8, regex="ab (ab|c){4} é</s>", seed=0):
            assert re.fullmatch("ab (ab|c){4} é</s>", result.text)
        for result in spaced.generate_batch(["a"], n=8, regex=".{20}", temperature=100, seed=0):
            assert all(3 <= token < 268 for token in result.tokens)  # no marker, no spare row


@pytest.mark.parametrize("constraint", CONSTRAINTS)
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_every_way_of_running_gives_the_tokens_of_plain_decoding(model, constraint, temperature):
    settings = {"seed": 3, "temperature": temperature, "max_tokens": 90, "logprobs": 1}
    settings |= {"frequency_penalty": 0.3, **constraint}
    plain = model.generate("abc abc", speculate="off", **settings)
    ways = [
        {"speculate": mode, "accumulate_tokens": group}
        for mode in ("off", "auto", "ngram", "lookahead", "draft")
        for group in (1, 8)
    ]
    alone = [model.generate("abc abc", **settings, **way) for way in ways]
    neighbour = forerun.Request("free", max_tokens=50, accumulate_tokens=8, speculate="off")
    requests = [forerun.Request("abc abc", **settings, **way) for way in ways]
    for result in alone + model.generate_batch([neighbour, *requests])[1:]:
        assert (result.tokens, result.logprobs) == (plain.tokens, plain.logprobs)
    assert_idle_without_leaks(model)


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_trees_of_guesses_are_masked_like_the_text_itself(tiny, constraint):
    settings = {"seed": 5, "temperature": 2, "max_tokens": 90, **constraint}
    steps = watch_steps(tiny)
    plain = tiny.generate([5, 6], speculate="off", **settings)
    whole = [5, 6, *plain.tokens]
    masks = {tuple(whole[: s.start + len(s.tokens)]): s.sample.masks for (s,) in steps}
    for right, tree in itertools.product((1.0, 0.6), (False, True)):
        use_drafter(tiny, lambda *_, r=right, t=tree: ScriptedDrafter(whole, r, 6, t))
        steps.clear()
        result = tiny.generate([5, 6], **settings)
        assert result.tokens == plain.tokens
        assert result.stats.accepted_tokens > 0 or len(plain.tokens) < 4
        for (span,) in steps:
            texts = [tuple(whole[: span.start + len(span.tokens)])]
            rows = [span.sample.masks[at : at + 36] for at in range(0, len(span.sample.masks), 36)]
            guesses = zip(span.draft.tokens, span.draft.parents, strict=True) if span.draft else ()
            for token, parent in guesses:
                assert int.from_bytes(rows[parent + 1], "little") >> token & 1
                texts.append((*texts[parent + 1], token))
            assert all(masks.get(text, row) == row for text, row in zip(texts, rows, strict=True))


def test_a_limit_fails_the_text_that_hits_it_but_not_a_guess(tiny, monkeypatch):
    monkeypatch.setitem(PARSER_LIMITS, "max_items_in_row", 2000)
    wide = " | ".join(f'"{n}" "."' for n in range(2500))
    grammar = f"start: /[xy]/ (/a[ab]{{4}}/ | /b[ab][ab]/ ({wide}))"
    a, b = tiny.tokenizer.encode("ab")
    use_drafter(tiny, lambda *_: ScriptedDrafter([5, 6, *[b] * 9], 1.0, 6, False))
    requests = [forerun.Request([5, 6], logit_bias={token: 100}) for token in (a, b)]
    guessed, failed = tiny.generate_batch(requests, grammar=grammar, return_errors=True)
    assert guessed.text[1:] == "aaaaa"
    assert re.match("grammar cannot be met after . tokens", str(failed))
    assert_idle_without_leaks(tiny)


def test_a_text_that_exhausts_the_lexer_fails_no_other(tiny, monkeypatch):
    monkeypatch.setitem(PARSER_LIMITS, "max_lexer_states", 150)
    settings = {"regex": "c+|[ab]*a[ab]{20}!", "max_tokens": 400, "temperature": 5, "seed": 0}
    c, end = tiny.tokenizer.encode("c!")
    wild = forerun.Request("x", logit_bias={c: -100, end: -100})
    tame = forerun.Request("x", logit_bias={c: 100})
    for _ in range(2):  # the second time, the compiled grammar could have been kept
        failed, fine = tiny.generate_batch([wild, tame], return_errors=True, **settings)
        assert "too many states" in str(failed)
        assert fine.text == "c" * 400


@pytest.mark.parametrize(("taken", "allowed"), [("a(", "(1"), ("b(", "(2")])
def test_guesses_leave_no_trace_in_later_masks(tiny, taken, allowed):
    """After "a(" and after "b(", the lexer is in one state and the parser is not."""
    encode = tiny.tokenizer.encode
    grammar = {"lark_grammar": 'start: "a" W "1" | "b" W "2"\nW: /[(]+/'}
    compiler = GrammarCompiler(tiny._runtime.vocabulary, 259, {END_TURN})
    (matcher,) = compiler.matchers([grammar], GrammarSource("grammar"), 1)
    matcher.masks_after(Draft(encode("a(b("), [-1, 0, -1, 2]))
    for token in encode(taken):
        matcher.advance(token)
    assert int.from_bytes(matcher.mask(), "little") == sum(1 << t for t in encode(allowed))


def test_stepping_back_for_room_changes_nothing(tiny_folder, model):
    settings = {"json_schema": NESTED, "seed": 2, "n": 6}
    cache_bytes = model.info.cache_bytes * 256 // model._runtime.cache_tokens
    with forerun.load(tiny_folder, quant="none", cache_bytes=cache_bytes, threads=1) as small:
        crowded = small.generate_batch(["x"], **settings)
    roomy = model.generate_batch(["x"], **settings)
    assert [result.tokens for result in crowded] == [result.tokens for result in roomy]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema does not compile.*text"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "minimum"),
        ({"json_schema": {"$ref": "#"}}, "no text fits"),
        ({"json_schema": "object"}, "json_schema must be"),
        ({"json_schema": {"const": float("nan")}}, "json_schema must be"),
        ({"json_schema": {"const": "\ud83d"}}, "json_schema must be"),
        ({"regex": "(a"}, "regex does not compile.*unclosed group"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": "(" * 5000 + "a" + ")" * 5000}, "regex does not compile"),
        ({"regex": ""}, "regex must be"),
        ({"grammar": "start: absent"}, "grammar does not compile.*absent"),
        ({"grammar": "start: " + "(" * 5000 + '"a"' + ")" * 5000}, "grammar does not compile"),
        ({"grammar": 'start: "a" w\nw[stop=";"]: /[a-c]*/'}, "stop="),
        ({"regex": "a?" * 40_000}, "too large"),
        ({"grammar": "root ::= " + '"a"? ' * 40_000}, "grammar is too large"),
        ({"json_schema": record(**{str(n): {} for n in range(60_000)})}, "with over 50,000"),
        ({"grammar": "what?"}, "neither Lark"),
        ({"regex": "a", "json_schema": {}}, "json_schema and regex cannot"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot"),
    ],
)
def test_a_bad_constraint_is_refused_by_the_call(tiny, settings, message):
    steps = watch_steps(tiny)
    with pytest.raises(forerun.SettingError, match=message) as caught:
        tiny.stream("x", **settings)
    assert not steps
    assert "\n" not in str(caught.value) and len(str(caught.value)) < 500


def test_long_chains_of_rules_and_references_do_not_overflow_the_stack(model):
    rules = "".join(f"r{n}: r{n + 1}\n" for n in range(9000))
    assert model.generate("x", grammar=f'start: r0\n{rules}r9000: "end"').text == "end"
    links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(4000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"4000": {}}}
    assert model.generate("x", json_schema=schema, max_tokens=1).text[0] in '{["tfn-0123456789'


def test_the_size_limit_is_on_what_was_written(model):
    """The grammar made of each has more joints than a user's may, in one long chain."""
    schema = record(**{f"p{n}": {"const": 1} for n in range(4000)})
    assert model.generate("x", json_schema=schema, max_tokens=12).text == '{"p0": 1, "p'
    rules = "".join(f'r{n} ::= "a" r{n + 1} "b" | "c" "d"\n' for n in range(11_000))
    assert model.generate("x", grammar=f'root ::= "<" r0\n{rules}r11000 ::= "e"').text[0] == "<"


def test_llguidance_is_imported_only_for_a_constraint(tiny_folder):
    program = (
        f"import forerun, sys; model = forerun.load({str(tiny_folder)!r}, threads=1);"
        "model.generate([{'role': 'user', 'content': 'x'}], max_tokens=2);"
        "assert 'llguidance' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
