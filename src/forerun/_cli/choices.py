"""The names that a user can give for a model."""

import collections
import contextlib

from forerun import ForerunError
from forerun._cli.config import read_config


def local_names() -> list[str]:
    from forerun._formats.local_models import local_models

    return [model.source for model in local_models()]


def model_names() -> list[str]:
    """For Tab completion: presets, sources, and the short names that fit one model each."""
    from forerun._formats.local_models import short_names

    presets, sources = [], local_names()
    with contextlib.suppress(ForerunError):  # the command itself will report a faulty file
        presets = list(read_config().presets)
    fits = collections.Counter(name for source in sources for name in short_names(source))
    endings = (source.removeprefix("ollama:").rpartition("/")[2].lower() for source in sources)
    return list(dict.fromkeys([*presets, *sources, *(name for name in endings if fits[name] == 1)]))
