"""Reads and checks the TOML of the config file."""

import argparse
import dataclasses
import json
import os
import re
import reprlib
import tomllib
from pathlib import Path
from typing import Any

from forerun import ForerunError, SettingError
from forerun._cli.adapters import Adapters, require_loaded, with_adapter
from forerun._cli.config import Config, Preset
from forerun._cli.flags import names_a_file, parse_value, suggestion
from forerun._cli.inputs import read_text_file
from forerun._settings.fields import SOURCE, Kind
from forerun._settings.generation import GenerationSettings
from forerun._settings.options import NO_HEAD, SOURCE_OPTIONS, LoadOptions, resolve_options

Key = tuple[str, ...]  # from the top of the file

_MOST_BYTES = 2**24
_TOP_KEYS = ("model", "presets")
_PRESET_KEYS = ("source", "system", "options", "settings")
_KINDS: dict[str, dict[str, Kind]] = {
    name: {field.name: field.metadata["kind"] for field in dataclasses.fields(table)}
    for name, table in (("options", LoadOptions), ("settings", GenerationSettings))
}
_SURELY_A_PATH = re.compile(r"\.\.?([/\\].*)?|[^:]*\.(gguf|safetensors|json|onnx|pte)", re.I)


def parse_config(path: Path) -> Config:
    text = read_text_file(str(path), _MOST_BYTES)
    try:
        return _config(tomllib.loads(text), path.parent)
    except (ValueError, RecursionError) as error:
        if isinstance(error, SettingError):
            raise ForerunError(f"{path}: {error}") from None
        raise ForerunError(f"{path} is not valid TOML: {error}; {_remedy(error, text)}") from None


def _remedy(error: Exception, text: str) -> str:
    """For the slips that people make in TOML, which the parser only locates."""
    place = re.search(r"\(at line (\d+)", str(error))
    line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
    if re.search("[“”‘’]", line):
        return "use straight quotes"
    if re.search(r"[^\S \t]", line):
        return "that line has a no-break space or the like, so type its spaces again"
    if line.startswith("```"):
        return "delete the code fence"
    if "\\" in line:
        return "put text with backslashes in single quotes"
    if str(error).startswith("Invalid value"):
        return "put text in quotes, and write a switch as true or false"
    if str(error).startswith(("Cannot overwrite", "Cannot declare")):
        return "give each key and each table once"
    return 'mend that line, which should be like key = "text", key = 0.5 or [presets.NAME]'


def _config(table: dict[str, Any], folder: Path) -> Config:
    _refuse_unknown(table, (), _TOP_KEYS)
    tables = _table(table.get("presets", {}), ("presets",))
    presets = {name: _preset(name, value, folder) for name, value in tables.items()}
    for preset in presets.values():
        named: dict[Key, str] = {("source",): preset.source}
        named |= {("options", k): v for k, v in preset.options.items() if k in SOURCE_OPTIONS}
        if isinstance(lora := preset.options.get("lora"), dict):
            named |= {("options", "lora", name): source for name, source in lora.items()}
        elif lora:
            named["options", "lora"] = lora
        for key, source in named.items():
            if (other := presets.get(source)) and other.source != source:
                raise SettingError(
                    f"{_spelled(('presets', preset.name, *key))} names the preset {source}, but "
                    f"presets do not nest; write its source, {other.source}"
                )
    model = table.get("model")
    if model is not None and not (isinstance(model, str) and model in presets):
        model = _value(SOURCE, model, ("model",), folder)
    return Config(model, presets)


def _preset(name: str, value: object, folder: Path) -> Preset:
    key = ("presets", name)
    if not re.fullmatch(r"\w[\w.:/@+ -]*(?<! )", name):
        raise SettingError(
            f"{_spelled(key)} cannot be a preset's name; start it with a letter or a digit, and "
            "go on with those and . _ - : / @ +"
        )
    table = _table(value, key)
    _refuse_unknown(table, key, _PRESET_KEYS)
    if "source" not in table:
        raise SettingError(f'[{_spelled(key)}] names no model; add source = "owner/model"')
    source = _value(SOURCE, table["source"], (*key, "source"), folder)
    system = table.get("system")
    if not isinstance(system, str | None):
        raise SettingError(f"{_spelled((*key, 'system'))} must be text in quotes")
    options, settings = (_values(table.get(part, {}), (*key, part), folder) for part in _KINDS)
    try:
        resolve_options(options)
        if "lora" in settings and "lora" in options:
            require_loaded(settings["lora"], options["lora"])
        GenerationSettings(**settings).constraint  # noqa: B018 - it raises if there are several
    except SettingError as error:
        raise SettingError(f"in [{_spelled(key)}], {error}") from None
    return Preset(name, source, system, options, settings)


