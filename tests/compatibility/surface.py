"""The public surface, as facts of one line each. As a script, it writes a file for each part:

PYTHONPATH=tests python -m compatibility.surface FOLDER

An addition makes new facts and leaves the old ones true. The exception is "X requires Y", which
a caller must meet: such a fact may go, but a new one about an old X breaks the caller.
"""

import dataclasses
import inspect
import json
import re
import sys
import tempfile
import typing
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families
from support.command import forerun_command
from support.server import CHAT, COMPLETIONS, events_of, serve_command
from support.tiny import user

import forerun
from compatibility.talker import write_talker

_PROTOCOLS = {"__enter__", "__exit__", "__iter__", "__next__"}
_PROTOCOLS |= {"__aenter__", "__aexit__", "__aiter__", "__anext__"}
_NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
_TOOLS = [{"type": "function", "function": {"name": "now", "parameters": _NOTHING}}]
_CALLING = {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
_CALLING |= {"temperature": 0, "max_tokens": 200}
_JSON_TYPES = {dict: "object", list: "list", str: "string", bool: "boolean"}
_JSON_TYPES |= {int: "number", float: "number"}
# Programs branch on the values of these.
_CODES = ("object", "role", "type", "code", "param", "finish_reason", "status", "format")


def broken(released, today):
    """The facts that make today's surface incompatible with the released one."""
    lost = {fact for fact in released - today if " requires " not in fact}
    demands = {fact for fact in today - released if " requires " in fact}
    demands = {fact for fact in demands if fact.partition(" requires ")[0] in released}
    return sorted(f"lost: {fact}" for fact in lost) + sorted(f"new: {fact}" for fact in demands)


def json_facts(path, value):
    """Every field, with its type unless it is null."""
    if value is None:
        yield path
        return
    yield from (path, f"{path} is {_JSON_TYPES[type(value)]}")
    if isinstance(value, list):
        for item in value:
            yield from json_facts(f"{path}[]", item)
    elif isinstance(value, dict):
        by_token = path.endswith(".logprobs.top_logprobs[]")  # as /v1/completions has them
        for key, item in value.items():
            yield from json_facts(f"{path}.{'TOKEN' if by_token else key}", item)
    elif isinstance(value, str) and path.rpartition(".")[2] in _CODES:
        yield f"{path} may be {value!r}"


def signature_facts(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters, 1):
        if p.kind is p.VAR_KEYWORD:
            yield f"{name} takes more keywords"
        if p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL):
            continue
        if p.kind is not p.KEYWORD_ONLY:
            yield f"{name} takes {p.name} in place {place}"
        if p.kind is not p.POSITIONAL_ONLY:
            yield f"{name} takes {p.name} by name"
        if p.default is p.empty:
            yield f"{name} requires {p.name}"
        else:
            yield f"{name} has {p.name}={p.default!r} by default"


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


def _class_facts(name, kind):
    if typing.is_typeddict(kind) or dataclasses.is_dataclass(kind):
        for key, hint in typing.get_type_hints(kind).items():
            if not key.startswith("_"):
                yield f"{name}.{key}"
                yield from (f"{name}.{key} may be {choice!r}" for choice in _choices(hint))
    if typing.is_typeddict(kind):
        yield from (f"{name} requires {key}" for key in kind.__required_keys__)
        return
    if issubclass(kind, Exception):
        public = (base.__name__ for base in kind.__mro__[1:])
        yield from (f"{name} is a {base}" for base in public if not base.startswith("_"))
        return
    for member, value in inspect.getmembers(kind):
        if member in _PROTOCOLS or (isinstance(value, property) and member[0] != "_"):
            yield f"{name}.{member}"
        elif inspect.isfunction(value) and member[0] != "_":
            yield from signature_facts(f"{name}.{member}()", value)


