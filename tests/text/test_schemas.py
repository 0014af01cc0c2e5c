"""Schemas of answers and tools, against jsonschema, pydantic, re and llguidance's own compiler."""

import collections
import datetime as dt
import enum
import ipaddress
import itertools
import json
import random
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import Field
from support.spellings import written
from support.tiny import END_TURN, byte_tokenizer, user

import forerun
from forerun._settings.generation import GenerationSettings
from forerun._settings.structure import ToolUse
from forerun._text.call_formats import HERMES
from forerun._text.constraints import Constraints
from forerun._text.from_folder import vocabulary_from_folder
from forerun._text.thought_formats import THOUGHT_FORMATS

HI = user("Hi")
NOTATIONS = ["hermes", "xml", "gemma4", "python"]  # a call format for each
TEXT, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def tool(parameters, name="f", strict=False):
    function = {"name": name, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def answer(saying, schema, text):
    return saying(None, text).generate(HI, json_schema=schema, max_tokens=4000, seed=0).text


def called(saying, call_format, tools, arguments, name="f"):
    """The arguments that come back from a model that tries to write these."""
    script = written(call_format, [(name, arguments)], random.Random(0))
    settings = {"max_tokens": len(script) + 200, "parallel_tool_calls": False, "seed": 0}
    result = saying(call_format, script).generate(HI, tools=tools, **settings)
    text = result.tool_calls[0]["function"]["arguments"]
    return json.loads(text) if result.finish_reason == "tool_calls" else None


class Masks:
    """A request's matchers with no model, over a vocabulary of bytes."""

    def __init__(self, folder):
        byte_tokenizer(folder)
        vocabulary = vocabulary_from_folder(folder)
        self._constraints = Constraints(vocabulary, 259, {END_TURN})
        self._tokens = {vocabulary.token_bytes(token)[0]: token for token in range(3, 259)}

    def of_answer(self, schema, count):
        settings = GenerationSettings(json_schema=schema)
        return self._constraints.matchers(settings, None, THOUGHT_FORMATS[0], "no", count)

    def of_tool(self, parameters, count, strict=True):
        """Each is at the start of the arguments."""
        use = ToolUse([tool(parameters, strict=strict)["function"]], required=True, parallel=False)
        given = GenerationSettings(), (use, HERMES), THOUGHT_FORMATS[0], "no", count
        matchers = self._constraints.matchers(*given)
        assert all(self.takes(m, '<tool_call>{"name":"f","arguments":') for m in matchers)
        return matchers

    def takes(self, matcher, text):
        for token in map(self._tokens.get, text.encode()):
            if not self._allows(matcher, token):
                return False
            matcher.advance(token)
        return True

    def fitting(self, schema, texts):
        pairs = zip(self.of_answer(schema, len(texts)), texts, strict=True)
        return [text for m, text in pairs if self.takes(m, text) and self._allows(m, END_TURN)]

    def drawn(self, schema, count):
        """Those of so many random answers that end soon enough."""
        chance, texts = random.Random(0), []
        weights = {byte: 30 if byte in b'"]},@-m' else 1 for byte in range(128)}
        for matcher in self.of_answer(schema, count):
            text = bytearray()
            while len(text) < 400:
                mask = int.from_bytes(matcher.mask(), "little")
                allowed = [byte for byte, token in self._tokens.items() if mask >> token & 1]
                if mask >> END_TURN & 1 and (not allowed or chance.random() < 0.3):
                    texts.append(text.decode())
                    break
                text += bytes(chance.choices(allowed, [weights.get(b, 0.1) for b in allowed]))
                matcher.advance(self._tokens[text[-1]])
        return texts

    def _allows(self, matcher, token):
        return matcher.mask()[token // 8] >> token % 8 & 1


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    return Masks(tmp_path_factory.mktemp("bytes"))


def is_valid(schema, text):
    """Numbers are read exactly, as floats would miss multiples and overflow."""

    def exact(text):
        return json.loads(text, parse_float=Fraction)

    def is_integer(checker, value):
        return type(value) in (int, Fraction) and value.denominator == 1

    draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    checker = draft.TYPE_CHECKER.redefine("integer", is_integer)
    validator = jsonschema.validators.extend(draft, type_checker=checker)
    schema = {key: value for key, value in schema.items() if key != "$schema"}
    formats = jsonschema.FormatChecker(["date", "email", "ipv4", "ipv6", "uuid"])
    return validator(exact(json.dumps(schema)), format_checker=formats).is_valid(exact(text))


# Tools


@pytest.mark.parametrize("call_format", NOTATIONS)
@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        (record(v=TEXT | {"pattern": "^(?!-)[a-z-]+$"}), "a-b"),
        (record(v=TEXT | {"pattern": "^[a-z[\\]]+$"}), "a[b]"),
        (record(v=TEXT | {"pattern": r"^(a)\1(?<=a)\b"}), "aa"),
        (record(v=INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}), 2**63 - 1),
        (record(v={"$ref": "#/$defs/absent"}), {"a": [1]}),
        (record(v=TEXT) | {"required": None}, "a"),
        (record(v={"type": "text", "required": True}), "a"),
        (record(v=TEXT | {"nullable": True}), "a"),
        (record(["v"], v=INTEGER | {"minimum": 3, "maximum": 1}), 2),
        (record(v={"oneOf": [INTEGER, {"type": "number"}]}), 2),
        (record(v=INTEGER | {"maximum": float("inf")}), 2),
        *((record(v=TEXT) | {"type": kind}, "a") for kind in ("OBJECT", None, ["object", "null"])),
        (record(v=TEXT | {"format": "date-time"}), "2024-05-01T12:00"),
        (record(v=TEXT | {"format": "uri"}), "https://example.com/Zürich"),
    ],
)
def test_what_cannot_be_enforced_in_a_tool_is_only_shown(saying, call_format, parameters, value):
    assert called(saying, call_format, [tool(parameters)], {"v": value}) == {"v": value}