def _values(value: object, key: Key, folder: Path) -> dict[str, Any]:
    table, kinds = _table(value, key), _KINDS[key[-1]]
    _refuse_unknown(table, key, tuple(kinds))
    return {name: _value(kinds[name], table[name], (*key, name), folder) for name in table}


def _value(kind: Kind, value: Any, key: Key, folder: Path) -> Any:
    """A value is as in Python, or is the text that its flag would take, such as "512M"."""
    try:
        if kind is _KINDS["options"]["lora"]:
            value = _adapters(value, folder)
        elif isinstance(value, str) and kind.parse:
            if kind.metavar == SOURCE.metavar:
                value = _anchored(value, folder)
            elif kind.in_file and names_a_file(value, folder):
                value = str(folder / os.path.expanduser(value))  # noqa: PTH111
            value = parse_value(kind, value)
        return kind.check(key[-1], value)
    except (argparse.ArgumentTypeError, SettingError) as error:
        problem = str(error).removeprefix(f"{key[-1]} ")
        problem = problem.replace("True or False", "true or false, without quotes")
        joint = " " if problem.startswith("must") else ": "
        raise SettingError(f"{_spelled(key)}{joint}{problem}") from None


def _adapters(value: Any, folder: Path) -> Any:
    """Also from the texts of one --lora or several. What is of the wrong type stays as it is."""
    texts = [value] if isinstance(value, str) else value
    if isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts):
        adapters: Adapters = None
        for text in texts:
            is_path = text and os.path.lexists(folder / text)
            adapters = with_adapter(adapters, str(folder / text) if is_path else text)
        value = adapters
    if isinstance(value, dict):
        return {k: _anchored(v, folder) if isinstance(v, str) else v for k, v in value.items()}
    return _anchored(value, folder) if isinstance(value, str) else value


def _anchored(source: str, folder: Path) -> str:
    """A relative path starts at the file's folder. A name such as owner/model stays as it is."""
    if re.search(r"[\b\t\n\f\r]", source) and not os.path.lexists(folder / source):
        # TOML has read the likes of "C:\temp\new.gguf" as escapes.
        raise SettingError("must be in single quotes, since it has backslashes")
    if source.startswith("~") or source in ("", NO_HEAD):
        return source
    is_path = os.path.lexists(folder / source) or _SURELY_A_PATH.fullmatch(source)
    return str(folder / source) if is_path else source


def _table(value: object, key: Key) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    heading = _spelled(key)
    if key == ("presets",) or (len(key) == 2 and key[1] in _PRESET_KEYS):
        heading = "presets.NAME"
    raise SettingError(
        f"{_spelled(key)} must be a table, not {reprlib.repr(value)}; write its keys under "
        f"a line [{heading}]"
    )


def _refuse_unknown(table: dict[str, Any], key: Key, known: tuple[str, ...]) -> None:
    for name in table:
        if name not in known:
            hint = _hint(name, table[name], key, known)
            raise SettingError(f"unknown key {_spelled((*key, name))}{hint}")


def _hint(name: str, value: object, key: Key, known: tuple[str, ...]) -> str:
    preset = key[:2] or ("presets", "NAME")
    homes = dict.fromkeys(_PRESET_KEYS, preset)
    homes |= {field: (*preset, part) for part, kinds in _KINDS.items() for field in kinds}
    word = name.lower().replace("-", "_")
    if word == "model" and key:
        return "; a preset's model is its source, and the default model goes above every table"
    if word in homes and word not in known:
        return f"; {word} belongs under [{_spelled(homes[word])}]"
    if close := suggestion(word, known):
        return close
    if len(key) == 2 and isinstance(value, dict) and value.keys() & _PRESET_KEYS:
        dotted = _spelled(("presets", f"{key[1]}.{name}"))
        return f"; a name with a dot needs quotes, as in [{dotted}]"
    return suggestion(word, homes) or f"; the keys here are {', '.join(known)}"


def _spelled(key: Key) -> str:
    """As TOML writes it."""
    return ".".join(
        part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part, ensure_ascii=False)
        for part in key
    )