def python(source):
    for name in forerun.__all__:
        value = getattr(forerun, name)
        yield name
        if inspect.isclass(value):
            yield from _class_facts(name, value)
    yield from signature_facts("load()", forerun.load)
    yield from signature_facts("Request()", forerun.Request)
    yield from json_facts("__version__", forerun.__version__)
    with forerun.load(source, quant="q8") as model:
        try:
            model.generate([5] * 1000)
        except forerun.ContextLengthError as error:
            too_long = error
        for value in (model, forerun.Request("Hi"), too_long):
            attributes = (name for name in dir(value) if not name.startswith("_"))
            inherited = dir(Exception)
            yield from (f"{type(value).__name__}.{a}" for a in attributes if a not in inherited)
        yield from json_facts("Info.to_dict()", model.info.to_dict())
        for settings in ({"logprobs": 1}, {"max_tokens": 1}, _CALLING):
            result = model.generate(user("Hi"), **settings)
            yield from json_facts("Result.to_dict()", result.to_dict())
            yield from json_facts("Result.message", result.message)
            yield from json_facts("Stats.to_dict()", result.stats.to_dict())
        for chunk in model.stream(user("Hi"), **_CALLING):
            yield from json_facts("Chunk.tool_calls", chunk.tool_calls)


def _help(*command):
    """Each entry's heading and text."""
    done = forerun_command(*command, "--help", environment={"COLUMNS": "1000", "NO_COLOR": "1"})
    assert done.returncode == 0, done.stderr
    return re.findall(r"^ {2,4}(\S+(?: \S+)*)(?:\n {5,}| {2,}|$)(.*)", done.stdout, re.MULTILINE)


def _flag_facts(command, entries):
    places = 0
    for heading, text in entries:
        if re.fullmatch("[A-Z]+", heading):
            places += 1
            yield f"{command} takes argument {places}"
        if not heading.startswith("-"):
            continue
        spellings = heading.split(", ")
        value = spellings[-1].partition(" ")[2]
        for flag in (f"{command} {spelling.split()[0]}" for spelling in spellings):
            if not value or value.startswith("["):
                yield f"{flag} stands alone"
            if value:
                yield f"{flag} takes a value"
            yield from (f"{flag} may be {word}" for word in re.findall(r"\b[a-z]\w*", value))
            if default := re.search(r"\(default: ([^\s)]+)\)", text):
                yield f"{flag} is {default[1]} by default"


def commands(source):
    entries = _help()
    yield from _flag_facts("forerun", entries)
    for command in (heading for heading, _ in entries if heading.isalpha() and heading.islower()):
        yield from _flag_facts(f"forerun {command}", _help(command))

    def chat(lines):
        return forerun_command("chat", "-m", source, "--quiet", input=lines.encode())

    for name in re.findall(r"^/\w+", chat("/help\n").stderr, re.MULTILINE):
        yield f"chat {name}"
    for name in re.findall(r"^([a-z_]+) = ", chat("/set\n").stderr, re.MULTILINE):
        yield f"chat /set {name}"
    for lines in ("/?\n/clear\n/quit\n/nothing", "/bye\n/nothing", "/nothing"):
        yield f"chat {lines!r} exits with {chat(lines).returncode}"


def outputs(source):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        caches = {"FORERUN_CACHE": str(folder / "packed"), "HF_HUB_CACHE": str(folder / "hub")}

        def run(command, *arguments, input=b""):
            done = forerun_command(command, *arguments, input=input, environment=caches)
            assert done.returncode == 0, done.stderr
            return done.stdout

        for command, *flags in (
            ("generate", "Hi", "--logprobs=1", "--quant=q8"),
            ("bench", "--prompt-tokens=8", "--max-tokens=4", "--repeats=1"),
            ("eval", "--text=-", "--reference", source),
            ("info", "--quant=q8"),
        ):
            printed = run(command, "-m", source, "--json", *flags, input=b"Some text to read.")
            yield from json_facts(f"{command} --json ", json.loads(printed))
        yield from json_facts("list --json ", json.loads(run("list", "--json")))

        requests = [{"id": "a", "prompt": "Hi", "logprobs": 1}, {"messages": user("Hi")} | _CALLING]
        lines = "\n".join(map(json.dumps, [*requests, {"prompt": "Hi", "temperature": -1}]))
        run("batch", "-m", source, "-", folder / "out", input=lines.encode())
        for line in (folder / "out").read_bytes().splitlines():
            yield from json_facts("batch record ", json.loads(line))
        yield from json_facts("batch .resume ", json.loads((folder / "out.resume").read_bytes()))


def _schema_facts(path, schema, definitions):
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _schema_facts(path, option, definitions)
    yield path
    if schema.get("type", "null") != "null":
        yield f"{path} may be {schema['type']}"
    for choice in [schema["const"]] if "const" in schema else schema.get("enum", ()):
        yield f"{path} may be {choice!r}"
    if "items" in schema:
        yield from _schema_facts(f"{path}[]", schema["items"], definitions)
    for name, field in schema.get("properties", {}).items():
        if field.get("type") != "null":  # or it is listed only to be refused
            yield from _schema_facts(f"{path}.{name}", field, definitions)
    yield from (f"{path} requires {name}" for name in schema.get("required", ()))