@pytest.mark.parametrize("call_format", NOTATIONS)
def test_the_rest_of_such_a_tool_is_enforced(saying, call_format):
    level = {"enum": ["low", "high"], "$ref": "#/$defs/absent", "not": {"const": "x"}}
    arguments = called(saying, call_format, [tool(record(["level"], level=level))], {"level": "x"})
    assert arguments in ({"level": "low"}, {"level": "high"})


QUERY = record(["table"], table={"enum": ["users"]}, skip={"enum": [5]}, take={"enum": [9]})
VALUES = {"table": "users", "skip": 5, "take": 9}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("call_format", "call", "member", "comma"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {%s}}</tool_call>', '"%s": %s', ", "),
        ("xml", "<tool_call>\n<function=f>\n%s</function>\n</tool_call>", None, ""),
        ("gemma4", "<|tool_call>call:f{%s}<tool_call|>", "%s:%s", ","),
        ("python", "<|tool_call_start|>[f(%s)]<|tool_call_end|>", "%s=%s", ", "),
    ],
    ids=NOTATIONS,
)
def test_arguments_come_in_any_order_and_once(saying, strict, call_format, call, member, comma):
    member = member or "<parameter=%s>\n%s\n</parameter>\n"
    quote = {"xml": "", "gemma4": '<|"|>'}.get(call_format, '"')
    spelled = VALUES | {"table": f"{quote}users{quote}"}
    orders = [*itertools.permutations(VALUES), ("take", "table"), ("table",)]
    wrong = [(), ("skip", "take"), ("table", "table"), ("skip", "table", "skip")]
    for names in orders + wrong:
        script = call % comma.join(member % (name, spelled[name]) for name in names)
        result = saying(call_format, script).generate(
            HI, tools=[tool(QUERY, strict=strict)], parallel_tool_calls=False, seed=0
        )
        pairs = json.loads(result.tool_calls[0]["function"]["arguments"], object_pairs_hook=list)
        assert len(dict(pairs)) == len(pairs)
        jsonschema.validate(dict(pairs), QUERY)
        assert (pairs == [(name, VALUES[name]) for name in names]) == (names in orders)


def test_a_wide_strict_tool_has_no_argument_twice(masks):
    once, twice = masks.of_tool(record(**{f"k{n}": INTEGER for n in range(70)}), 2)
    assert masks.takes(once, '{"k0": 1, "k69": 2}')
    assert not masks.takes(twice, '{"k69": 1, "k69": 2}')


