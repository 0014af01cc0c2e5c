"""The user's file with a default model and presets. Only the command line reads it."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from forerun import ForerunError

_VARIABLE = "FORERUN_CONFIG"


class Preset(NamedTuple):
    """The options and settings have been checked, and paths no longer depend on the file's."""

    name: str
    source: str
    system: str | None
    options: dict[str, Any]
    settings: dict[str, Any]


class Config(NamedTuple):
    model: str | None  # a source, or a preset's name
    presets: dict[str, Preset]


def read_config() -> Config:
    if (path := config_file()) is None:
        return Config(None, {})
    from forerun._cli.config_format import parse_config  # most users have no file

    return parse_config(path)


def config_file() -> Path | None:
    if chosen := os.environ.get(_VARIABLE):
        path = Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111 - as for a source
        if not os.path.lexists(path) or path.is_dir():
            problem = "is a folder" if os.path.lexists(path) else "does not exist"
            raise ForerunError(
                f"{_VARIABLE} names {path}, which {problem}; set it to a TOML file, or unset it"
            )
        return path
    try:
        path = platformdirs.user_config_path("forerun", appauthor=False) / "config.toml"
    except RuntimeError:  # a user with no home
        return None
    return path if os.path.lexists(path) else None
