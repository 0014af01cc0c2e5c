"""Refuses a model that does not suit the command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forerun import Info, Model, SettingError
from forerun._api.loading import load_checked, require_loadable
from forerun._api.opening import open_checkpoint
from forerun._api.uses import require_use
from forerun._formats.handles import ModelFiles
from forerun._formats.source import is_program
from forerun._models.retrieval import recipe_of
from forerun._settings.options import LoadOptions

_SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"


def require_vision(info: Info, picture: str) -> None:
    if "vision" not in info.capabilities:
        reasons = "".join(f" ({note})" for note in info.notes if "takes no pictures" in note)
        raise SettingError(
            f"{info.source} has no picture encoder loaded{reasons}, so it cannot see {picture}; "
            f"use a vision model such as {_SEEING}. A GGUF one needs its mmproj file, which "
            "`forerun download` fetches and --mmproj names"
        )


def uses_at(path: Path, files: ModelFiles) -> list[str]:
    """From the model's headers."""
    if is_program(path) or not (recipe := recipe_of(open_checkpoint(path, None, files))):
        return ["completion"]
    return [recipe.use, "completion"] if recipe.writes else [recipe.use]


def load_for(use: str, source: str, options: Mapping[str, Any]) -> Model:
    """Downloads nothing if the headers show that the model is for something else."""

    def check(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> None:
        require_use(name, use, uses_at(path, files))
        require_loadable(name, path, options, files)

    model = load_checked(source, options, check)
    try:
        require_use(model.info.source, use, model.info.capabilities, model.info.notes)
    except SettingError:
        model.close()
        raise
    return model