def agent_tool(number, size):
    kinds = [
        TEXT,
        INTEGER | {"minimum": 1, "maximum": 100 + number},
        {"type": "boolean"},
        {"enum": [f"mode_{number}_{n}" for n in range(6)]},
        {"type": "array", "items": record(["id"], id=TEXT | {"format": "uuid"}, note=TEXT)},
    ]
    properties = {f"option_{number}_{n}": kinds[n % 5] for n in range(size)}
    return tool(record(list(properties)[:1], **properties), f"tool_{number}")


def test_an_agent_with_many_large_tools(masks):
    functions = [agent_tool(number, 25)["function"] for number in range(130)]
    given = GenerationSettings(), (ToolUse(functions, False, True), HERMES), THOUGHT_FORMATS[0]
    for required, fits in (('"option_129_0": "a", ', True), ("", False)):
        (matcher,) = masks._constraints.matchers(*given, "no", 1)
        call = f'{{"name": "tool_129", "arguments": {{{required}"option_129_21": 229}}}}'
        assert masks.takes(matcher, f"<tool_call>{call}</tool_call>") == fits


# Random schemas

NAMES = ["a", "b", "ab", "é x"]
SCALARS = [None, True, False, 0, 1, 2, -3, 10, 1.5, -0.25, "", "a", "b", "ab", "12", "é x", '"\nb']
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "^[a-z]*$", "^(?!a)", r"\d", "^.{2}$", "^(a|b)+$", "é"]
ODD_PATTERNS = ["(", "[", r"\1", r"\bx", "a{2,1}", "(?<=a)", "[^\\s\\S]", "^(.*a.{40})$", "a^"]
ODD_VALUES = [*SCALARS, [], {}, [[]], [None], ["a", "a"], {"a": 1}, -1, 1e308, 10**30, 5e-324, 6.0]
ODD_VALUES += ["#", "#/x", "text", "\0", '<|"|>', "\n</parameter>\n</function>", "a>b", "a=b", " a"]
ODD_KEYS = ["not", "if", "contains", "nullable", "discriminator", "x-guidance", "$id", "$anchor"]
ODD_KEYS += ["$defs", "$schema", "additionalItems", "default", "dependencies"]


def random_value(chance, depth=0):
    kind = chance.randrange(4 if depth < 2 else 2)
    if kind == 2:
        return [random_value(chance, depth + 1) for _ in range(chance.randrange(4))]
    if kind == 3:
        return {
            n: random_value(chance, depth + 1) for n in chance.sample(NAMES, chance.randrange(4))
        }
    return chance.choice(SCALARS)


def random_schema(chance, oddness=0.0, depth=0):
    def inner():
        if depth > 2 or chance.random() < 0.15:
            return chance.choice([True, False, TEXT, INTEGER, {"$ref": "#/$defs/d"}])
        return random_schema(chance, oddness, depth + 1)

    def some(items):
        odd = [item for item in ODD_VALUES if isinstance(item, str) and chance.random() < oddness]
        return chance.sample(items + odd[:2] * (items is not TYPES), chance.randint(1, 3))

    def pattern():
        return chance.choice(ODD_PATTERNS if chance.random() < oddness else PATTERNS)

    counts = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = {
        "type": lambda: chance.choice([chance.choice(TYPES), some(TYPES)]),
        "enum": lambda: [*some(SCALARS), random_value(chance)],
        "const": lambda: random_value(chance),
        "pattern": pattern,
        "format": lambda: chance.choice(["date", "ipv4", "path"]),
        "multipleOf": lambda: chance.choice([2, 5, 0.5, 0.25]),
        "required": lambda: some(NAMES),
        "properties": lambda: {name: inner() for name in some(NAMES)},
        "patternProperties": lambda: {pattern(): inner()},
        "propertyNames": lambda: chance.choice([{"pattern": pattern()}, {"enum": some(NAMES)}]),
        "uniqueItems": lambda: oddness > 0,
        **dict.fromkeys(["items", "additionalProperties"], inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: [inner(), inner()]),
        **dict.fromkeys(counts, lambda: chance.randrange(4)),
        **dict.fromkeys(bounds, lambda: chance.choice([-3, 0, 1, 1.5, 10])),
    }
    keys = [*makers, *["type"] * 8, *["properties", "required", "items"] * 2]
    schema = {key: makers[key]() for key in chance.sample(keys, chance.randint(1, 4))}
    while chance.random() < oddness:
        schema[chance.choice([*makers, *ODD_KEYS])] = chance.choice(ODD_VALUES)
    return schema


