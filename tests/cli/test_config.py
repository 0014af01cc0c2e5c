"""The config file: its format, and presets in every command."""

import json
import sys

import pytest
from support.command import forerun_command
from support.tiny import user

import forerun
from forerun._cli import main
from forerun._cli.config import Preset, read_config

PRESET = """
model = "odd"
[presets.odd]
source = '{source}'
system = "Be odd"
options = {{ quant = "none", threads = 1 }}
[presets.odd.settings]
seed = 3
max_tokens = 6
"""
ODD = [{"role": "system", "content": "Be odd"}, *user("Hi")]


@pytest.fixture
def config(tmp_path, monkeypatch):
    path = tmp_path / "settings/my.toml"
    path.parent.mkdir()
    monkeypatch.setenv("FORERUN_CONFIG", str(path))
    monkeypatch.chdir(tmp_path)
    return path


@pytest.fixture
def run(config, tiny_folder, capsys):
    def run(*arguments, more=""):
        config.write_text(PRESET.format(source=tiny_folder) + more)
        capsys.readouterr()
        return main(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_and_paths(config, encoding):
    (config.parent / "models/small").mkdir(parents=True)
    (config.parent / "yes.json").write_text('{"const": "yes"}')
    text = '''model = "models/small"
[presets."né.1"]
source = "owner/model:Q4_K_M"
system = """
Une ligne.
Et deux."""
options = { cache_bytes = "2M", draft_model = "later.gguf", draft_head = false, tokenizer = "a/b" }
settings = { json_schema = "yes.json", stop = "END", logit_bias = { 9 = -1 }, lookahead = [2,3,2] }
'''
    config.write_text(text, encoding=encoding, newline="\r\n")
    options = {"cache_bytes": 2 * 1024 * 1024, "draft_model": f"{config.parent}/later.gguf"}
    options |= {"draft_head": "none", "tokenizer": "a/b"}
    settings = {"json_schema": {"const": "yes"}, "stop": ("END",), "logit_bias": {9: -1.0}}
    settings |= {"lookahead": (2, 3, 2)}
    preset = Preset("né.1", "owner/model:Q4_K_M", "Une ligne.\nEt deux.", options, settings)
    assert read_config() == (f"{config.parent}/models/small", {"né.1": preset})


A = '[presets.a]\nsource = "x/y"\n'


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('modle = "x"', ["unknown key modle", "did you mean model?"]),
        ("model = 3", ["model must be", "not 3"]),
        ("model = small", ["not valid TOML", "line 1", "in quotes"]),
        ("model = “small”\n", ["line 1", "straight quotes"]),
        ('model = "C:\\models"\n', ["line 1", "single quotes"]),
        ('model =\xa0"small"\n', ["line 1", "no-break space"]),
        ("```toml\n" + A + "```", ["line 1", "code fence"]),
        (A + A, ["line 3", "once"]),
        ('[preset.a]\nsource = "x"', ["did you mean presets?"]),
        ('[[presets]]\nsource = "x"', ["[presets.NAME]"]),
        ('[presets]\nsource = "x"', ["[presets.NAME]"]),
        ('[presets.a]\nsystem = "x"', ["[presets.a]", "add source"]),
        ('[presets.qwen3.5]\nsource = "x"', ['[presets."qwen3.5"]']),
        ('[presets."./a"]\nsource = "x"', ["cannot be a preset's name"]),
        ("temperature = 1", ["belongs under [presets.NAME.settings]"]),
        (A + 'model = "a"', ["presets.a.model", "above every table"]),
        (A + 'sytem = "x"', ["presets.a.sytem", "did you mean system?"]),
        (A + "system = 1", ["presets.a.system", "text"]),
        (A + "settings.threads = 1", ["belongs under [presets.a.options]"]),
        (A + "settings.max-tokens = 1", ["did you mean max_tokens?"]),
        (A + "settings.top_p = 2", ["presets.a.settings.top_p must be", "from 0 to 1"]),
        (A + 'settings.ignore_eos = "yes"', ["ignore_eos must be true or false"]),
        (A + 'settings.tools = "t.json"', ["presets.a.settings.tools", "settings/t.json"]),
        (A + 'settings = {regex = "a", json_schema = {}}', ["[presets.a]", "together"]),
        (A + 'options = {kv_cache = "q8", backend = "torch"}', ["[presets.a]", "native"]),
        (A + '[presets.b]\nsource = "a"', ["presets.b.source", "x/y"]),
        ("\0\0\0\0binary\0\0", ["binary data"]),
    ],
)
def test_a_fault_is_named_with_its_remedy(config, capsys, text, words):
    config.write_text(text)
    assert main(["where"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in [str(config), *words]), line


def test_where_the_file_is(config, tmp_path, monkeypatch, tiny_folder):
    with pytest.raises(forerun.ForerunError, match=r"FORERUN_CONFIG names .* does not exist"):
        read_config()
    forerun.load(tiny_folder).close()

    monkeypatch.delenv("FORERUN_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert read_config() == (None, {})
    imports = {"PYTHONPROFILEIMPORTTIME": "1"}
    done = forerun_command(
        "generate", "Hi", "-m", tiny_folder, "--max-tokens=1", environment=imports
    )
    assert "_cli.presets" in done.stderr
    assert not any(name in done.stderr for name in ("tomllib", "argcomplete", "config_format"))

    (tmp_path / "forerun").mkdir()
    (tmp_path / "forerun/config.toml").write_text('model = "a/b"')
    assert read_config().model == "a/b"


@pytest.mark.parametrize(
    "command", [["generate", "Hi"], ["generate", "Hi", "-m", "odd"], ["run", "odd", "Hi"]]
)
def test_a_preset_gives_its_answer(run, tiny, monkeypatch, command):
    monkeypatch.setattr(sys, "stdin", None)
    assert run(*command, "-q") == (0, tiny.generate(ODD, seed=3, max_tokens=6).text + "\n", "")


def test_flags_override_it(run, tiny):
    chat = [{"role": "system", "content": "Be even"}, *user("Hi")]
    _, out, _ = run("generate", "Hi", "--json", "--system=Be even", "--seed=4")
    assert json.loads(out)["tokens"] == tiny.generate(chat, seed=4, max_tokens=6).tokens
    assert run("generate", "Hi", "-q", "--regex=ok", more="json_schema = {const = 7}")[1] == "ok\n"


def test_another_model_gets_nothing_of_the_default(run, tiny_folder):
    assert json.loads(run("generate", "Hi", "--json", "-m", tiny_folder)[1])["seed"] != 3


def test_a_batch(run, tiny, tmp_path):
    (tmp_path / "in").write_text('{"prompt": "Hi", "seed": 5}')
    assert run("batch", "in", "out", "-q") == (0, "", "")
    expected = tiny.generate(ODD, seed=5, max_tokens=6).text
    assert json.loads((tmp_path / "out").read_text())["text"] == expected


def test_what_a_command_leaves_out_is_named(run, tiny_folder, tmp_path):
    status, out, err = run("show", "odd", "--json")
    assert (status, json.loads(out)["source"], json.loads(out)["threads"]) == (
        0,
        str(tiny_folder),
        1,
    )
    assert err.endswith("the preset odd: system, seed, max_tokens\n")
    for command in (["where"], ["pull", "odd"], ["download", "-m", "odd"]):
        _, out, err = run(*command)
        assert out == f"{tiny_folder}\n" and "leaves out" not in err
    assert run("generate", "Hi", "--raw", "-q")[2].endswith("the preset odd: system\n")

    (tmp_path / "text").write_text("Some text that has more than six tokens.")
    _, out, err = run("eval", "--text=text", "--reference=odd", "--json")
    assert json.loads(out)["tokens"] > 6  # its own --max-tokens is not the setting
    assert "`forerun eval` leaves out" in err and "--reference leaves out" in err


def test_the_default_model_is_never_removed_unnamed(run):
    status, _, err = run("rm", "--yes")
    assert status == 2 and "name a model" in err


def test_a_preset_is_not_removed_in_place_of_its_model(run, config, tiny_folder):
    status, _, err = run("rm", "odd", "--yes")
    assert status == 1 and str(config) in err and f"`forerun remove {tiny_folder}`" in err
    status, _, err = run("rm", "x/y", "--yes", more=f"[presets.'x/y']\nsource = '{tiny_folder}'")
    assert status == 1 and "x/y is not on this machine" in err
    assert "one model at a time" in run("rm", "x/y", "x/z")[2]


def test_list_mentions_presets_and_survives_a_faulty_file(
    run, config, tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "packed"))
    status, out, err = run("list", more=A)
    assert (status, out) == (0, "")
    assert f"from {config}:\n  odd  {tiny_folder} (the default)\n  a    x/y\n" in err
    status, _, err = run("list", more="seeed = 1")
    assert status == 0 and "did you mean seed?" in err
