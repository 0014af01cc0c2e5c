"""Chat templates: where they are found, what they render to, and how much they may take."""

import json
import tracemalloc

import jinja2
import pytest
import transformers
from support.tiny import byte_tokenizer, edit_json, random_model, save_model, user
from transformers.utils.chat_template_utils import _compile_jinja_template

import forerun
from forerun._text import allowance
from forerun._text.template import render

TOOL = {
    "name": "weather",
    "description": "<Now> & é",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where"}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": TOOL}]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
CHAT = [*user(" One "), {"role": "assistant", "content": "<think>Hm</think>Two"}, *user("Three")]
WITH_CALL = [
    {"role": "system", "content": "Be brief."},
    *user("Rain?"),
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * 9, "type": "function", "function": CALL}],
    },
    {"role": "tool", "name": "weather", "tool_call_id": "a" * 9, "content": "No"},
]
VARIABLES = {"messages": CHAT, "tools": TOOLS, "bos_token": "<s>", "eos_token": "</s>"}


@pytest.mark.parametrize(
    "source",
    [
        "{% for m in messages %}\n  {% if loop.last %}{% break %}{% endif %}\n"
        "{{ loop.length }}{{ loop.revindex }}{{ loop.nextitem.role }}\n{% else %}-{% endfor %}\n",
        "{% for m in messages[::-1] if m.role == 'user' %}{{ loop.index ~ m.content }}{% endfor %}",
        "{% for a, b in tools[0].items() %}{{ a }}={{ b }}{% endfor %}{% set x, y = 1, 2 %}{{ y }}",
        "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x }}{% endfor %}",
        "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}",
        "{% set n = namespace(a=[]) %}{% for m in messages %}{% set n.a = n.a + [m.role] %}"
        "{% endfor %}{{ n.a | join(', ') }}{{ '-'.join(n.a | map('upper')) }}{{ n.a[1:] }}",
        "{% macro f(a, b=2) %}{{ a * b }}{{ caller() if caller }}{% endmacro %}{{ f('x') }}"
        "{% call f(3, b=4) %}!{% endcall %}{% set s | trim %} a {% endset %}{{ s }}",
        "{{ tools | tojson }}{{ tools | tojson(indent=2) }}{{ 'é' | tojson(true) }}"
        "{{ tools | tojson(separators=(',', ':'), sort_keys=true) }}",
        "{{ '%s %03d' % ('a', 7) }}{{ '{:>4}{x}'.format(1, x=2) }}{{ '%s' | format(none) }}"
        "{{ '{{\"a\": {}}}'.format(1) }}{{ 2 ** 5 % 7 - 1 }}{{ 1.26 | round(1) }}",
        "{{ 'a\nb' | indent(2) }}{{ 'aba' | replace('a', 'cc', 1) }}{{ 'a'.center(3) }}"
        "{{ [1, 2] | sum }}{{ absent | default('d') }}{{ absent | join }}{{ absent ~ none }}",
        "{{ messages | selectattr('role', 'eq', 'user') | map(attribute='content') | list }}"
        "{{ dict(a=1) }}{{ range(3) | list }}{{ ('<' | safe) + '<' }}{{ strftime_now('%%') }}",
    ],
)
def test_the_language_is_that_of_transformers(source):
    assert render(source, VARIABLES) == _compile_jinja_template(source).render(VARIABLES)


@pytest.mark.slow
def test_the_real_templates_in_llama_cpps_source():
    from benchmarks.ggufs import llama_cpp_source

    compared = 0
    for path in sorted(llama_cpp_source().glob("models/templates/*.jinja")):
        source = path.read_text()
        for messages, tools in [(CHAT, None), (WITH_CALL, TOOLS), (CHAT[:2] * 20 + CHAT, TOOLS)]:
            given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
            variables = VARIABLES | given | {"strftime_now": lambda format: "2024-01-02"}
            try:
                expected = _compile_jinja_template(source).render(variables)
            except Exception:
                with pytest.raises(forerun.ForerunError):
                    render(source, variables)
            else:
                assert render(source, variables) == expected, path.name
                compared += 1
    assert compared > 100


def doubling(start, step):
    loop = f"{{% for _ in range(64) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
BIG = "('a' * 100000)"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 10 }}",
        "{% set x = 1000000000 * [0] %}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.zfill(1000000000) }}",
        "{{ '%1000000000d' % 1 }}",
        "{{ '%*d' | format(1000000000, 1) }}",
        "{{ '{:{}}'.format(1, 1000000000) }}",
        "{{ '{:1000000000}'.format(1) }}",
        "{{ [1] | batch(1000000000, 0) | list }}",
        "{{ [[1]] | tojson(indent=1000000000) }}",
        "{{ range(99999) | map('center', 100000) | list }}",
        f"{{{{ {BIG} | replace('a', {BIG}) }}}}",
        f"{{{{ {BIG}.join({BIG}) }}}}",
        f"{{{{ range(99999) | join({BIG}) }}}}",
        f"{{{{ ('\n' * 99999) | indent({BIG}, blank=true) }}}}",
        f"{{{{ ('{{0}}' * 99999).format({BIG}) }}}}",
        f"{{{{ dict.fromkeys(range(99999), {BIG}) }}}}",
        doubling("'ab'", "n.x + n.x"),
        doubling("'ab'", "n.x ~ n.x"),
        doubling("'ab'", "[n.x, n.x]"),
        doubling("'ab'", "{'a': n.x, 'b': n.x}"),
        doubling("'\\\\'", "n.x | tojson"),
        doubling("3", "n.x * n.x"),
        ENDLESS.replace("BODY", "x" * 999),
        "{% set s %}" + ENDLESS.replace("BODY", "x" * 999) + "{% endset %}",
        "{% macro m() %}" + ENDLESS.replace("BODY", "x" * 999) + "{% endmacro %}{% set s = m() %}",
        "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
    ],
    ids=lambda source: source[:60],
)
def test_memory_is_bounded(source):
    tracemalloc.start()
    try:
        with pytest.raises(forerun.SettingError, match=r"made .*over|width of|recursion"):
            render(source, VARIABLES)
        assert tracemalloc.get_traced_memory()[1] < 300e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        ENDLESS.replace("BODY", ""),
        ENDLESS.replace("for b in range(99999)", "for b in range(99999) if false"),
        "{% macro m(n) %}{% if n %}{% set a = m(n - 1) %}{% set b = m(n - 1) %}{% endif %}"
        "{% endmacro %}{{ m(60) }}",
        "{{ ([[1]] * 200000) | sum(start=[]) | length }}",
    ],
)
def test_time_is_bounded(monkeypatch, source):
    monkeypatch.setattr(allowance, "_SECONDS", 0.2)
    with pytest.raises(forerun.SettingError, match=r"ran for over 0\.2 seconds"):
        render(source, VARIABLES)