def definitions(chance):
    return {"$defs": {"d": record(a={"$ref": "#/$defs/d"}) | {"type": chance.sample(TYPES, 3)}}}


def odd_tool(chance):
    properties = {name: random_schema(chance, 0.4, 1) for name in chance.sample(NAMES, 2)}
    parameters = record(list(properties)[: chance.randrange(3)], **properties)
    if chance.random() < 0.5:
        parameters |= random_schema(chance, 0.4) | definitions(chance) | {"type": "object"}
    return tool(parameters)


@pytest.mark.parametrize("call_format", NOTATIONS)
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 400), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_a_tool_that_is_not_strict_never_fails_a_request(saying, call_format, seeds):
    model, ends = saying(call_format, ""), collections.Counter()
    closers = [model.tokenizer.encode(text)[0] for text in ('"', "]", "}", ")", '<|"|>')]
    settings = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 2}
    settings |= {"max_tokens": 150, "logit_bias": dict.fromkeys(closers, 6)}
    for seed in seeds:
        result = model.generate(HI, tools=[odd_tool(random.Random(seed))], seed=seed, **settings)
        ends[result.finish_reason] += 1
        if result.finish_reason == "tool_calls":
            assert isinstance(json.loads(result.tool_calls[0]["function"]["arguments"]), dict), seed
    assert ends.keys() <= {"tool_calls", "length"} and ends["tool_calls"]


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_schemas_allow_just_what_jsonschema_does(masks, seeds):
    compiled = 0
    for seed in seeds:
        chance = random.Random(seed)
        schema = record(["v"], v=random_schema(chance)) | definitions(chance)
        schema["additionalProperties"] = False
        values = SCALARS + [random_value(chance) for _ in range(20)]
        texts = [json.dumps({"v": value}) for value in values]
        try:
            matchers = masks.of_tool(schema, len(texts))
        except forerun.SettingError as error:
            assert "oneOf" in str(error) or not any(is_valid(schema, text) for text in texts), seed
            continue
        compiled += 1
        for matcher, text in zip(matchers, texts, strict=True):
            assert masks.takes(matcher, text) == is_valid(schema, text), (seed, text)
        for text in masks.drawn(schema, 3):
            assert is_valid(schema, text), (seed, text)
    assert compiled > 0.7 * len(seeds)


# Answers


class Colour(enum.Enum):
    RED = "rød"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    good: bool = True


class Tree(pydantic.BaseModel):
    name: str
    parent: "Tree | None" = None
    children: list["Tree"] = []


