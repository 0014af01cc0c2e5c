"""`info`, `remove` on the user's own files, and advice when memory or the context is too small.

tests/formats/test_hub.py has the commands on downloaded models.
"""

import json
import re
import shutil

import pytest
from support.command import assert_one_line_error, forerun_command
from support.families import family_model
from support.gguf_files import write_gguf
from support.tiny import byte_tokenizer, random_model, save_model

import forerun
from forerun._cli import main

WORKING_BYTES = 128 << 20


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FORERUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quant": "none", "threads": 3, "context": 99},
        {"cache_bytes": 100_000},
        {"backend": "torch", "dtype": "bfloat16"},
    ],
    ids=str,
)
def test_info_foretells_a_load_and_packs_nothing(tmp_path, cache, capsys, options):
    reference = random_model(hidden_size=96, intermediate_size=64, vocab_size=260)
    path = write_gguf(tmp_path / "m.gguf", reference, byte_tokenizer(tmp_path), "Q4_1")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert main(["info", str(path), "--json", *flags]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert not cache.exists()
    with forerun.load(path, **options) as model:
        assert facts.items() >= model.info.to_dict().items()
    assert facts["parameters"] == reference.num_parameters()
    assert (list(facts["stored_formats"]), facts["fits"]) == (["Q4_1", "F32"], True)
    assert main(["info", "-m", str(path), *flags]) == 0
    change = "have their scales rounded" if "backend" in options else "are widened"
    assert f"16 Q4_1 tensors {change}" in capsys.readouterr().out


def test_wrong_usage_and_absent_models(tiny_folder):
    assert_one_line_error(forerun_command("remove"), 2, "name a model")
    assert_one_line_error(forerun_command("where", tiny_folder, "-m", "a/b"), 2, "once")
    assert_one_line_error(forerun_command("info", "a/b"), 1, "forerun download a/b")
    assert forerun_command("list", "--json").stdout == "[]\n"


@pytest.mark.parametrize("command", ["info", "download", "where", "remove"])
def test_help_names_the_default_model_if_there_is_one(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = "".join(capsys.readouterr().out.split())
    assert "None" not in text
    assert text.count("SmolLM2-360M-Instruct") == (command != "remove")


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_in_a_folder_stands_for_its_model(tiny_folder, cache, capsys, file):
    source = str(tiny_folder / file)
    forerun.load(source).close()
    assert main(["remove", source, "--yes"]) == 0
    assert not any(cache.iterdir())
    assert main(["where", source, "--packed"]) == 0
    out, said = capsys.readouterr()
    assert (out, "no packed weights" in said) == ("", True)


def test_remove_never_deletes_the_users_own_files(tiny_folder, tmp_path, cache):
    folder = shutil.copytree(tiny_folder, tmp_path / "mine")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    assert_one_line_error(forerun_command("remove", folder, "--yes"), 1, "never deletes")
    forerun.load(tiny_folder).close()
    others = set(cache.iterdir())
    for quant in ("q8", "none"):
        forerun.load(folder, quant=quant).close()
    assert f"{folder} " in forerun_command("list").stdout
    assert forerun_command("remove", folder, "--yes").returncode == 0
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    assert set(cache.iterdir()) == others

    forerun.load(folder).close()  # what is left of a model that the user deleted can go too
    shutil.rmtree(folder)
    assert "its files are gone" in forerun_command("list").stdout
    assert forerun_command("remove", folder, "--yes").returncode == 0
    assert set(cache.iterdir()) == others


def test_a_model_too_large_is_refused_with_what_would_fit(tiny_folder, cache, monkeypatch, capsys):
    def leave(room):
        for module in ("loading", "preview"):
            monkeypatch.setattr(
                f"forerun._api.{module}.usable_memory", lambda: WORKING_BYTES + room
            )

    q8 = forerun.load(tiny_folder).info.weight_bytes
    shutil.rmtree(cache)
    for room, options, remedy in [
        (q8, {"quant": "none"}, "use quant q8"),
        (q8 - 1, {"quant": "none"}, "use a 4-bit GGUF file"),
        (q8, {"draft_model": tiny_folder}, "leave out the draft model"),
        (q8 // 3, {}, "choose a smaller model"),
    ]:
        leave(room)
        with pytest.raises(forerun.ModelError, match=f"needs .* of memory.*{remedy}"):
            forerun.load(tiny_folder, **options)
    assert main(["info", str(tiny_folder)]) == 0
    assert "too little" in capsys.readouterr().out
    assert not cache.exists()
    forerun.load(tiny_folder, backend="torch").close()  # which has a check of its own
    leave(q8)
    forerun.load(tiny_folder).close()


@pytest.mark.parametrize(
    ("family", "context", "remedy"),
    [
        ("phi4-mini", None, "raise context (--context), which may go up to 600"),
        ("llama", 300, "raise context (--context), which may go up to 600"),
        ("llama", None, "use a model with a longer context"),
        ("phi4-mini", 600, "use a model with a longer context"),
    ],
)
def test_a_long_prompt_is_told_what_context_is_to_be_had(tmp_path, family, context, remedy):
    with (
        forerun.load(save_model(tmp_path, family_model(family)), context=context) as model,
        pytest.raises(forerun.ContextLengthError, match=re.escape(remedy)),
    ):
        model.generate([5] * (model.info.context + 1))