def test_the_allowance_grows_with_the_chat():
    source = (
        "{% set n = namespace(text='') %}{% for m in messages %}"
        "{% set n.text = n.text + m.content | replace('a', 'bc') %}{% endfor %}{{ n.text }}"
    )
    assert render(source, {"messages": user("a" * 50_000) * 100}) == "bc" * 5_000_000


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("weights"), random_model())


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


NAMED = [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]


@pytest.mark.parametrize(
    ("listed", "files"),
    [
        (NAMED, {}),
        ({"default": "one", "tool_use": "two"}, {}),
        (NAMED, {"chat_template.jinja": "from\r\nthe file\n"}),
        ("old", {"chat_template.jinja": "a", "additional_chat_templates/tool_use.jinja": "b"}),
        ("own", {"chat_template.json": json.dumps({"chat_template": "the processor's"})}),
    ],
)
def test_the_template_that_transformers_would_choose(weights, tmp_path, listed, files):
    byte_tokenizer(tmp_path, listed)
    write(tmp_path, files)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = forerun.load(weights, tokenizer=tmp_path).tokenizer
    assert tokenizer.encode_chat(CHAT) == expected.apply_chat_template(CHAT)["input_ids"]
    ids = tokenizer.encode_chat(CHAT, TOOLS)
    assert ids == expected.apply_chat_template(CHAT, TOOLS)["input_ids"]


@pytest.mark.parametrize(
    "files",
    [
        {"chat_template.json": json.dumps({"chat_template": "é{{ eos_token }}"})},
        {"chat_template.jinja": "é{{ eos_token }}\r\n".encode("utf-16")},
        {"chat_template.jinja": "é{{ eos_token }}".encode("utf-8-sig")},
    ],
)
def test_a_template_in_a_file_of_its_own(weights, tmp_path, files):
    byte_tokenizer(tmp_path, None)
    write(tmp_path, files)
    tokenizer = forerun.load(weights, tokenizer=tmp_path).tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "é<|im_end|>"


@pytest.mark.parametrize(
    ("listed", "files", "message"),
    [
        (5, {}, "chat_template in .* is 5"),
        ([{"name": "default"}], {}, "list of names and templates"),
        (None, {"chat_template.json": "{"}, "not valid JSON"),
        (None, {"chat_template.jinja": b"\xff\xff\xff"}, "not UTF-8"),
        (None, {"chat_template.jinja": "{{ " + "(" * 9000}, "recursion"),
        (None, {"chat_template.jinja": "x" * 300_000}, "over 262,144 characters"),
    ],
)
def test_a_broken_template_blocks_only_chats(weights, tmp_path, listed, files, message):
    byte_tokenizer(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    write(tmp_path, files)
    with forerun.load(weights, tokenizer=tmp_path) as model:
        assert len(model.generate("Hi", max_tokens=1).tokens) == 1
        with pytest.raises(forerun.ModelError, match=f"template is broken.*{message}.*--raw"):
            model.generate(CHAT)


SEARCHES = [
    "{% if not ns.done %}{{ m.x }}{% set ns.done = m.x == 2 %}{% endif %}",
    "{% if ns.done %}{% elif m.x == 2 %}{% set ns.done = true %}{% else %}{{ m.x }}{% endif %}",
]


@pytest.mark.parametrize(
    "body",
    [
        *SEARCHES,
        "{% if m.x %}{{ m.x }}{% endif %}",
        "{% if not loop.first %},{% endif %}",
        "{% if ns.done %}a{% else %}b{% endif %}",
        "{% if ns.done %}a{% elif m.x %}{% set ns.done = true %}{% endif %}",
        "{% if ns.done %}a{% endif %}{% set ns.done = m.x %}",
        "{% if ns.done %}a{% endif %}{% else %}none",
    ],
)
def test_only_a_search_that_is_over_ends_its_loop_early(body):
    source = f"{{% set ns = namespace(done=false) %}}{{% for m in items %}}{body}{{% endfor %}}"
    expected = jinja2.Template(source).render(items=[{"x": x} for x in range(20)])
    items = ({"x": x} for x in range(20))
    assert render(source, {"items": items}) == expected
    assert bool(list(items)) == (body in SEARCHES)