PET = Annotated[Cat | Dog, Field(discriminator="kind")]
ID = "123e4567-e89b-42d3-a456-426614174000"
# The schema says all that pydantic asks of these.
WHOLLY_DESCRIBED = [
    (dt.date, "2024-02-29"),
    (dt.datetime, "2024-02-29T12:30:00.250000+01:00"),
    (pydantic.AwareDatetime, "1999-12-31T23:59:59Z"),
    (dt.time, "12:30:00Z"),
    (dt.time, "09:30:00"),
    (uuid.UUID, ID),
    (pydantic.UUID4, ID),
    (Path, "/tmp/a b.txt"),
    (ipaddress.IPv4Address, "10.0.0.255"),
    (ipaddress.IPv6Address, "2001:db8::1"),
    (pydantic.IPvAnyAddress, "::ffff:1.2.3.4"),
    (bytes, "raw"),
    (pydantic.Base64Bytes, "YWI="),
    (pydantic.SecretStr, "hunter2"),
    (set[str], ["b", "a"]),
    (frozenset[int], [3, 1]),
    (set[Colour], ["blue", "rød"]),
    (tuple[int, str], [1, "a"]),
    (tuple[bool, ...], [True, False]),
    (tuple[()], []),
    (collections.deque[int], [1]),
    (dict[str, list[int]], {"é": [1], "": []}),
    (dict[Colour, int], {"blue": 1, "rød": 2}),
    (dict[Literal["a", "b"], bool], {"b": True}),
    (dict[enum.IntEnum("Level", "LOW HIGH"), str], {"2": "a"}),
    (dict[uuid.UUID, int], {ID: 1}),
    (dict[dt.date, int], {"2024-01-31": 1}),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}),
    (dict[str, Any], {"a": {"b": [1.5, None]}}),
    (Literal["a", 1, True, None], 1),
    (Colour, "rød"),
    (int | None, None),
    (int | str | list[bool], "1"),
    (Tree, {"name": "a", "children": [{"name": "b", "parent": {"name": "a"}}]}),
    (Cat | Dog, {"kind": "dog", "good": False}),
    (PET, {"kind": "dog"}),
    (list[PET] | None, [{"kind": "cat", "lives": 3}, {"kind": "dog"}]),
    (pydantic.PositiveInt, 2**70),
    (pydantic.NonPositiveFloat, -1e-07),
    (pydantic.conint(gt=-5, le=1000, multiple_of=5), 995),
    (pydantic.confloat(ge=0, le=1), 2.5e-05),
    (pydantic.confloat(ge=-90, le=90, multiple_of=0.5), -12.5),
    (pydantic.constr(min_length=2, max_length=3), "é😀\n"),
    (pydantic.constr(pattern=r"^[A-Z]{2}-\d+$"), "AB-12"),
    (pydantic.conlist(int, min_length=1, max_length=2), [1, 2]),
]
PARTLY_DESCRIBED = [
    (dt.timedelta, "-P1Y2DT3H0.5S"),
    (Decimal, "-12.50"),
    (pydantic.condecimal(max_digits=5, decimal_places=2), "123.45"),
    (pydantic.condecimal(gt=0), 0.01),
    (Fraction, "1/3"),
    (complex, "1+2j"),
    (pydantic.AnyUrl, "postgres://me:pw@[::1]:5432/db"),
    (pydantic.HttpUrl, "https://example.com/a%20b?c=d#e"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (pydantic.IPvAnyInterface, "10.0.0.1/8"),
    (re.Pattern, "^a+$"),
    (dict[int, str], {"1": "a"}),
    (dict[Annotated[str, Field(pattern="^x")], int], {"xy": 1}),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, [{"a": 1}]),
    (pydantic.ByteSize, "1.5 MiB"),
]


@pytest.mark.parametrize(("kind", "value"), WHOLLY_DESCRIBED + PARTLY_DESCRIBED, ids=str)
def test_pydantic_types(saying, masks, kind, value):
    model = pydantic.create_model("Answer", v=(kind, ...))
    schema, text = model.model_json_schema(), json.dumps({"v": value}, ensure_ascii=False)
    model.model_validate_json(text)
    assert answer(saying, schema, text) == text
    drawn = masks.drawn(schema, 10)
    assert drawn
    for text in drawn:
        if (kind, value) in WHOLLY_DESCRIBED:
            model.model_validate_json(text)
        else:
            assert is_valid(schema, text), text


def string(format=None, pattern=None):
    return TEXT | ({"format": format} if format else {}) | ({"pattern": pattern} if pattern else {})


def closed(**properties):
    return record(properties, **properties) | {"additionalProperties": False}


