"""What a model is for, and the refusal of one that does not suit the command."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from forerun import Info, SettingError
from forerun._api.fetching import fetch_with_base
from forerun._api.loading import _require_loadable
from forerun._api.opening import open_checkpoint
from forerun._formats.handles import ModelFiles
from forerun._formats.source import has_owner, is_program, local_path
from forerun._models.retrieval import UNABLE, recipe_of
from forerun._progress import wanted
from forerun._settings.options import DEFAULT_MODEL, LoadOptions, resolve_options


class Use(NamedTuple):
    noun: str
    job: str
    verb: str
    command: str
    default: str


USES = {
    "embedding": Use(
        "an embedding model",
        "turns texts into vectors",
        "embed",
        "embed",
        "sentence-transformers/all-MiniLM-L6-v2",
    ),
    "rerank": Use(
        "a reranker",
        "scores documents for a query",
        "rerank",
        "rerank",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ),
    "completion": Use("a language model", "writes text", "chat or generate", "run", DEFAULT_MODEL),
}
_SEEING = "HuggingFaceTB/SmolVLM-256M-Instruct"


def require_use(name: str, use: str, able: Collection[str], notes: Collection[str] = ()) -> None:
    if use in able:
        return
    own, asked = next(USES[each] for each in USES if each in able), USES[use]
    reasons = "".join(f" ({note})" for note in notes if note.startswith(UNABLE))
    raise SettingError(
        f"{name} is {own.noun}, which {own.job} and cannot {asked.verb}{reasons}; use "
        f"`forerun {own.command}` with it, or name {asked.noun} such as {asked.default}"
    )


def require_vision(info: Info, picture: str) -> None:
    if "vision" not in info.capabilities:
        reasons = "".join(f" ({note})" for note in info.notes if "takes no pictures" in note)
        raise SettingError(
            f"{info.source} has no picture encoder loaded{reasons}, so it cannot see {picture}; "
            f"use a vision model such as {_SEEING}. A GGUF one needs its mmproj file (--mmproj)"
        )


def uses_at(path: Path, files: ModelFiles) -> list[str]:
    """From the model's headers."""
    if is_program(path) or not (recipe := recipe_of(open_checkpoint(path, None, files))):
        return ["completion"]
    return [recipe.use, "completion"] if recipe.writes else [recipe.use]


def download_for(name: str, use: str, options: Mapping[str, Any]) -> None:
    """As a load would, unless the headers show that the model is for something else."""

    def check(name: str, path: Path, options: LoadOptions, files: ModelFiles) -> None:
        require_use(name, use, uses_at(path, files))
        _require_loadable(name, path, options, files)

    if has_owner(name) and not local_path(name):
        chosen = resolve_options({**options, "progress": wanted(options.get("progress"))})
        fetch_with_base(name, chosen, check)
