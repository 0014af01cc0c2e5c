"""One file for each family of picture encoders. It is found by itself, and defines `FAMILY`."""

import functools
import importlib
from pathlib import Path

from forerun._models.vision.source import VisionFamily


@functools.cache
def vision_families() -> list[VisionFamily]:
    names = sorted(file.stem for folder in __path__ for file in Path(folder).glob("[a-z]*.py"))
    return [importlib.import_module(f"{__name__}.{name}").FAMILY for name in names]