# As zod-to-json-schema 3.25 and zod 4.6 write them.
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
SAFE = INTEGER | {"minimum": -9007199254740991, "maximum": 9007199254740991}
TAGGED = [closed(k=TEXT | {"const": "a"}, n={"type": "number"}), closed(k=TEXT | {"const": "b"})]
DAY = (
    r"(?:(?:\d\d[2468][048]|\d\d[13579][26]|\d\d0[48]|[02468][048]00|[13579][26]00)-02-29|\d{4}-"
    r"(?:(?:0[13578]|1[02])-(?:0[1-9]|[12]\d|3[01])|(?:0[469]|11)-(?:0[1-9]|[12]\d|30)|"
    r"(?:02)-(?:0[1-9]|1\d|2[0-8])))"
)
ZOD_PATTERNS = {
    "email": (
        r"^(?:[A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@"
        r"(?:[A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        "a.b+c@example.com",
    ),
    "uuid": (
        "^([0-9a-fA-F]{8}-[0-9a-fA-F]{4}-[1-8][0-9a-fA-F]{3}-[89abAB][0-9a-fA-F]{3}-[0-9a-fA-F]{12}"
        "|00000000-0000-0000-0000-000000000000|ffffffff-ffff-ffff-ffff-ffffffffffff)$",
        ID,
    ),
    "date": (f"^{DAY}$", "2024-02-29"),
    "date-time": (
        rf"^{DAY}T(?:(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d+)?(?:Z))$",
        "2024-02-29T12:30:00.123Z",
    ),
    "time": (r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?$", "09:30"),
    "duration": (
        r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
        r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$",
        "P1DT2H",
    ),
    "hostname": (
        r"^(?=.{1,253}\.?$)[a-zA-Z0-9](?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
        r"(?:\.[a-zA-Z0-9](?:[-0-9a-zA-Z]{0,61}[0-9a-zA-Z])?)*\.?$",
        "a.example.com",
    ),
    "base64": (
        "^$|^(?:[0-9a-zA-Z+/]{4})*(?:(?:[0-9a-zA-Z+/]{2}==)|(?:[0-9a-zA-Z+/]{3}=))?$",
        "YWI=",
    ),
    "e164": (r"^\+[1-9]\d{6,14}$", "+14155552671"),
    "lowercase": ("^[^A-Z]*$", "é b"),
}
ZOD = [
    *((string(format, pattern), value) for format, (pattern, value) in ZOD_PATTERNS.items()),
    (string("email"), "o'neil@mail.example.com"),
    (
        string("email", r"^(?!\.)(?!.*\.\.)([\w'+\-\.]*)[\w+-]@([a-z\d][a-z\d\-]*\.)+[a-z]{2,}$"),
        "a@b.cd",
    ),
    (string(None, r"^[A-Za-z0-9-_]+\.[A-Za-z0-9-_]+\.[A-Za-z0-9-_]*$"), "a-_.e30."),
    (TEXT | {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]}, "::1"),
    (TEXT | {"allOf": [{"pattern": r"^a\."}, {"pattern": r"\-"}, {"pattern": "m"}]}, "a.m-z"),
    (SAFE, -9007199254740991),
    (SAFE | {"multipleOf": 5}, 15),
    (INTEGER | {"format": "int64"}, 5),
    ({"type": "number", "multipleOf": 0.01}, 19.99),
    ({"type": "number", "exclusiveMinimum": 0}, 1e-07),
    (
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        2e99,
    ),
    ({"type": "object", "propertyNames": TEXT, "additionalProperties": SAFE}, {"a": 1}),
    (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["a", "b"]},
        {"b": 1, "a": 2},
    ),
    ({"type": "object", "propertyNames": string(None, r"^-?\d+(?:\.\d+)?$")}, {"1": "a"}),
    (DRAFT_7 | {"type": "array", "items": [TEXT, INTEGER], "minItems": 2, "maxItems": 2}, ["a", 1]),
    (DRAFT_7 | {"type": "array", "items": [TEXT], "additionalItems": INTEGER}, ["a", 1, 2]),
    ({"type": "array", "prefixItems": [TEXT, SAFE], "items": False, "minItems": 2}, ["a", 1]),
    ({"anyOf": TAGGED}, {"k": "a", "n": 1}),
    ({"oneOf": TAGGED}, {"k": "b"}),
    ({"allOf": [record("a", a=TEXT), record("b", b=INTEGER)]}, {"a": "x", "b": 1}),
    (record(a={"type": ["string", "null"]}, b={}, never={"not": {}}), {"a": None, "b": [1]}),
    (closed(kids={"type": "array", "items": {"$ref": "#"}}), {"kids": [{"kids": []}]}),
    (closed(a=TAGGED[1], b={"$ref": "#/properties/a"}), {"a": {"k": "b"}, "b": {"k": "b"}}),
    (TEXT | {"maxLength": 6.0}, "Zürich"),
]


@pytest.mark.parametrize(("schema", "value"), ZOD, ids=[str(value) for _, value in ZOD])
def test_zod_types(saying, masks, schema, value):
    text = json.dumps(value)
    assert is_valid(schema, text)
    assert answer(saying, schema, text) == text
    drawn = masks.drawn(schema, 10)
    assert drawn
    assert [text for text in drawn if not is_valid(schema, text)] == []


