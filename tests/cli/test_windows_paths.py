"""Paths as Windows spells them are never taken for anything else, on any system."""

import pytest

from forerun._cli import main


def error_of(capsys, *words):
    assert main(words) in (1, 2)
    return capsys.readouterr().err


@pytest.mark.parametrize("path", [r"C:\models\a.gguf", "d:/models/a", r"\\nas\share\a", r".\a"])
def test_a_missing_source_is_not_looked_for_on_the_hub(capsys, tiny_folder, path):
    assert f"there is no file or folder {path};" in error_of(capsys, "info", path)
    for adapter in path, f"sql={path}":
        said = error_of(capsys, "generate", "a", "-m", str(tiny_folder), "--lora", adapter)
        assert f"there is no file or folder {path};" in said


def test_a_missing_schema_is_not_read_as_json(capsys):
    said = error_of(capsys, "generate", "a", "--json-schema", r"C:\place.json")
    assert r"cannot read C:\place.json" in said


@pytest.mark.parametrize("path", [r"C:\temp\new.gguf", r"C:\Users\me\a.gguf"])
def test_backslashes_in_double_quotes_in_the_config_file(capsys, monkeypatch, tmp_path, path):
    (tmp_path / "config.toml").write_text(f'model = "{path}"')
    monkeypatch.setenv("FORERUN_CONFIG", str(tmp_path / "config.toml"))
    assert "single quotes" in error_of(capsys, "generate", "a")