_SHARED = {"model": "any", "n": 2, "user": "u", "seed": 1, "stop": ["END"], "temperature": 0.1}
_SHARED |= {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.1, "max_tokens": 8}
_SHARED |= {"frequency_penalty": 0.1, "presence_penalty": 0.1, "logit_bias": {"9": -1}}
_SHARED |= {"ignore_eos": False, "speculate": "ngram", "lookahead": [2, 3, 2]}
_SHARED |= {"accumulate_tokens": 1, "response_format": {"type": "text"}}
_CHAT = {"messages": user("Hi"), "logprobs": True, "top_logprobs": 1, "max_completion_tokens": 8}
_CHAT |= {"chat_template_kwargs": {}, "modalities": ["text"], "metadata": {}, "prediction": {}}
_CHAT |= {"prompt_cache_key": "k", "prompt_cache_options": {}, "prompt_cache_retention": "24h"}
_CHAT |= {"safety_identifier": "s", "service_tier": "auto", "store": False}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_ANSWERED = [
    (CHAT, _SHARED | _CHAT),
    (CHAT, {"messages": user("Hi"), **_CALLING}),
    (CHAT, {"messages": user("Hi"), "max_tokens": 1}),
    (COMPLETIONS, _SHARED | {"prompt": "Hi\n", "echo": True, "logprobs": 1, "best_of": 2}),
]
_OTHERS = [
    ("/tokenize", {"prompt": "Hi", "add_special_tokens": False}),
    ("/tokenize", {"content": "Hi"}),
    ("/tokenize", {"text": "Hi"}),
    ("/tokenize", {"messages": user("Hi")}),
    ("/detokenize", {"tokens": [70]}),
    (CHAT, {"messages": user("Hi" * 400)}),
    (CHAT, {"messages": user("Hi"), "temperature": -1}),
    (COMPLETIONS, {}),
]


def _response_facts(name, response):
    kind = response.headers["content-type"].partition(";")[0]
    name = f"{name} {response.status_code} {kind} "
    yield name
    if kind == "text/event-stream":
        for event in events_of(response.text):
            yield from json_facts(name, event)
    elif kind == "application/json":
        yield from json_facts(name, response.json())


def server(source):
    with serve_command(source, key="secret") as site:
        http = site.http
        description = http.get("/openapi.json").json()
        for route, methods in description["paths"].items():
            for method, about in methods.items():
                yield (name := f"{method.upper()} {re.sub('{.*?}', 'ID', route)}")
                if body := about.get("requestBody"):
                    schema = body["content"]["application/json"]["schema"]
                    definitions = description["components"]["schemas"]
                    yield from _schema_facts(f"{name} request", schema, definitions)

        streamed = [(route, body | _STREAMED) for route, body in _ANSWERED]
        for route, body in _ANSWERED + streamed + _OTHERS:
            response = http.post(route, json=body)
            yield f"POST {route} {response.status_code} for {' '.join(sorted(body))}"
            yield from _response_facts(f"POST {route}", response)
        yield from _response_facts("GET /v1/models/ID", http.get(f"/v1/models/{source.name}"))
        for route in ("/", "/health", "/tokenizer_info", "/v1/models", "/v1/models/no", "/no"):
            yield from _response_facts(f"GET {route}", http.get(route))
        wrong = {"Authorization": "Bearer wrong"}  # the right one came from FORERUN_API_KEY
        yield from _response_facts("GET /v1/models", http.get("/v1/models", headers=wrong))

        for family in text_string_to_metric_families(http.get("/metrics").text):
            for sample in family.samples:
                if sample.name.startswith("forerun_") and not sample.name.endswith("_created"):
                    yield f"metric {sample.name} is a {family.type}"
                    yield from (f"metric {sample.name} has {label}" for label in sample.labels)


PARTS = {part.__name__: part for part in (python, commands, outputs, server)}


def facts(part, source):
    return {fact.strip() for fact in PARTS[part](source)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        talker = write_talker(Path(scratch, "talker"))
        for part in PARTS:
            lines = sorted(facts(part, talker))
            Path(sys.argv[1], f"{part}.txt").write_text("\n".join(lines) + "\n")