def test_a_flat_schema_of_many_optional_properties(saying):
    schema = record(**{f"field_{n}": TEXT for n in range(510)})
    text = '{"field_0": "a", "field_51": "b", "field_509": "c"}'
    assert answer(saying, schema, text) == text
    with pytest.raises(forerun.SettingError, match="over 2,500 optional properties"):
        saying(None, "").stream(HI, json_schema=record(**{str(n): {} for n in range(2501)}))


def test_an_answer_has_one_spacing_and_the_order_of_its_schema(masks):
    schema = closed(b=INTEGER, a={"type": "array"})
    texts = ['{"b": 1, "a": [1, 2]}', '{"b":1,"a":[1,2]}', '{ "b" : 1,\n"a": [ ]}']
    assert masks.fitting(schema, [*texts, '{"a": [], "b": 1}']) == texts[:1]
    compact = {"item_separator": ",", "key_separator": ":"}
    assert masks.fitting(schema | {"x-guidance": compact}, texts) == texts[1:2]
    flexible = compact | {"whitespace_flexible": True}
    assert masks.fitting(schema | {"x-guidance": flexible}, texts) == texts


def test_bounds_on_numbers_are_exact(masks):
    chance = random.Random(0)
    bounds = [0, 1, -1, 7, 10, 99, 100, 255, 0.5, -0.05, 1e-05, 12.25, 1e20, 2**63 - 1]
    near = [n + step for n in bounds for step in (0, 1, -1, 0.001, -0.001)]
    texts = sorted({json.dumps(n) for n in near} | {"1.0", "1e2", "1E+1", "5e-1", "0.50", "0.0"})
    for _ in range(40):
        low, high = sorted(chance.sample(bounds, 2))
        schema = {"type": chance.choice(["integer", "number"])}
        schema[chance.choice(["minimum", "exclusiveMinimum"])] = low
        schema[chance.choice(["maximum", "exclusiveMaximum", "default"])] = high + 2
        spelled = [t for t in texts if schema["type"] == "number" or t.lstrip("-").isdigit()]
        assert masks.fitting(schema, spelled) == [t for t in spelled if is_valid(schema, t)], schema


@pytest.mark.parametrize(
    "pattern",
    [
        *PATTERNS,
        *("^(?!-)[a-z-]+$", "^[a-z[\\]]+$", "^(?=.*1)(?=.*a).{3,}$", "a|^b|1$", "(^|-)a(-|$)"),
        *("(?i)^AÉ?$", r"^[^\"\\]*$", r"^\S+\s\S$", r"^\u00e9|\x2d", "^$", "^a{2}1{0,}?$", "^a{$"),
    ],
)
def test_patterns_mean_what_they_do_to_re(masks, pattern):
    chance = random.Random(0)
    texts = {"".join(chance.choices('aab1-é []"{', k=chance.randrange(5))) for _ in range(150)}
    spelled = {json.dumps(t, ensure_ascii=chance.random() < 0.5): t for t in sorted(texts)}
    expected = [spelling for spelling, text in spelled.items() if re.search(pattern, text)]
    assert masks.fitting(string(None, pattern), list(spelled)) == expected


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (string(None, "^[a-z&&[^b]]+$"), '"ac"'),
        (string(None, "^(?x) a b $"), '"ab"'),
        (string(None, r"^\p{Greek}+[[:digit:]]$"), '"αβ1"'),
        (string("hostname") | {"maxLength": 20}, '"a.b"'),
        (string("time"), '"23:59:59.5+01:00"'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "[1, 1]"),
        ({"oneOf": [INTEGER, {"type": "number"}], "x-guidance": {"coerce_one_of": True}}, "1"),
        (TEXT | {"x-guidance": {"json_allowed_escapes": "n"}}, '"a\\n"'),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": {"const": [1]}}}, "[1]"),
        ({"enum": [f"{n:05}" * 20 for n in range(8000)]}, json.dumps("07999" * 20)),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_llguidances_own_compiler_takes(masks, schema, text):
    own = LLMatcher(LLTokenizer("byte"), json.dumps({"grammars": [{"json_schema": schema}]}))
    assert own.consume_tokens(list(text.encode())) and own.is_accepting()
    assert masks.fitting(schema, [text]) == [text]
